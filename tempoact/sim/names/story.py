"""All that clients have received under one name, from its first opening until its deletion."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from tempoact.transport.wire.payload import Payload, unpack


class Received(NamedTuple):
    fence: int
    before: int
    digest: int
    is_reset: bool
    weights: str
    is_told: bool  # of a reset or a rebuild


@dataclass(eq=False)
class Story:
    name: str
    origin: tuple[int, int] | None = None  # its first index and state, if those are known
    starts: dict[int, int] = field(default_factory=dict)  # of each holder, by its first fence
    received: dict[int, Received] = field(default_factory=dict)
    # Whether or not anyone has received them: the next holder may go on after such a chunk.
    made: dict[int, list[Payload]] = field(default_factory=lambda: defaultdict(list))
    versions: set[str] = field(default_factory=set)  # that have held it
    is_carried: bool = False
    may_have_ended: bool = False
    is_deleted: bool = False

    def note_start(self, fence: int, index: int) -> None:
        self.starts[fence] = index
        self.check()

    def note_chunk(self, index: int, chunk: Received) -> None:
        assert index not in self.received, f"a chunk that was received was forgotten: {self.name}"
        self.received[index] = chunk

    def check(self) -> None:
        """An earlier holder's chunks may arrive after a later one's, so this looks at them all."""
        for fence, start in self.starts.items():
            lost = [i for i, each in self.received.items() if each.fence < fence and i >= start]
            assert not lost, f"a chunk that was received was forgotten: {self.name} {lost}"
        first = self.origin[0] if self.origin else min(self.received, default=0)
        states = {self.origin[1]} if self.origin else None
        weights = None
        for index in range(first, max(self.received, default=-1) + 1):
            if chunk := self.received.get(index):
                is_kept = states is None or chunk.before in states
                is_kept &= chunk.is_told or weights in (None, chunk.weights)
                assert is_kept or chunk.is_reset, f"the state changed, untold: {self.name} {index}"
                states, weights = {chunk.digest}, chunk.weights
            elif states:
                outputs = map(unpack, self.made[index])
                states = {each["digest"] for each in outputs if each["before"] in states}
