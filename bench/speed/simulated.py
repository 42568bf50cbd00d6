"""Our policies beside the baselines, simulated on TeleFuser's published H100 timings."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tempoact.bench.analysis.metrics import Summary, summarize
from tempoact.bench.run import Run, perform, profile_of
from tempoact.bench.scripting import make_parser, write_json
from tempoact.bench.traces.events import Trace
from tempoact.bench.traces.reader import read_trace
from tempoact.config import load_config

SLOW_HANDOFF_S = 3.0

_SEEDS = (0, 1, 2)
_POLICIES = ("reference", "rebalanced", "latency", "throughput", "adaptive")
_PUBLIC_TRACE = Path("../shared/traces/public-peak16.csv")
_SHIPPED_TRACE = Path(__file__).parents[1] / "traces/mixed-peak16.csv"


def summary_of(run: Run) -> Summary:
    logs = perform(run)
    if logs.failures:  # a session that was lost would flatter the figures
        raise logs.failures[0]
    return summarize(logs.client, logs.dispatch, logs.rate)


def measure(trace: Trace, name: str) -> dict[str, list[Summary]]:
    is_adaptive = name == "adaptive"
    config = load_config("h100-adaptive" if is_adaptive else "h100-published")
    run = Run(trace, config, "", "sim", "latency" if is_adaptive else name, adaptive=is_adaptive)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "profile.json")
        replace(profile_of(config), handoff_s=SLOW_HANDOFF_S).write(path)
        slow = replace(run, config=replace(config, profile=str(path)))
        runs = {"seeds": run, "slow_handoffs": slow}
        return {
            key: [summary_of(replace(each, seed=seed)) for seed in _SEEDS]
            for key, each in runs.items()
        }


def main(argv: Sequence[str] | None = None) -> None:
    parser = make_parser(__doc__, "out")
    usual = _PUBLIC_TRACE if _PUBLIC_TRACE.exists() else _SHIPPED_TRACE
    parser.add_argument("--trace", type=Path, default=usual, help=f"default: {usual}")
    args = parser.parse_args(argv)
    trace = read_trace(args.trace)
    policies = {name: measure(trace, name) for name in _POLICIES}
    write_json(args.out / "simulated.json", {"trace": args.trace.name, "policies": policies})


if __name__ == "__main__":
    main()
