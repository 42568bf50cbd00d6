"""Seeded runs of the real actors under crashes, partitions, delays, lost messages and upgrades.

python -m tempoact.sim.chaos --runs 2000
python -m tempoact.sim.chaos --seed 1234     # again, exactly as it failed
"""

import argparse
import logging
import random
import sys
import time
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any, Literal, get_args

from tempoact.actors.actor import HUB
from tempoact.actors.node import HangUp
from tempoact.config import Config
from tempoact.kernels.model import Form, Tree
from tempoact.kernels.profile import Profile
from tempoact.sim.cluster import Cluster, SimulatedWorker, Spend, invoke
from tempoact.sim.hash_chain import (
    BALLAST,
    ENDS,
    FORMS,
    MILD_TRIGGERS,
    TRIGGERS,
    HashChain,
    RecordingHashChain,
)
from tempoact.sim.monitor import WatchedDirector, WorkerMonitor, leftovers
from tempoact.sim.rollout import EXTRA_WORKERS, Rollout, weights_of
from tempoact.sim.user import Tracked, User
from tempoact.sim.world import Network, Process, World, without_collector

_FAULTS_S = 8.0
_HEALING_S = 90.0
_MOST_DEATHS = 8  # of workers, by one triggered session under one hub
_SPOILING = ("open", "commit", "restore")  # an error in any other method leaves the state
_REPORT_EVERY = 500
_AMPLE_SLOTS = 16
_POOLS = {"first": ("w0", "w1", "w2"), "second": ("w3", "w4")}
_PROFILE = Profile(
    model="HashChain",
    hardware="none",
    rate=HashChain.rate,
    chunk_items=HashChain.chunk_items,
    batch_s=[0.035, 0.05],
    commit_share=0,
    spread=[1, 1],
    open_s=0.005,
    handoff_s=0.03,
    state_bytes=16,
    free_bytes=10**6,
)


Fault = Literal[
    "kill",
    "cut worker",
    "stop",
    "hold the GIL",
    "cut client",
    "redial",
    "lose client",
    "stop hub",
    "kill hub",
    "leave",
    "upgrade",
]
_FAULT_WEIGHTS = (30, 15, 9, 6, 14, 8, 2, 6, 18, 12, 14)


@dataclass(frozen=True)
class Conditions:
    """What a seed chooses first, and a test may choose instead."""

    faults: Sequence[Fault]
    unusual_inputs: Sequence[int]  # the unusual inputs that users send
    separate_workers: bool
    pools: int
    recovery: str
    records: bool
    steps_in_place: bool
    forms: Sequence[Form]
    heavy: bool
    channels: bool
    max_batch: int
    jitter_s: float
    prepared_share: float

    @classmethod
    def draw(cls, chance: random.Random) -> "Conditions":
        return cls(
            faults=chance.choices(get_args(Fault), _FAULT_WEIGHTS, k=chance.randrange(9)),
            unusual_inputs=[ENDS, ENDS, *(TRIGGERS if chance.random() < 0.4 else MILD_TRIGGERS)],
            separate_workers=chance.random() < 0.5,
            pools=chance.choice((1, 1, 1, 2)),
            recovery=chance.choice(("replay", "replay", "replay", "rebuild", "snapshot", "reopen")),
            records=chance.random() < 0.4,
            steps_in_place=chance.random() < 0.25,
            forms=chance.choice(((), FORMS)),
            heavy=chance.random() < 0.25,
            channels=chance.random() < 0.7,
            max_batch=chance.choice((1, 4)),
            jitter_s=chance.choice((0, 0.002, 0.03)),
            prepared_share=chance.choice((0, 0, 0.2)),
        )


class Scenario:
    """A time of faults, then calm, in which everything must be answered and then freed."""

    def __init__(self, seed: int, **chosen: Any) -> None:
        chance = self._chance = random.Random(seed)
        given = self._conditions = replace(Conditions.draw(chance), **chosen)
        self._failure_rate = chance.choice((0, 0, 0.003))
        self._may_lose = False  # whether something happened that no session has to survive
        self._failures: Counter[str] = Counter()  # of the model's calls, by session
        self._offences: Counter[str] = Counter()  # those that cost a worker or the state
        self._deaths = defaultdict[str, set[SimulatedWorker]](set)  # by a session's trigger
        self._struck: set[str] = set()  # sessions whose worker took a fault
        pools, upgrades = dict(islice(_POOLS.items(), given.pools)), "upgrade" in given.faults
        self._config = Config(
            models={
                name: {"model": "HashChain", "workers": 0 if given.separate_workers else len(ids)}
                for name, ids in pools.items()
            },
            policy=chance.choice(("latency", "throughput")),
            max_batch=given.max_batch,
            max_sessions=chance.choice((5, 16)),
            admission_queue=chance.choice((0, 2)),
            slots=chance.choice((3, _AMPLE_SLOTS)),
            suspend_after_s=chance.choice((None, 0.3)),
            snapshot_every_chunks=chance.choice((2, 16)),
            rewind_chunks=chance.choice((0, 3, 32)),
            journal_bytes=chance.choice((1500, 10**6, 10**6, 10**6)),
            max_connection_bytes=chance.choice((2, 8)) * BALLAST.nbytes,
            lease_s=6,
            worker_timeout_s=1.5,
            step_timeout_s=chance.choice((1, 1, 2.5)),
            transfer_timeout_s=1,
            recovery_timeout_s=6 if upgrades else Config.recovery_timeout_s,
        )
        world = self.world = World(seed, encode=chance.random() < 0.05)
        world.network = Network(0.001, given.jitter_s, chance.choice((0, 0.01, 0.1)))
        opens = Counter[str]()
        make_director = partial(WatchedDirector, opens=opens)
        make_models = {name: partial(self._make_model, weights_of(name)) for name in pools}
        self.cluster = Cluster(world, self._config, _PROFILE, make_models, make_director)
        self.cluster.after_worker_turn = WorkerMonitor(self._config, opens).check
        self.cluster.heartbeats = chance.random() < 0.3
        self.cluster.channels.backend = "sim" if given.channels else None
        self.cluster.channels.enabled = chance.random() < 0.8
        self.cluster.channels.failure_rate = chance.choice((0, 0.2))
        workers = [*chain(*pools.values()), *EXTRA_WORKERS * upgrades]
        self.users = [User(chance, workers, given.unusual_inputs) for _ in range(2)]
        for user in self.users:
            user.failures, user.rebuilds = self._failures, given.recovery == "rebuild"
            user.models = [None, *pools]
        self._clients = [self.cluster.add_client(user) for user in self.users]
        self._rollout = Rollout(chance, self.cluster, self._make_model)
        for name, ids in pools.items() if given.separate_workers else ():
            for worker_id in ids:
                self._rollout.add(worker_id, name)
        self._supervise()

    def run(self) -> Counter[str]:
        """Return counts of what happened. A broken promise raises AssertionError."""
        with without_collector():  # what the hub holds must be freed without it
            self._inject_faults()
            self._check_progress()
            self._check_release()
            self._check_ends()
        return sum((user.counts for user in self.users), self.cluster.director.pools.counters)

    # Faults.

    def _inject_faults(self) -> None:
        world = self.world
        for fault in self._conditions.faults:
            world.at(self._chance.uniform(1, _FAULTS_S), partial(self._strike, fault))
        world.run(_FAULTS_S)
        self._failure_rate = world.network.loss = self.cluster.channels.failure_rate = 0
        for user in self.users:
            user.busy = False

    def _make_model(self, weights: str, spend: Spend) -> HashChain:
        records = self._conditions.records or self._conditions.recovery == "rebuild"
        kind = RecordingHashChain if records else HashChain
        model = kind(self._chance, spend, lambda: self._failure_rate, self._note_failure)
        model.weights = weights
        for name in ("recovery", "steps_in_place", "forms", "heavy", "prepared_share"):
            setattr(model, name, getattr(self._conditions, name))
        return model

    def _note_failure(self, state: Tree, method: str, way: str, triggered: bool) -> None:
        worker = self.cluster.executing
        if worker and (session := worker.session_in_call(state)):
            fatal = way != "raise"
            self._failures[session] += 1
            self._offences[session] += fatal or method in _SPOILING or worker.is_replaying
            if fatal and triggered:
                self._deaths[session].add(worker)

    def _supervise(self) -> None:
        """What systemd or torchrun would do for workers that are started separately."""
        most_deaths = max(map(len, self._deaths.values()), default=0)
        assert most_deaths <= _MOST_DEATHS, "a session kills on and on"
        self._rollout.restart_dead()
        self.world.at(self.world.now + 1, self._supervise)

    def _strike(self, fault: Fault) -> None:
        chance, world, cluster = self._chance, self.world, self.cluster
        if fault == "cut client":
            self._cut([chance.choice(self._clients)], chance.uniform(0.1, 1.5))
        elif fault == "redial":  # which ends the sessions that are still opening
            self._may_lose = True
            client = chance.choice(self._clients)
            client.later(world.now, lambda: client.node.tell(HUB, HangUp("it was dropped")))
        elif fault == "lose client":
            self._may_lose = True
            self._cut([chance.choice(self._clients)], 8)
        elif fault == "stop hub":
            cluster.hub.freeze(chance.uniform(0.1, 1.5))
        elif fault == "upgrade":
            self._rollout.upgrade()
        elif fault == "leave":
            self._rollout.terminate(chance.choice(list(cluster.workers)))
        elif fault != "kill hub":
            self._strike_worker(chance.choice(list(cluster.workers.values())), fault)
        elif cluster.hub.alive:
            self._may_lose = True
            cluster.kill_hub()
            self._deaths.clear()
            world.at(world.now + chance.uniform(0.05, 1), cluster.start_hub)

    def _strike_worker(self, worker: SimulatedWorker, fault: Fault) -> None:
        """Two faults in the same call of one session look like its doing, to any hub."""
        pools = self.cluster.director.pools
        record = pools.worker(worker.id)
        suspects = pools[record.pool].blame.suspects if record else {}
        struck = [each for each in suspects if suspects[each].strikes]
        if record and any(record in (each.owner, each.target) for each in struck):
            return
        self._struck.update(record.sessions if record else ())
        duration_s = self._chance.uniform(0.1, 3)
        if fault == "kill":
            worker.kill()
        elif fault == "cut worker":
            self._cut(worker.processes, duration_s)
        else:
            for process in worker.processes if fault == "stop" else [worker.process]:
                process.freeze(duration_s)

    def _cut(self, processes: Sequence[Process[Any]], duration_s: float) -> None:
        names, cut = {process.name for process in processes}, self.world.cut
        cut |= names
        self.world.at(self.world.now + duration_s, lambda: cut.difference_update(names))

    # Checks. The users check order, exactly-once and the outputs, and the monitors the bounds.

    def _expect_none(self, what: str, find: Callable[[User], Sequence[object]]) -> None:
        def found() -> list[object]:
            return [each for user in self.users for each in find(user)]

        assert self.world.run_until(lambda: not found(), _HEALING_S, 0.1), f"{what}: {found()}"

    def _have_users(self, act: Callable[[User], None]) -> None:
        for process, user in zip(self._clients, self.users, strict=True):
            invoke(process, partial(act, user))
        self.world.run(self.world.now)

    def _check_progress(self) -> None:
        cluster = self.cluster
        self.world.run_until(lambda: cluster.hub.alive and not self.world.cut, _HEALING_S, 0.1)
        self._expect_none(
            "endless drains",
            lambda user: [
                worker
                for number, worker in user.drains.items()
                if not (user.replies[number] or self._is_replaced(worker))
            ],
        )
        self._have_users(User.undo_drains)
        received = {each: each.remote.received for user in self.users for each in user.live}
        self._expect_none(
            "stalled streams",
            lambda user: [
                each.remote.id
                for each in user.live
                if each.held_id and each.epoch and each.remote.received == received[each]
            ],
        )
        self._have_users(User.step_all)
        self._expect_none(
            "unanswered steps",
            lambda user: [e.remote.id for e in user.live if e.epoch and e.steps - e.answered],
        )
        self._expect_none(
            "unapplied events",
            lambda user: [each.remote.id for each in user.live if each.epoch and each.events],
        )
        self._expect_none(
            "unanswered requests", lambda user: [n for n in user.replies if not user.replies[n]]
        )

    def _is_replaced(self, worker_id: str) -> bool:
        """Its drain then waits for the sessions that may not reopen."""
        pools = self.cluster.director.pools
        worker = pools.worker(worker_id)
        if not (worker and worker.version and pools[worker.pool].registry.versions):
            return False
        return worker.version is not pools[worker.pool].registry.current

    def _check_release(self) -> None:
        self._have_users(User.close_all)
        self._expect_none("left over", lambda user: [*user.sessions] or leftovers(self.cluster))

    def _check_ends(self) -> None:
        for user in self.users:
            for tracked in user.tracked_sessions.values():
                closed = tracked.remote.closed
                if closed and closed.reason == "poisoned":
                    # A fault that falls in a suspect's call cannot be told from its first offence.
                    needed = 1 if closed.session in self._struck else 2
                    guilty = self._offences[closed.session] >= needed
                    assert guilty, f"an innocent was poisoned: {closed}"
                elif closed and closed.reason in ("lost", "lease_expired"):
                    overflowed = "journal" in closed.message and self._config.journal_bytes < 10**6
                    assert self._may_lose or overflowed or self._is_stranded(tracked), closed

    def _is_stranded(self, tracked: Tracked) -> bool:
        """An upgrade may take away its version's workers, and leave the next one few slots."""
        remote = tracked.remote
        if not (remote.closed and "upgrade" in self._conditions.faults):
            return False
        if "its parent gave no snapshot" in remote.closed.message:  # as it was stranded itself
            return True
        has_way_out = remote.spec.reopen and self._config.slots == _AMPLE_SLOTS
        return "no worker" in remote.closed.message and not has_way_out


def main() -> int:
    parser = argparse.ArgumentParser(description="Run seeded simulations with faults.")
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0, help="of the first run")
    options = parser.parse_args()
    logging.disable(logging.WARNING)  # the model's failures are planned
    totals, failed, started_s = Counter[str](), [], time.process_time()
    for seed in range(options.seed, options.seed + options.runs):
        try:
            totals += Scenario(seed).run()
        except Exception:
            print(f"seed {seed} failed:\n{traceback.format_exc(limit=-1)}", flush=True)
            failed.append(seed)
        if (seed + 1 - options.seed) % _REPORT_EVERY == 0:
            print(f"seeds {options.seed} to {seed}: {len(failed)} failed", flush=True)
    print(", ".join(f"{name} {count:,}" for name, count in sorted(totals.items())))
    print(f"{(time.process_time() - started_s) / options.runs:.3f} s of CPU for each run")
    print(f"{options.runs - len(failed)} of {options.runs} runs kept every invariant")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
