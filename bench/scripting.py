"""What the speed scripts, the checks and the command line share."""

import argparse
import math
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from tempoact.bench.tables import print_table as print_table
from tempoact.errors import Error
from tempoact.files import encode_json, write_file
from tempoact.runtime.serving import Runtime, serve
from tempoact.sdk.blocking import Client, Session, connect

_PATIENCE_S = 120.0
_POLL_S = 0.05

Outcome = tuple[dict[str, Any], dict[str, bool]]  # figures, and whether each target is met


def make_parser(doc: str, out: str) -> argparse.ArgumentParser:
    """For a script with this docstring, which writes its results to `out` by default."""
    parser = argparse.ArgumentParser(description=doc.partition("\n")[0])
    parser.add_argument("--out", type=Path, default=Path(out), help=f"default: {out}")
    return parser


def at_least(least: float) -> Callable[[str], float]:
    """An option's type: a finite number, which must be whole if `least` is an int."""

    def number(text: str) -> float:
        if not least <= (value := type(least)(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be at least {least:g}, and finite")
        return value

    return number


def write_json(path: Path, report: object) -> None:
    write_file(path, encode_json(report), "bad_log")


def print_targets(targets: Mapping[str, bool]) -> None:
    for target, is_met in targets.items():
        print(f"{target}: {'met' if is_met else 'MISSED'}")


def run_parts(
    parts: Mapping[str, Callable[[argparse.Namespace], Outcome]],
    args: argparse.Namespace,
    file_name: str,
) -> int:
    """Those in `args.parts`. Return the exit status, which is 1 if a target is missed."""
    report: dict[str, Any] = {"cores": os.cpu_count()}
    targets: dict[str, bool] = {}
    for part in args.parts:
        try:
            figures, met = parts[part](args)
        except Error as error:  # such as too little memory, which must not cost the other figures
            print(f"error: {error.message}", file=sys.stderr)
            figures, met = {}, {f"the part {part!r} runs": False}
        report, targets = report | figures, targets | met
        print(flush=True)
    print_targets(targets)
    write_json(args.out / file_name, report | {"targets": targets})
    return int(not all(targets.values()))


def wait_for(what: str, condition: Callable[[], object], timeout_s: float = _PATIENCE_S) -> None:
    deadline = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > deadline:
            raise Error("timeout", f"waited {timeout_s:g} s for {what}")
        time.sleep(_POLL_S)


def status_of(client: Client, kind: str, name: str | None) -> dict[str, Any]:
    """The entry of one of the "sessions" or the "workers"."""
    entries: list[dict[str, Any]] = client.status()[kind]
    return next(each for each in entries if each["id"] == name)


def ready_workers(client: Client) -> dict[str, int]:
    """Their process ids, by name."""
    return {x["id"]: x["pid"] for x in client.status()["workers"] if x["state"] == "ready"}


def time_handoff(client: Client, session: Session) -> float:
    """Move a session to the other of two workers, and return the seconds that it took."""
    started_at = time.perf_counter()
    client.migrate(session.id, "w1" if session.worker == "w0" else "w0")
    return time.perf_counter() - started_at


@contextmanager
def served(config: str | None = None, **overrides: Any) -> Iterator[tuple[Runtime, Client]]:
    """A server, which has processes unless told otherwise, and a client of it."""
    with (
        serve(config, **{"isolation": "process"} | overrides) as runtime,
        connect(runtime.address, timeout=_PATIENCE_S) as client,
    ):
        yield runtime, client


def command_process(*arguments: str) -> AbstractContextManager[subprocess.Popen[str]]:
    """`tempoact serve` or `tempoact worker`."""
    return _python_process("-m", "tempoact", *arguments, "--log-level=warning")


def function_process(
    function: Callable[..., object], *arguments: object
) -> AbstractContextManager[subprocess.Popen[str]]:
    """A call of a module's function, with plain data."""
    script = (
        "import pkgutil, tempoact.runtime.children as children; children.die_with_parent_thread();"
        f"pkgutil.resolve_name({name_of(function)!r})(*{arguments!r})"
    )
    return _python_process("-c", script)


def name_of(function: Callable[..., object]) -> str:
    """The name by which another process finds it, even if this one runs its module as __main__."""
    spec = sys.modules[function.__module__].__spec__
    assert spec is not None
    return f"{spec.name}:{function.__name__}"


@contextmanager
def _python_process(*arguments: str) -> Iterator[subprocess.Popen[str]]:
    """Its output can be read, and it is killed when the block ends."""
    command = [sys.executable, "-P", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def thread_cpu_s(pid: int) -> dict[str, float]:
    """By thread id, from the scheduler's nanoseconds: /proc/PID/stat counts only hundredths."""
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return {each.parent.name: int(each.read_text().split()[0]) / 1e9 for each in threads}


def cpu_s(pid: int) -> float:
    return sum(thread_cpu_s(pid).values())


def read_line(process: subprocess.Popen[str]) -> str:
    assert process.stdout is not None
    return str(process.stdout.readline()).strip()
