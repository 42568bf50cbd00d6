"""Admission: which sessions get in, wait, or are refused."""

import math
from typing import NamedTuple

from tempoact.actors.hub.copies.parking import Parking
from tempoact.actors.hub.core.lifecycle import Lifecycle
from tempoact.actors.hub.core.loads import UNIT, Loads
from tempoact.actors.hub.core.members import Session
from tempoact.actors.hub.core.registry import Registry
from tempoact.actors.hub.core.states import Event, State
from tempoact.actors.hub.core.versions import Version
from tempoact.actors.hub.placement.suspension import Suspension
from tempoact.actors.messages import client
from tempoact.errors import Error

_HOLD_S = 5.0  # for a client to go back to the session that a refused one has replaced
_MODEL_REFUSALS = ("bad_input", "bad_snapshot", "model_error")


class _HeldPlace(NamedTuple):
    """For a session like the refused one, which it must not keep alive."""

    replaces: str | None
    rows: int
    demand: float
    version: Version
    until: float


class Admission:
    def __init__(
        self,
        registry: Registry,
        lifecycle: Lifecycle,
        loads: Loads,
        suspension: Suspension,
        parking: Parking,
    ) -> None:
        self._hub = registry
        self._lifecycle = lifecycle
        self._loads = loads
        self._suspension = suspension
        self._parking = parking
        self._queue = lifecycle.in_state[State.QUEUED]
        self._replacers: set[Session] = set()  # that have another's place, and have yet to open
        self._held: dict[str, _HeldPlace] = {}  # by link. Each counts as a session
        lifecycle.listeners.append(self._hear)

    @property
    def queued(self) -> int:
        return len(self._queue)

    @property
    def has_waiters(self) -> bool:
        return bool(self._queue or self._suspension.wanted)

    @property
    def is_full(self) -> bool:
        admitted = len(self._lifecycle.sessions) - len(self._queue) + self._count_held()
        return admitted >= self._hub.settings.max_sessions

    def unplaced(self, version: Version) -> int:
        admitted = self._loads.version_totals(version).admitted
        return admitted[State.PREPARING] + admitted[State.UNPLACED]

    def request(self, newcomer: Session) -> None:
        """Let it in, leave it in the queue, or raise the reason for refusing it."""
        if newcomer.spec.rows:
            self._check_vector(newcomer)
        if self._takes_held_place(newcomer) or self._vacate_for(newcomer):
            self._replacers.add(newcomer)
            self._admit(newcomer)
            return
        behind = len(self._queue) > 1 and self._may_wait(newcomer)
        obstacle = "others are waiting" if behind else self._obstacle(newcomer)
        if obstacle is None:
            self._admit(newcomer)
        elif not self._may_wait(newcomer):
            self._refuse_replaced(newcomer, obstacle)
        elif len(self._queue) > (most := self._hub.settings.admission_queue):
            self._hub.counters["rejected"] += 1
            raise Error("at_capacity", obstacle + bool(most) * ", and the admission queue is full")
        else:
            self._hub.out.send(newcomer.link, client.Queued(newcomer.id))

    def check_room(self, version: Version) -> None:
        """A quick look, before a session is read from the store."""
        if self.is_full or self._loads.all_free_slots(version, 0) <= self.unplaced(version):
            raise Error("at_capacity", "the server has no room for another session")

    def advance(self, first: Session) -> bool:
        """Return whether the first in the queue has left it."""
        if (obstacle := self._obstacle(first)) is None:
            self._admit(first)
        elif not self._may_wait(first):
            self._refuse_replaced(first, obstacle)
        return first.state is not State.QUEUED

    def forget_client(self, link: str) -> None:
        self._held.pop(link, None)

    def _hear(self, session: Session, event: Event, error: Error | None) -> None:
        if event in (Event.COMMIT, Event.END) and session in self._replacers:
            self._replacers.remove(session)
            if event is Event.END and error and error.code in _MODEL_REFUSALS:
                spec, until = session.spec, self._hub.out.now + _HOLD_S
                held = _HeldPlace(spec.replaces, spec.rows, session.demand, session.version, until)
                self._held[session.link] = held

    def _count_held(self) -> int:
        if self._held:
            now = self._hub.out.now
            self._held = {link: each for link, each in self._held.items() if now < each.until}
        return len(self._held)

    def _takes_held_place(self, newcomer: Session) -> bool:
        if not (self._count_held() and (held := self._held.get(newcomer.link))):
            return False
        is_alike = (newcomer.spec.replaces, newcomer.spec.rows) == (held.replaces, held.rows)
        if not is_alike or newcomer.demand > held.demand:
            return False
        del self._held[newcomer.link]
        return self._loads.version_for(newcomer) is held.version

    def _check_vector(self, vector: Session) -> None:
        """One that not even an empty worker could hold would stop the queue for good."""
        rows, workers = vector.spec.rows, self._hub.in_service(self._loads.version_for(vector))
        most_rows = [
            ready.slots if ready.model.rows_take_slots else ready.budget_bytes // ready.state_bytes
            for ready in (worker.ready for worker in workers)
            if ready and (ready.model.rows_take_slots or ready.state_bytes)
        ]
        if workers and len(most_rows) == len(workers) and rows > max(most_rows):
            self._hub.counters["rejected"] += 1
            text = f"a vector of {rows} rows needs one worker with room for as many states"
            cure = "`slots`, `max_sessions` and its memory set that"
            raise Error("at_capacity", f"{text}, but the most is {max(most_rows)}; {cure}")

    def _may_wait(self, newcomer: Session) -> bool:
        """A copy for a replaced version might never get in, and would hold up all behind it."""
        return self._loads.version_for(newcomer) is self._hub.current

    def _refuse_replaced(self, newcomer: Session, obstacle: str) -> None:
        self._hub.counters["rejected"] += 1
        text = f"it needs the replaced version {newcomer.model.fingerprint:.200}, and {obstacle}"
        self._lifecycle.end(newcomer, "refused", Error("at_capacity", text))

    def _admit(self, session: Session) -> None:
        if (version := self._loads.version_for(session)) is not session.version:
            self._lifecycle.start_afresh(session, version)
        self._hub.counters["admitted"] += 1
        self._lifecycle.apply(session, Event.ADMIT)
        if session.journal.has_base:
            self._lifecycle.apply(session, Event.PREPARED)

    def _obstacle(self, newcomer: Session) -> str | None:
        if self.is_full:
            return f"the server has its limit of {self._hub.settings.max_sessions} sessions"
        return self._lack_of_room(newcomer)

    def _lack_of_room(self, newcomer: Session) -> str | None:
        settings, loads = self._hub.settings, self._loads
        version = loads.version_for(newcomer)
        promised_slots = self.unplaced(version) + len(self._suspension.wanted) + self._count_held()
        free_slots = loads.all_free_slots(version, loads.state_bytes(newcomer, version))
        if free_slots <= promised_slots or not loads.best_worker(newcomer):
            return "no worker has room for another session"
        if settings.admit_by_compute:
            # Idle sessions count too: all of them may resume at once.
            demand = newcomer.demand + loads.version_totals(version).admitted_units / UNIT
            if demand > sum(math.floor(load.capacity) for load in loads.in_service(version)):
                return "another session would make those admitted late"
        return None

    def _vacate_for(self, newcomer: Session) -> bool:
        """End the session that it replaces, and return whether that one had been admitted."""
        spec = newcomer.spec
        replaced = self._lifecycle.by_link[newcomer.link].get(spec.replaces or "")
        if replaced is None or replaced is newcomer or replaced in self._parking.sessions:
            return False
        if newcomer.demand > replaced.demand:
            raise Error("bad_input", "a session cannot replace one that needs fewer chunks")
        if spec.rows != replaced.spec.rows:
            raise Error("bad_input", "a session can only replace one that has as many rows")
        if spec.parent == replaced.id and spec.at is None:
            raise Error("bad_input", "a fork can replace its parent only with `at`")
        moves_over = self._loads.version_for(newcomer) is not replaced.version
        if moves_over and (lack := self._lack_of_room(newcomer)):  # that one's slot is of no use
            raise Error("at_capacity", lack)
        was_admitted = replaced.state is not State.QUEUED
        self._parking.replace(replaced)
        return was_admitted
