"""Status, start-up and simulation, mostly through the commands."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from tempoact.bench.scripting import name_of, read_line, served
from tempoact.bench.speed.wide.models import Holder
from tempoact.bench.speed.wide.page import fetch
from tempoact.bench.speed.wide.sdk import Face, both_clients
from tempoact.bench.speed.wide.timing import Case, timed
from tempoact.errors import Error
from tempoact.runtime.serving import serve

_SESSIONS = (1, 1000)
_VISIT_S = 20  # of which a visitor plays the first half
_TRACES = {"a minute, 2 visits": (60, 2), "a week, 100 visits": (7 * 24 * 3600, 100)}
_TEMPOACT = (sys.executable, "-P", "-m", "tempoact")


def _run(*command: str | Path) -> None:
    if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
        raise Error("start_failed", f"a command has failed: {done.stderr[-500:]}")


def status(seconds: float, folder: Path) -> Iterator[Case]:
    def ask(face: Face) -> None:
        face.run(face.client.status())

    config = {"max_sessions": max(_SESSIONS), "metrics_bind": "127.0.0.1:0"}
    with served(None, model=name_of(Holder), **config) as (runtime, client):
        sessions: list[object] = []
        for count in _SESSIONS:
            sessions += [client.open() for _ in range(count - len(sessions))]
            size = f"{count:,} session" + "s" * (count > 1)
            with both_clients(runtime.address) as faces:
                calls = {name: partial(ask, face) for name, face in faces.items()}
                calls["command"] = partial(_run, *_TEMPOACT, "status", runtime.address)
                for name, call in calls.items():
                    yield "status", size, name, timed(call, seconds)
            scrape = partial(fetch, runtime.addresses["metrics"], "/metrics")
            yield "metrics", size, "HTTP", timed(scrape, seconds)


def start_up(seconds: float, folder: Path) -> Iterator[Case]:
    def serve_by_command() -> ExitStack:
        command = [*_TEMPOACT, "serve", "--model", model, "--bind", "tcp://127.0.0.1:*"]
        with ExitStack() as stack:
            process = subprocess.Popen(
                [*command, "--log-level=error"], stdout=subprocess.PIPE, text=True
            )
            stack.enter_context(process)
            stack.callback(process.communicate)
            stack.callback(process.terminate)
            while not (line := read_line(process)).startswith("ready"):
                if not line:
                    raise Error("start_failed", "`tempoact serve` has failed")
            return stack.pop_all()

    model = name_of(Holder)
    importing = partial(_run, sys.executable, "-P", "-c", "from tempoact import connect")
    yield "start Python and import", "", "blocking", timed(importing, seconds)
    for isolation, size in (("thread", "threads"), ("process", "processes")):
        starting = partial(serve, model=model, isolation=isolation)
        yield "start a server", size, "blocking", timed(starting, seconds)
    yield "start a server", "processes", "command", timed(serve_by_command, seconds)
    checking = partial(_run, *_TEMPOACT, "check", model)
    yield "check a model", "small", "command", timed(checking, seconds)


def simulation(seconds: float, folder: Path) -> Iterator[Case]:
    for size, (duration_s, visits) in _TRACES.items():
        write_trace(trace := folder / "trace.csv", duration_s, visits)
        options = ("--config", "h100-published", "--quiet", "--out", folder / "run")
        running = partial(_run, *_TEMPOACT, "bench", trace, *options)
        yield "simulate a trace", size, "command", timed(running, seconds)


def write_trace(path: Path, duration_s: int, visits: int) -> None:
    """The visits are spread evenly, and the last ends with the trace."""
    lines = ["offset_seconds,session,event,input_enabled"]
    for visit in range(visits):
        at_s = (visit + 1) * duration_s // visits - _VISIT_S
        lines.append(f"{at_s},user{visit},session_arrival,true")
        lines.append(f"{at_s + _VISIT_S // 2},user{visit},user_idle,false")
        lines.append(f"{at_s + _VISIT_S},user{visit},session_departure,")
    path.write_text("\n".join(lines), "utf-8")
