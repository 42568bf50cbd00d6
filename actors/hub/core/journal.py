"""The journal: the snapshots and entries from which a session's state can be built again."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from msgspec import Struct

from tempoact.actors.entries import Entries
from tempoact.actors.messages.cluster import ModelInfo, Record
from tempoact.actors.pieces import Snapshot
from tempoact.actors.settings import Settings


class Recipe(NamedTuple):
    """A state: a base, which is this snapshot or else `init`, and then these chunks' entries."""

    snapshot: Snapshot | None
    spans: tuple[range, ...] = ()

    @property
    def indices(self) -> list[int]:
        return [index for span in self.spans for index in span]

    @property
    def has_gap(self) -> bool:
        """Whether it leaves out a chunk, so that what it builds is only close."""
        return any(first.stop < later.start for first, later in pairwise(self.spans))


class Begin(Struct):
    """Take on a history: a parent's, a save's, or what is known of it after a hub's restart."""

    from_init: bool
    snapshots: Sequence[Snapshot] = ()
    entries: Entries | None = None
    saved: range = range(0)
    carried_at: int | None = None


class Opened(Struct):
    """Only a worker can read the index of a snapshot that was uploaded."""

    next_index: int


class Add(Struct):
    chunk_index: int
    record: Record


class AddOlder(Struct):
    chunk_index: int
    record: Record


class AddBase(Struct):
    snapshot: Snapshot


class Cut(Struct):
    """Forget that chunk and all later ones, which will now be made differently."""

    next_index: int


class CarryOver(Struct):
    """Other weights made all that comes before that chunk."""

    next_index: int


Change = CarryOver | Begin | Opened | Add | AddOlder | AddBase | Cut


class Journal:
    def __init__(self, model: ModelInfo, settings: Settings, *, from_init: bool) -> None:
        self.from_init = from_init  # its history goes back to `Model.open` with its own arguments
        self.entries = Entries(model, settings)
        self._model = model
        self._buffer_chunks = settings.buffer_chunks
        self.snapshots: list[Snapshot] = []  # oldest first
        self.saved = range(0)  # if it began as a compact save, that save's latest records
        self.carried_at: int | None = None
        self.draft: Snapshot | None = None  # only a `StoredJournal` has one

    @property
    def snapshot(self) -> Snapshot | None:
        return self.snapshots[-1] if self.snapshots else None

    @property
    def has_base(self) -> bool:
        return self.from_init or bool(self.snapshots)

    @property
    def base_index(self) -> int:
        return self.snapshots[-1].next_index if self.snapshots else 0

    @property
    def needs_snapshots(self) -> bool:
        """Whether it takes periodic snapshots to keep it from having a gap."""
        if self._model.recovery == "rebuild":
            return not self.entries.has_room_for_kept
        return self._model.recovery != "reopen"

    @property
    def has_gap(self) -> bool:
        """Whether it has lost entries that only a new snapshot can make up for."""
        if self._model.recovery == "rebuild":
            return self.recipe(self.entries.end) is None
        return self.entries.start > max(self.base_index, self.saved.start)

    @property
    def unsaved_bytes(self) -> float:
        """About how much of its entries no snapshot covers."""
        entries = self.entries
        share = (entries.end - self.base_index) / max(1, entries.end - entries.start)
        return entries.nbytes * min(1.0, share)

    def is_exact(self, next_index: int) -> bool:
        """Whether a base alone is the state before that chunk."""
        return self.has_base and self.base_index == next_index

    def recipe(self, next_index: int) -> Recipe | None:
        """How to get the state as it was before that chunk, if there is a way."""
        if not self._model.has_journal:  # the state then goes back in time
            return Recipe(self.snapshot) if self.has_base else None
        rebuilds = self._model.recovery == "rebuild"
        gap_end = next_index - self.entries.latest_count if rebuilds else 0
        earlier = [each for each in self.snapshots if each.next_index <= next_index]
        recipe = self._recipe_from(earlier[-1], gap_end, next_index) if earlier else None
        recipe = recipe or self._recipe_from(None, gap_end, next_index)
        if recipe and self._model.kept_records and self.is_foreign(recipe):
            return self.compact_recipe(next_index) or recipe  # they suit new weights best
        return recipe

    def is_foreign(self, recipe: Recipe | None) -> bool:
        """Whether other weights had a part in it, so that what it builds is only close."""
        base_index = recipe.snapshot.next_index if recipe and recipe.snapshot else 0
        return self.carried_at is not None and base_index <= self.carried_at

    def compact_recipe(self, next_index: int) -> Recipe | None:
        """One that needs only the kept records."""
        return self._recipe_from(None, next_index - self.entries.latest_count, next_index)

    def origin(self) -> Begin:
        """What makes another journal share this one's history."""
        return Begin(self.from_init, self.snapshots, self.entries, self.saved, self.carried_at)

    def apply(self, change: Change) -> None:
        """The only way in which a journal changes."""
        match change:
            case Add(index, record):
                self.entries.append(index, record)
                self._prune()
            case AddOlder(index, record):
                self.entries.add_older(index, record)
            case AddBase(snapshot):
                self._rebase(snapshot)
            case Cut(next_index) if self._model.has_journal:
                kept = [each for each in self.snapshots if each.next_index <= next_index]
                self.snapshots = kept
                self.entries.end_at(next_index)
            case CarryOver(next_index):
                self.carried_at = max(next_index, self.carried_at or 0)
            case Begin(from_init, snapshots, entries, saved, carried_at):
                self.carried_at = carried_at
                self.from_init, self.snapshots, self.saved = from_init, list(snapshots), saved
                if entries:
                    self.entries.copy_from(entries)
            case Opened(next_index):
                if self.snapshot and next_index and not self.entries.end:
                    self.snapshot.next_index = next_index
                self.apply(Cut(next_index))
                self._prune()

    def _rebase(self, snapshot: Snapshot) -> None:
        earlier = [each for each in self.snapshots if each.next_index < snapshot.next_index]
        self.snapshots = [*earlier * self._model.has_records, snapshot]
        if not self._model.has_records:
            self.entries.forget_before(snapshot.next_index)

    def _recipe_from(self, base: Snapshot | None, gap_end: int, next_index: int) -> Recipe | None:
        start, entries = base.next_index if base else 0, self.entries
        first = range(start, max(start, min(entries.first_count, next_index)))
        latest = range(min(max(first.stop, gap_end, self.saved.start), next_index), next_index)
        least = min(entries.latest_count, len(self.saved) or entries.latest_count)
        if not (base or self.from_init) or (first.stop < latest.start and len(latest) < least):
            return None
        return Recipe(base, (first, latest)) if all(map(entries.covers, (first, latest))) else None

    def _prune(self) -> None:
        entries, snapshots = self.entries, self.snapshots
        if not self._model.has_records:
            entries.forget_before(self.base_index)
            return
        # The newest snapshot is for recovery, the last one out of reach is for rewinding, and the
        # one after that will take its place.
        horizon = entries.end - entries.rewind_count
        old = [each for each in snapshots if each.next_index <= horizon][-1:]
        new = [each for each in snapshots if each.next_index > horizon]
        self.snapshots = old + new[:1] + new[1:][-1:]
        if self._model.recovery == "replay":
            entries.forget_before(min(entries.needed_from, old[0].next_index if old else 0))
        else:
            entries.forget_before(entries.needed_from)
            # A new hub may lack the first records, which only the state before them does without.
            ends = (max(0, entries.end - self._buffer_chunks), entries.end)
            if snapshots and not self.needs_snapshots and all(map(self.compact_recipe, ends)):
                self.snapshots = []
