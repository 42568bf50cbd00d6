"""The vector benchmark counts right. Its timings are not judged."""

import json
from itertools import count

import pytest

from tempoact.bench.speed import vector_speed


def test_a_tally_counts_rows_over_the_cpu_time_of_its_turns_alone():
    steps, clock = [], count(0, 2)
    tally = vector_speed._Tally(lambda: steps.append(None), clock.__next__)
    steps.clear()
    for _ in range(2):
        tally.take_turn(0.001)
    assert tally.per_cpu_s == 256 * len(steps) / 4


def test_the_verdict_follows_the_share(monkeypatch, tmp_path):
    monkeypatch.setattr(vector_speed, "_WARMING_STEPS", 1)
    monkeypatch.setattr(vector_speed, "keep_freed_memory", lambda: None)  # it would outlast this
    small = "--widths 64 --isolation thread --batches 256 --seconds 0.1"
    code = vector_speed.main([*small.split(), "--out", str(tmp_path)])
    report = json.loads((tmp_path / "vectors.json").read_text("utf-8"))
    [row] = report["transformer"]
    assert row["share"] == pytest.approx(row["vector_per_cpu_s"] / row["direct_per_cpu_s"])
    assert code == (row["share"] < 0.8)
