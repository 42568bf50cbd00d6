import json
import sys

import pytest

from tempoact.bench.speed import recovery_speed
from tempoact.bench.speed.viewer import find_freezes

RATE = 10


def frames(start, end):
    return [tick / RATE for tick in range(start * RATE, end * RATE)]


@pytest.mark.parametrize(
    ("shown_at", "total_s", "longest_s"),
    [
        (frames(0, 20), 0, 0),
        (frames(0, 3) + frames(4, 6) + frames(8, 20), 3, 2),
        (frames(0, 7), 3, 3),  # it never ends
        (frames(0, 1) + frames(4, 20), 2, 3),  # it began before
        ([], 8, 8),
        ([at + 0.01 * (n % 2) for n, at in enumerate(frames(0, 20))], 0.01, 0.01),  # jitter
    ],
)
def test_freezes_are_the_time_with_no_frame_showing(shown_at, total_s, longest_s):
    assert find_freezes(shown_at, RATE, 2, 10) == pytest.approx((total_s, longest_s), abs=1e-9)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the hub's memory in /proc")
def test_the_stand_in_runs_small(tmp_path):
    small = "--stand-in-megabytes 20 --speedup 10 --seconds 1 --kills 1 --parts snapshots records"
    recovery_speed.main(["--out", str(tmp_path), *small.split()])
    report = json.loads((tmp_path / "recovery.json").read_text())
    assert report["snapshots"]["hub_peak_bytes"] > 10**7
    assert [len(row["streaming_again_s"]) for row in report["rebuilds"]] == [2]


MET = {"streaming_again_s": [0.2, 1.5], "bystander_freeze_s": 0.25, "hub_peak_bytes": 499e6}


@pytest.mark.parametrize(
    ("change", "missed"),
    [
        ({}, []),
        ({"streaming_again_s": [0.2, 1.51]}, ["rebuilt within 1.5 s"]),
        ({"bystander_freeze_s": 0.26}, ["no other freezes for over 0.25 s"]),
        ({"hub_peak_bytes": 500e6}, ["the hub stays under 500 MB"]),
        ({"frozen_share": 0.006}, ["frozen for at most 0.5%"]),
        ({"streams_with_snapshots": 1}, ["all streams have snapshots"]),
    ],
)
def test_a_missed_target_is_named_and_fails_the_run(tmp_path, monkeypatch, change, missed):
    snapshots = {"frozen_share": 0.005, "streams_with_snapshots": recovery_speed.STREAMS}
    monkeypatch.setattr(recovery_speed, "measure_snapshots", lambda **_: snapshots | change)
    rebuilds = [MET, {key: change.get(key, value) for key, value in MET.items()}]
    monkeypatch.setattr(recovery_speed, "measure_rebuilds", lambda **_: rebuilds)
    status = recovery_speed.main(["--out", str(tmp_path), "--parts", "snapshots", "records"])
    targets = json.loads((tmp_path / "recovery.json").read_text())["targets"]
    assert [name for name, is_met in targets.items() if not is_met] == missed
    assert status == len(missed)


def test_sigterms_run_small(tmp_path):
    small = "--stand-in-megabytes 20 --speedup 10 --sigterms 1 --parts records-sigterm"
    recovery_speed.main(["--out", str(tmp_path), *small.split()])
    [row] = json.loads((tmp_path / "recovery.json").read_text())["records_sigterms"]
    assert (row["path"], row["exit_status"], row["recoveries"]) == (["records"], 0, 0)


def test_a_size_that_the_host_cannot_hold_is_not_tried(tmp_path, capsys):
    huge = "--stand-in-megabytes 1000000000 --parts snapshots records"
    assert recovery_speed.main(["--out", str(tmp_path), *huge.split()]) == 1
    assert capsys.readouterr().err.count("lower --stand-in-megabytes") == 2
