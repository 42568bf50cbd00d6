"""The count's rules, on work whose cost is known. `make gpu-count` applies them at full size."""

import json
import os
import subprocess
import sys

import pytest

from tempoact.bench.checks.gpu import gpu_count
from tempoact.bench.checks.gpu.assembly import assemble

PROGRAM = """
import json, torch
from tempoact.bench.checks.gpu.fake_h100 import fake_h100
from tempoact.bench.checks.gpu.gpu_count import Tally
from tempoact.kernels.wan.one_pass import OnePass

def work(x, bias):
    return (x + bias).relu().T

launches = []
tallies = eager, compiled, product, ours = [Tally() for _ in range(4)]
with fake_h100(launches.append), torch.inference_mode():
    x, bias = torch.empty(1000, 1000, device="cuda:0"), torch.empty(1000, device="cuda:0")
    with eager:
        work(x, bias)
    with compiled:
        torch.compile(work, fullgraph=True, options={"compile_threads": 1})(x, bias)
    with product:
        torch.nn.functional.linear(x, x)
    with ours:
        OnePass(1e-6, fp8=True).add_norm(x, x.new_empty(1000, 1000), (bias, bias, bias))
for tally, launch in zip((compiled, ours), launches, strict=True):
    tally.add_triton(launch)
print(json.dumps([[y.total() for y in (x.launches, x.traffic_bytes, x.flop)] for x in tallies]))
"""


@pytest.mark.timeout(600)
def test_launches_bytes_and_arithmetic_are_those_worked_out_on_paper(tmp_path):
    env = os.environ | {"TRITON_CACHE_DIR": str(tmp_path)}
    output = subprocess.check_output([sys.executable, "-c", PROGRAM], cwd=tmp_path, env=env)
    # The norm reads two matrices and three vectors. It writes one matrix, its FP8 form and scales.
    norm_bytes = 8_012_000 + 5_004_000
    expected = [[2, 16_004_000, 0], [1, 8_004_000, 0], [1, 0, 2 * 10**9], [1, norm_bytes, 0]]
    assert json.loads(output) == expected


def test_a_kernel_that_spills_is_seen():
    live = range(64)
    ptx = "\n".join(
        [
            ".version 8.0\n.target sm_90a\n.address_size 64",
            ".visible .entry crowded(.param .u64 data) .maxnreg 24 {",
            ".reg .u64 %address; .reg .f32 %value<64>;",
            "ld.param.u64 %address, [data];",
            *(f"ld.volatile.global.f32 %value{i}, [%address+{4 * i}];" for i in live),
            *(f"st.volatile.global.f32 [%address+{4 * i}], %value{63 - i};" for i in live),
            "ret; }",
        ]
    )
    registers, spill_bytes = assemble(ptx)
    assert registers <= 24 and spill_bytes > 0


def report_at_the_limits(config, dtype):
    return gpu_count.LIMITS[config, dtype]._asdict() | {
        "config": config,
        "dtype": dtype,
        "fp8_share": 0.95 if dtype == "fp8" else 0,
        "tflop": 67,
        "fast_paths": {"linear": dtype, "elementwise": "triton", "attention": "cudnn"},
        "triton": [{"spill_bytes": 0}],
        "built_in_traffic": [],
    }


FALLEN_BACK = {"linear": "fp8", "elementwise": "compiled", "attention": "cudnn"}
MISSES = [
    ({}, None),
    ({"launches": 2681}, "at most 2680 launches"),
    ({"elementwise_gb": 34.57}, "at most 34.56 GB"),
    ({"fp8_share": 0.94}, "an FP8 share of 0.95"),
    ({"fast_paths": FALLEN_BACK}, "no fallback"),
    ({"triton": [{"spill_bytes": 0}, {"spill_bytes": 4}]}, "Triton kernels that do not spill"),
    ({"triton": []}, "Triton kernels that do not spill"),
    ({"built_in_traffic": ["quantise"]}, "no kernel built during traffic"),
]


@pytest.mark.parametrize(("change", "target"), MISSES)
def test_one_miss_in_one_case_fails_the_command(monkeypatch, tmp_path, capsys, change, target):
    def count(cases, attention):
        reports = {case: report_at_the_limits(*case) for case in cases}
        reports["abot-h100-fp8", "fp8"] |= change
        return list(reports.values())

    monkeypatch.setattr(gpu_count, "count", count)
    assert gpu_count.main(["--out", str(tmp_path / "count.json")]) == (1 if target else 0)
    missed = [line for line in capsys.readouterr().out.splitlines() if "MISSED" in line]
    assert missed == ([f"MISSED by abot-h100-fp8 in fp8: {target}"] if target else [])
