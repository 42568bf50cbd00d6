"""One chaos run with vectors: its cluster, its faults and its final checks."""

import random
from collections import Counter
from functools import partial
from typing import Any

from tempoact.actors.actor import HUB
from tempoact.actors.node import HangUp
from tempoact.config import Config
from tempoact.errors import Error
from tempoact.kernels.collector import without_collector
from tempoact.kernels.model import Tree
from tempoact.sim.cluster import Cluster, invoke
from tempoact.sim.hash_chain import ENDS
from tempoact.sim.monitor import WatchedDirector, leftovers
from tempoact.sim.scenario import _PROFILE, FAULTS_S, HEALING_S
from tempoact.sim.vectors.model import RecordingRows, Rows
from tempoact.sim.vectors.user import FAILING, FATAL, WORKERS, Played, VectorUser
from tempoact.sim.witness import Witness
from tempoact.sim.worker import Spend
from tempoact.sim.world import Network, World

_FAULTS = ("kill", "kill", "cut worker", "stop", "cut client", "redial", "kill hub")


class VectorScenario:
    """A time of faults, then calm, in which everything must be answered and then freed."""

    def __init__(self, seed: int) -> None:
        chance = self.chance = random.Random(f"vectors {seed}")
        self.counts = Counter[str]()
        self.is_busy = True
        self.mishaps = 0  # calls that have failed by chance
        self.recovery: Any = chance.choice(("replay",) * 5 + ("rebuild", "snapshot", "reopen"))
        self.may_go_back = self.recovery in ("snapshot", "reopen")
        self._is_flaky = chance.random() < 0.25
        self.unusual_inputs = [ENDS, *FAILING, *[FATAL] * (chance.random() < 0.1)]
        self._faults = chance.choices(_FAULTS, k=chance.randrange(6))
        self._has_records = self.recovery == "rebuild" or chance.random() < 0.4
        self._steps_in_place = chance.choice((True, None, False))
        self._complaints: list[str] = []
        self._rejected: set[int] = set()
        self._unlucky: set[str] = set()  # the sessions in a call that has failed by chance
        self._config = Config(
            model="HashChain",
            workers=len(WORKERS),
            max_batch=chance.choice((1, 2, 4)),
            slots=chance.choice((10, 40)),
            suspend_after_s=chance.choice((None, 0.3)),
            snapshot_every_chunks=chance.choice((2, 16)),
            buffer_chunks=chance.choice((1, 4)),
            lease_s=6,
            worker_timeout_s=1.5,
            step_timeout_s=1,
            transfer_timeout_s=2,
            recovery_timeout_s=20,
        )
        world = self.world = World(seed, encode=chance.random() < 0.1)
        world.network = Network(0.001, chance.choice((0, 0.01)), chance.choice((0, 0.02)))
        self._witness = Witness(world, self._config)
        make_director = partial(WatchedDirector, witness=self._witness)
        self.cluster = Cluster(world, self._config, _PROFILE, self._make_model, make_director)
        self.cluster.repeats = chance.choice((True, True, None))
        self.cluster.channels.enabled = chance.random() < 0.5
        self._users = [VectorUser(self), VectorUser(self)]
        self._clients = [self.cluster.add_client(user) for user in self._users]

    def run(self) -> Counter[str]:
        """Return counts of what happened. A broken promise raises AssertionError."""
        world, cluster = self.world, self.cluster
        with without_collector():
            for at in (0, 0, 1):
                invoke(self._clients[at], self._users[at].start)
            for fault in self._faults:
                world.at(self.chance.uniform(1, FAULTS_S), partial(self._strike, fault))
            world.run(FAULTS_S)
            self.is_busy, world.network.loss = False, 0
            world.run_until(lambda: not self._left_over(), HEALING_S, 0.1)
            assert not self._left_over(), f"left over: {self._left_over()}"
        assert not self._complaints, self._complaints[0]
        counters = cluster.director.pools.counters
        kept = ("handoffs", "recoveries", "suspensions", "adopted")
        counts = self.counts + self._witness.excuses
        return counts + Counter({f"vectors' {name}": counters[name] for name in kept})

    def is_unlucky(self, played: Played, value: int = 0) -> bool:
        """Whether the model has failed by chance on this session, or on this input."""
        return played.remote.id in self._unlucky or value in self._rejected

    def judge_end(self, played: Played, error: Error) -> None:
        closed, spec = played.remote.closed, played.remote.spec
        if closed is None:
            is_fair = self.is_unlucky(played, played.last_value) and not spec.rows
            assert is_fair, f"a call failed: {error}"
        elif closed.reason != "poisoned":  # which the witness has judged
            assert closed.reason == "lost" and spec.name is None, closed
            self._witness.check_loss(closed, had_opened=True)
        self.counts[f"vectors {closed.reason if closed else 'given up'}"] += 1

    def _make_model(self, spend: Spend) -> Rows:
        kind = RecordingRows if self._has_records else Rows
        model = kind(self.chance, spend, self._failure_rate, self._note_failure)
        model.rejected = self._rejected
        model.recovery, model.steps_in_place = self.recovery, self._steps_in_place
        model.max_batch, model.complaints = self._config.max_batch, self._complaints
        model.reserve(self._config.slots or 0)
        return model

    def _failure_rate(self) -> float:
        return 0.002 * (self._is_flaky and self.is_busy)

    def _note_failure(self, _: Tree, method: str, way: str, triggered: bool) -> None:
        self.mishaps += not triggered
        if worker := self.cluster.executing:
            if not triggered:
                self._unlucky.update(worker.sessions_in_call)
            for session in worker.sessions_in_call:
                self._witness.note_failure(session, worker.work, method, way)

    def _strike(self, fault: str) -> None:
        chance, world, cluster = self.chance, self.world, self.cluster
        worker, process = chance.choice([*cluster.workers.values()]), chance.choice(self._clients)
        if fault in ("kill", "stop", "cut worker"):
            self._witness.struck.add(worker.process)
        if fault == "kill":
            worker.kill()
        elif fault == "stop":
            worker.process.freeze(chance.uniform(0.1, 3))
        elif fault == "redial":
            process.later(world.now, lambda: process.node.tell(HUB, HangUp("it was dropped")))
        elif fault != "kill hub":
            name = (worker.process if fault == "cut worker" else process).name
            world.cut.add(name)
            world.at(world.now + chance.uniform(0.1, 2), partial(world.cut.discard, name))
        elif cluster.hub.alive:
            cluster.kill_hub()
            world.at(world.now + chance.uniform(0.05, 1), cluster.start_hub)

    def _left_over(self) -> list[object]:
        left: list[object] = [[*user.sessions] for user in self._users if user.tasks]
        for pool in (
            each for director in self.cluster.directors for each in director.pools.values()
        ):
            workers = pool.registry.workers.values()
            left += [x.id for x in workers if x.claimed_rows or pool.loads.totals(x).more_rows]
        for worker in (each for each in self.cluster.workers.values() if each.process.alive):
            assert isinstance(worker.model, Rows)
            left += [f"{worker.id} has {worker.model.held} states"] * bool(worker.model.held)
        return left or leftovers(self.cluster)
