"""A named session's journal. The store holds a copy of it.

A client that has lost its hub goes on from the first chunk that it lacks. So this journal forgets
nothing that the state before that chunk needs, and a new snapshot stays a draft until it is in the
store and the client has reached it.
"""

import math

from tempoact.actors.hub.core.journal import Add, AddBase, Change, Cut, Journal, Opened, Recipe
from tempoact.actors.messages.cluster import ModelInfo, Record
from tempoact.actors.settings import Settings


class StoredJournal(Journal):
    def __init__(self, model: ModelInfo, settings: Settings, *, from_init: bool) -> None:
        super().__init__(model, settings, from_init=from_init)
        self.unwritten: dict[int, Record] = {}
        self.is_open = False
        self._limit_bytes, self.entries.limit_bytes = settings.journal_bytes, math.inf

    @property
    def is_full(self) -> bool:
        """Whether only a new snapshot can bring it back within `journal_bytes`."""
        return self._model.recovery == "replay" and self.unsaved_bytes > self._limit_bytes

    def entries_by_index(self) -> dict[int, Record]:
        entries = self.entries
        indices = (*entries.first_indices, *range(entries.start, entries.end))
        return {index: entries[index] for index in indices}

    def recipe(self, next_index: int) -> Recipe | None:
        if self._model.recovery == "reopen" and self.from_init and not self.is_exact(next_index):
            return Recipe(None)  # its snapshot was only for parking
        return super().recipe(next_index)

    def apply(self, change: Change) -> None:
        match change:
            case AddBase(snapshot) if self.is_open:
                self.draft = self.draft or snapshot  # or frequent saves would let none finish
                return
            case Add(index, record):
                self.unwritten[index] = record
            case Cut(next_index) if self.draft and self.draft.next_index > next_index:
                self.draft = None
            case Opened():
                self.is_open = True
        super().apply(change)

    def settle_draft(self) -> None:
        assert self.draft is not None
        snapshot, self.draft = self.draft, None
        super().apply(AddBase(snapshot))
        self._prune()

    def _prune(self) -> None:
        super()._prune()
        if self._model.recovery == "replay" and self.entries.nbytes > self._limit_bytes:
            self.entries.forget_before(self.base_index)
