"""Starts each server in processes of its own, and gives it turns."""

import json
import os
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import psutil

from tempoact.bench.scripting import read_line, wait_for
from tempoact.bench.speed.peers import clients
from tempoact.bench.speed.peers.ours import CLIENTS, INPUTS, median_ms
from tempoact.errors import Error

TakeTurn = Callable[[str, float], float | None]  # of a load, for so many seconds

_HERE = Path(__file__).parent
_CLIENTS: dict[str, type[clients.BareClient]] = {
    "Mosec": clients.MosecClient,
    "LitServe": clients.LitServeClient,
    "openpi": clients.OpenPiClient,
}
_OPTIONS = {"Mosec": ["--address", "127.0.0.1", "--log-level", "warning", "--port"]}
# A peer has several processes. All end with the shell's input, even if this process is killed.
_UNTIL_INPUT_ENDS = '{ "$@"; kill -s KILL 0; } </dev/null & read _; kill -s KILL 0'


@contextmanager
def ours(way: str) -> Iterator[TakeTurn]:
    """Every `way` but "threads" has processes. With "TCP", the client is as if from outside."""

    def read() -> str:
        if not (line := read_line(process)):
            raise Error("lost", f"tempoact's script has failed with {way}")
        return line

    def take_turn(load: str, turn_s: float) -> float | None:
        print(json.dumps([load, turn_s]), file=process.stdin, flush=True)
        figure: float | None = json.loads(read())
        return figure

    command, pipe = [sys.executable, str(_HERE / "ours.py"), way], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process:
        read()  # it is ready
        yield take_turn


@contextmanager
def peer(name: str, max_batch: int, python: Path, folder: Path) -> Iterator[TakeTurn]:
    def take_turn(load: str, turn_s: float) -> float | None:
        if load == "vector":
            return None
        with ExitStack() as stack:
            count = CLIENTS if load == "many" else 1
            bare = [stack.enter_context(closing(_CLIENTS[name](port))) for _ in range(count)]
            if load == "many":
                return clients.calls_per_s(bare, turn_s)
            return median_ms(bare[0].call, load, turn_s)

    def answers() -> bool:
        if process.poll() is not None:
            raise Error("lost", f"{name} has not started in {python}")
        if ("127.0.0.1", port) not in (addresses := _listening(process.pid)):
            return False
        if outside := [host for host, _ in addresses if host != "127.0.0.1"]:
            raise Error("bad_input", f"{name} listens on {outside[0]}, and not only on loopback")
        try:
            with closing(_CLIENTS[name](port)) as client:
                return bool(client.call(INPUTS["small"]))
        except ConnectionError:  # its worker is not ready
            return False

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    script = [str(_HERE / f"serve_{name.lower()}.py"), *_OPTIONS.get(name, []), str(port)]
    command = ["sh", "-c", _UNTIL_INPUT_ENDS, "sh", str(python), *script]
    # It inherits no setting that could send anything away. FastAPI has OpenTelemetry built in.
    environment = {"PATH": os.defpath, "TMPDIR": str(folder), "OTEL_SDK_DISABLED": "true"}
    environment |= {"MAX_BATCH": str(max_batch), "PYTHONWARNINGS": "ignore:IPC data"}
    with subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        cwd=folder,
        env=environment,
        start_new_session=True,
    ) as process:
        wait_for(f"{name} to start", answers)
        yield take_turn


def _listening(pid: int) -> list[tuple[str, int]]:
    """The addresses on which a process's descendants listen."""
    try:
        children = psutil.Process(pid).children(recursive=True)
        sockets = [each for child in children for each in child.net_connections()]
    except psutil.NoSuchProcess:
        return []
    return [(each.laddr.ip, each.laddr.port) for each in sockets if each.status == "LISTEN"]
