"""One server's soak. In each round two viewers vanish and a worker is killed, under traffic."""

import ctypes
import os
import random
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

from tempoact.bench.checks.soak import users
from tempoact.bench.checks.soak.usage import Usage
from tempoact.bench.checks.soak.users import PATIENCE_S, Checked, SoakFailure
from tempoact.bench.scripting import (
    command_process,
    function_process,
    read_line,
    ready_workers,
    wait_for,
)
from tempoact.runtime.serving import serve
from tempoact.sdk.blocking import connect

_TIMEOUT_S = 4.0  # for a lease and for a worker: most of a round is spent waiting for these
_SETTLE_S = 10.0
_POLL_S = 0.1


class Soak:
    """Worker w0 is never killed, so that its usage can be followed. The other, w1, is.

    A thread cannot be killed, so in thread isolation w1 is a process that joins.
    """

    def __init__(self, cleanup: ExitStack, model: str, isolation: str, seed: int) -> None:
        self.counts: Counter[str] = Counter()
        self._chance = random.Random(seed)
        self._has_joined_worker = isolation == "thread"
        runtime = serve(
            model=model,
            isolation=isolation,
            workers=1 if self._has_joined_worker else 2,
            lease_s=_TIMEOUT_S,
            worker_timeout_s=_TIMEOUT_S,
        )
        self._address = cleanup.enter_context(runtime).address
        # Under its own name, the server is reached by a shortcut.
        self._tcp_address = self._address.replace("127.0.0.1", "localhost")
        self._client = cleanup.enter_context(connect(self._address, timeout=PATIENCE_S))
        self._visitors: list[Future[Counter[str]]] = []
        self._joined = cleanup.enter_context(ExitStack())
        self._replace_worker(None)

        self._resident = Checked.open(self._client, seed)  # it lives through every round
        self._kept_chunk = self._resident.step(0)  # which must not hold up those after it
        self._pids = {"host": os.getpid()}
        if isolation == "process":
            self._pids |= {"hub": runtime._hub_pid, "worker": self._ready_pid("w0")}
        self.samples: dict[str, list[Usage]] = {name: [] for name in self._pids}

    def run_round(self) -> None:
        with self._traffic(), ExitStack() as viewers:
            expired = self.counters().get("closed_lease_expired", 0)
            for number in (signal.SIGKILL, signal.SIGSTOP):  # the second's connection stays open
                viewer = viewers.enter_context(function_process(users.watch, self._tcp_address))
                if (said := read_line(viewer)) != "watching" or viewer.poll() is not None:
                    raise SoakFailure(f"a viewer failed: {read_line(viewer) or said}")
                viewer.send_signal(number)
            self._kill_worker()
            self._wait_for(
                "the vanished viewers' leases to end",
                lambda: self.counters().get("closed_lease_expired", 0) == expired + 2,
            )
        if errors := self.counters().get("internal_errors"):
            raise SoakFailure(f"the hub survived {errors} exceptions of its own")
        self.counts.update(rounds=1, vanished_clients=2, killed_workers=1)
        self._sample_at_rest()

    def counters(self) -> dict[str, int]:
        counters: dict[str, int] = self._client.status()["counters"]
        return counters

    @contextmanager
    def _traffic(self) -> Iterator[None]:
        def visit_until_told(address: str, seed: int) -> Counter[str]:
            counts: Counter[str] = Counter()
            chance = random.Random(seed)
            while not enough.is_set():
                counts += users.visit(address, chance)
            return counts

        enough = threading.Event()
        with ThreadPoolExecutor(2) as pool:
            self._visitors = [
                pool.submit(visit_until_told, address, self._chance.getrandbits(32))
                for address in (self._address, self._tcp_address)
            ]
            try:
                yield
            finally:
                enough.set()
        while self._visitors:
            self.counts += self._visitors.pop().result()

    def _kill_worker(self) -> None:
        self._client.migrate(self._resident.session.id, "w1")
        self._step_resident()
        os.kill(pid := self._ready_pid("w1"), signal.SIGKILL)
        self._step_resident()
        self._replace_worker(pid)

    def _step_resident(self) -> None:
        for _ in range(steps := self._chance.randint(1, 8)):
            self._resident.step(self._chance.getrandbits(32))
        self.counts["chunks"] += steps

    def _replace_worker(self, old_pid: int | None) -> None:
        if self._has_joined_worker:
            self._joined.close()
            joining = command_process("worker", "--join", self._address, "--id", "w1")
            self._joined.enter_context(joining)
        self._wait_for("a new worker", lambda: self._ready_pid("w1") not in (0, old_pid))

    def _ready_pid(self, worker_id: str) -> int:
        return ready_workers(self._client).get(worker_id, 0)

    def _sample_at_rest(self) -> None:
        self._wait_for(
            "every state but the resident's to be freed",
            lambda: sum(each["states"] for each in self._client.status()["workers"]) == 1,
        )
        deadline = time.monotonic() + _SETTLE_S  # connections and threads take a moment to end
        # Each new client's thread may get another of glibc's arenas, which keeps what it frees.
        ctypes.CDLL(None).malloc_trim(0)
        for name, samples in self.samples.items():
            usage = Usage.of(self._pids[name])
            while samples and usage.has_more_open_than(samples[0]) and time.monotonic() < deadline:
                time.sleep(_POLL_S)
                usage = Usage.of(self._pids[name])
            samples.append(usage)

    def _wait_for(self, what: str, condition: Callable[[], Any]) -> None:
        def is_met() -> Any:
            for visitor in filter(Future.done, self._visitors):
                visitor.result()  # raises what ended it
            return condition()

        wait_for(what, is_met, PATIENCE_S)
