"""Gets a control loop another session, when its own has ended or its server has forgotten it."""

import math

from tempoact.actors.messages import client
from tempoact.errors import Error
from tempoact.sdk import arguments
from tempoact.sdk.actor import ClientActor
from tempoact.sdk.remote import RemoteSession

_FINAL_REASONS = ("closed", "end_of_stream", "poisoned")
_RESUME_PATIENCE_S = 1.0  # a restarted hub would wait a whole lease for a worker that is gone too
_RETRY_S = 0.25


def is_final(closed: client.Closed | None) -> bool:
    """Whether a session's end was wanted, or its own fault."""
    return closed is not None and closed.reason in _FINAL_REASONS


class Reopener:
    def __init__(self, actor: ClientActor) -> None:
        self.failure: Error | None = None  # of the last attempt
        self._actor = actor
        self._attempt: RemoteSession | None = None
        self._detached_at = math.inf
        self._retry_at = -math.inf

    def poll(self, current: RemoteSession) -> RemoteSession | None:
        """Return the session that should take over, once it is open."""
        now, attempt = self._actor.now, self._attempt
        if current.attached:
            self.cancel()
            return None
        self._detached_at = min(self._detached_at, now)
        try:
            if attempt is None:
                is_lost = current.closed or now >= self._detached_at + _RESUME_PATIENCE_S
                if is_lost and now >= self._retry_at and self._actor.is_welcome:
                    self._attempt = self._actor.open(arguments.renamed(current.spec))
                return None
            attempt.check_open()
            if not attempt.assigned:
                return None
            _check_cadence(attempt, current)
        except Error as error:
            self._close_attempt()
            self.failure, self._retry_at = Error(*error.args), now + _RETRY_S
            return None
        self._attempt = None
        self.cancel()
        return attempt

    def cancel(self) -> None:
        self._close_attempt()
        self.failure, self._detached_at = None, math.inf

    def _close_attempt(self) -> None:
        if self._attempt:
            self._actor.close(self._attempt)
            self._attempt = None


def _check_cadence(new: RemoteSession, old: RemoteSession) -> None:
    """The robot ticks on at the old rate, which would play another at the wrong speed."""
    assert new.assigned is not None and old.assigned is not None
    now, before = ((each.chunk_items, each.rate) for each in (new.assigned, old.assigned))
    if now != before:
        text = "the server now makes chunks of {} at {:g} Hz, and this loop plays {} at {:g} Hz"
        raise Error("bad_config", text.format(*now, *before))
    if new.assigned.actions != old.assigned.actions:
        text = f"the server's model now declares the actions {new.assigned.actions}"
        raise Error("bad_config", f"{text}, and not {old.assigned.actions}")
