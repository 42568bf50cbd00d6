"""A hub that wakes from a pause finds requests whose clients may long have gone to another hub.

Done now, an Open would displace the name's holder, and a Delete would destroy what has been made
since. So they are turned away, and a client that is still here asks again.
"""

import math

from tempoact.actors.actor import Outbox
from tempoact.transport.wire.link import TICK_S

_SHORTEST_PAUSE_S = 3 * TICK_S  # below any client's patience


class Pauses:
    def __init__(self, out: Outbox) -> None:
        self._out = out
        self._ticked_at = math.inf
        self._woke_at = -math.inf

    def tick(self) -> None:
        if self._out.now >= self._ticked_at + _SHORTEST_PAUSE_S:
            self._woke_at = self._out.now
        self._ticked_at = self._out.now

    def may_be_stale(self, received_at: float) -> bool:
        self.tick()
        return received_at <= self._woke_at + TICK_S
