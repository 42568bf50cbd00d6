"""Checks and times ABot-World on a GPU: `make gpu-check`.

python -P -m tempoact.bench.gpu_check [GOLDEN_FOLDER] [--weights FOLDER_OR_NAME] --out FOLDER

`--device cpu --small` runs the same steps on a small model, which tests this script.
"""

import argparse
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, Literal

import torch

from tempoact.bench.checks.gpu import runner
from tempoact.bench.checks.gpu.plan import CONFIGS, RUNTIME_STEPS, TUNED, Plan
from tempoact.bench.checks.gpu.runner import Findings
from tempoact.bench.scripting import make_parser, write_json
from tempoact.bench.speed.kernel_speed import parse_options
from tempoact.errors import Error
from tempoact.kernels.wan.checkpoint import Checkpoint

GPU_BUDGET_S = 460.0
_CPU_SLOWNESS = 20  # the limits are a GPU host's, and a CPU may be busy with other tests


def _make_parser() -> argparse.ArgumentParser:
    parser = make_parser(__doc__, "out/gpu-check")
    add = parser.add_argument
    add("golden", nargs="?", type=_absolute, help="a folder of golden data, used if it is there")
    add("--device", help="default: cuda")
    add("--small", action="store_true", help="use a very small model")
    add("--no-compile", dest="compile", action="store_false", help="skip torch.compile")
    add("--attention", default="auto", metavar="KERNEL", help="the first kernel to try")
    add("--weights", metavar="FOLDER_OR_NAME", help="also check this checkpoint, and make a clip")
    add("--version", choices=CONFIGS, default="0", help="of that checkpoint")
    add("--picture", type=_absolute, metavar="FILE", help="the clip's first frame")
    add("--only", nargs="+", metavar="STEP", help="take no other steps")
    add("--seconds", type=float, help=f"for all the steps; on a GPU, {GPU_BUDGET_S:g} by default")
    return parser


def main(argv: Sequence[str] | None = None, half: Literal["model", "runtime"] | None = None) -> int:
    """Take every step, or those of one half. Return the exit status: 1 if any failed."""

    def report_of(step: str) -> str:
        is_shared = (step, half) == ("tuned", "runtime")  # it sets the trace's load
        return "runtime" if step in RUNTIME_STEPS or is_shared else "model"

    parser = _make_parser()
    args = parser.parse_args(argv)
    args.device = args.device or ("cpu" if args.small and half == "runtime" else "cuda")
    try:
        plan = _make_plan(args)
    except Error as error:
        parser.error(error.message)
    names = [step.name for step in plan.steps({}) if half in (None, report_of(step.name))]
    if unknown := set(args.only or ()) - set(names):
        parser.error(f"there is no step {min(unknown)}; the steps are {', '.join(names)}")
    slowness = _CPU_SLOWNESS if plan.device == "cpu" else 1
    deadline = time.monotonic() + (args.seconds or slowness * GPU_BUDGET_S)
    about = _describe(plan)
    found: dict[str, Findings] = {}
    plan.out.mkdir(parents=True, exist_ok=True)
    for step in plan.steps(found):
        if step.name in (args.only or names):
            print(f"{step.name} ...", flush=True)
            allowed = step._replace(limit_s=slowness * step.limit_s)
            found[step.name] = runner.run(allowed, deadline - time.monotonic())
            print(step.name, *runner.describe(found[step.name]), sep=": ", flush=True)
            report = report_of(step.name)
            steps = {name: each for name, each in found.items() if report_of(name) == report}
            write_json(plan.out / f"{report}.json", {**about, "steps": steps})
            (plan.out / f"{report}.md").write_text(_markdown(about, steps), encoding="utf-8")
    print(f"\n{_markdown(about, found)}")
    return int(any(findings["passed"] is False for findings in found.values()))


def _make_plan(args: argparse.Namespace) -> Plan:
    """Refuse bad arguments, and fetch the checkpoint, before the clock starts."""
    if args.device != "cpu" and not torch.cuda.is_available():
        raise Error("bad_config", "PyTorch sees no CUDA device")
    if args.picture and not (args.weights and Path(args.picture).is_file()):
        raise Error("bad_config", "--picture takes a file, and needs --weights")
    plan = Plan(**{field.name: getattr(args, field.name) for field in fields(Plan)})
    options = parse_options(plan.options(CONFIGS[plan.version], plan.weights))
    folder = next(iter(Checkpoint(options, torch.device("cpu")).folders), None)
    return replace(plan, out=plan.out.resolve(), weights=str(folder.resolve()) if folder else None)


def _describe(plan: Plan) -> dict[str, Any]:
    device = plan.device if plan.device == "cpu" else torch.cuda.get_device_name(plan.device)
    about = {"config": TUNED, "options": plan.options(), "weights": plan.weights}
    return {"device": device, "torch": str(torch.__version__), **about}


def _markdown(about: Mapping[str, Any], found: Mapping[str, Findings]) -> str:
    lines = [
        f"# ABot-World on {about['device']}, torch {about['torch']}",
        "",
        "`bN_ms` is one chunk for N sessions with full windows: `step` and `commit`, decoder",
        "included, on random weights. An `_error` is relative to the size of the right result.",
        "",
        "| Step | Result | Findings |",
        "|---|---|---|",
    ]
    lines += [f"| {name} | {' | '.join(runner.describe(each))} |" for name, each in found.items()]
    return "\n".join(lines) + "\n"


def _absolute(path: str) -> str:
    return str(Path(path).resolve())


if __name__ == "__main__":
    sys.exit(main())
