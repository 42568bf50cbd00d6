"""What a control loop has left to play, as the batch policy needs to know it."""

import math

from tempoact.actors.messages.client import Control, Observed
from tempoact.actors.messages.local import Need


class Needs:
    def __init__(self, control: Control, chunk_items: int, rate: float) -> None:
        self.horizon = min(control.horizon or chunk_items, chunk_items)
        self._control = control
        self._rate = rate
        self._served_step = 0  # at which the last chunk begins
        self._starved_at = -math.inf

    def note_chunk(self, observed: Observed | None, now: float) -> None:
        self._served_step = observed.step if observed else 0
        self._starved_at = now + self.horizon / self._rate

    def read(self, observed: Observed, at: float, woken_at: float, *, crossed: bool) -> Need:
        """An observation that `crossed` the last chunk on its way did not count that chunk."""
        left = observed.left
        if crossed and observed.step >= self._served_step:
            left = self._served_step + self.horizon - observed.step
        return Need(
            self.horizon / self._rate,
            self._control.weight,
            self._control.waits,
            at,
            min(max(left, 0), self.horizon) / self._rate,
            max(woken_at, self._starved_at),
        )
