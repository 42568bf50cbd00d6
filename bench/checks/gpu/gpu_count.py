"""Counts what one chunk of the full-size model asks of an H100. It needs no GPU.

python -P -m tempoact.bench.gpu_count [--config NAME] [--out out/gpu-count.json]
"""

import math
import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from tempoact.bench.checks.gpu.fake_h100 import TritonKernel, fake_h100
from tempoact.bench.scripting import make_parser, write_json
from tempoact.bench.speed import kernel_speed
from tempoact.kernels.wan import checkpoint, paths

TUNED_CONFIG = "abot-h100-fp8"  # the only one with targets
MOST_LAUNCHES = 3000
MOST_ELEMENTWISE_GB = 35
LEAST_FP8_SHARE = 0.95
_FAST_PATHS = {"linear": "fp8", "elementwise": "compiled"}

aten = torch.ops.aten
_LINEAR_MAPS = (aten.mm, aten.addmm, aten.bmm, aten._scaled_mm)
_NO_LAUNCH = (aten.empty, aten.empty_like, aten.empty_strided, aten._unsafe_view)
_GATHERS = (aten.index, aten.index_select)


class Tally(TorchDispatchMode):
    """Launches, arithmetic, and the bytes moved by all but products, attention and convolutions."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.launches: Counter[str] = Counter()
        self.traffic_bytes: Counter[str] = Counter()
        self.flop: Counter[Any] = Counter()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def add(self, name: str, traffic_bytes: int = 0) -> None:
        self.launches[name] += 1
        self.traffic_bytes[name] += traffic_bytes

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, operator = kwargs or {}, func.overloadpacket
        # A CUDA build has one kernel for an RMS norm, which this build would take apart.
        if func.namespace == "aten" and operator not in (*flop_registry, aten.rms_norm):
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        result = func(*args, **kwargs)
        written = [x for x in tree_leaves(result) if isinstance(x, Tensor) and x.is_cuda]
        if not written or func.is_view or operator in _NO_LAUNCH:
            return result
        if operator in flop_registry:
            self.add(operator.__name__)
            self.flop[operator] += flop_registry[operator](*args, **kwargs, out_val=result)
            if operator is aten.convolution and args[2] is not None:
                self.add("bias of a convolution", 2 * result.nbytes)  # cuDNN's is a second kernel
        else:
            self.add(operator.__name__, _traffic_bytes(operator, args, written))
        return result

    def report(self) -> dict[str, Any]:
        linear_flop = sum(self.flop[operator] for operator in _LINEAR_MAPS)
        return {
            "launches": self.launches.total(),
            "elementwise_gb": round(self.traffic_bytes.total() / 1e9, 2),
            "fp8_share": round(self.flop[aten._scaled_mm] / linear_flop, 4),
            "tflop": round(self.flop.total() / 1e12, 2),
            "by_kernel": {
                name: {"launches": self.launches[name], "gb": round(nbytes / 1e9, 3)}
                for name, nbytes in self.traffic_bytes.most_common()
            },
        }


def _traffic_bytes(operator: Any, args: tuple[Any, ...], written: list[Tensor]) -> int:
    if operator in _GATHERS:
        return 2 * written[0].nbytes
    if operator is aten.index_copy_:
        return 2 * int(args[3].nbytes)
    read = [x for x in tree_leaves(args[operator is aten.copy_ :]) if isinstance(x, Tensor)]
    return sum(map(_distinct_bytes, read + written))


def _distinct_bytes(x: Tensor) -> int:
    """A broadcast axis is read once."""
    return x.itemsize * math.prod(n for n, step in zip(x.shape, x.stride(), strict=True) if step)


def count(options: dict[str, Any]) -> dict[str, Any]:
    """One session's `step` and `commit`, once its window is full and its anchors move."""
    tallies = [Tally()]

    def launched(kernel: TritonKernel, traffic_bytes: int) -> None:
        tallies[-1].add(kernel.name, traffic_bytes)

    def blank(shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="cuda:0")

    # There are no values to draw, hash or compare. The start-up checks still make their calls.
    with (
        fake_h100(launched) as kernels,
        patch.object(checkpoint, "random_tensor", lambda _, shape, *__: blank(shape)),
        patch.object(checkpoint, "_digest", lambda _: b""),
        patch.object(paths._Trial, "_random", lambda trial, *shape: blank(shape, trial._dtype)),
        patch.object(paths, "_require_close", lambda *_: None),
    ):
        model = kernel_speed.build(options | {"weights": "random"}, slots=1, device="cuda:0")
        states = [model.open(None, 0)]
        with torch.compiler.set_stance("fail_on_recompile"):
            for _ in range(2):  # a first chunk, and then the one that counts
                with tallies[-1]:
                    states = [state for state, _ in model.step(states, [{"keys": "W"}])]
                    model.commit(states)
                states[0].end += model.options.settings.position_limit
                tallies.append(Tally())
    first, later = (tally.report() for tally in tallies[:2])
    return {
        **later,
        "first_chunk": {key: value for key, value in first.items() if key != "by_kernel"},
        "fast_paths": dict(model.fast_paths),
        "triton": [{"name": x.name, "builds": x.builds} for x in kernels],
    }


def shortfalls(report: dict[str, Any], attention: str) -> list[str]:
    builds = [build for kernel in report["triton"] for build in kernel["builds"]]
    targets = {
        f"at most {MOST_LAUNCHES} launches": report["launches"] <= MOST_LAUNCHES,
        f"at most {MOST_ELEMENTWISE_GB} GB": report["elementwise_gb"] <= MOST_ELEMENTWISE_GB,
        f"an FP8 share of {LEAST_FP8_SHARE}": report["fp8_share"] >= LEAST_FP8_SHARE,
        "no fallback": report["fast_paths"] == _FAST_PATHS | {"attention": attention},
        "Triton kernels that do not spill": builds and not any(x["spill_bytes"] for x in builds),
    }
    return [target for target, is_met in targets.items() if not is_met]


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser(__doc__, "out/gpu-count.json")
    parser.add_argument("--config", default=TUNED_CONFIG, help="a built-in config")
    parser.add_argument("--attention", default="cudnn", choices=("cudnn", "flash2", "gathered"))
    args = parser.parse_args(argv)
    report = count(kernel_speed.config_options(args.config) | {"attention": args.attention})
    missed = shortfalls(report, args.attention) if args.config == TUNED_CONFIG else []
    report |= {"config": args.config, "torch": str(torch.__version__), "missed": missed}
    write_json(args.out, report)
    print(f"Counted, not timed: one chunk of {args.config}, by {report['fast_paths']}")
    for key in ("launches", "elementwise_gb", "fp8_share", "tflop"):
        print(f"  {key:16}{report[key]}")
    for target in missed:
        print(f"MISSED: {target}")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
