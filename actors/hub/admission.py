"""Admission: which sessions get in, wait, or are refused."""

import math

from tempoact.actors.hub.lifecycle import Event, Lifecycle, Session, State
from tempoact.actors.hub.loads import UNIT, Loads
from tempoact.actors.hub.registry import Registry
from tempoact.actors.hub.suspension import Suspension
from tempoact.actors.messages import client
from tempoact.errors import Error


class Admission:
    def __init__(
        self, registry: Registry, lifecycle: Lifecycle, loads: Loads, suspension: Suspension
    ) -> None:
        self._hub = registry
        self._lifecycle = lifecycle
        self._loads = loads
        self._suspension = suspension
        self._queue = lifecycle.in_state[State.QUEUED]

    @property
    def unplaced(self) -> int:
        in_state = self._lifecycle.in_state
        return len(in_state[State.PREPARING]) + len(in_state[State.UNPLACED])

    @property
    def has_waiters(self) -> bool:
        return bool(self._queue or self._suspension.wanted)

    @property
    def is_full(self) -> bool:
        admitted = len(self._lifecycle.sessions) - len(self._queue)
        return admitted >= self._hub.settings.max_sessions

    def request(self, newcomer: Session) -> None:
        """Let it in, leave it in the queue, or raise the reason for refusing it."""
        if self._vacate_for(newcomer):
            self.admit(newcomer)
            return
        obstacle = "others are waiting" if len(self._queue) > 1 else self.obstacle(newcomer)
        if obstacle is None:
            self.admit(newcomer)
        elif len(self._queue) > (most := self._hub.settings.admission_queue):
            self._hub.counters["rejected"] += 1
            raise Error("at_capacity", obstacle + bool(most) * ", and the admission queue is full")
        else:
            self._hub.out.send(newcomer.link, client.Queued(newcomer.id))

    def admit(self, session: Session) -> None:
        self._hub.counters["admitted"] += 1
        self._lifecycle.apply(session, Event.ADMIT)
        if session.journal.has_base:
            self._lifecycle.apply(session, Event.PREPARED)

    def obstacle(self, newcomer: Session) -> str | None:
        settings, loads = self._hub.settings, self._loads
        if self.is_full:
            return f"the server has its limit of {settings.max_sessions} sessions"
        promised_slots = self.unplaced + len(self._suspension.wanted)
        free_slots = loads.all_free_slots(loads.state_bytes(newcomer))
        if free_slots <= promised_slots or not loads.best_worker(newcomer):
            return "no worker has room for another session"
        if settings.admit_by_compute:
            # Idle sessions count too: all of them may resume at once.
            demand = newcomer.weight + loads.admitted_units / UNIT
            if demand > sum(math.floor(load.capacity) for load in loads.in_service()):
                return "another session would make those admitted late"
        return None

    def _vacate_for(self, newcomer: Session) -> bool:
        """End the session that it replaces, and return whether that one had been admitted."""
        spec = newcomer.spec
        replaced = self._lifecycle.by_link[newcomer.link].get(spec.replaces or "")
        if replaced is None or replaced is newcomer:
            return False
        if newcomer.weight > replaced.weight:
            raise Error("bad_input", "a session cannot replace one with a lower rate")
        if spec.parent == replaced.id and spec.at is None:
            raise Error("bad_input", "a fork can replace its parent only with `at`")
        was_admitted = replaced.state is not State.QUEUED
        self._lifecycle.end(replaced, "closed", Error("closed", "another session has replaced it"))
        return was_admitted
