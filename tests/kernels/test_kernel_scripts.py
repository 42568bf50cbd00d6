"""The benchmark and the GPU check run, here on a CPU. Their timings are not judged."""

import json

import pytest
import torch
from abot_support import TINY

from tempoact.bench import gpu_model_check, kernel_speed


def test_the_benchmark_writes_its_speedups(tmp_path, monkeypatch):
    monkeypatch.setattr(kernel_speed, "WIDE_OPTIONS", TINY)
    kernel_speed.main(["--rounds", "1", "--out", str(tmp_path / "out" / "kernels.json")])
    report = json.loads((tmp_path / "out" / "kernels.json").read_text())
    assert report["b1_speedup"] == pytest.approx(report["plain_ms"] / report["b1_ms"], 0.01)
    assert report["b8_speedup"] == pytest.approx(8 * report["plain_ms"] / report["b8_ms"], 0.01)
    ratios = report["plain_b8_ms"] / report["b8_ms"], report["wide_plain_ms"] / report["wide_b1_ms"]
    assert (report["b8_over_plain_b8"], report["wide_speedup"]) == pytest.approx(ratios, 0.01)


@pytest.fixture
def compiled_graphs(monkeypatch):
    """Has `torch.compile` trace as usual but generate no code, which would take a minute."""
    graphs, compile = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(
        torch, "compile", lambda f, **_: compile(f, fullgraph=True, backend=backend)
    )
    torch.compiler.reset()
    return graphs


def test_the_gpu_check_passes_on_a_cpu(shared, tmp_path, compiled_graphs):
    golden = shared / "abot-world" / "golden"
    assert gpu_model_check.main([str(golden), "--device=cpu", "--small", f"--out={tmp_path}"]) == 0
    steps = json.loads((tmp_path / "model.json").read_text())["steps"]
    assert steps["graph"]["b3_equals_eager"]
    assert (tmp_path / "model.md").read_text().count("| ok |") == len(steps) == 7
