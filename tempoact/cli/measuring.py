"""The commands that measure: bench, report, plan and profile."""

import signal
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tempoact.bench.analysis import metrics
from tempoact.bench.analysis.report import write_report
from tempoact.bench.baselines import POLICIES
from tempoact.bench.planning import FleetPlanner, fewest_workers, read_fleet
from tempoact.bench.profiling import measure_profile
from tempoact.bench.run import Run, perform, profile_of, record
from tempoact.bench.traces.events import Trace
from tempoact.bench.traces.reader import read_trace
from tempoact.cli import arguments
from tempoact.cli.arguments import Commands, Options, add_command, positive
from tempoact.errors import Error, require
from tempoact.sim.fleet import Robots


def add_commands(commands: Commands) -> None:
    bench_parser = parser = add_command(commands, "bench", bench)
    parser.add_argument("trace", type=Path, help="a file of arrivals, inputs and departures")
    parser.add_argument(
        "--clock",
        choices=("sim", "real"),
        default="sim",
        help="simulate the server, or run a real one (default: %(default)s)",
    )
    parser.add_argument(
        "--policy",
        choices=(*POLICIES, "all"),
        help="a scheduling policy or a baseline (default: the config's policy)",
    )
    parser.add_argument(
        "--workers", type=arguments.whole, help="the number of workers (default: the config's)"
    )
    parser.add_argument(
        "--out",
        type=Path,
        required=True,
        metavar="DIR",
        help="the folder for the logs and the report",
    )
    parser.add_argument("--quiet", action="store_true", help="print no table")

    plan_parser = parser = add_command(commands, "plan", plan)
    parser.add_argument("trace", type=Path, help="a trace, or a fleet of robots in a .toml file")
    parser.add_argument(
        "--stall-ratio",
        type=float,
        metavar="SHARE",
        default=0.01,
        help="the largest share of stalled time or starved ticks to allow (default: %(default)s)",
    )
    parser.add_argument(
        "--policy",
        choices=POLICIES,
        help="a scheduling policy or a baseline (default: the config's policy)",
    )

    for parser in (bench_parser, plan_parser):
        parser.add_argument(
            "--seed",
            type=arguments.whole,
            default=0,
            help="the seed of the run (default: %(default)s)",
        )
        parser.add_argument("--until", type=positive, metavar="SECONDS", help="cut the trace short")
        parser.add_argument(
            "--adaptive", action="store_true", help="let the server choose each chunk's form"
        )
        parser.add_argument("--profile", metavar="FILE", help="a file from tempoact profile")
        arguments.add_config(parser)

    parser = add_command(commands, "report", report)
    parser.add_argument("runs", type=Path, nargs="+", metavar="DIR", help="the folders of the runs")
    parser.add_argument(
        "--out",
        type=Path,
        metavar="FILE",
        help="the file to write (default: report.html in the first folder)",
    )

    parser = add_command(commands, "profile", profile)
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("profile.json"),
        metavar="FILE",
        help="the file to write (default: %(default)s)",
    )
    arguments.add_config(parser)


def bench(options: Options) -> None:
    """Run a trace against a real or a simulated server."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    trace, config = _read_trace(options), arguments.read_config(options, "workers", "profile")
    if config.workers < 1:
        raise Error("bad_config", "the benchmark needs at least one worker")
    options.out.mkdir(parents=True, exist_ok=True)
    if options.clock == "sim" and config.profile is None:
        path = options.out / "profile.json"
        print(f"the config has no profile, so one is measured into {path}", file=sys.stderr)
        measure_profile(config).write(path)
        config = replace(config, profile=str(path))
    policies = list(POLICIES) if options.policy == "all" else [options.policy or config.policy]
    directories = [options.out / name for name in policies] if policies[1:] else [options.out]
    summaries, failures = [], []
    name = options.config or config.model
    for policy, directory in zip(policies, directories, strict=True):
        run = Run(trace, config, name, options.clock, policy, options.seed, options.adaptive)
        with require("tqdm", "server").tqdm(
            desc=f"{policy:>10}, {'simulated' if run.clock == 'sim' else 'real time'}",
            total=round(trace.duration_s),
            bar_format="{l_bar}{bar}| {n}/{total} s of the trace [{elapsed}]",
            mininterval=0.2 if sys.stderr.isatty() else 10,
        ) as bar:
            logs = perform(run, lambda t_s: bar.update(min(round(t_s), bar.total) - bar.n))
        summaries.append(record(run, logs, directory))
        failures += logs.failures
    if policies[1:]:
        write_report(directories, options.out / "report.html")
    if not options.quiet:
        print(metrics.format_table(summaries))
        print(f"\nlogs and report: {options.out / 'report.html'}")
    if failures:
        text = f"the figures leave out sessions that met {len(failures)} errors, the first being"
        raise Error(failures[0].code, f"{text}: {failures[0].message}")


def plan(options: Options) -> None:
    """Simulate a trace or a fleet of robots, to find the fewest workers that serve it."""
    if not 0 <= options.stall_ratio < 1:
        raise Error("bad_config", "--stall-ratio is a share, from 0 to below 1")
    (_plan_fleet if options.trace.suffix.lower() == ".toml" else _plan_trace)(options)


def _plan_trace(options: Options) -> None:
    trace, config = _read_trace(options), arguments.read_config(options, "profile")
    policy = options.policy or config.policy
    name = options.config or config.model
    run = Run(trace, config, name, "sim", policy, options.seed, options.adaptive)

    def show(workers: int, summary: metrics.Summary) -> None:
        stalls, rejected = summary["stall_ratio"] or 0, summary["rejected"]
        print(f"{workers:4} workers: stall ratio {stalls:.4f}, {rejected} rejected", flush=True)

    workers = fewest_workers(run, options.stall_ratio, show)
    print(f"{workers} workers keep the stall ratio within {options.stall_ratio:g} (simulated)")


def _plan_fleet(options: Options) -> None:
    if options.adaptive:
        raise Error("bad_config", "--adaptive is for traces: a robot's chunks have one form")
    fleet, config = read_fleet(options.trace), arguments.read_config(options, "profile")
    config = replace(config, policy=POLICIES.get(options.policy, config.policy))

    def show(workers: int, tried: Sequence[Robots], shares: Sequence[float]) -> None:
        counts = " + ".join(str(group.count) for group in tried)
        starved = ", ".join(f"{share:.1%}" for share in shares)
        print(f"workers {workers}, robots {counts}: starved on {starved} of ticks", flush=True)

    limit = options.stall_ratio
    planner = FleetPlanner(config, profile_of(config), limit, show, options.until, options.seed)
    if all(group.count for group in fleet):
        answer = f"Fewest workers: {planner.fewest_workers(fleet)}"
    else:
        answer = f"Most robots of the group without a count: {planner.most_robots(fleet)}"
    print(f"{answer}, within a stall ratio of {limit:g} (simulated)")


def report(options: Options) -> None:
    """Draw runs side by side, from their logs alone."""
    out = options.out or options.runs[0] / "report.html"
    write_report(options.runs, out)
    if benchmarks := [run for run in options.runs if (run / metrics.CLIENT_FILE).exists()]:
        print(metrics.format_table([metrics.summarize_run(run) for run in benchmarks]), end="\n\n")
    print(f"report: {out}")


def profile(options: Options) -> None:
    """Measure a model's batch times, state size and handoff time."""
    measured = measure_profile(arguments.read_config(options))
    measured.write(options.out)
    print(f"{measured.model} on {measured.hardware}")
    for size, call_s in enumerate(measured.batch_s, start=1):
        print(f"batch {size}: {call_s * 1000:.1f} ms")
    for form in measured.forms:
        times = ", ".join(f"{call_s * 1000:.1f}" for call_s in form.batch_s)
        print(f"{form.items} items at effort {form.effort}: {times} ms")
    print(f"state: {measured.state_bytes:,} bytes; handoff: {measured.handoff_s * 1000:.1f} ms")
    if measured.handoff_estimated:
        print("that handoff time is an estimate, since two workers could not share the GPU")
    print(f"a snapshot holds its session for {measured.copy_s * 1000:.1f} ms")
    if measured.redo_share is not None:
        print(f"a redo takes {measured.redo_share:.0%} of a call")
    print(f"profile: {options.out}")


def _read_trace(options: Options) -> Trace:
    trace = read_trace(options.trace)
    return trace.until(options.until) if options.until else trace
