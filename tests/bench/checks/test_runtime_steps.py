"""The GPU check's steps that start a server, here on a CPU, where their timings are not judged."""

import json
import subprocess
import sys

import pytest

from tempoact.bench.checks.gpu import runtime_steps
from tempoact.errors import Error


@pytest.mark.timeout(900)  # many processes, each of which imports torch
def test_the_runtime_check_passes_on_a_cpu(tmp_path):
    check = [
        sys.executable,
        "-m",
        "tempoact.bench.checks.gpu.gpu_check",
        "--only=runtime",
        "--out=.",
    ]
    subprocess.run([*check, "--device=cpu", "--small", "--no-compile"], cwd=tmp_path, check=True)
    steps = json.loads((tmp_path / "runtime.json").read_text())["steps"]
    assert [each["passed"] for each in steps.values()] == [True] * 3
    assert steps["trace"]["expected_chunk_ms"] == 1000 * steps["profile"]["batch_s"][0]
    assert [move["path"] for move in steps["handoff"]["moves"]] == ["gloo", "gloo"]
    assert [kill["recoveries"] for kill in steps["handoff"]["kills"]] == [1]
    assert len(json.loads((tmp_path / "profile.json").read_text())["batch_s"]) == 3
    assert (tmp_path / "trace" / "report.html").is_file()
    assert not (tmp_path / "model.json").exists()


@pytest.mark.parametrize(
    ("change", "failures"),
    [
        ({}, 0),
        ({"stall_ratio": 0.02}, 1),
        ({"stall_ratio": None, "frames_made": 0}, 2),
        ({"admitted": 5}, 1),
        ({"graph_fallbacks": 1}, 1),
    ],
)
def test_a_trace_must_serve_everyone_smoothly_and_in_graphs(change, failures):
    summary = {"admitted": 6, "frames_made": 900, "graph_fallbacks": 0, "stall_ratio": 0.0}
    verdicts = runtime_steps.judge_trace(summary | change, players=6, is_timed=True)
    assert sum(map(bool, verdicts)) == failures


def test_workers_that_do_not_both_start_fail_the_handoff_and_say_why(monkeypatch):
    def start(config):
        raise Error("start_failed", "out of memory")

    monkeypatch.setattr(runtime_steps, "start", start)
    [found] = runtime_steps.handoff({})
    assert "two workers" in found["error"] and "out of memory" in found["error"]
