"""The log of what happens to sessions and workers."""

import logging
from typing import Literal

from tempoact.actors.hub.core.lifecycle import Lifecycle
from tempoact.actors.hub.core.members import Session, Worker
from tempoact.actors.hub.core.states import Event
from tempoact.actors.hub.core.timeline import Late
from tempoact.errors import Error

_log = logging.getLogger("tempoact.hub")
_ORDINARY_ENDS = (
    "closed",
    "end_of_stream",
    "refused",
    "shutdown",
    "parked",
    "taken_over",
    "deleted",
)


class Announcements:
    def __init__(self, lifecycle: Lifecycle) -> None:
        self._lifecycle = lifecycle
        self._owners: dict[Session, str | None] = {}  # as they were before the event
        lifecycle.listeners.append(self._hear)

    def _hear(self, session: Session, event: Event, error: Error | None) -> None:
        former = self._owners.pop(session, None)
        owner = session.owner.id if session.owner else None
        if event is not Event.END:
            self._owners[session] = owner
        why = error and error.message
        match event:
            case Event.COMMIT if not session.epoch:
                _say(session, "opened", owner, f"opened on {owner}")
            case Event.COMMIT if session.cause == "reopen":
                text = f"reopened on {owner}, with version {session.model.fingerprint!r}"
                _say(session, "reopened", owner, text)
            case Event.COMMIT if former:
                _say(session, "moved", owner, f"moved from {former} to {owner}")
            case Event.COMMIT if session.is_unparking:
                _say(session, "unparked", owner, f"came out of the store, on {owner}")
            case Event.COMMIT:
                _say(session, "recovered", owner, f"recovered on {owner}")
            case Event.ABORT:
                _say(session, "move_failed", owner, f"stays on {owner}: {why!r}", logging.WARNING)
            case Event.LOSE if former:
                _say(session, "recovering", former, f"is recovering: {why!r}", logging.WARNING)
            case Event.ADOPT | Event.ADOPT_SUSPENDED:
                _say(session, "adopted", owner, f"was taken over from an earlier hub, on {owner}")
            case Event.RESUME:
                _say(session, "resumed", owner, "has its client back")
            case Event.END:
                reason = self._lifecycle.closed[-1].reason
                level = logging.INFO if reason in _ORDINARY_ENDS else logging.WARNING
                _say(session, "closed", former, f"ended as {reason}: {why!r}", level, reason=reason)


def announce_late(session: Session, late: Late) -> None:
    if _log.isEnabledFor(logging.DEBUG):
        text = f"got chunk {late.chunk_index} {late.late_s:.3f} s late; the cause: {late.cause}"
        _say(session, "late", late.worker, text, logging.DEBUG, reason=late.cause)


def announce_worker(worker: Worker, event: Literal["ready", "leaving", "left"]) -> None:
    name, verb = worker.id, "has" if event == "left" else "is"
    version = worker.version.model.fingerprint if worker.version else None
    extra = {"event": f"worker_{event}", "worker": name, "model": worker.pool, "version": version}
    text = "worker %s %s %s; its model is %r, version %r"
    _log.info(text, name, verb, event, worker.pool, version, extra=extra)


def announce_failure(worker_id: str, cause: str) -> None:
    extra = {"event": "worker_failed", "worker": worker_id}
    _log.warning("worker %s failed: %r", worker_id, cause, extra=extra)


def announce_loss(session_id: str, why: str) -> None:
    """Of a session that only an earlier hub knew."""
    extra = {"event": "closed", "session": session_id, "reason": "lost"}
    _log.warning("session %r ended as lost: %r", session_id, why, extra=extra)


def _say(
    session: Session,
    event: str,
    worker: str | None,
    text: str,
    level: int = logging.INFO,
    **more: str,
) -> None:
    """Users' text is quoted in the message, so it is safe with any program's handler."""
    label = session.spec.label
    extra = {"event": event, "session": session.id, "label": label, "worker": worker, **more}
    extra["version"] = session.model.fingerprint
    name = f"{session.id} {label!r}" if label else session.id
    _log.log(level, "session %s %s", name, text, extra=extra)
