"""Drains: a worker takes no new sessions, and hands its own to others, one at a time.

An operator's drain fails if it cannot finish. A worker that is leaving has no way back, so its
drain is tried again until the worker goes. So is that of a version that has been replaced, whose
sessions reopen on the new one if they may, and otherwise stay until they end. A drain that an
earlier hub began fails only once the other workers have had time to join again.
"""

import math
from weakref import WeakKeyDictionary

from tempoact.actors.hub.copies.moves import Moves
from tempoact.actors.hub.core.announcements import announce_worker
from tempoact.actors.hub.core.lifecycle import Lifecycle
from tempoact.actors.hub.core.loads import Loads
from tempoact.actors.hub.core.members import Session, Worker
from tempoact.actors.hub.core.registry import Registry, Requester
from tempoact.actors.hub.core.states import Event
from tempoact.actors.hub.placement.suspension import Suspension
from tempoact.errors import Error

_ATTEMPTS = 3  # for each session
_RETRY_S = 0.25  # so that a drain that is stuck does not cost every message a search


class Drains:
    def __init__(
        self,
        registry: Registry,
        lifecycle: Lifecycle,
        loads: Loads,
        moves: Moves,
        suspension: Suspension,
    ) -> None:
        self._hub = registry
        self._lifecycle = lifecycle
        self._loads = loads
        self._moves = moves
        self._suspension = suspension
        self._requesters: dict[Worker, list[Requester]] = {}
        self._failures: dict[Session, list[str]] = {}  # of its moves in this drain
        self._retry_at: WeakKeyDictionary[Worker, float] = WeakKeyDictionary()
        self._stuck_since: WeakKeyDictionary[Worker, float] = WeakKeyDictionary()
        lifecycle.listeners.append(self._hear)

    def start(self, worker: Worker, requester: Requester) -> None:
        worker.draining = True
        self._hub.tell_standing(worker)
        self._forgive(worker)
        self._requesters.setdefault(worker, []).append(requester)

    def leave(self, worker: Worker) -> None:
        worker.draining = worker.leaving = True
        announce_worker(worker, "leaving")
        self._forgive(worker)

    def undo(self, worker: Worker, requester: Requester) -> None:
        if worker.leaving:
            raise Error("busy", f"worker {worker.id} has been told to stop, and is leaving")
        self._return_to_service(worker)
        self._answer(worker, Error("handoff_failed", "the drain was undone"))
        self._hub.answer(requester)

    def advance(self) -> None:
        for worker in [each for each in self._requesters if each.state != "draining"]:  # or it died
            self._answer(worker)
        for worker in self._hub.workers.values():
            is_due = worker.draining and self._hub.out.now >= self._retry_at.get(worker, -math.inf)
            if is_due and worker.sessions and not worker.handoff:
                self._move_one(worker)

    def _move_one(self, worker: Worker) -> None:
        stuck, staying = [], False
        # Those who are playing go first, since time or room may run out.
        for session in sorted(worker.sessions.values(), key=self._loads.is_active, reverse=True):
            version = self._loads.successor(session)
            if len(self._failures.get(session, ())) >= _ATTEMPTS:
                stuck.append(session)
            elif self._loads.best_worker(session, version) is None:
                if self._suspension.make_room(self._hub.in_service(session.version)):
                    return
                if staying := worker.version is not self._hub.current:
                    continue
                text = f"no other worker has room for the {len(worker.sessions)} sessions left"
                self._give_up(worker, Error("at_capacity", text))
                return
            elif (target := self._loads.best_worker(session, version, for_handoff=True)) is None:
                self._retry_at[worker] = self._hub.out.now + _RETRY_S  # or when a handoff ends
                return
            elif self._moves.can_hand_off(session, target):
                with self._lifecycle.guard(session):
                    self._moves.hand_off(session, target)
                return
        if staying:
            self._retry_at[worker] = self._hub.out.now + _RETRY_S
        elif len(stuck) == len(worker.sessions):
            names, why = ", ".join(each.id for each in stuck), self._failures[stuck[0]][-1]
            text = f"{len(stuck)} sessions could not be moved ({names:.1000}); the first: {why}"
            self._give_up(worker, Error("handoff_failed", text))

    def _give_up(self, worker: Worker, error: Error) -> None:
        now = self._hub.out.now
        stuck_s = now - self._stuck_since.setdefault(worker, now)
        is_early = worker not in self._requesters and stuck_s < self._hub.settings.lease_s
        if worker.leaving or is_early:
            self._retry_at[worker] = now + _RETRY_S
        else:
            self._return_to_service(worker)
        self._answer(worker, error)

    def _return_to_service(self, worker: Worker) -> None:
        worker.draining = False
        self._hub.tell_standing(worker)
        self._forgive(worker)

    def _answer(self, worker: Worker, error: Error | None = None) -> None:
        for requester in self._requesters.pop(worker, ()):
            self._hub.answer(requester, error)

    def _forgive(self, worker: Worker) -> None:
        for session in [each for each in self._failures if each.owner is worker]:
            del self._failures[session]

    def _hear(self, session: Session, event: Event, error: Error | None) -> None:
        if event in (Event.COMMIT, Event.ABORT) and session.epoch:
            self._retry_at.clear()
        if event is Event.ABORT and error and session.owner and session.owner.draining:
            self._failures.setdefault(session, []).append(error.message)
        elif event in (Event.COMMIT, Event.LOSE, Event.END):
            self._failures.pop(session, None)
