"""The journal: a snapshot and the inputs applied since, from which a state can be rebuilt."""

from collections import deque
from itertools import islice

from tempoact.actors.pieces import Snapshot
from tempoact.transport.wire.payload import Payload

_ENTRY_OVERHEAD_BYTES = 256


class Journal:
    """Over its limit it forgets its oldest inputs, and is of no use until the next snapshot."""

    def __init__(self, limit_bytes: int, recovery: str, *, from_init: bool) -> None:
        """A fork or a restored session did not begin `from_init`, with `Model.open`."""
        self.snapshot: Snapshot | None = None
        self._from_init = from_init
        self._replays = recovery == "replay"
        self.nbytes = 0
        self._limit_bytes = limit_bytes
        self._inputs: deque[Payload] = deque()
        self._first_index = 0

    @property
    def has_base(self) -> bool:
        return self._from_init or self.snapshot is not None

    @property
    def base_index(self) -> int:
        return self.snapshot.next_index if self.snapshot else 0

    @property
    def has_gap(self) -> bool:
        return self._first_index > self.base_index

    def record(self, index: int, applied: Payload) -> None:
        if index < self.base_index:
            return  # a chunk that was emitted again, and that the snapshot covers
        while self._inputs and self._first_index + len(self._inputs) > index:
            self.nbytes -= _size(self._inputs.pop())  # a chunk that was emitted again
        if self._first_index + len(self._inputs) != index:
            self._forget_before(index)
        self._inputs.append(applied)
        self.nbytes += _size(applied)
        while self.nbytes > self._limit_bytes:
            self._forget_before(self._first_index + 1)

    def rebase(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        if self._first_index < snapshot.next_index:
            self._forget_before(snapshot.next_index)

    def start_at(self, next_index: int) -> None:
        """Only a worker can read the index of a snapshot that was uploaded."""
        if self.snapshot:
            self.snapshot.next_index = next_index
            self.rebase(self.snapshot)

    def can_rebuild(self, next_index: int | None) -> bool:
        """A replay needs every input before `next_index`, which is None until the session opens."""
        if next_index is None or not self._replays:
            return self.has_base
        count = next_index - self.base_index
        contiguous = self._first_index == self.base_index
        return self.has_base and (count == 0 or (contiguous and 0 < count <= len(self._inputs)))

    def inputs_before(self, next_index: int) -> list[Payload]:
        assert self.can_rebuild(next_index)
        return list(islice(self._inputs, next_index - self.base_index))

    def _forget_before(self, index: int) -> None:
        while self._inputs and self._first_index < index:
            self.nbytes -= _size(self._inputs.popleft())
            self._first_index += 1
        self._first_index = index


def _size(applied: Payload) -> int:
    return applied.nbytes + _ENTRY_OVERHEAD_BYTES
