"""Checks and times the world models on a GPU: `make gpu-check`.

`--device cpu --small` runs the same steps on small models, which tests this script.
"""

import argparse
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch

from tempoact.bench.checks.gpu import runner
from tempoact.bench.checks.gpu.plan import (
    BUDGET_S,
    CONFIGS,
    TUNED,
    Group,
    LeftOut,
    Plan,
    with_measured_load,
)
from tempoact.bench.checks.gpu.runner import Findings, Step
from tempoact.bench.scripting import make_parser, write_json
from tempoact.bench.speed.kernel_speed import parse_options
from tempoact.errors import Error
from tempoact.kernels.wan.checkpoint import Checkpoint

_CPU_SLOWNESS = 20  # the limits are a GPU host's, and a CPU may be busy with other tests
_LEGEND = """\
`bN_ms` is one chunk for N sessions with full windows: `step` and `commit`, decoder included.
An `_error` is relative to the size of the right result."""


def _make_parser() -> argparse.ArgumentParser:
    parser = make_parser(__doc__, "out/gpu-check")
    add = parser.add_argument
    add("golden", nargs="*", type=_absolute, help="folders of golden data")
    add("--device", default="cuda", help="default: cuda")
    add("--config", default=TUNED, help=f"whose model to check; default: {TUNED}")
    add("--small", action="store_true", help="use very small models")
    add("--no-compile", dest="compile", action="store_false", help="skip torch.compile")
    add("--attention", default="auto", metavar="KERNEL", help="the first kernel to try")
    text = "a checkpoint to check, and any others that have files which it lacks"
    add("--weights", nargs="+", default=[], metavar="FOLDER_OR_NAME", help=text)
    add("--version", choices=CONFIGS, default="0", help="of that checkpoint")
    add("--picture", type=_absolute, metavar="FILE", help="the clip's first frame")
    text = "groups, steps or `all`; default: the group `model`, or with --weights, `weights`"
    add("--only", nargs="+", metavar="NAME", help=text)
    add("--seconds", type=float, help=f"for each group; on a GPU, {BUDGET_S:g} by default")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Return the exit status, which is 0 only if every chosen step ran to its end and passed."""
    parser = _make_parser()
    args = parser.parse_args(argv)
    try:
        plan = _make_plan(args)
        groups = plan.groups()
        chosen = _choose(groups, args.only or ["weights" if plan.weights else "model"])
    except Error as error:
        parser.error(error.message)
    budget_s = args.seconds or BUDGET_S * (_CPU_SLOWNESS if plan.device == "cpu" else 1)
    timed = [name for name, group in chosen.items() if _steps(group)]
    print(f"checking {', '.join(timed)}, in at most {len(timed) * budget_s:g} s", flush=True)
    about = _describe(plan)
    for name, group in chosen.items():  # so that no earlier run's report outlives a killed one
        _save(plan.out, name, about, group, {})
    passed = [_take(plan.out, name, about, group, budget_s) for name, group in chosen.items()]
    for name in chosen:
        print(f"\n{(plan.out / f'{name}.md').read_text('utf-8')}", end="")
    if others := [name for name in groups if name not in chosen and _steps(groups[name])]:
        print(f"\nThese groups were not chosen: {', '.join(others)}.")
    return int(not all(passed))


def _make_plan(args: argparse.Namespace) -> Plan:
    """Refuse bad arguments, and fetch the checkpoint, before the clock starts."""
    if args.device != "cpu" and not torch.cuda.is_available():
        raise Error("bad_config", "PyTorch sees no CUDA device")
    if args.picture and not (args.weights and Path(args.picture).is_file()):
        raise Error("bad_config", "--picture takes a file, and needs --weights")
    if args.seconds is not None and not args.seconds > 0:
        raise Error("bad_config", "--seconds must be more than 0")
    for folder in args.golden:
        if not Path(folder, "config.json").is_file():
            raise Error("bad_config", f"there is no golden data in {folder}")
    plan = Plan(**{field.name: getattr(args, field.name) for field in fields(Plan)})
    trained = plan.trained()
    options = parse_options(trained["options"], trained["model"])
    folders = Checkpoint(options, torch.device("cpu")).folders
    return replace(plan, out=plan.out.resolve(), weights=[str(x.resolve()) for x in folders])


def _choose(groups: Mapping[str, Group], names: Sequence[str]) -> dict[str, Group]:
    """Each name must stand for at least one step that can run."""
    entries = [(name, entry) for name, group in groups.items() for entry in group]
    chosen = set()
    for name in names:
        meant = [entry for group, entry in entries if name in ("all", group, entry.name)]
        if not meant:
            known = (f"{x} ({', '.join(each.name for each in groups[x])})" for x in groups)
            raise Error("bad_config", f"there is no step {name}; the groups are {', '.join(known)}")
        if isinstance(meant[0], LeftOut) and not _steps(meant):
            raise Error("bad_config", f"{name} cannot run here: {meant[0].why}")
        chosen |= {entry.name for entry in meant}
    kept = {name: [x for x in group if x.name in chosen] for name, group in groups.items()}
    return {name: group for name, group in kept.items() if group}


def _take(out: Path, name: str, about: Mapping[str, Any], group: Group, budget_s: float) -> bool:
    """Each step may use all of the budget that the steps after it do not need."""
    deadline, steps = time.monotonic() + budget_s, _steps(group)
    found: dict[str, Findings] = {}
    for index, step in enumerate(steps):
        print(f"{step.name} ...", flush=True)
        kept_s = budget_s * sum(later.limit_s for later in steps[index + 1 :]) / BUDGET_S
        allowed = step._replace(limit_s=max(0.0, deadline - time.monotonic() - kept_s))
        found[step.name] = runner.run(with_measured_load(allowed, found))
        print(step.name, *runner.describe(found[step.name]), sep=": ", flush=True)
        _save(out, name, about, group, found)
    return all(findings["passed"] for findings in found.values())


def _save(
    out: Path, name: str, about: Mapping[str, Any], group: Group, found: Mapping[str, Findings]
) -> None:
    steps = {step.name: found.get(step.name, {"passed": None}) for step in _steps(group)}
    left_out = {each.name: each.why for each in group if isinstance(each, LeftOut)}
    write_json(out / f"{name}.json", {**about, "steps": steps, "left_out": left_out})
    rows = [(step, *runner.describe(findings)) for step, findings in steps.items()]
    rows += [(step, "left out", why) for step, why in left_out.items()]
    lines = [f"# The group `{name}` on {about['device']}, torch {about['torch']}", ""]
    lines += ["| Step | Result | Findings |", "|---|---|---|"]
    lines += [f"| {' | '.join(row)} |" for row in rows]
    lines += ["", _LEGEND] if steps else []
    (out / f"{name}.md").write_text("\n".join(lines) + "\n", encoding="utf-8")


def _steps(group: Group) -> list[Step]:
    return [each for each in group if isinstance(each, Step)]


def _describe(plan: Plan) -> dict[str, Any]:
    device = plan.device if plan.device == "cpu" else torch.cuda.get_device_name(plan.device)
    about = {"config": plan.config, "options": plan.subject()["options"], "weights": plan.weights}
    return {"device": device, "torch": str(torch.__version__), **about}


def _absolute(path: str) -> str:
    return str(Path(path).resolve())


if __name__ == "__main__":
    sys.exit(main())
