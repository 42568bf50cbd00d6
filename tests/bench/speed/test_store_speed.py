import json
import sys

import pytest
from support import require

from tempoact.bench.postgres import find_programs
from tempoact.bench.speed.store import __main__ as store_speed

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads CPU times in /proc")


def run(folder, options):
    store_speed.main(["--out", str(folder), *options.split()])
    return json.loads((folder / "store.json").read_text())


@pytest.mark.timeout(300)
def test_each_part_runs_small(tmp_path):
    require(find_programs(), "PostgreSQL: apt-get install postgresql")
    sizes = "--turns 1 --streams 2 --seconds 1 --parked 150 --worlds 1 --kills 1"
    report = run(tmp_path, f"--stores sqlite {sizes} --stand-in-megabytes 20 --speedup 10")
    assert [row["sessions"] for row in report["calls"] if row["named_per_s"]] == [1, 64]
    assert len(report["streams"][0]["stored_mb"]) == 3
    assert [row["parked"] for row in report["parked"]] == [100, 150]
    assert [len(row["playing_again_s"]) for row in report["failovers"]] == [3, 3]


UNCHANGED = {"unnamed_ms": 1, "unnamed_per_s": 100, "hub_mb": 100, "hub_start_s": 1}
MET = UNCHANGED | {"named_ms": 2, "named_per_s": 70, "named_stalled": 0, "last_growth": 0.05}
MET |= {"worst_s": 0.3, "playing_again_s": [1, 3], "worker_killed": False}


@pytest.mark.parametrize(
    ("change", "missed"),
    [
        ({}, []),
        ({"named_ms": 2.1}, ["a name adds at most 1 ms (sqlite)"]),
        ({"named_per_s": 69}, ["64 sessions keep 70% (sqlite)"]),
        ({"named_stalled": 1}, ["none of 100 streams stalls (sqlite)"]),
        ({"last_growth": 0.06}, ["the store's size stays flat (sqlite)"]),
        ({"worst_s": 0.31}, ["a first frame within 0.3 s (sqlite)"]),
        ({"hub_mb": 106}, ["the hub's memory does not grow (sqlite)"]),
        ({"hub_start_s": 1.3}, ["the hub's start-up time does not grow (sqlite)"]),
        ({"playing_again_s": [1, 3.1]}, ["playing at the other hub within 3 s"]),
    ],
)
def test_a_missed_target_is_named(tmp_path, monkeypatch, change, missed):
    row = MET | change
    figures = {"calls": [row, row], "streams": row, "parked": [MET, row], "failovers": [MET, row]}
    for part, rows in figures.items():
        monkeypatch.setattr(store_speed, f"measure_{part}", lambda *_, rows=rows: rows)
    targets = run(tmp_path, "--stores sqlite")["targets"]
    assert [name for name, is_met in targets.items() if not is_met] == missed
