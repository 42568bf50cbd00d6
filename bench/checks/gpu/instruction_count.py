"""Counts the instructions of the one-pass kernels and of the compiler's, built for an H100."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tempoact.bench.checks.gpu.fake_h100 import fake_h100
from tempoact.bench.checks.gpu.fake_triton import Launch
from tempoact.bench.scripting import make_parser, print_table, write_json
from tempoact.kernels.wan.dims import Dims
from tempoact.kernels.wan.fused import Fused
from tempoact.kernels.wan.layers import RmsNorm
from tempoact.kernels.wan.one_pass import OnePass

# An H100 SXM has 132 multiprocessors, whose four schedulers each issue an instruction in a cycle.
_INSTRUCTIONS_PER_US = 132 * 4 * 1755
_BYTES_PER_US = 3.35e6


def _jobs(way: type[Fused], rows: int) -> dict[str, Callable[[], object]]:
    def blank(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="cuda:0")

    dims = Dims()
    fp8, bfloat16 = way(dims.eps, fp8=True), way(dims.eps, fp8=False)
    x, update, modulation = blank(rows, dims.dim), blank(rows, dims.dim), blank(3, dims.dim)
    norm, qk_norm = RmsNorm(blank(dims.dim), dims.eps), RmsNorm(blank(2, dims.dim), dims.eps)
    place = blank(rows, dims.head_dim, dtype=torch.float32), blank(rows, dtype=torch.int64)
    cache = [blank(7 * rows, dims.num_heads, dims.head_dim) for _ in range(2)]
    return {
        "GELU to FP8": lambda: fp8.gelu_quantise(blank(rows, dims.ffn_dim)),
        "layer norm to FP8": lambda: fp8.add_norm(x, update, modulation.unbind()),
        "layer norm to bfloat16": lambda: bfloat16.add_norm(x, update, modulation.unbind()),
        "quantising": lambda: fp8.quantise(x),
        "RMS norm": lambda: fp8.rms_norm(x, norm),
        "cache write": lambda: fp8.store(blank(rows, 3 * dims.dim), qk_norm, *place, *cache),
    }


def count(rows: int) -> list[dict[str, Any]]:
    """The times are lower bounds, at the peak rates of issue and of memory."""
    launches: list[Launch] = []
    with fake_h100(launches.append), torch.inference_mode():
        jobs = _jobs(Fused, rows), _jobs(OnePass, rows)
        for name in jobs[0]:
            for each in jobs:
                each[name]()
    report = []
    for name, compiled, ours in zip(jobs[0], launches[::2], launches[1::2], strict=True):
        line: dict[str, Any] = {"work": name}
        for way, launch in {"compiled": compiled, "triton": ours}.items():
            if way == "triton" and ours.build is compiled.build:
                line |= {"triton_millions": None, "triton_us": None}
                continue
            instructions = launch.instructions()
            line[f"{way}_millions"] = round(instructions / 1e6, 2)
            line[f"{way}_us"] = round(instructions / _INSTRUCTIONS_PER_US, 1)
        report.append(line | {"memory_us": round(ours.traffic_bytes / _BYTES_PER_US, 1)})
    return report


def main(argv: Sequence[str] | None = None) -> None:
    parser = make_parser(__doc__, "out/instruction-count.json")
    parser.add_argument("--rows", type=int, default=1170, help="default: 1170, a chunk of 480×832")
    args = parser.parse_args(argv)
    report = count(args.rows)
    write_json(args.out, {"rows": args.rows, "torch": str(torch.__version__), "kernels": report})
    print(f"Counted, not timed: the instructions of one launch over {args.rows} rows")
    print_table(report)


if __name__ == "__main__":
    main()
