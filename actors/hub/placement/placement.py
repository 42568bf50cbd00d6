"""Placement: which worker each session should be on, and who gets a slot that comes free."""

import math
from collections import OrderedDict
from itertools import islice
from typing import NamedTuple
from weakref import WeakKeyDictionary

from tempoact.actors.hub.copies.blame import Blame
from tempoact.actors.hub.copies.moves import Moves
from tempoact.actors.hub.copies.parking import Parking
from tempoact.actors.hub.core.lifecycle import Lifecycle
from tempoact.actors.hub.core.loads import Loads
from tempoact.actors.hub.core.members import Session, Worker
from tempoact.actors.hub.core.registry import Registry, Requester
from tempoact.actors.hub.core.states import Event, State
from tempoact.actors.hub.placement.admission import Admission
from tempoact.actors.hub.placement.drains import Drains
from tempoact.actors.hub.placement.suspension import Suspension
from tempoact.actors.messages.client import InputMode
from tempoact.actors.policies.policy import Activity, Handoff, Load, Migration
from tempoact.errors import Error
from tempoact.transport.wire.link import TICK_S

_SETTLE_CHUNKS = 4  # the rebalancer's hysteresis: a moved session stays for this long
_PINNED_S = 60.0  # and one that an operator placed, for this long
_SCAN_LIMIT = 32  # the waiting sessions that one message looks at; a tick looks at all
_PASS_LIMIT = 4
_OFF_DEVICE = (State.SUSPENDING, State.SUSPENDED, State.MOVING_SUSPENDED)


class _Request(NamedTuple):
    """A migration that waits for its turn."""

    target: str
    requester: Requester
    deadline: float


class Placement:
    def __init__(
        self,
        registry: Registry,
        lifecycle: Lifecycle,
        loads: Loads,
        moves: Moves,
        blame: Blame,
        parking: Parking,
    ):
        self.suspension = Suspension(registry, lifecycle, loads, moves, blame)
        self.drains = Drains(registry, lifecycle, loads, moves, self.suspension)
        self.admission = Admission(registry, lifecycle, loads, self.suspension, parking)
        self._hub = registry
        self._out = registry.out
        self._settings = registry.settings
        self._lifecycle = lifecycle
        self._loads = loads
        self._moves = moves
        self._parking = parking
        self._requests = OrderedDict[Session, _Request]()
        self._pinned_until: dict[Session, float] = {}  # the rebalancer leaves these alone
        self._rebalance_at = -math.inf
        self._migrations: list[Migration] = []  # that wait for another handoff to end
        self._lost_s = WeakKeyDictionary[Worker, float]()  # of play, in its present overload
        lifecycle.listeners.append(self._hear)

    def migrate(self, session: Session, target: Worker, requester: Requester) -> None:
        if session in self._requests:
            raise Error("busy", "another migration of this session is waiting")
        deadline = self._out.now + self._settings.transfer_timeout_s
        self._requests[session] = _Request(target.id, requester, deadline)

    def note_input(self, session: Session, mode: InputMode) -> None:
        if mode == "hold" and not self._loads.is_active(session):
            self._place_on_resume(session)
        self._loads.note_input(session, mode)
        if session.state in _OFF_DEVICE and mode != "pause":
            self.suspension.want(session)
            self.settle()

    def settle(self, most: int | None = _SCAN_LIMIT) -> None:
        """Give whatever room there is to those who wait, the longest-admitted first."""
        guard = self._lifecycle.guard
        self._place_waiting()
        for session in list(islice(self.suspension.wanted, most)):
            with guard(session):
                self.suspension.swap_in(session)
        for session, request in list(islice(self._requests.items(), most)):
            with guard(session):
                self._serve(session, request)
        self.drains.advance()
        while first := self._lifecycle.first(State.QUEUED):
            with guard(first):
                if not self.admission.advance(first):
                    break
            self._place_waiting()

    def tick(self) -> None:
        self.suspension.tick()
        limit_s = self._settings.recovery_timeout_s
        for session in list(self._lifecycle.in_state[State.UNPLACED]):
            if self._out.now >= session.since + limit_s:
                text = f"{self._lack(session)} within {limit_s:g} s"
                self._parking.release(session, "lost", Error("lost", text))
            elif self._is_stranded(session):
                old, new = session.model.fingerprint, self._hub.current.model.fingerprint
                text = f"its version {old!r:.200} has been replaced by {new!r:.200}, and has left"
                self._parking.release(session, "lost", Error("lost", text))
            elif session.version is not self._hub.current:  # those before it may be stuck for good
                with self._lifecycle.guard(session):
                    self._place(session)
        if len(self._hub.workers) > 1 and self._lifecycle.sessions:
            self._count_lost_play()
            self._rebalance()
        self.settle(most=None)

    def _is_stranded(self, session: Session) -> bool:
        hub = self._hub
        if session.is_new or not hub.is_gone(session.version) or session.may_go_to(hub.current):
            return False
        return hub.accepts(hub.current, session.model.fingerprint) is not None

    def _lack(self, session: Session) -> str:
        hub, version = self._hub, self._loads.version_for(session)
        if hub.in_service(version) or (
            session.may_go_to(hub.current) and hub.in_service(hub.current)
        ):
            return "no worker had room for it"
        if version is hub.current:
            return "no worker came into service"
        name = version.model.fingerprint
        return f"its version {name!r:.200} has been replaced, and no worker of that came back"

    def _place_waiting(self) -> None:
        """Smaller states go past a few that fit nowhere."""
        for version in self._hub.versions:
            waiting, passed = self._loads.version_totals(version).unplaced, 0
            while passed < _PASS_LIMIT and (session := next(islice(waiting, passed, None), None)):
                with self._lifecycle.guard(session):
                    passed += not self._place(session)
            if passed:
                workers = self._hub.workers.values()
                self.suspension.make_room([each for each in workers if each.version is version])

    def _place(self, session: Session) -> bool:
        """It keeps its state if it can, and goes to the current version only otherwise."""
        loads = self._loads
        target = loads.best_worker(session) if session.can_rebuild else None
        if target := target or loads.best_worker(session, loads.successor(session)):
            self._moves.place(session, target)
        return target is not None

    def _place_on_resume(self, session: Session) -> None:
        """Called as an idle session resumes, before it counts as active."""
        owner, loads = session.owner, self._loads
        if session.state is not State.RUNNING or session in self._requests:
            return
        if owner is None or not owner.in_service or owner.handoff or self._is_pinned(session):
            return
        if len(self._hub.workers) == 1 or not (here := loads.of(owner)).demand:
            return  # there is nowhere to go, or nobody to get away from
        all_loads = loads.in_service(session.version, loads.state_bytes(session), for_handoff=True)
        others = [load for load in all_loads if load.worker != owner.id]
        there = self._hub.policy.place_on_resume(here, others)
        if there and self._pays(session, here, there, "resuming"):
            self._moves.hand_off(session, self._hub.workers[there.worker])

    def _serve(self, session: Session, request: _Request) -> None:
        name, requester, deadline = request
        target, answer = self._hub.workers.get(name), self._hub.answer
        if target is None or target.draining:
            answer(requester, Error("handoff_failed", f"worker {name} is out of service"))
        elif session.owner is target and session.target is None:
            answer(requester)
        elif target.ready and target.version and not session.may_go_to(target.version):
            answer(requester, Error("handoff_failed", f"worker {name} runs another version"))
        elif target.ready and self._moves.can_hand_off(session, target):
            if self._loads.has_room(target, session):
                self._moves.hand_off(session, target, requester)
            else:
                answer(requester, Error("at_capacity", f"worker {name} has no free slot"))
        elif self._out.now >= deadline:
            answer(requester, Error("handoff_failed", "the handoff never got its turn"))
        else:
            return
        del self._requests[session]
        self._pinned_until[session] = self._out.now + _PINNED_S

    def _count_lost_play(self) -> None:
        for worker in [each for each in self._hub.workers.values() if each.ready]:
            load = self._loads.of(worker)
            if (excess := load.demand - load.capacity) > 0:
                self._lost_s[worker] = self._lost_s.get(worker, 0.0) + excess * TICK_S
            else:
                self._lost_s.pop(worker, None)

    def _rebalance(self) -> None:
        policy, workers, now = self._hub.policy, self._hub.workers, self._out.now
        if now >= self._rebalance_at:
            period_s = policy.rebalance_every_s
            self._rebalance_at = (now // period_s + 1) * period_s if period_s else now
            self._migrations = [
                migration
                for version in self._hub.versions
                for migration in policy.rebalance(self._loads.in_service(version, for_handoff=True))
            ]
        migrations, self._migrations = self._migrations, []
        for migration in migrations:
            ends = [workers.get(load.worker) for load in (migration.source, migration.target)]
            if any(worker and worker.handoff for worker in ends):
                self._migrations.append(migration)
            elif all(worker and worker.in_service for worker in ends):
                self._start_migration(migration)

    def _start_migration(self, migration: Migration) -> None:
        hub, loads, now = self._hub, self._loads, self._out.now
        here, there, active = migration
        source, target = hub.workers[here.worker], hub.workers[there.worker]
        movable = [
            session
            for session in (source.sessions.values() if active else loads.totals(source).idle)
            if (loads.activity[session].streaming or not active)
            and not (self._is_pinned(session) or session.ledger.is_unread(now))
            and session.version is target.version
            and self._moves.can_hand_off(session, target)
            and loads.has_room(target, session)
            and self._pays(session, here, there, "playing" if active else "idle")
        ]
        # The one with the most credit to last through the move, or the likeliest to resume.
        if session := max(movable, key=lambda each: each.ledger.timeline.dry_at, default=None):
            if active:
                self._pinned_until[session] = now + _SETTLE_CHUNKS * session.model.chunk_s
                self._lost_s.pop(source, None)
            with self._lifecycle.guard(session):
                self._moves.hand_off(session, target)

    def _pays(self, session: Session, here: Load, there: Load, activity: Activity) -> bool:
        hub = self._hub
        hold_s = self._moves.hold_s(session, hub.workers[there.worker])
        chunk_s = session.model.chunk_s / session.weight
        lost_s = self._lost_s.get(hub.workers[here.worker], 0.0)
        return hub.policy.pays(Handoff(here, there, activity, hold_s, chunk_s, lost_s))

    def _is_pinned(self, session: Session) -> bool:
        return self._out.now < self._pinned_until.get(session, -math.inf)

    def _hear(self, session: Session, event: Event, error: Error | None) -> None:
        if event is Event.ABORT:
            self._pinned_until[session] = self._out.now + self._settings.transfer_timeout_s
        elif event is Event.END:
            self._pinned_until.pop(session, None)
            if request := self._requests.pop(session, None):
                self._hub.answer(request.requester, error)
