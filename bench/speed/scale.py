"""How the runtime scales, and whether its simulator agrees with a real run."""

import os
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import psutil

from tempoact.bench.analysis.metrics import summarize
from tempoact.bench.profiling import measure_profile
from tempoact.bench.run import Run, perform
from tempoact.bench.scripting import make_parser, served, write_json
from tempoact.bench.speed.growth import hub_growth
from tempoact.bench.speed.hub_limit import hub_limit
from tempoact.bench.speed.simulated import summary_of
from tempoact.bench.traces.generate import generate_trace
from tempoact.config import load_config

Figures = dict[str, Any]

_SESSIONS = 1000
_FREE = {
    "model": "tempoact.bench.speed.free_models:Free",
    "isolation": "process",
    "max_sessions": _SESSIONS + 1,
    "max_batch": 64,
}
# The demo's network at a size that one core serves to only a few people.
_HEAVY = {"weights": "random", "height": 256, "width": 256}


def _resident_bytes(pid: int) -> int:
    return psutil.Process(pid).memory_info().rss


def many_sessions(_: Path) -> Figures:
    """Real processes, a model that costs nothing, and every session active."""
    trace = generate_trace(0, 30, _SESSIONS, shape="all-active")
    summary = summary_of(Run(trace, load_config(None, _FREE), "", "real", "latency"))
    return {key: summary[key] for key in ("admitted", "chunks", "stall_ratio", "action_p95_s")}


def idle_memory(_: Path) -> Figures:
    """The growth of the client, the hub and the worker together, for sessions that made a chunk."""
    with served(None, **_FREE) as (runtime, client):
        client.open().step({"want": "small"})
        pids = [os.getpid(), runtime._hub_pid, client.status()["workers"][0]["pid"]]
        before_bytes = sum(map(_resident_bytes, pids))
        for _number in range(_SESSIONS):
            client.open().step({"want": "small"})
        return {"bytes_per_session": (sum(map(_resident_bytes, pids)) - before_bytes) / _SESSIONS}


def simulator_against_reality(out: Path) -> Figures:
    """One trace on one overloaded CPU worker: for real, and simulated from two profiles.

    The first is measured beforehand. The second has the real run's own call times, which tells
    the simulator's error from a change in the machine's speed.
    """
    overrides = {"isolation": "process", "workers": 1, "max_batch": 3, "model_options": _HEAVY}
    config = load_config("demo", overrides)
    before = measure_profile(config)
    fits = before.chunk_items / before.rate * len(before.batch_s) / before.batch_s[-1]
    trace = generate_trace(0, 60, round(1.25 * fits), shape="all-active")
    logs = perform(Run(trace, config, "", "real", config.policy))
    summaries = {"real": summarize(logs.client, logs.dispatch, logs.rate)}
    calls_s: list[list[float]] = [[] for _ in before.batch_s]
    for call in logs.dispatch:
        calls_s[len(call["sessions"]) - 1].append(call["end"] - call["start"])
    during_s = [fmean(some or [s]) for some, s in zip(calls_s, before.batch_s, strict=True)]
    for name, profile in (("before", before), ("during", replace(before, batch_s=during_s))):
        profile.write(path := out / f"profile-{name}.json")
        summaries[name] = summary_of(
            Run(trace, replace(config, profile=str(path)), "", "sim", config.policy)
        )
    return {"sessions": trace.peak_active} | {
        name: {
            "action_p95_s": summary["action_p95_s"],
            "stall_ratio": summary["stall_ratio"],
            "chunk_s": summary["device_seconds"] / summary["chunks"],
        }
        for name, summary in summaries.items()
    }


_CHECKS: list[Callable[[Path], Figures]] = [
    hub_growth,
    hub_limit,
    idle_memory,
    many_sessions,
    simulator_against_reality,
]


def main() -> None:
    parser = make_parser(__doc__, "out")
    parser.add_argument("--only", nargs="+", choices=[check.__name__ for check in _CHECKS])
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    results = {}
    for check in _CHECKS:
        if not options.only or check.__name__ in options.only:
            results[check.__name__] = check(options.out)
            print(check.__name__, results[check.__name__], flush=True)
    write_json(options.out / "scale.json", results)
    if failed := [name for name, figures in results.items() if figures.get("passed") is False]:
        sys.exit(f"missed its target: {', '.join(failed)}")


if __name__ == "__main__":
    main()
