from tempoact.bench.speed.fleet_speed import run_armory_fleet


def test_both_servers_feed_an_overloaded_fleet_in_part():
    row = run_armory_fleet("ten fast", seconds=2)
    assert 0 < row["all_starved"] < 1
    assert 0 < row["rep_all_starved"] < 1
