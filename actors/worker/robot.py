"""What a worker knows of a control loop's robot: its time, and what it has left to play."""

import math
from collections import deque

from tempoact.actors.messages.client import Control, Input, Observed
from tempoact.actors.messages.local import Need

_REMEMBERED_READINGS = 8  # few, so that a clock that drifts or was suspended is soon followed
_OLDEST_S = 1e9  # an observation may claim any age, and sums of times must not overflow


class Robot:
    def __init__(self, control: Control, chunk_items: int, rate: float) -> None:
        self.horizon = min(control.horizon or chunk_items, chunk_items)
        self._control = control
        self._rate = rate
        self._served_step = 0  # at which the last chunk begins
        self._starved_at = -math.inf

    def note_chunk(self, observed: Observed | None, now: float) -> None:
        self._served_step = observed.step if observed else 0
        self._starved_at = now + self.horizon / self._rate

    def need(self, observed: Observed, at: float, woken_at: float, *, crossed: bool) -> Need:
        """An observation that `crossed` the last chunk on its way did not count that chunk."""
        left = observed.left
        if crossed and observed.step >= self._served_step:
            left = self._served_step + self.horizon - observed.step
        return Need(
            self.horizon / self._rate,
            self._control.weight,
            self._control.waits,
            max(at, woken_at - _OLDEST_S),
            min(max(left, 0), self.horizon) / self._rate,
            max(woken_at, self._starved_at),
        )


class RobotClock:
    """The two clocks need not agree: the quickest recent message counts as having taken no time."""

    def __init__(self) -> None:
        self._offsets_s: deque[float] = deque(maxlen=_REMEMBERED_READINGS)

    def note(self, clock_s: float, now: float) -> None:
        self._offsets_s.append(now - clock_s)

    def observed_at(self, message: Input) -> float | None:
        """When an observation was made, by the worker's clock."""
        if message.observed is None or not self._offsets_s:
            return None
        return message.observed.at_s + min(self._offsets_s)

    def is_stale(self, message: Input, now: float) -> bool:
        """Call this once, as the input arrives."""
        if message.observed is None:
            return False
        self.note(message.observed.at_s, now)
        age_s = self._offsets_s[-1] - min(self._offsets_s)
        return message.observed.stale_s is not None and age_s > message.observed.stale_s
