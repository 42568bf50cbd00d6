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
    backlog_bytes: int


class Stream:
    def __init__(self, buffer_chunks: int) -> None:
        self.next_index = 0
        self.dry_at = -math.inf  # when the client will have played all that was made
        self.limit = 0
        self.hungry_for = -1
        self.backlog_bytes = 0
        self._received = 0
        self._buffer_chunks = buffer_chunks
        self._unreceived: list[_Sent] = []
        self._durations_s: list[float] = []  # of the last chunks, if their lengths can differ
        self._key_index = -1  # of the last chunk that can be decoded alone
        self._key_wanted_from = 0
        self._was_lockstep = False

    @property
    def oldest_index(self) -> int:
        return self.next_index - len(self._unreceived)

    @property
    def has_room(self) -> bool:
        return self.next_index < self._received + self._buffer_chunks

    def room_at(self, chunk_s: float) -> float:
        """When the client's buffer will have room, with half a chunk to spare."""
        if not self._durations_s:
            return self.dry_at - (self._buffer_chunks - 0.5) * chunk_s
        return self.dry_at - sum(self._durations_s) + self._durations_s[0] / 2

    def note_length(self, duration_s: float, chunk_s: float) -> None:
        known = self._durations_s or [chunk_s] * self._buffer_chunks
        self._durations_s = [*known[1:], duration_s]

    def want_key(self, index: int) -> None:
        """See that this chunk or a later one is a key chunk."""
        self._key_wanted_from = max(self._key_wanted_from, index)

    def needs_key(self, *, lockstep: bool) -> bool:
        """A client takes the answers to steps apart from its stream, so neither needs the other."""
        return self._key_index < self._key_wanted_from or lockstep != self._was_lockstep

    def backlog_share(self, *, lockstep: bool) -> float | None:
        """How much of its connection's allowance may be in use as the next chunk is made.

        Sessions that are behind get half, so that they do not stop those that keep up. The answer
        to a lone step is exempt, since a client may report it only with its next step.
        """
        if self.next_index > self._received:
            return 0.5
        return None if lockstep else 1.0

    def emit(self, made: Made, now: float, duration_s: float) -> None:
        nbytes = made.chunk.data.nbytes + (made.entry.nbytes if made.entry else 0)
        if self.backlog_share(lockstep=not duration_s) is None:
            nbytes = 0
        self._unreceived.append(_Sent(made, now, duration_s, nbytes))
        self.backlog_bytes += nbytes
        if not made.chunk.delta:
            self._key_index = self.next_index
        self._was_lockstep = not duration_s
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
            self.backlog_bytes -= last.backlog_bytes
        if credit_s is None:
            return
        if last:
            self.dry_at = last.at + max(credit_s, _LEAST_CREDIT_SHARE * last.duration_s)
        else:
            self.dry_at = now + credit_s
        for sent in self._unreceived:
            self.dry_at = max(self.dry_at, sent.at) + sent.duration_s
