"""One run of the benchmark, from a trace to the files that describe it."""

import math
import os
import random
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

from tempoact.actors.hub.core.states import State
from tempoact.bench.analysis import metrics
from tempoact.bench.analysis.metrics import Summary
from tempoact.bench.analysis.report import write_report
from tempoact.bench.baselines import POLICIES
from tempoact.bench.load_generator import LoadGenerator
from tempoact.bench.traces.events import Trace
from tempoact.config import Config
from tempoact.errors import Error
from tempoact.files import encode_json, replacing, write_file
from tempoact.kernels.collector import without_collector
from tempoact.kernels.profile import Profile, read_profile
from tempoact.logs import CLIENT_LOG, DISPATCH_LOG, Row, encode_log, read_log
from tempoact.runtime.dispatch_log import dispatch_rows
from tempoact.runtime.serving import start
from tempoact.sdk.blocking import Client
from tempoact.sdk.connection import Connection
from tempoact.sim.cluster import Cluster, invoke
from tempoact.sim.stand_in import stand_in_for
from tempoact.sim.world import World
from tempoact.transport.wire.link import TICK_S

Progress = Callable[[float], object]  # is told the seconds of the trace that have passed

_MOST_FRAMES = 5_000_000  # each is a row of the client's log, which is held in memory
_SETTLING_S, _WAKING_S = 10.0, 2.0  # of each idle stretch, at its start and its end, are simulated
_WIND_DOWN_S = 60.0  # after the trace, for the last calls to finish and be reported


@dataclass(frozen=True)
class Run:
    trace: Trace
    config: Config
    config_name: str
    clock: Literal["sim", "real"]
    policy: str
    seed: int = 0
    adaptive: bool = False


@dataclass(frozen=True)
class Logs:
    client: list[Row]
    dispatch: list[Row]
    rate: float
    hardware: str
    failures: list[Error]


def perform(run: Run, progress: Progress = lambda _: None) -> Logs:
    config = replace(run.config, policy=POLICIES.get(run.policy, run.policy))
    generator = LoadGenerator(run.trace, run.seed, adaptive=run.adaptive)
    if run.clock == "real":
        calls, rate, hardware = _run_for_real(config, generator, run.trace, progress)
    else:
        profile = profile_of(config)
        _check_size(run.trace, profile.rate)
        with without_collector():  # which would walk the growing logs again and again
            calls = _simulate(config, profile, generator, run, progress)
        rate, hardware = profile.rate, f"simulated {profile.hardware}"
    for call in calls:
        call["sessions"] = [generator.names[each] for each in call["sessions"]]
    generator.rows.sort(key=lambda row: row["t"])
    calls.sort(key=lambda row: row["start"])
    return Logs(generator.rows, calls, rate, hardware, generator.failures)


def profile_of(config: Config) -> Profile:
    if config.profile is None:
        raise Error("bad_config", "a simulation needs a 'profile': see tempoact profile")
    return read_profile(config.profile)


def record(run: Run, logs: Logs, directory: Path) -> Summary:
    """Write the two logs, and from them the summary and the report."""
    facts = {
        "clock": run.clock,
        "config": run.config_name,
        "policy": run.policy,
        "seed": run.seed,
        "workers": run.config.workers,
        "hardware": logs.hardware,
        "trace": run.trace.name,
        "duration_s": run.trace.duration_s,
        "rate": logs.rate,
        "errors": len(logs.failures),  # a session that is lost leaves the other figures early
    }
    facts |= {"adaptive": True} if run.adaptive else {}
    directory.mkdir(parents=True, exist_ok=True)
    with (  # neither log replaces an earlier run's until both are written
        replacing(directory / metrics.CLIENT_FILE, "bad_log") as client,
        replacing(directory / metrics.DISPATCH_FILE, "bad_log") as dispatch,
    ):
        client.write(encode_log(CLIENT_LOG, logs.client, **facts))
        client.flush()
        dispatch.write(encode_log(DISPATCH_LOG, logs.dispatch, **facts))
    summary = metrics.summarize_run(directory)
    write_file(directory / "summary.json", encode_json(summary), "bad_log")
    write_report([directory], directory / "report.html")
    return summary


def _check_size(trace: Trace, rate: float) -> None:
    # Each active session also logs two inputs a second.
    if (frames := trace.active_s * max(rate, 2)) > _MOST_FRAMES:
        text = f"{trace.name} asks for {frames:,.0f} frames, and a run holds {_MOST_FRAMES:,}"
        raise Error("bad_trace", f"{text}; cut it short with --until")


def _simulate(
    config: Config, profile: Profile, generator: LoadGenerator, run: Run, progress: Progress
) -> list[Row]:
    world = World(run.seed)
    cluster = Cluster(world, config, profile, partial(stand_in_for, profile, world.random))
    process = cluster.add_client(generator)
    world.run_until(lambda: cluster.is_ready() and generator.limits, within_s=10)
    # A policy's timer must not always fall on the same moments of the trace.
    period_s = cluster.director.pools.first.registry.policy.rebalance_every_s
    chance = random.Random(run.seed)
    world.run(world.now + chance.uniform(0, period_s))
    started_at = world.now
    invoke(process, lambda: generator.start(None, [None]))
    second, settling_s = 0, _settling_s(config)
    while (second := second + 1) <= math.ceil(run.trace.duration_s):
        world.run(started_at + second)
        progress(second)
        since_s, until_s = generator.idle_s
        if since_s + settling_s <= second < until_s - _WAKING_S - period_s and _is_at_rest(cluster):
            # Only heartbeats would pass. To the actors, it is as if all had been stopped together.
            resume_s = until_s - _WAKING_S - chance.uniform(0, period_s)
            world.now, second = started_at + resume_s, math.floor(resume_s)
    workers = cluster.director.pools.first.registry.workers.values()
    world.run_until(
        lambda: generator.done and not any(each.stats and each.stats.states for each in workers),
        _WIND_DOWN_S,
    )
    rows = [row for called in cluster.calls for row in dispatch_rows(called, generator.started_at)]
    return [row | {"mode": "simulated"} for row in rows]


def _settling_s(config: Config) -> float:
    """How long an idle server may go on changing: it suspends sessions, and retires workers."""
    pools = config.pools().values()
    return _SETTLING_S + max(
        (pool.suspend_after_s or 0)
        + (pool.scale_down_after_s + _SETTLING_S)
        * max(0, (pool.max_workers or pool.workers) - (pool.min_workers or pool.workers))
        for pool in pools
    )


def _is_at_rest(cluster: Cluster) -> bool:
    sessions = (
        x for pool in cluster.director.pools.values() for x in pool.lifecycle.sessions.values()
    )
    is_resting = all(
        each.state in (State.QUEUED, State.RUNNING, State.SUSPENDED) for each in sessions
    )
    return is_resting and cluster.world.last_event_at <= cluster.world.now + 2 * TICK_S


def _run_for_real(
    config: Config, generator: LoadGenerator, trace: Trace, progress: Progress
) -> tuple[list[Row], float, str]:
    with tempfile.TemporaryDirectory() as folder:
        log_path = Path(folder, metrics.DISPATCH_FILE)
        with start(replace(config.for_measurement(), dispatch_log=str(log_path))) as runtime:
            connection = Connection(runtime.address, None, False, 30.0, generator)
            connection.greet()
            with Client(connection) as user:
                about = user.describe()
                _check_size(trace, user.status()["model"]["rate"])
                init, inputs = about["example_init"], about["example_inputs"]
                connection.invoke(lambda: generator.start(init, inputs))
                while not generator.done:
                    time.sleep(0.25)
                    progress(time.monotonic() - generator.started_at)
                    if generator.stopped:
                        raise Error("disconnected", "the load generator lost its server")
                deadline = time.monotonic() + _WIND_DOWN_S
                status = user.status()
                while any(w["states"] for w in status["workers"]) and time.monotonic() < deadline:
                    time.sleep(0.1)
                    status = user.status()
        header, calls = read_log(log_path, DISPATCH_LOG)
    shift_s = header["started_monotonic_s"] - generator.started_at  # one host, so one clock
    for call in calls:
        call["start"], call["end"] = call["start"] + shift_s, call["end"] + shift_s
    kinds = sorted({worker["hardware"] for worker in status["workers"] if worker["hardware"]})
    return calls, status["model"]["rate"], f"{', '.join(kinds)}; {os.cpu_count()} cores"
