"""Seeded runs of the real actors under crashes, partitions, delays and lost messages.

python -m tempoact.bench.sim.chaos --runs 2000
python -m tempoact.bench.sim.chaos --seed 1234     # again, exactly as it failed
"""

import argparse
import logging
import random
import sys
import traceback
from collections import Counter

from tempoact.actors.actor import BATCHER, HOST
from tempoact.actors.worker.session import Session
from tempoact.bench.sim.cluster import Cluster, SimulatedWorker
from tempoact.bench.sim.user import KILLS, HashChain, User
from tempoact.bench.sim.world import Process, Weather, World
from tempoact.config import Config
from tempoact.kernels.profile import Profile

_STORM_S = 12.0
_HEALING_S = 120.0
_WORKERS = ("w0", "w1", "w2")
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


class Scenario:
    """A storm of faults, then calm, in which everything must be answered and then freed."""

    def __init__(self, seed: int) -> None:
        chance = self._chance = random.Random(seed)
        self._separate_workers = chance.random() < 0.4
        self._mishap_rate = chance.choice((0, 0, 0.004))
        self._may_lose = False  # whether something happened that no session has to survive
        self._config = Config(
            model="HashChain",
            workers=0 if self._separate_workers else len(_WORKERS),
            policy=chance.choice(("latency", "throughput")),
            max_batch=chance.choice((1, 4)),
            max_sessions=chance.choice((5, 16)),
            admission_queue=chance.choice((0, 2)),
            slots=chance.choice((3, 16)),
            suspend_after_s=chance.choice((None, 0.3)),
            snapshot_every_chunks=chance.choice((2, 16)),
            journal_bytes=chance.choice((1500, 10**6, 10**6, 10**6)),
            lease_s=6,
            worker_timeout_s=1.5,
            step_timeout_s=1,
            transfer_timeout_s=1,
        )
        world = self.world = World(seed, encode=chance.random() < 0.2)
        world.weather = Weather(
            0.001, chance.choice((0, 0.002, 0.03)), chance.choice((0, 0.01, 0.1))
        )
        world.after_turn = self._check_turn
        self.cluster = Cluster(
            world,
            self._config,
            _PROFILE,
            lambda spend: HashChain(chance, spend, lambda: self._mishap_rate),
        )
        self.cluster.links.enabled = chance.random() < 0.7
        self.cluster.links.failure_rate = chance.choice((0, 0.2))
        vicious = chance.random() < 0.2
        self.users = [User(chance, _WORKERS, vicious=vicious) for _ in range(2)]
        self._clients = [self.cluster.add_client(user) for user in self.users]
        self._supervise()

    def run(self) -> Counter[str]:
        """Return counts of what happened. A broken promise raises AssertionError."""
        world = self.world
        for _ in range(self._chance.randrange(8)):
            world.at(self._chance.uniform(1, _STORM_S), self._strike)
        world.run(_STORM_S)
        self._mishap_rate = world.weather.loss = self.cluster.links.failure_rate = 0
        for user in self.users:
            user.busy = False
        world.run(world.now + 3)
        self._check_progress()
        self._check_ends()
        self._check_release()
        counts = self.cluster.director.registry.counters
        return counts + Counter(chunks=sum(user.chunks for user in self.users))

    # Faults.

    def _supervise(self) -> None:
        """What systemd or torchrun would do for workers that are started separately."""
        for name in _WORKERS if self._separate_workers else ():
            if name not in self.cluster.workers or not self.cluster.workers[name].process.alive:
                self.cluster.start_worker(name)
        self.world.at(self.world.now + 1, self._supervise)

    def _strike(self) -> None:
        chance, world, cluster = self._chance, self.world, self.cluster
        worker, draw = cluster.workers[chance.choice(_WORKERS)], chance.random()
        if draw < 0.35:
            worker.kill()
        elif draw < 0.50:
            worker.process.freeze(chance.uniform(0.1, 3))
        elif draw < 0.70:
            self._cut(worker.process, chance.uniform(0.1, 3))
        elif draw < 0.82:
            self._cut(chance.choice(self._clients), chance.uniform(0.1, 1.5))
        elif draw < 0.85:
            self._may_lose = True
            self._cut(chance.choice(self._clients), 8)
        elif draw < 0.92:
            cluster.hub.freeze(chance.uniform(0.1, 1.5))
        elif cluster.hub.alive:
            self._may_lose = True
            cluster.kill_hub()
            world.at(world.now + chance.uniform(0.05, 1), cluster.start_hub)

    def _cut(self, process: Process, duration_s: float) -> None:
        self.world.cut.add(process.name)
        self.world.at(self.world.now + duration_s, lambda: self.world.cut.discard(process.name))

    # Checks. The users check order, exactly-once and the outputs themselves.

    def _check_turn(self, process: Process) -> None:
        config, registry = self._config, self.cluster.director.registry
        if process is self.cluster.hub:
            assert len(registry.queued) <= config.admission_queue
            for record in registry.sessions.values():
                assert record.journal.nbytes <= config.journal_bytes
                assert len(record.credit) <= config.input_window
        worker = next((w for w in self.cluster.workers.values() if w.process is process), None)
        for session in _sessions_on(worker) if worker else ():
            assert len(session._mailbox.queue) <= config.input_window
            assert session._stream.next_index - session._stream.oldest_index <= config.buffer_chunks
            known = registry.sessions.get(session.id)
            # A hub that has restarted may repeat an epoch that a cut-off worker still holds.
            if known and session.role == "serving" and not self._may_lose:
                assert session.epoch <= known.epoch, "a worker serves an epoch not committed"
                if session.epoch == known.epoch and known.owner and worker:
                    assert known.owner.id == worker.id, "a session has two owners"
        if worker:
            assert len(worker.executor.states) <= (config.slots or 0), "a worker is over its slots"

    def _check_progress(self) -> None:
        world = self.world
        world.run_until(lambda: not world.cut, _HEALING_S)
        for process, user in zip(self._clients, self.users, strict=True):
            process.later(world.now, user.wind_down)
        world.run(world.now + 0.1)

        def unanswered() -> list[object]:
            owed: list[object] = []
            for user in self.users:
                owed += [number for number, reply in user.replies.items() if reply is None]
                for witness in user.live:
                    if witness.remote.assigned and (steps := witness.steps - witness.answered):
                        owed.append((witness.remote.id, steps))
            return owed

        assert world.run_until(lambda: not unanswered(), _HEALING_S), f"owed: {unanswered()}"

    def _check_ends(self) -> None:
        for user in self.users:
            for witness in user.witnesses.values():
                closed = witness.remote.closed
                if closed and closed.reason == "poisoned":
                    guilty = KILLS in witness.sent.values()
                    assert guilty or self._unlucky(closed.message), closed
                elif closed and closed.reason in ("lost", "lease_expired"):
                    overflowed = "journal" in closed.message and self._config.journal_bytes < 10**6
                    assert self._may_lose or overflowed, closed

    def _unlucky(self, message: str) -> bool:
        """Two chance failures can both meet one session as it runs alone."""
        return "crashed" not in message

    def _check_release(self) -> None:
        for process, user in zip(self._clients, self.users, strict=True):
            process.later(self.world.now, user.close_all)

        def leftovers() -> list[object]:
            hub = self.cluster.director.registry
            left: list[object] = [*hub.sessions, *hub.homeless, *hub.rousing, *hub.wishing]
            left += [w.id for w in hub.workers.values() if w.sessions or w.claims or w.in_handoff]
            for worker in self.cluster.workers.values():
                if worker.process.alive:
                    left += worker.process.node.actors.keys() - {HOST, BATCHER}
                    left += [*worker.executor.states, *worker.executor.transfers._staged]
            return left + [each for user in self.users for each in user.sessions]

        assert self.world.run_until(lambda: not leftovers(), _HEALING_S), f"left: {leftovers()}"


def _sessions_on(worker: SimulatedWorker) -> list[Session]:
    return [actor for actor in worker.process.node.actors.values() if isinstance(actor, Session)]


def main() -> int:
    parser = argparse.ArgumentParser(description="Run seeded simulations with faults.")
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0, help="of the first run")
    options = parser.parse_args()
    logging.disable(logging.WARNING)  # the model's failures are planned
    totals, failed = Counter[str](), []
    for seed in range(options.seed, options.seed + options.runs):
        try:
            totals += Scenario(seed).run()
        except Exception:
            print(f"seed {seed} failed:\n{traceback.format_exc(limit=-2)}", flush=True)
            failed.append(seed)
    print(", ".join(f"{name} {count:,}" for name, count in sorted(totals.items())))
    print(f"{options.runs - len(failed)} of {options.runs} runs kept every invariant")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
