"""Fleets of robots in virtual time, on Armory's batch times."""

from statistics import fmean

import pytest

from tempoact.bench.run import profile_of
from tempoact.cli import main
from tempoact.config import load_config
from tempoact.sim.fleet import Robots, simulate_fleet

CONFIG = load_config("l40s-published")


def starved(*fleet, seed=0):
    return simulate_fleet(CONFIG, profile_of(CONFIG), fleet, 12, seed)


def arms(count, **options):
    return Robots(count=count, when_starved="wait", **options)


def test_ten_fast_arms_share_the_shortage_evenly():
    [fast] = starved(arms(10, horizon=10))
    assert 0.3 < fmean(fast) <= 0.36
    assert max(fast) - min(fast) < 0.1


def test_a_slow_robots_first_ticks_do_not_count():
    assert starved(Robots(count=2, rate=0.25)) == [[0, 0]]


def test_a_weight_feeds_the_one_fast_arm():
    [[light], _] = starved(arms(1, horizon=10), arms(9))
    [[heavy], slow] = starved(arms(1, horizon=10, weight=5), arms(9))
    assert heavy <= 0.13 < light
    assert fmean([heavy, *slow]) <= 0.12


def test_a_seed_repeats_a_run():
    assert starved(arms(5, horizon=10)) == starved(arms(5, horizon=10))


def plan(tmp_path, text, *options, encoding="utf-8"):
    (path := tmp_path / "fleet.toml").write_text(text, encoding)
    return main(["plan", str(path), "--config", "l40s-published", "--until", "4", *options])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_plan_finds_the_fewest_workers(tmp_path, capsys, encoding):
    assert not plan(tmp_path, "[[robots]]\r\ncount = 12\r\n", encoding=encoding)
    assert "Fewest workers: 2," in capsys.readouterr().out


def test_plan_finds_the_most_robots(tmp_path, capsys):
    assert not plan(tmp_path, "[[robots]]\nhorizon = 10\n")
    *tried, answer = capsys.readouterr().out.splitlines()
    shares = {int(x.split()[3][:-1]): float(x.split()[6][:-1]) for x in tried}
    most = int(answer.split(": ")[1].partition(",")[0])
    assert shares[most] <= 1 < shares[most + 1]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "one or more [[robots]]"),
        ("[[robot]]\ncount = 1", "robot"),
        ("[[robots]]\ncount = 0", "count"),
        ("[[robots]]\ncount = 1\nhorizont = 3", "horizont"),
        ("[[robots]]\n[[robots]]", "only one"),
        ("[[robots]]\ncount = 1\nhorizon = 21", "a chunk has 20 rows"),
        ("[[robots]]\ncount = 1\nweight = 1000", "weight"),
        ("[[robots]]\ncount = 65", "max_sessions is 64"),
    ],
)
def test_a_bad_fleet_is_named(tmp_path, capsys, text, cause):
    assert plan(tmp_path, text) == 1
    assert cause in capsys.readouterr().err
