"""The kernel benchmark runs. Its timings are not judged."""

import json

import pytest
from abot_support import TINY

from tempoact.bench.speed import kernel_speed


def test_the_benchmark_writes_its_speedups(tmp_path, monkeypatch):
    monkeypatch.setattr(kernel_speed, "WIDE_OPTIONS", TINY)
    kernel_speed.main(["--rounds", "1", "--out", str(tmp_path / "out" / "kernels.json")])
    report = json.loads((tmp_path / "out" / "kernels.json").read_text())
    assert report["b1_speedup"] == pytest.approx(report["plain_ms"] / report["b1_ms"], 0.01)
    assert report["b8_speedup"] == pytest.approx(8 * report["plain_ms"] / report["b8_ms"], 0.01)
    ratios = report["plain_b8_ms"] / report["b8_ms"], report["wide_plain_ms"] / report["wide_b1_ms"]
    assert (report["b8_over_plain_b8"], report["wide_speedup"]) == pytest.approx(ratios, 0.01)
