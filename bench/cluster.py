"""Hubs that share a store, and workers that know them all. Each is a process that can be killed."""

import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from tempoact.bench.postgres import Postgres, running_postgres
from tempoact.bench.scripting import command_process, read_line, ready_workers, wait_for
from tempoact.sdk.blocking import connect

PATIENCE_S = 120.0
STORES = ("sqlite", "postgres")

Process = subprocess.Popen[str]


class Cluster(ExitStack):
    def __init__(self, store: str, served: str, hubs: int = 1, **settings: object) -> None:
        """`served` is the option --model or --config. Nothing runs yet."""
        super().__init__()
        self.processes: dict[str, Process] = {}
        folder = self.enter_context(tempfile.TemporaryDirectory())
        # These are files, so that no other program can take a dead hub's address.
        self.addresses = [f"ipc://{folder}/hub{number}" for number in range(hubs)]
        self._endings: dict[str, ExitStack] = {}
        settings |= {"store": store, "workers": 0, "isolation": "thread"}
        self._options = [served, *(f"--set={k}={v}" for k, v in settings.items())]

    def start(self, name: str, process: AbstractContextManager[Process]) -> Process:
        self._endings[name] = ending = self.enter_context(ExitStack())
        self.processes[name] = ending.enter_context(process)
        return self.processes[name]

    def start_hub(self, number: int) -> Process:
        bind = f"--bind={self.addresses[number]}"
        return self.start(f"hub{number}", command_process("serve", bind, *self._options))

    def start_worker(self, number: int, first_hub: int = 0) -> Process:
        addresses = self.addresses[first_hub:] + self.addresses[:first_hub]
        joins = [f"--join={address}" for address in addresses]
        return self.start(f"worker{number}", command_process("worker", *joins))

    def start_all(self) -> None:
        """Return once a worker has joined the first hub."""
        for hub in [self.start_hub(number) for number in range(len(self.addresses))]:
            read_line(hub)
        self.start_worker(0)
        self.await_worker(0)

    def await_worker(self, hub: int) -> None:
        with connect(self.addresses[hub], timeout=PATIENCE_S) as client:
            wait_for("a worker", lambda: ready_workers(client))

    def kill(self, name: str) -> None:
        self._endings.pop(name).close()
        del self.processes[name]


@contextmanager
def new_store(kind: str) -> Iterator[tuple[str, Postgres | None]]:
    """Its address, and its server if it has one."""
    if kind == "postgres":
        with running_postgres() as server:
            yield server.new_store(), server
    else:
        with tempfile.TemporaryDirectory() as folder:
            yield folder, None
