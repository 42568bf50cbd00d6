"""One chaos run: its cluster and users, the faults that strike them, and the final checks."""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

from tempoact.actors.actor import HUB
from tempoact.actors.hub.core import members
from tempoact.actors.hub.core.states import State
from tempoact.actors.hub.director import Director
from tempoact.actors.node import HangUp, Listener
from tempoact.config import Config
from tempoact.kernels.collector import without_collector
from tempoact.kernels.model import Tree
from tempoact.kernels.profile import Profile
from tempoact.sim.cluster import Cluster, invoke
from tempoact.sim.conditions import Conditions, Fault
from tempoact.sim.flaws import with_flaw
from tempoact.sim.hash_chain import (
    BALLAST,
    TRIGGER_OF,
    TRIGGERS,
    HashChain,
    RecordingHashChain,
    weights_of,
)
from tempoact.sim.monitor import WatchedDirector, WorkerMonitor, leftovers
from tempoact.sim.rollout import EXTRA_WORKERS, Rollout
from tempoact.sim.user import User
from tempoact.sim.witness import Witness
from tempoact.sim.worker import SimulatedWorker, Spend
from tempoact.sim.world import Network, Process, World

FAULTS_S = 8.0
HEALING_S = 90.0
CROWDED_S = 20.0  # after which users make room for a session that waits
_MOST_DEATHS = 3  # of workers, by one input or init
_MOST_ELUSIVE_DEATHS = 5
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


class _Death(NamedTuple):
    most: int  # the bound that a death of its kind sets
    due_at: float  # when the call would end its worker


class Scenario:
    """A time of faults, then calm, in which everything must be answered and then freed."""

    def __init__(self, seed: int, **chosen: Any) -> None:
        chance = self._chance = random.Random(seed)
        given = self._conditions = replace(Conditions.draw(chance), **chosen)
        self._failure_rate = chance.choice((0, 0, 0.003))
        # By hub, its address, session and trigger.
        self._deaths = defaultdict[tuple[int, int, str, int], dict[SimulatedWorker, _Death]](dict)
        self._broken_links = Counter[User]()
        self._undrained: set[members.Worker] | None = None  # in the calm, the users have tried to
        self._has_stale_hub = False
        self._hub_pauses = 0  # that named sessions may have left it in, and their ends
        pools, upgrades = dict(islice(_POOLS.items(), given.pools)), "upgrade" in given.faults
        self._config = self._draw_config(pools)
        encode = chance.random() < 0.05 and given.encoding == "raw"  # a task holds its encoder
        world = self.world = World(seed, encode=encode)
        world.network = Network(0.001, given.jitter_s, chance.choice((0, 0.01, 0.1)))
        self._witness = self._make_witness()
        make_director = partial(WatchedDirector, witness=self._witness, accepts=given.accepts)
        make_models = {name: partial(self._make_model, weights_of(name)) for name in pools}
        self.cluster = Cluster(
            world, self._config, _PROFILE, make_models, make_director, given.hubs
        )
        self.cluster.after_worker_turn = WorkerMonitor(self._config).check
        if given.flaw and given.has_examples:
            self.cluster.repeats = not given.flaw.startswith("random")
        self.cluster.heartbeats = chance.random() < 0.3
        self.cluster.channels.backend = "sim" if given.channels else None
        self.cluster.channels.enabled = chance.random() < 0.8
        self.cluster.channels.failure_rate = chance.choice((0, 0.2))
        self._worker_ids = [*chain(*pools.values()), *EXTRA_WORKERS * upgrades]
        self.users = [self._prepare(self._make_user()) for _ in range(2)]
        self.users[0].is_rude = chance.random() < 0.5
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
        counts = self.cluster.director.pools.counters + self._witness.excuses
        return sum((user.counts for user in self.users), counts)

    def _make_witness(self) -> Witness:
        return Witness(self.world, self._config)

    def _make_user(self) -> User:
        return User(self._chance, self._worker_ids, self._conditions.unusual_inputs)

    def _prepare(self, user: User) -> User:
        given = self._conditions
        user.models, user.encodings = [None, *self._config.models], ("raw", *[given.encoding] * 3)
        user.robot_share, user.awkward_share = given.robot_share, given.awkward_share
        user.rebuilds, user.rate = given.recovery == "rebuild", given.rate
        user.may_lose = given.flaw == "lossy export" or bool(given.flaw and given.large_states)
        user.is_accepted = given.accepts
        user.has_lossy_redo = given.flaw == "lossy redo"
        user.may_lose |= user.has_lossy_redo and user.rebuilds
        return user

    def _draw_config(self, pools: Mapping[str, Sequence[str]]) -> Config:
        chance, given = self._chance, self._conditions
        models: dict[str, dict[str, Any]] = {}
        for name, ids in pools.items():
            models[name] = {
                "model": "HashChain",
                "workers": len(ids) * (not given.separate_workers),
            }
            if given.autoscales and not given.separate_workers:
                models[name] |= {"workers": 2, "min_workers": 1, "max_workers": len(ids)}
        is_light = not given.heavy and given.encoding == "raw"
        return Config(
            models=models,
            policy=chance.choice(("latency", "throughput")),
            max_batch=given.max_batch,
            max_sessions=chance.choice((5, 16)),
            admission_queue=chance.choice((0, 2)),
            slots=chance.choice((3, 16)),
            suspend_after_s=chance.choice((None, 0.3)),
            snapshot_every_chunks=chance.choice((2, 16)),
            rewind_chunks=chance.choice((0, 3, 32)),
            journal_bytes=chance.choice((1500, 10**6, 10**6, 10**6)),
            max_connection_bytes=chance.choice((2, 8)) * BALLAST.nbytes,
            max_message_bytes=chance.choice((1024, 2**26)) if is_light else 2**26,
            max_messages_per_s=min(given.rate, Config.max_messages_per_s),
            input_window=given.input_window,
            buffer_chunks=chance.choice((1, 4, 4, 4)),
            scale_up_after_s=0.3,
            scale_down_after_s=1,
            lease_s=6,
            worker_timeout_s=1.5,
            step_timeout_s=chance.choice((1, 1, 2.5)),
            transfer_timeout_s=1,
            recovery_timeout_s=6 if "upgrade" in given.faults else Config.recovery_timeout_s,
        )

    # Faults.

    def _inject_faults(self) -> None:
        world = self.world
        for fault in self._conditions.faults:
            world.at(self._chance.uniform(1, FAULTS_S), partial(self._strike, fault))
        world.run(FAULTS_S)
        self._failure_rate = world.network.loss = self.cluster.channels.failure_rate = 0
        for user in self.users:
            user.busy = False

    def _make_model(self, weights: str, spend: Spend) -> HashChain:
        given = self._conditions
        records = given.records or given.recovery == "rebuild" or given.flaw == "lossy redo"
        kind = RecordingHashChain if records else HashChain
        if given.flaw:
            kind = with_flaw(kind, given.flaw, given.large_states, self._is_repeating)
        model = kind(self._chance, spend, lambda: self._failure_rate, self._note_failure)
        model.weights, model.has_video = weights, self._conditions.encoding != "raw"
        model.accepts_lower = given.accepts
        for name in ("recovery", "steps_in_place", "forms", "heavy", "prepared_share", "pauses"):
            setattr(model, name, getattr(self._conditions, name))
        return model

    def _is_repeating(self) -> bool:
        return not (self.cluster.executing and self.cluster.executing.is_stepping)

    def _note_failure(self, state: Tree, method: str, way: str, triggered: bool) -> None:
        worker = self.cluster.executing
        if worker and (session := worker.session_in_call(state)):
            self._witness.note_failure(session, worker.work, method, way)
            if way != "raise" and triggered:
                self._count_death(worker, session, method, TRIGGER_OF[method, way])

    def _count_death(self, worker: SimulatedWorker, name: str, method: str, trigger: int) -> None:
        """docs/reference/limits.md has the bounds. A hub does not know of deaths under another."""
        session = next(filter(None, (x.pools.session(name) for x in self.cluster.directors)), None)
        goes_back = self._conditions.recovery in ("snapshot", "reopen")
        is_elusive = (
            method == "close" or goes_back or bool(session and session.owner and session.target)
        )
        era = self._witness.hubs + self._hub_pauses * bool(session and session.spec.name)
        deaths = self._deaths[era, worker.process.address, name, trigger]
        due_at = worker.now() + self._config.step_timeout_s * (TRIGGERS[trigger][1] == "hang")
        deaths[worker] = _Death(_MOST_ELUSIVE_DEATHS if is_elusive else _MOST_DEATHS, due_at)
        times_sent = max(1, sum(user.unusual_sent[name, trigger] for user in self.users))
        # A worker whose grace ended first left in what nobody could yet tell from a sound call.
        bounds = [death.most for each, death in deaths.items() if each.left_at >= death.due_at]
        if len(bounds) > times_sent * max(bounds):  # raised here, it would be the model's
            self.world.at(self.world.now, partial(_fail, f"{name} kills on and on, in {method}"))

    def _supervise(self) -> None:
        """What systemd or torchrun would do for workers that are started separately."""
        self._rollout.restart_dead()
        self.world.at(self.world.now + 1, self._supervise)
        # A worker that was cut off as the users undid their drains brings its own back.
        drained = {each for each in self._known_workers() if each.keeps_drain}
        if self._undrained is not None and drained - self._undrained:
            self._undrained |= drained
            invoke(self._clients[0], self.users[0].undo_drains)

    def _known_workers(self) -> set[members.Worker]:
        return {each for director in self.cluster.directors for each in director.pools.workers()}

    def _strike(self, fault: Fault) -> None:
        chance, world, cluster = self._chance, self.world, self.cluster
        client, user = chance.choice(list(zip(self._clients, self.users, strict=True)))
        if fault == "cut client":
            self._cut([client], chance.uniform(0.1, 1.5))
        elif fault == "redial":
            self._broken_links[user] += 1
            client.later(world.now, lambda: client.node.tell(HUB, HangUp("it was dropped")))
        elif fault == "lose client":
            self._broken_links[user] += 1
            for tracked in user.live:
                self._witness.histories[tracked.remote.id].is_cut_off = True
            self._cut([client], self._config.lease_s + 2)
        elif fault == "stop hub":
            cluster.hub.freeze(chance.uniform(0.1, 1.5))
        elif fault == "upgrade":
            self._rollout.upgrade()
        elif fault == "leave":
            self._rollout.terminate(chance.choice(list(cluster.workers)))
        elif fault not in ("kill hub", "stale hub"):
            self._strike_worker(chance.choice(list(cluster.workers.values())), fault)
        elif cluster.hub.alive and not self._has_stale_hub:
            cluster.kill_hub()
            world.at(start_at := world.now + chance.uniform(0.05, 1), cluster.start_hub)
            if fault == "stale hub":
                self._has_stale_hub = True
                thaw = partial(self._thaw_hub, cluster.hub, cluster.director)
                world.at(start_at + chance.uniform(0.1, 2), thaw)

    def _thaw_hub(self, hub: Process[Listener], director: Director) -> None:
        """A hub that was given up for dead gets its address back, with all that it knew."""
        cluster = self.cluster
        cluster.kill_hub()
        cluster.hub, cluster.director, self.world.hubs[0] = hub, director, hub
        hub.alive, self._has_stale_hub = True, False
        self._witness.hubs += 1
        cluster.store.revive(hub)
        hub.later(self.world.now, lambda: None)

    def _strike_worker(self, worker: SimulatedWorker, fault: Fault) -> None:
        self._witness.struck.add(worker.process)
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

        assert self.world.run_until(lambda: not found(), HEALING_S, 0.1), f"{what}: {found()}"

    def _have_users(self, act: Callable[[User], object]) -> None:
        if self._conditions.rate < math.inf:  # so that they have the allowance for it
            self.world.run(self.world.now + 1)
        for process, user in zip(self._clients, self.users, strict=True):
            invoke(process, partial(act, user))
        self.world.run(self.world.now)

    def _is_calm(self) -> bool:
        return self.cluster.hub.alive and not (self.world.cut or self._has_stale_hub)

    def _check_progress(self) -> None:
        self.world.run_until(self._is_calm, HEALING_S, 0.1)
        self._expect_none(
            "endless drains",
            lambda user: [
                worker
                for number, worker in user.drains.items()
                if not (user.replies[number] or self._is_replaced(worker))
            ],
        )
        self._have_users(User.undo_drains)
        self._undrained = self._known_workers()
        self._check_streams()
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

    def _check_streams(self) -> None:
        received = {each: each.remote.received for user in self.users for each in user.live}

        def stalled(user: User) -> list[str]:
            streams = (each for each in user.live if each.held_id and each.epoch)
            return [each.remote.id for each in streams if each.remote.received == received[each]]

        def pause_those_that_play(user: User) -> None:
            for each in user.live:
                if each.held_id and each.remote.received > received[each]:
                    user.submit(each, "pause", 0)

        for _ in received:
            self.world.run_until(lambda: not any(map(stalled, self.users)), CROWDED_S, 0.1)
            if not any(self._waits_for_streams(x) for user in self.users for x in stalled(user)):
                break
            self._have_users(pause_those_that_play)
        self._expect_none("stalled streams", stalled)

    def _waits_for_streams(self, session_id: str) -> bool:
        """It is suspended, and each slot has a session that is active or cannot be exported."""
        for pool in (director.pools.of_session(session_id) for director in self.cluster.directors):
            session, loads = pool.lifecycle.sessions.get(session_id), pool.loads
            if session and session.owner and session in pool.placement.suspension.wanted:
                others = [x for x in session.owner.sessions.values() if x.state is State.RUNNING]
                staying = sum(loads.is_active(x) or not loads.may_export(x) for x in others)
                return staying == self._config.slots and not loads.best_worker(session)
        return False

    def _is_replaced(self, worker_id: str) -> bool:
        """Its drain then waits for the sessions that may not reopen."""
        for pools in (director.pools for director in self.cluster.directors):
            worker = pools.worker(worker_id)
            if worker and worker.version and pools[worker.pool].registry.versions:
                return worker.version is not pools[worker.pool].registry.current
        return False

    def _check_release(self) -> None:
        self._have_users(User.close_all)
        self._expect_none("left over", lambda user: [*user.sessions] or leftovers(self.cluster))

    def _check_ends(self) -> None:
        for user in self.users:
            if self._conditions.hubs == 1:  # with two, a client leaves one after a short silence
                most = self._witness.hubs - 1 + self._broken_links[user]
                assert user.lost_links <= most, "a client's link broke for no cause"
            for tracked in user.tracked_sessions.values():
                closed = tracked.remote.closed
                if closed and closed.reason in ("lost", "lease_expired"):
                    self._witness.check_loss(closed, had_opened=bool(tracked.epoch))


def _fail(complaint: str) -> None:
    raise AssertionError(complaint)
