"""The I/O thread's end of the ticks' observations: it checks all, and keeps the newest good one."""

import math
from contextlib import suppress
from typing import Any

from tempoact.errors import Error
from tempoact.sdk.control.buffer import ActionBuffer, Moment, Recent
from tempoact.sdk.control.history import stack_history
from tempoact.sdk.control.observations import frozen_bytes, thaw
from tempoact.sdk.remote import RemoteSession
from tempoact.transport.wire import cameras

_CHEAP_COPY_BYTES = 64 * 1024


class Intake:
    def __init__(self, buffer: ActionBuffer, remote: RemoteSession) -> None:
        self.moment: Moment | None = None  # of the observation that is ready to be sent
        self.ticked_at = -math.inf
        self._buffer = buffer
        self._remote = remote
        self._newest: dict[str, Any] = {}
        self._older: Recent = ()
        self._is_large = False

    def clear(self) -> None:
        self._buffer.observed.clear()
        self.moment = None

    def collect(self) -> None:
        buffer = self._buffer
        for _ in range(len(buffer.observed)):
            episode, self.ticked_at, recent = buffer.observed.popleft()
            step, frozen = recent[-1]
            try:
                self._newest = thaw(frozen, buffer.options.allow_nonfinite)
            except Error as error:
                self.refuse(step, error)
            else:
                self.moment, self._older = Moment(episode, step, self.ticked_at), recent[:-1]
                self._is_large = frozen_bytes(frozen) > _CHEAP_COPY_BYTES
        if buffer.passed_over_at > self.ticked_at:  # the next tick will have a fresher one
            self.ticked_at, self.moment = buffer.passed_over_at, None

    def ask_for(self, send_at: float, send_below_s: float) -> None:
        """Have the ticks copy a large observation only if a send could draw on it."""
        buffer, steps = self._buffer, self._buffer.options.history_steps
        early_s = steps * buffer.cadence.step_s
        buffer.copy_below_s = send_below_s + early_s if self._is_large else math.inf
        # A chunk's arrival can bring a send forward, which leaves no time to gather a history.
        buffer.copy_at = send_at - early_s if self._is_large and steps == 1 else -math.inf

    def take(self) -> dict[str, Any]:
        """The model's input, but for its "control" key."""
        assert self.moment is not None
        options, observation = self._buffer.options, self._newest
        by_step, self.moment = {self.moment.step: observation}, None
        if options.history:
            for step, frozen in self._older:
                with suppress(Error):  # its tick has been told
                    by_step[step] = thaw(frozen, options.allow_nonfinite)
            observation = stack_history(by_step, options.history)
        if options.encoding == "jpeg":
            observation = cameras.compress(observation)
        return observation

    def refuse(self, step: int, error: Error) -> None:
        self._remote.errors.append(Error(error.code, f"at step {step}, {error.message}"))
        self._remote.waiters.wake()
