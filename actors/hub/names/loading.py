"""Reading a named session's journal back from the store."""

from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any, cast

from tempoact.actors.hub.core.journal import Begin, Cut
from tempoact.actors.hub.core.stored_journal import StoredJournal
from tempoact.actors.hub.names.commits import OUTRUN, Ending
from tempoact.actors.hub.names.keeper import kind_of
from tempoact.actors.hub.pools.pool import Pool
from tempoact.actors.messages.cluster import ModelInfo
from tempoact.actors.messages.store import Base, Head, Holding, Read, Request, Result, Row, damage
from tempoact.actors.pieces import Snapshot
from tempoact.errors import Error
from tempoact.transport.wire.payload import Payload

# It yields a request and gets the result, or yields None to be tried again later.
Steps = Generator[Request[Any] | None, Any, Result]


class Ended(Exception):
    """An opening cannot go on, and its client is told so."""

    def __init__(self, ending: Ending) -> None:
        self.ending = ending


@dataclass
class Loaded:
    init: Payload
    journal: StoredJournal
    has_entries: bool
    snapshots: dict[Snapshot, int] = field(default_factory=dict)  # their series


def ask(request: Request[Result]) -> Steps[Result]:
    return cast(Result, (yield request))


def bases_at(head: Head, index: int) -> list[Base]:
    """Those from which the state before that chunk may be built, oldest first."""
    bases = [*head.bases, head.draft] if head.draft and head.is_draft_whole else head.bases
    bases = [base for base in bases if base.next_index <= index]
    return bases if head.kind.has_records else bases[-1:]


def check_kind(head: Head, model: ModelInfo, index: int) -> bool:
    """Return whether the model can use the entries. It needs none after a snapshot at `index`."""
    if head.kind == kind_of(model):
        return True
    if max((base.next_index for base in bases_at(head, index)), default=0) != index:
        text = f"it was stored with {head.kind!r}, but its model now has {kind_of(model)!r}"
        raise Error("unknown_model", text)
    return False


def load(pool: Pool, model: ModelInfo, holding: Holding, index: int) -> Steps[Loaded]:
    """The journal as it was before that chunk."""
    head, settings = holding.head, pool.registry.settings
    assert head is not None
    has_entries, bases = check_kind(head, model, index), bases_at(head, index)
    if not (rows := (yield from _read(holding, head.origin.series, 0))):
        raise damage("its `init` is missing")
    journal = StoredJournal(model, settings, from_init=False)
    loaded = Loaded(rows[0].record.value, journal, has_entries)
    for base in bases if has_entries else bases[-1:]:
        loaded.snapshots[(yield from _load_base(pool, holding, base))] = base.series
    from_init = head.from_init and (has_entries or not index)
    saved = range(*head.saved) if has_entries else range(0)
    journal.apply(Begin(from_init, list(loaded.snapshots), None, saved, head.carried_at))
    if has_entries and model.has_journal:
        yield from _load_entries(holding, head, journal)
    journal.apply(Cut(index))
    journal.unwritten.clear()
    journal.is_open = True
    if journal.recipe(index) is None:
        raise Error("lost", f"the store no longer has the state before chunk {index}")
    return loaded


def _load_base(pool: Pool, holding: Holding, base: Base) -> Steps[Snapshot]:
    pool.snapshots.check_room(base.nbytes)
    snapshot = pool.snapshots.allocate(base.nbytes, base.next_index)
    while not snapshot.complete:
        rows = yield from _read(holding, base.series, start := len(snapshot.pieces))
        if not rows or rows[-1].number != start + len(rows) - 1:
            raise damage("a piece of its snapshot is missing")
        for row in rows:
            snapshot.add(row.record.value)
    return snapshot


def _load_entries(holding: Holding, head: Head, journal: StoredJournal) -> Steps[None]:
    entries, start = journal.entries, 0
    missing = head.first_entries + head.next_index - head.run_start
    while missing:
        if not (rows := (yield from _read(holding, head.entry_series, start))):
            raise damage(f"{missing} of its entries are missing")
        for row in rows:
            is_first = row.number < min(entries.first_count, head.run_start)
            if is_first or head.run_start <= row.number < head.next_index:
                entries.append(row.number, row.record)
                missing -= 1
        start = rows[-1].number + 1


def _read(holding: Holding, series: int, start: int) -> Steps[list[Row]]:
    if (rows := (yield from ask(Read(holding.id, holding.fence, series, start)))) is None:
        raise Ended(OUTRUN)
    return rows
