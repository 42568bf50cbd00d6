"""The count's rules, on work whose cost is known. `make gpu-count` applies them at full size."""

import json
import subprocess
import sys

import pytest

from tempoact.bench.checks.gpu import gpu_count
from tempoact.bench.checks.gpu.fake_h100 import assemble

pytest.importorskip("triton")

PROGRAM = """
import json, torch
from tempoact.bench.checks.gpu.fake_h100 import fake_h100
from tempoact.bench.checks.gpu.gpu_count import Tally

def work(x, bias):
    return (x + bias).relu().T

eager, compiled, product = Tally(), Tally(), Tally()
with fake_h100(lambda kernel, nbytes: compiled.add("kernel", nbytes)), torch.inference_mode():
    x, bias = torch.empty(1000, 1000, device="cuda:0"), torch.empty(1000, device="cuda:0")
    with eager:
        work(x, bias)
    with compiled:
        torch.compile(work, fullgraph=True, options={"compile_threads": 1})(x, bias)
    with product:
        torch.nn.functional.linear(x, x)
tallies = eager, compiled, product
print(json.dumps([[y.total() for y in (x.launches, x.traffic_bytes, x.flop)] for x in tallies]))
"""


@pytest.mark.timeout(600)
def test_launches_bytes_and_arithmetic_are_those_worked_out_on_paper(tmp_path):
    output = subprocess.check_output([sys.executable, "-c", PROGRAM], cwd=tmp_path)
    assert json.loads(output) == [[2, 16_004_000, 0], [1, 8_004_000, 0], [1, 0, 2 * 10**9]]


def test_a_kernel_that_spills_is_seen_and_misses_the_target():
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
    report = {"launches": 3000, "elementwise_gb": 35, "fp8_share": 0.95}
    report["fast_paths"] = {"linear": "fp8", "elementwise": "compiled", "attention": "cudnn"}
    for spilt, missed in [(0, 0), (spill_bytes, 1)]:
        kernels = [{"builds": [{"spill_bytes": spilt}]}]
        assert len(gpu_count.shortfalls(report | {"triton": kernels}, "cudnn")) == missed
    assert "no fallback" in gpu_count.shortfalls(report | {"triton": kernels}, "flash2")
