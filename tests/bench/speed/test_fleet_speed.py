"""The fleet benchmark counts right. Its timings are not judged."""

from contextlib import contextmanager
from itertools import cycle

import pytest
from support import wait_for

from tempoact.bench.speed import fleet_speed


def starving(share):
    """A robot that starves on that share of any twenty ticks."""
    ticks = cycle(tick < 20 * share for tick in range(20))
    return lambda _: next(ticks)


@pytest.mark.parametrize(("fast", "is_met"), [(0.1, True), (0.15, False)])
def test_a_fleet_is_judged_beside_the_best_rep_server(monkeypatch, fast, is_met):
    @contextmanager
    def ours(setting, arms):
        yield [starving(fast if weight == 5 else 0.05) for _, weight in arms]

    @contextmanager
    def rep(setting, horizons, early):
        shares = {10: 0.6, 20: 0.2} if early == 0.25 else {10: 0.3, 20: 0.5}
        yield [starving(shares[horizon]) for horizon in horizons]

    monkeypatch.setattr(fleet_speed, "_tempoact_robots", ours)
    monkeypatch.setattr(fleet_speed, "_rep_robots", rep)
    monkeypatch.setattr(fleet_speed, "_ARMORY", fleet_speed._ARMORY._replace(rate=2000))
    row = fleet_speed.run_armory_fleet("one fast of weight 5", seconds=0.02)
    assert row.pop("target_met") is is_met
    assert row.pop("fleet") == "one fast of weight 5"
    assert row == pytest.approx(
        {
            "fast_starved": fast,
            "all_starved": (fast + 9 * 0.05) / 10,
            "rep_fast_starved": 0.6,
            "rep_all_starved": (0.6 + 9 * 0.2) / 10,
        }
    )


@pytest.mark.parametrize("server", ["tempoact", "REP"])
def test_each_real_server_feeds_a_robot_that_starved_at_first(server):
    setting, observation = fleet_speed._ARMORY, fleet_speed._OBSERVATION
    if server == "REP":
        fleet = fleet_speed._rep_robots(setting, [10], early=0)
    else:
        fleet = fleet_speed._tempoact_robots(setting, [(10, 1.0)])
    with fleet as [starves]:
        assert starves(observation)
        wait_for(lambda: not starves(observation))
