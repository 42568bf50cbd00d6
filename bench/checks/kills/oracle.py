"""What one session must be, from the reports of all the clients that have held it."""

import math
from collections import Counter, deque
from dataclasses import dataclass, field

from tempoact.bench.checks.kills.model import advance


class Violation(Exception):
    pass


@dataclass
class _Holder:
    """Only a holder that was killed may leave inputs unapplied, and then only its last ones."""

    unapplied: deque[int] = field(default_factory=deque)  # steps and events, in order
    held: set[int] = field(default_factory=set)  # streamed inputs, which any chunk may apply
    until_index: float = math.inf


class Oracle:
    def __init__(self, seed: int) -> None:
        self.counts = Counter[str]()
        self.last_sent = self.last_applied = 0  # of the steps and events, whose values rise
        self._digest = seed
        self._checked = 0  # chunks that the digest covers
        self._next_index = 0  # as the last client was told
        self._holders: deque[_Holder] = deque()

    def opened(self, next_index: int) -> None:
        if next_index < self._next_index:
            raise Violation(f"it has forgotten chunks {next_index} to {self._next_index - 1}")
        if self._holders:
            self._holders[-1].until_index = next_index
        self._holders.append(_Holder())
        self.counts.update(opens=1, chunks_unreceived=next_index - self._next_index)
        self._next_index = next_index

    def sent(self, value: int) -> None:
        self._holders[-1].unapplied.append(value)
        self.last_sent = value

    def held(self, value: int) -> None:
        self._holders[-1].held.add(value)

    def received(self, index: int, reset: str | None, digest: int, recent: str) -> None:
        """`recent` has the inputs of the latest chunks, of which a killed client missed some."""
        if index != self._next_index or reset:
            raise Violation(f"chunk {self._next_index} came as {index}, with the reset {reset}")
        self._next_index += 1
        for line in recent.split("\n")[self._checked - self._next_index :]:
            self._apply(line)
        if digest != self._digest:
            raise Violation(f"chunk {index} does not follow from the chunks before it")
        self.counts["chunks"] += 1

    def failed(self, cause: str) -> None:
        raise Violation(f"its client got the error {cause}")

    def _apply(self, line: str) -> None:
        while self._checked >= self._holders[0].until_index:
            self._holders.popleft()
        holder = self._holders[0]
        for value in (each for each in map(int, line.split()) if each not in holder.held):
            if value not in holder.unapplied:
                raise Violation(f"chunk {self._checked} applied {value} twice, or too late")
            if (first := holder.unapplied.popleft()) != value:
                raise Violation(f"the input {first} was lost before chunk {self._checked}")
            self.counts["inputs"] += 1
            self.last_applied = value
        self._digest, self._checked = advance(self._digest, line), self._checked + 1
