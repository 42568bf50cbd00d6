"""A session's entries on its worker: those still to be applied, and the records that it keeps."""

from collections import deque

from tempoact.actors.entries import Entries
from tempoact.actors.messages.cluster import Entry, ModelInfo, Place
from tempoact.actors.settings import Settings
from tempoact.transport.wire.payload import Payload


class History:
    """A worker keeps records only so that it can give them to a new hub."""

    def __init__(self, place: Place, model: ModelInfo, settings: Settings) -> None:
        self.waiting: deque[Entry] | None = None  # not for every session: a deque is large
        self.announced = place.entries  # and not yet applied
        self._session, self._transfer = place.session, place.transfer
        self._kept = Entries(model, settings) if model.has_records else None

    def add_waiting(self, entry: Entry) -> None:
        self.waiting = self.waiting or deque()
        self.waiting.append(entry)

    def finish_waiting(self) -> int:
        """The first that waited has been applied. Return the index of the next chunk."""
        assert self.waiting
        entry = self.waiting.popleft()
        self.announced = max(0, self.announced - 1)
        self.keep(entry.index, entry.value)
        return entry.index + 1

    def start_serving(self, next_index: int) -> None:
        self.waiting = None
        if self._kept:
            self._kept.end_at(next_index)

    def keep(self, index: int, record: Payload) -> None:
        if self._kept:
            self._kept.append(index, record)
            self._kept.forget_before(self._kept.needed_from)

    def keep_older(self, entry: Entry) -> None:
        if self._kept:
            self._kept.add_older(entry.index, entry.value)

    def before(self, index: int) -> list[Entry]:
        if not (kept := self._kept):
            return []
        return [Entry(self._session, self._transfer, n, kept[n]) for n in kept.newest_first(index)]
