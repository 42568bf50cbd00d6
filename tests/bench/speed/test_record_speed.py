from tempoact.bench.scripting import served
from tempoact.bench.speed import record_speed


def test_a_run_counts_the_rows_that_it_wrote(tmp_path):
    with served(model=record_speed.make_model(), isolation="thread", max_batch=1) as (_, client):
        run = record_speed.time_ticks(client, tmp_path, 0.1)
    assert (run["ticks"], run["rows"], run["mb_per_s"] > 50) == (3, 3, True)
