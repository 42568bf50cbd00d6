"""A session's outgoing stream: the chunks that the client may still need, and its room for more."""

from msgspec import Struct

from tempoact.actors.messages.client import Report
from tempoact.actors.messages.cluster import Made


class Sent(Struct):
    made: Made
    at: float
    duration_s: float  # 0 for a lock-step chunk, which is not played
    backlog_bytes: int


class Stream:
    def __init__(self, buffer_chunks: int) -> None:
        self.next_index = 0
        self.limit = 0
        self.backlog_bytes = 0
        self._received = 0
        self._buffer_chunks = buffer_chunks
        self.unreceived: list[Sent] = []
        self._key_index = -1  # of the last chunk that can be decoded alone
        self._key_wanted_from = 0
        self._was_lockstep = False

    @property
    def oldest_index(self) -> int:
        return self.next_index - len(self.unreceived)

    @property
    def has_room(self) -> bool:
        return self.next_index < self._received + self._buffer_chunks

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
        nbytes = made.chunk.data.nbytes + (made.record.nbytes if made.record else 0)
        if self.backlog_share(lockstep=not duration_s) is None:
            nbytes = 0
        self.unreceived.append(Sent(made, now, duration_s, nbytes))
        self.backlog_bytes += nbytes
        if not made.chunk.delta:
            self._key_index = self.next_index
        self._was_lockstep = not duration_s
        self.next_index += 1

    def inherit(self, made: Made, now: float) -> None:
        """An earlier owner's chunk, in case it must be sent again. It has had its allowance."""
        self.unreceived.append(Sent(made, now, 0.0, 0))

    def since(self, index: int) -> list[Made]:
        return [sent.made for sent in self.unreceived if sent.made.chunk.index >= index]

    def take_report(self, report: Report) -> Sent | None:
        """Return the last chunk that it is the first to acknowledge."""
        self.limit = max(self.limit, report.limit)
        if report.wants_key:
            self.want_key(report.received)
        return self.acknowledge(report.received)

    def acknowledge(self, received: int) -> Sent | None:
        self._received = max(self._received, received)
        last = None
        while self.unreceived and self.unreceived[0].made.chunk.index < received:
            last = self.unreceived.pop(0)
            self.backlog_bytes -= last.backlog_bytes
        return last
