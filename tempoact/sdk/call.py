"""One operation under way, between the thread that waits for it and the loop that runs it."""

import math
import threading
import time
from collections.abc import Callable
from typing import Generic, Protocol

from tempoact.errors import Error
from tempoact.sdk.actor import ClientActor
from tempoact.sdk.operations import Due, Operation, Result, Undo
from tempoact.sdk.remote import Watchers
from tempoact.transport.loop import Loop


class Carrier(Protocol):
    actor: ClientActor
    loop: Loop

    @property
    def is_open(self) -> bool: ...

    def timeout_error(self, timeout_s: float) -> Error: ...


class Call(Generic[Result]):
    """The caller only posts tasks and sleeps, so it can be interrupted anywhere without harm.

    It also keeps the timer, since its sleep is more exact than the loop's.
    """

    _result: Result

    def __init__(
        self, carrier: Carrier, operation: Operation[Result], watchers: Watchers, timeout_s: float
    ) -> None:
        self.done = False
        self.notify: Callable[[], object] = lambda: None  # that it is done, or is to wake sooner
        self._carrier = carrier
        self._operation = operation
        self._watchers = watchers
        self._timeout_s = timeout_s
        self._deadline = self._wake_at = time.monotonic() + timeout_s
        self._error: BaseException | None = None
        self._undo: Undo | None = None

    @property
    def sleep_s(self) -> float:
        return min(max(0.0, self._wake_at - time.monotonic()), threading.TIMEOUT_MAX)

    def resume(self) -> None:
        self._carrier.loop.post(self._advance)

    def time_is_up(self) -> None:
        self._wake_at = math.inf
        self.resume()

    def outcome(self) -> Result:
        if self._error is None:
            return self._result
        try:
            raise self._error
        finally:
            self._error = self._undo = None  # it is delivered, and its traceback leads back here

    def cancel(self) -> None:
        self._carrier.loop.post(self._withdraw)

    # In the loop's turn.

    def _advance(self) -> None:
        if self.done:
            return
        try:
            wake_at = self._run_until_it_waits()
        except StopIteration as stop:
            self._result = stop.value
        except BaseException as error:
            self._error = error
        else:
            self._watchers.add(self.resume)
            if wake_at < self._wake_at:
                self._wake_at = wake_at
                self.notify()
            return
        self._finish()
        self.notify()

    def _run_until_it_waits(self) -> float:
        now = self._carrier.actor.out.now = time.monotonic()
        step = next(self._operation)
        while True:
            if callable(step):
                self._undo = step
                step = next(self._operation)
            elif not self._carrier.is_open:
                step = self._operation.throw(Error("closed", "the client is closed"))
            elif isinstance(step, Due):
                return step
            elif now >= self._deadline:
                step = self._operation.throw(self._carrier.timeout_error(self._timeout_s))
            else:
                return min(step, self._deadline)

    def _withdraw(self) -> None:
        self._carrier.actor.out.now = time.monotonic()
        self._finish()
        self._operation.close()
        if self._undo:
            self._undo()
            self._watchers.ring()

    def _finish(self) -> None:
        self.done = True
        self._watchers.discard(self.resume)
