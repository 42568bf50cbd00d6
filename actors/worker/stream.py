"""A session's outgoing stream: its frame credit, and the chunks that the client may still need."""

import math
from typing import NamedTuple

from tempoact.actors.messages.cluster import Made

# A client may claim little credit, but not so little as to jump the queue at will.
_LEAST_CREDIT_SHARE = 0.1


class _Sent(NamedTuple):
    made: Made
    at: float
    duration_s: float  # 0 for a lock-step chunk, which is not played


class Stream:
    def __init__(self, buffer_chunks: int) -> None:
        self.next_index = 0
        self.dry_at = -math.inf  # when the client will have played all that was made
        self.limit = 0
        self.hungry_for = -1
        self._received = 0
        self._buffer_chunks = buffer_chunks
        self._unreceived: list[_Sent] = []

    @property
    def oldest_index(self) -> int:
        return self.next_index - len(self._unreceived)

    @property
    def has_room(self) -> bool:
        return self.next_index < self._received + self._buffer_chunks

    def emit(self, made: Made, now: float, duration_s: float) -> None:
        self._unreceived.append(_Sent(made, now, duration_s))
        self.next_index += 1
        self.dry_at = max(self.dry_at, now) + duration_s

    def since(self, index: int) -> list[Made]:
        return [sent.made for sent in self._unreceived if sent.made.chunk.index >= index]

    def acknowledge(self, received: int, now: float, credit_s: float | None = None) -> None:
        """Take a report, which gives the credit at the moment when the last chunk arrived.

        A chunk that leaves `credit_s` after that one left meets the same delay on its way, and
        so arrives just as the credit runs out. No clocks are compared.
        """
        self._received = max(self._received, received)
        last = None
        while self._unreceived and self._unreceived[0].made.chunk.index < received:
            last = self._unreceived.pop(0)
        if credit_s is None:
            return
        if last:
            self.dry_at = last.at + max(credit_s, _LEAST_CREDIT_SHARE * last.duration_s)
        else:
            self.dry_at = now + credit_s
        for sent in self._unreceived:
            self.dry_at = max(self.dry_at, sent.at) + sent.duration_s
