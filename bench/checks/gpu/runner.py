"""Runs the steps of a check, each in a process of its own and within a time limit.

A device's fault spoils its whole process, and a stuck kernel cannot be interrupted. A step is a
generator of findings. Each is saved as it comes, so a step that dies keeps what it had found.
"""

import json
import resource
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from pkgutil import resolve_name
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from tempoact.bench.scripting import name_of

# Figures by name. The name "error" is a verdict, which fails the step.
Findings = dict[str, Any]


class Step(NamedTuple):
    name: str
    function: Callable[..., Iterator[Findings]]  # at the top of a module
    arguments: Mapping[str, Any]  # plain data, with absolute paths
    limit_s: float


def run(step: Step) -> Findings:
    """Its findings, with "passed", which is true only if it ran to its end with no error."""
    started_at = time.monotonic()
    order = json.dumps([name_of(step.function), step.arguments])
    # An empty working folder keeps a checkout's `kernels` off the path.
    with TemporaryDirectory() as folder:
        (journal := Path(folder, "findings.jsonl")).touch()
        command = [sys.executable, "-m", "tempoact.bench.checks.gpu.runner", order, str(journal)]
        try:
            process = subprocess.run(command, cwd=folder, timeout=step.limit_s)
        except subprocess.TimeoutExpired:
            ending = {"error": f"it was cut short after {step.limit_s:.0f} s"}
        else:
            died = {"error": f"its process ended with status {process.returncode}"}
            ending = died if process.returncode else {}
        findings = _merge([*map(json.loads, journal.read_text().splitlines()), ending])
    return {"passed": "error" not in findings, **findings, "took_s": time.monotonic() - started_at}


def expect(condition: object, otherwise: str) -> Findings:
    """A verdict for a step to yield, after which it can go on."""
    return {} if condition else {"error": otherwise}


def describe(findings: Findings) -> tuple[str, str]:
    """The verdict and the figures, each on one line."""

    def show(value: Any) -> str:
        return f"{value:.4g}" if isinstance(value, float) else " ".join(str(value).split())

    details = (f"{key} = {show(value)}" for key, value in findings.items() if key != "passed")
    return {True: "ok", False: "FAILED", None: "not run"}[findings["passed"]], ", ".join(details)


def _merge(parts: list[Findings]) -> Findings:
    merged = {key: value for part in parts for key, value in part.items()}
    errors = [part["error"] for part in parts if "error" in part]
    return merged | ({"error": "; ".join(errors)} if errors else {})


def _perform(name: str, arguments: Mapping[str, Any]) -> Iterator[Findings]:
    try:
        yield from resolve_name(name)(**arguments)
    except Exception as error:
        traceback.print_exc()
        yield {"error": repr(error)[:300]}
    unit_bytes = 1 if sys.platform == "darwin" else 1024
    yield {"resident_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes / 1e9}


if __name__ == "__main__":
    with Path(sys.argv[2]).open("a") as file:
        for found in _perform(*json.loads(sys.argv[1])):
            print(json.dumps(found), file=file, flush=True)
