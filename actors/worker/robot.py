"""What a worker knows of the time at a control loop's robot."""

from collections import deque

from tempoact.actors.messages.client import Input

_REMEMBERED_READINGS = 8  # few, so that a clock that drifts or was suspended is soon followed


class Robot:
    """The two clocks need not agree: the quickest recent message counts as having taken no time."""

    def __init__(self) -> None:
        self._offsets_s: deque[float] = deque(maxlen=_REMEMBERED_READINGS)

    def note_clock(self, clock_s: float, now: float) -> None:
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
        self.note_clock(message.observed.at_s, now)
        age_s = self._offsets_s[-1] - min(self._offsets_s)
        return message.observed.stale_s is not None and age_s > message.observed.stale_s
