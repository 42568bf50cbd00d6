"""Counts what one chunk of each full-size model asks of an H100. It needs no GPU."""

import math
import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from tempoact.bench.checks.gpu.fake_h100 import fake_h100
from tempoact.bench.checks.gpu.fake_triton import Build, Launch
from tempoact.bench.scripting import make_parser, print_table, write_json
from tempoact.bench.speed import kernel_speed
from tempoact.config import load_config
from tempoact.kernels.wan import checkpoint, paths


class Limits(NamedTuple):
    launches: int
    elementwise_gb: float


# By config, and the type of its linear maps.
LIMITS = {
    ("abot-h100", "bfloat16"): Limits(2400, 37),
    ("abot-h100-fp8", "fp8"): Limits(2680, 34.56),
    ("iris-h100", "bfloat16"): Limits(2400, 37),
    ("dreamx-h100", "bfloat16"): Limits(3450, 95),
    ("dreamx-h100", "fp8"): Limits(3900, 94),
}
LEAST_FP8_SHARE = 0.95
_TOTALS = ("launches", "elementwise_gb", "fp8_share", "tflop")

aten = torch.ops.aten
_LINEAR_MAPS = (aten.mm, aten.addmm, aten.bmm, aten._scaled_mm)
_NO_LAUNCH = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten._unsafe_view)
_GATHERS = (aten.index, aten.index_select)


class Tally(TorchDispatchMode):
    """Launches, arithmetic, and the bytes moved by all but products, attention and convolutions."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.launches: Counter[str] = Counter()
        self.traffic_bytes: Counter[str] = Counter()
        self.flop: Counter[Any] = Counter()
        self.builds: list[Build] = []

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def add(self, name: str, traffic_bytes: int = 0) -> None:
        self.launches[name] += 1
        self.traffic_bytes[name] += traffic_bytes

    def add_triton(self, launch: Launch) -> None:
        self.add(launch.build.name, launch.traffic_bytes)
        self.builds += [x for x in (launch.build, *launch.alternatives) if x not in self.builds]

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


def count(cases: Sequence[tuple[str, str]], attention: str) -> list[dict[str, Any]]:
    """Each case is a config and a dtype. They share a fake GPU, so that code is compiled once."""
    tallies: list[Tally] = []

    def blank(shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="cuda:0")

    # There are no values to draw, hash or compare. The start-up checks still make their calls.
    with (
        fake_h100(lambda launch: tallies[-1].add_triton(launch)),
        patch.object(checkpoint, "random_tensor", lambda _, shape, *__: blank(shape)),
        patch.object(checkpoint, "_digest", lambda _: b""),
        patch.object(paths._Trial, "_random", lambda trial, *shape: blank(shape, trial._dtype)),
        patch.object(paths, "_require_close", lambda *_: None),
    ):
        return [_count_case(*case, attention, tallies) for case in cases]


def _count_case(name: str, dtype: str, attention: str, tallies: list[Tally]) -> dict[str, Any]:
    """One session's `step` and `commit`, once its window is full and its anchors move."""
    config = load_config(name)
    options = config.model_options | {"weights": "random", "dtype": dtype, "attention": attention}
    tallies.append(loading := Tally())
    model = kernel_speed.build(options, slots=1, device="cuda:0", model=config.model)
    tallies.append(opening := Tally())
    first, later = Tally(), Tally()
    with torch.compiler.set_stance("fail_on_recompile"):
        states = [model.open(None, 0)]
        for tally in (first, later):
            tallies.append(tally)
            with tally:
                states = [state for state, _ in model.step(states, [{"keys": "W"}])]
                model.commit(states)
            states[0].end += model.options.settings.position_limit
    # An earlier case may have built it, but this one's worker would build it during traffic.
    late = {x.name for x in opening.builds + first.builds + later.builds if x not in loading.builds}
    return {
        "config": name,
        "dtype": dtype,
        **later.report(),
        "first_chunk": {key: first.report()[key] for key in _TOTALS},
        "fast_paths": dict(model.fast_paths),
        "triton": [{"name": build.name, **build.resources} for build in loading.builds],
        "built_in_traffic": sorted(late),
    }


def shortfalls(report: dict[str, Any], attention: str) -> list[str]:
    """Only the cases in `LIMITS` have targets."""
    dtype, builds = report["dtype"], report["triton"]
    if not (most := LIMITS.get((report["config"], dtype))):
        return []
    fast_paths = {"linear": dtype, "elementwise": "triton", "attention": attention}
    fp8_share = LEAST_FP8_SHARE if dtype == "fp8" else 0
    targets = {
        f"at most {most.launches} launches": report["launches"] <= most.launches,
        f"at most {most.elementwise_gb} GB": report["elementwise_gb"] <= most.elementwise_gb,
        f"an FP8 share of {fp8_share}": report["fp8_share"] >= fp8_share,
        "no fallback": report["fast_paths"] == fast_paths,
        "Triton kernels that do not spill": builds and not any(x["spill_bytes"] for x in builds),
        "no kernel built during traffic": not report["built_in_traffic"],
    }
    return [target for target, is_met in targets.items() if not is_met]


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser(__doc__, "out/gpu-count.json")
    parser.add_argument("--config", nargs="+", help="default: each H100 config, as CI counts them")
    parser.add_argument("--attention", default="cudnn", choices=("cudnn", "flash2", "gathered"))
    args = parser.parse_args(argv)
    cases = [(name, _dtype_of(name)) for name in args.config] if args.config else list(LIMITS)
    reports = count(cases, args.attention)
    for report in reports:
        report["missed"] = shortfalls(report, args.attention)
    write_json(args.out, {"torch": str(torch.__version__), "cases": reports})
    print(f"Counted, not timed: one chunk on an H100, with {args.attention} for attention")
    print_table([{key: str(x[key]) for key in ("config", "dtype", *_TOTALS)} for x in reports])
    for report in reports:
        for target in report["missed"]:
            print(f"MISSED by {report['config']} in {report['dtype']}: {target}")
    return int(any(report["missed"] for report in reports))


def _dtype_of(config: str) -> str:
    dtype: str = load_config(config).model_options.get("dtype", "auto")
    return "bfloat16" if dtype == "auto" else dtype


if __name__ == "__main__":
    sys.exit(main())
