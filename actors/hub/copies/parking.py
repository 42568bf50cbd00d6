"""Ending a session that could have gone on. A named one first gives the store its last state."""

from functools import partial
from typing import NamedTuple

from tempoact.actors.hub.copies.snapshots import Snapshots
from tempoact.actors.hub.core.lifecycle import Lifecycle
from tempoact.actors.hub.core.members import Session
from tempoact.actors.hub.core.registry import Registry
from tempoact.actors.hub.core.states import Event
from tempoact.actors.messages.client import CloseReason
from tempoact.actors.pieces import Snapshot
from tempoact.errors import Code, Error

REPLACED = Error("closed", "another session has replaced it")
_PASSING = ("lease_expired", "lost", "shutdown")  # after which a named session's client may go on


class _Ending(NamedTuple):
    reason: CloseReason
    error: Error
    deadline: float


class Parking:
    def __init__(self, registry: Registry, lifecycle: Lifecycle, snapshots: Snapshots) -> None:
        self.sessions: dict[Session, _Ending] = {}  # that wait for their last snapshot
        self._hub = registry
        self._lifecycle = lifecycle
        self._snapshots = snapshots
        lifecycle.listeners.append(self._hear)

    def release(self, session: Session, reason: CloseReason, error: Error) -> None:
        if session.spec.name is not None and reason in _PASSING:
            # The code tells its client to look for another hub.
            code: Code = "loading" if reason == "shutdown" else error.code
            reason, error = "parked", Error(code, error.message)
        if session in self.sessions:
            return
        if not _needs_last_snapshot(session):
            self._lifecycle.end(session, reason, error)
            return
        deadline = self._hub.out.now + self._hub.settings.transfer_timeout_s
        self.sessions[session] = _Ending(reason, error, deadline)
        self._snapshots.want_last(session, partial(self._finish, session))

    def replace(self, session: Session) -> None:
        session.is_replaced = True
        self.release(session, "closed", REPLACED)

    def tick(self) -> None:
        for session, ending in list(self.sessions.items()):
            if session.owner is None or self._hub.out.now >= ending.deadline:
                self._finish(session, None)

    def _finish(self, session: Session, last: Snapshot | Error | None) -> None:
        if ending := self.sessions.pop(session, None):
            if isinstance(last, Snapshot):
                session.journal.draft = last
            self._lifecycle.end(session, ending.reason, ending.error)

    def _hear(self, session: Session, event: Event, _: Error | None) -> None:
        if event is Event.END:
            self.sessions.pop(session, None)


def _needs_last_snapshot(session: Session) -> bool:
    """A model that rebuilds has chosen its records over copies of its large state."""
    if session.spec.name is None or session.owner is None or session.model.recovery == "rebuild":
        return False
    return not session.journal.is_exact(session.ledger.next_index)
