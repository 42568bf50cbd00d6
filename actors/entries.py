"""A session's journal entries by chunk."""

from collections import deque

from tempoact.actors.messages.cluster import ModelInfo, Record
from tempoact.actors.settings import Settings

_OVERHEAD_BYTES = 256


class Entries:
    """The first few that the model asks to keep, and an unbroken run of the latest.

    Over `journal_bytes` it forgets the oldest of the run.
    """

    def __init__(self, model: ModelInfo, settings: Settings) -> None:
        self.first_count, self.latest_count = model.kept_records or (0, 0)
        # A client that reconnects may take the stream back by as many chunks as it buffers.
        self.rewind_count = model.has_records * (settings.rewind_chunks + settings.buffer_chunks)
        self.start = 0  # of the run
        self.nbytes = 0
        self.limit_bytes: float = settings.journal_bytes
        self._first: dict[int, Record] = {}
        self._run: deque[Record] = deque()

    @property
    def end(self) -> int:
        return self.start + len(self._run)

    @property
    def first_indices(self) -> list[int]:
        """Of those that it keeps before the run."""
        return sorted(index for index in self._first if index < self.start)

    @property
    def needed_from(self) -> int:
        """No rebuild of the present, or of a past that is in reach, begins its run earlier."""
        return self.end - self.rewind_count - self.latest_count

    @property
    def has_room_for_kept(self) -> bool:
        """Whether all the kept records will fit, if they are of the size of those so far."""
        held, kept = len(self._first) + len(self._run), self.first_count + self.latest_count
        return self.nbytes * kept <= self.limit_bytes * held

    def __getitem__(self, index: int) -> Record:
        return (
            self._run[index - self.start] if self.start <= index < self.end else self._first[index]
        )

    def covers(self, indices: range) -> bool:
        before = range(indices.start, min(indices.stop, self.start))
        reaches = indices.stop <= self.end or not indices
        return reaches and all(index in self._first for index in before)

    def newest_first(self, before: int) -> list[int]:
        """The chunks that another holder should keep too, in the order that `add_older` takes."""
        run = range(max(self.start, self.needed_from), min(before, self.end))
        indices = {*run, *(index for index in self._first if index < before)}
        return sorted(indices, reverse=True)

    def append(self, index: int, entry: Record) -> None:
        if index != self.end:
            self.end_at(index)
        self._run.append(entry)
        self._count(index, entry)

    def add_older(self, index: int, entry: Record) -> None:
        if index == self.start - 1:
            self._run.appendleft(entry)
            self.start = index
            self._count(index, entry)
        else:
            self._keep_if_first(index, entry)
            self._fit()

    def end_at(self, index: int) -> None:
        """Forget the chunks from `index` on, or begin a new run there."""
        while self._run and self.end > index:
            self.nbytes -= _size(self._run.pop())
        if self.end != index:
            self.forget_before(self.end)
            self.start = index

    def forget_before(self, index: int) -> None:
        while self._run and self.start < index:
            self.nbytes -= _size(self._run.popleft())
            self.start += 1

    def copy_from(self, other: "Entries") -> None:
        self.start, self.nbytes = other.start, other.nbytes
        self._first, self._run = other._first.copy(), other._run.copy()

    def _count(self, index: int, entry: Record) -> None:
        self.nbytes += _size(entry)
        if index < self.first_count:
            self._keep_if_first(index, entry)
        if self.nbytes > self.limit_bytes:
            self._fit()

    def _keep_if_first(self, index: int, entry: Record) -> None:
        if 0 <= index < self.first_count:
            if replaced := self._first.get(index):
                self.nbytes -= _size(replaced)
            self._first[index] = entry
            self.nbytes += _size(entry)

    def _fit(self) -> None:
        while self.nbytes > self.limit_bytes:
            if self._run:
                self.forget_before(self.start + 1)
            else:
                self.nbytes -= _size(self._first.popitem()[1])


def _size(entry: Record) -> int:
    return entry.nbytes + _OVERHEAD_BYTES
