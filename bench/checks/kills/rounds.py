"""The processes of one run, and the oracles, which outlive them all."""

import json
import random
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tempoact.bench.checks.kills.oracle import Oracle, Violation
from tempoact.bench.checks.kills.player import play
from tempoact.bench.cluster import PATIENCE_S, Cluster, Process
from tempoact.bench.postgres import Postgres
from tempoact.bench.scripting import function_process, wait_for
from tempoact.errors import Error

_CLIENTS = _WORKERS = 2
_PLAYING_SHARES = (0, 0.1, 0.5, 1)  # of the sessions at a kill, so that some strike in a recovery
_MOST_DOWN_S = 1.5  # so that some hubs are left for another, and some are back before that
_MOST_UP_S = 0.5


class Run:
    def __init__(
        self, cluster: Cluster, postgres: Postgres | None, sessions: int, seed: int
    ) -> None:
        self.oracles = [Oracle(number) for number in range(sessions)]
        self.kills = Counter[str]()
        self._cluster = cluster
        self._postgres = postgres
        self._chance = random.Random(seed)
        self._listeners: dict[str, threading.Thread] = {}
        self._failures: list[str] = []
        self._counts = {"client": _CLIENTS, "worker": _WORKERS, "hub": len(cluster.addresses)}
        self._counts |= {"postgres": 1} if postgres else {}
        self.everyone = [(role, n) for role, count in self._counts.items() for n in range(count)]

    def kill_at_random(self, kills: int) -> None:
        """Each kind of victim has its turn, in a shuffled order."""
        chance, kinds = self._chance, [*self._counts, "all"]
        turns = [kinds[number % len(kinds)] for number in range(kills)]
        for number, kind in enumerate(chance.sample(turns, kills)):
            self.await_progress(chance.choice(_PLAYING_SHARES) if number else 1)
            time.sleep(chance.uniform(0, _MOST_UP_S))
            victims = [each for each in self.everyone if kind in (each[0], "all")]
            self.kill(victims := victims if kind == "all" else [chance.choice(victims)])
            self.kills[kind] += 1
            print(f"kill {number + 1}: {kind}", flush=True)
            time.sleep(chance.uniform(0, _MOST_DOWN_S))
            self.start(chance.sample(victims, len(victims)))
        self.await_progress()

    def start(self, members: Sequence[tuple[str, int]]) -> None:
        for role, number in members:
            if role == "client":
                self._start_client(number)
            elif role == "worker":
                self._cluster.start_worker(number)
            elif role == "hub":
                self._cluster.start_hub(number)
            elif self._postgres:
                self._postgres.start()

    def kill(self, members: Sequence[tuple[str, int]]) -> None:
        self._check()
        names = [f"{role}{number}" for role, number in members if role != "postgres"]
        for name in names:
            self._cluster.processes[name].kill()
        if self._postgres and ("postgres", 0) in members:
            self._postgres.kill()
        for name in names:
            if listener := self._listeners.pop(name, None):
                listener.join()  # so that its last reports come before its successor's first
            self._cluster.kill(name)

    def await_progress(self, share: float = 1) -> None:
        """Until that share of the sessions have applied an input that is yet to be sent."""
        wanted = [each.last_sent for each in self.oracles]

        def stuck() -> list[int]:
            self._check()
            return [n for n, each in enumerate(self.oracles) if each.last_applied <= wanted[n]]

        try:
            wait_for("progress", lambda: len(stuck()) <= (1 - share) * len(wanted), PATIENCE_S)
        except Error:
            raise Violation(f"the sessions {stuck()} stood still for {PATIENCE_S:g} s") from None

    def _check(self) -> None:
        if self._failures:
            raise Violation(self._failures[0])
        for name, process in self._cluster.processes.items():
            if process.poll() is not None:
                raise Violation(f"{name} has exited by itself, with status {process.returncode}")

    def _start_client(self, number: int) -> None:
        name, numbers = f"client{number}", list(range(number, len(self.oracles), _CLIENTS))
        addresses = self._chance.sample(self._cluster.addresses, len(self._cluster.addresses))
        player = function_process(play, addresses, numbers, self._chance.getrandbits(32))
        process = self._cluster.start(name, player)
        self._listeners[name] = threading.Thread(target=self._listen, args=[process])
        self._listeners[name].start()

    def _listen(self, client: Process) -> None:
        for line in client.stdout or ():
            number, kind, *facts = json.loads(line)
            try:
                getattr(self.oracles[number], kind)(*facts)
            except Violation as violation:
                self._failures.append(f"session {number}: {violation}")

    def stop_clients(self) -> None:
        for name, listener in self._listeners.items():
            self._cluster.processes[name].kill()
            listener.join()


@contextmanager
def playing(
    store: str, postgres: Postgres | None, model: str, sessions: int, seed: int
) -> Iterator[Run]:
    """With PostgreSQL there are two hubs. No session may end because its store is away."""
    settings = {"max_sessions": sessions, "store_timeout_s": PATIENCE_S, "worker_timeout_s": 2}
    with Cluster(store, f"--model={model}", 2 if postgres else 1, **settings) as cluster:
        run = Run(cluster, postgres, sessions, seed)
        try:
            run.start([each for each in run.everyone if each[0] != "postgres"])
            yield run
        finally:
            run.stop_clients()
