"""The one-pass kernels: their values in Triton's interpreter, and what it builds for each GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton

from tempoact.bench.checks.gpu.fake_triton import Driver
from tempoact.kernels.wan.fp8 import Unscaled
from tempoact.kernels.wan.layers import RmsNorm
from tempoact.kernels.wan.one_pass import OnePass

pytestmark = pytest.mark.timeout(600)

DIM, FFN_DIM = 3072, 14336
TESTS = Path(__file__).parents[2]


@pytest.fixture
def launches_on(monkeypatch, tmp_path):
    """Kernels are built for the GPU of a capability, and their launches are listed."""

    def choose(capability):
        target, launches = triton.backends.compiler.GPUTarget("cuda", capability, 32), []
        monkeypatch.setattr(triton.runtime.driver, "_active", Driver(target, launches.append))
        return launches

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    return choose


def blank(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def add_norm(is_fp8, rows=2):
    OnePass(1e-6, is_fp8).add_norm(blank(rows, DIM), blank(rows, DIM), blank(3, DIM).unbind())


def test_the_values_in_the_interpreter(tmp_path):
    cases = Path(__file__).with_name("one_pass_values.py")
    command = [sys.executable, "-P", "-m", "pytest", "-q", "-p", "no:cacheprovider", cases]
    run = subprocess.run(
        [*command, f"--basetemp={tmp_path / 'cases'}"],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0 and "skipped" not in run.stdout, run.stdout + run.stderr


@pytest.mark.parametrize("capability", [80, 89, 90, 120])
def test_each_gpu_holds_a_row_in_registers_and_reads_it_once(launches_on, capability):
    launches, has_fp8 = launches_on(capability), capability >= 89
    add_norm(is_fp8=False)
    if has_fp8:
        add_norm(is_fp8=True)
        OnePass(1e-6, True).quantise(blank(2, DIM))
        OnePass(1e-6, True).gelu_quantise(blank(2, FFN_DIM))
    read = [5 * DIM, 5 * DIM, DIM, FFN_DIM] if has_fp8 else [5 * DIM]
    for (build, *_), elements in zip(launches, read, strict=True):
        assert build.resources["spill_bytes"] == 0
        code = build.stages["ptx"]
        # Every load takes 16 bytes, which are 8 elements.
        assert code.count("ld.global") == code.count("ld.global.v4.b32")
        assert code.count("ld.global") * 8 * 32 * build.warps == elements


@pytest.mark.parametrize("capability", [89, 120])  # `make gpu-count` builds them for 90
def test_each_gpu_scales_a_product_and_writes_its_keys_without_spills(launches_on, capability):
    def unscaled(width):
        return Unscaled(blank(2, width), torch.empty(2, 1), torch.empty(width, 1), blank(width))

    launches, way = launches_on(capability), OnePass(1e-6, fp8=True)
    place, cache = (torch.empty(2, 128), torch.arange(2)), blank(4, DIM // 128, 128)
    way.gelu_quantise(unscaled(FFN_DIM))
    way.store(unscaled(3 * DIM), RmsNorm(blank(2, DIM), 1e-6), *place, cache, cache)
    assert [build.resources["spill_bytes"] for build, *_ in launches] == [0, 0]


@pytest.mark.parametrize("width", [36, DIM])
def test_one_build_serves_any_rows_modulation_and_layout(launches_on, width):
    launches, way = launches_on(90), OnePass(1e-6, fp8=True)
    for rows in (1, 16, 17):
        layouts = (
            blank(rows, width),
            blank(rows * width + 1)[1:].view(rows, width),
            blank(rows, 2, width)[:, 1],
        )
        for x in layouts:
            way.add_norm(x, x, (x, x, x))
            way.add_norm(x, x, blank(3, width).unbind())
            way.quantise(x)
            way.gelu_quantise(x)
    assert [each.programs for each in launches] == [1] * 12 + [16] * 12 + [17] * 12
    assert len({each.build for each in launches}) == 3


def test_no_offset_is_multiplied_in_32_bits(launches_on):
    launches = launches_on(90)
    add_norm(is_fp8=True)
    lines = launches[0].build.stages["ttir"].splitlines()
    products = [line for line in lines if "arith.muli" in line]
    assert products and all(": i64" in line for line in products)


def test_without_triton_a_gpu_would_fall_back_and_say_why():
    program = """
import sys
sys.modules["triton"] = None
import torch
from abot_support import build
from tempoact.kernels.wan import fused, paths
ways = paths._fused_ways
assert list(ways(torch.device("cpu"))) == ["compiled"]
paths._fused_ways = lambda _: ways(torch.device("cuda"))
fused._compiled = lambda function: function
print(build(compile=True).fast_paths["elementwise"])
"""
    run = subprocess.run([sys.executable, "-c", program], cwd=TESTS, capture_output=True, text=True)
    assert run.stdout == "compiled\n", run.stderr
    assert "triton is not used for elementwise work: ModuleNotFoundError" in run.stderr
