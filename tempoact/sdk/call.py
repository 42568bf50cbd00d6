"""One operation under way, between the thread that waits for it and the actor that runs it."""

import threading
import time
from collections.abc import Callable
from typing import Generic

from tempoact.errors import Error
from tempoact.sdk.actor import ClientActor
from tempoact.sdk.operations import Operation, Result, Undo
from tempoact.sdk.remote import Action, Waiters


class Call(Generic[Result]):
    """The caller only posts messages and sleeps, so it can be interrupted anywhere without harm.

    The caller also keeps the timer, because its sleep is more exact than the loop's.
    """

    _result: Result

    def __init__(
        self,
        actor: ClientActor,
        operation: Operation[Result],
        timeout_s: float,
        timeout_error: Callable[[float], Error],
    ) -> None:
        self.done = False
        self.notify: Action = lambda: None  # that the call is done, or that `wake_at` is sooner
        self.wake_at = self._deadline = time.monotonic() + timeout_s
        self._actor = actor
        self._operation = operation
        self._timeout_s = timeout_s
        self._timeout_error = timeout_error
        self._error: BaseException | None = None
        self._undo: Undo | None = None
        self._waiters: Waiters | None = None

    def sleep_s(self) -> float:
        return min(max(0.0, self.wake_at - time.monotonic()), threading.TIMEOUT_MAX)

    def outcome(self) -> Result:
        if self._error is None:
            return self._result
        try:
            raise self._error
        finally:
            self._error = self._undo = None  # it is delivered, and its traceback leads back here

    # In the actor's turn.

    def advance(self) -> None:
        if self.done:
            return
        self._stop_waiting()
        try:
            self._run_until_it_waits()
            return
        except StopIteration as stop:
            self._result = stop.value
        except BaseException as error:
            self._error = error
        self.done = True
        self.notify()

    def cancel(self) -> None:
        self.done = True
        self._stop_waiting()
        self._operation.close()
        if self._undo:
            self._undo.action()
            self._undo.waiters.wake()

    def _run_until_it_waits(self) -> None:
        step = next(self._operation)
        while True:
            if isinstance(step, Undo):
                self._undo = step
                step = next(self._operation)
            elif self._actor.stopped:
                step = self._operation.throw(Error("closed", "the client is closed"))
            elif step.can_time_out and self._actor.now >= self._deadline:
                step = self._operation.throw(self._timeout_error(self._timeout_s))
            else:
                break
        self._waiters = step.waiters
        step.waiters.add(self.advance)
        wake_at = min(step.until, self._deadline) if step.can_time_out else step.until
        if wake_at < self.wake_at:
            self.wake_at = wake_at
            self.notify()

    def _stop_waiting(self) -> None:
        if self._waiters:
            self._waiters.discard(self.advance)
