"""The I/O thread's end of the ticks' observations: it checks all, and keeps the newest good one."""

import math
from collections.abc import Callable
from typing import Any

from tempoact.errors import Error
from tempoact.sdk.control.buffer import ActionBuffer, Moment, Recent
from tempoact.sdk.control.history import stack_history
from tempoact.sdk.control.observations import frozen_bytes, thaw
from tempoact.transport.wire import cameras

_CHEAP_COPY_BYTES = 64 * 1024


class Intake:
    def __init__(self, buffer: ActionBuffer, refuse: Callable[[Moment, Error], None]) -> None:
        self.moment: Moment | None = None  # of the observation that is ready to be sent
        self.ticked_at = -math.inf
        self._buffer = buffer
        self._refuse = refuse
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
            moment = Moment(episode, step, self.ticked_at)
            try:
                self._newest = thaw(frozen, buffer.options.allow_nonfinite)
            except Error as error:
                self._refuse(moment, error)
            else:
                self.moment, self._older = moment, recent[:-1]
                self._is_large = frozen_bytes(frozen) > _CHEAP_COPY_BYTES
        if buffer.passed_over_at > self.ticked_at:  # the next tick will have a fresher one
            self.ticked_at, self.moment = buffer.passed_over_at, None

    def ask_for(self, send_at: float, send_below_s: float) -> None:
        """Have the ticks copy a large observation only if it may be sent.

        Any may be part of a history, since a stall or `prime` can bring a send forward.
        """
        buffer = self._buffer
        if self._is_large and buffer.options.history_steps == 1:
            early_s = buffer.cadence.step_s
            buffer.copy_at, buffer.copy_below_s = send_at - early_s, send_below_s + early_s
        else:
            buffer.copy_at, buffer.copy_below_s = -math.inf, math.inf

    def take(self) -> dict[str, Any]:
        """The model's input, but for its "control" key."""
        assert self.moment is not None
        options, observation = self._buffer.options, self._newest
        moment, self.moment = self.moment, None
        if options.history:
            observation = stack_history(observation, dict(self._older), moment, options)
        if options.encoding == "jpeg":
            observation = cameras.compress(observation, self._newest)
        return observation
