"""The kernel benchmark runs. Its timings are not judged."""

import json
from types import SimpleNamespace

from abot_support import TINY

from tempoact.bench.speed import kernel_speed


def test_speedups_compare_the_time_for_one_chunk(tmp_path, monkeypatch):
    """The real workloads run, but each moves a clock by a known time."""
    clock = SimpleNamespace(now_s=0.0)

    def costing(make, fixed_s, each_s):
        def make_timed(model, batch=1):
            run = make(model, batch)

            def timed():
                run()
                clock.now_s += fixed_s + batch * each_s

            return timed

        monkeypatch.setattr(kernel_speed, make.__name__, make_timed)

    costing(kernel_speed.plain_dit, 0.04, 0.02)
    costing(kernel_speed.serving_dit, 0.01, 0.005)
    monkeypatch.setattr(kernel_speed, "time", SimpleNamespace(perf_counter=lambda: clock.now_s))
    monkeypatch.setattr(kernel_speed, "WIDE_OPTIONS", TINY)
    kernel_speed.main(["--rounds", "2", "--out", str(tmp_path / "out")])
    report = json.loads((tmp_path / "out" / "kernels.json").read_text())
    times_ms = {"plain_ms": 60, "plain_b8_ms": 200, "b1_ms": 15, "b8_ms": 50}
    speedups = {"b1_speedup": 4, "b8_speedup": 9.6, "b8_over_plain_b8": 4, "wide_speedup": 4}
    assert {key: report[key] for key in times_ms | speedups} == times_ms | speedups
