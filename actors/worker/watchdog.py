"""Notices a model call that runs for too long."""

import math

from tempoact.actors.actor import HOST, Outbox
from tempoact.actors.messages.cluster import Failed
from tempoact.transport.wire.link import TICK_S


class Watchdog:
    """It counts time in ticks, so that a pause of the whole process is not a hang."""

    def __init__(self, out: Outbox, limit_s: float) -> None:
        self.look_at = math.inf
        self._out = out
        self._limit_s = limit_s
        self._allowed_s = 0.0  # after the next look

    def start(self) -> None:
        self._allowed_s = self._limit_s
        self.look()

    def stop(self) -> None:
        self.look_at = math.inf

    def look(self) -> None:
        if self._allowed_s > 0:
            self.look_at = self._out.now + min(TICK_S, self._allowed_s)
            self._allowed_s -= TICK_S
        else:
            self.stop()
            self._out.send(
                HOST, Failed("timeout", f"a model call ran for over {self._limit_s:g} s")
            )
