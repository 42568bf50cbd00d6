"""Reading a named session's journal back from the store."""

from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any, cast

from msgspec.structs import replace

from tempoact.actors.hub.core.journal import Begin, CarryOver, Cut
from tempoact.actors.hub.core.stored_journal import StoredJournal
from tempoact.actors.hub.names.commits import OUTRUN, Ending
from tempoact.actors.hub.names.keeper import kind_of
from tempoact.actors.hub.pools.pool import Pool
from tempoact.actors.messages.cluster import ModelInfo, Record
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
    has_entries: bool  # the stored ones stay as they are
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
    kind, model = head.kind, model.for_rows(head.origin.rows)
    if kind.recovery not in ("replay", "rebuild"):
        is_usable = not model.has_journal
    else:
        has_forms = kind.has_records or set(kind.forms[1:]) <= set(model.forms)
        is_usable = model.has_journal and model.has_records == kind.has_records and has_forms
    if not is_usable and max((x.next_index for x in bases_at(head, index)), default=0) != index:
        raise _other_kind(head, model)
    return is_usable


def load(pool: Pool, model: ModelInfo, holding: Holding, index: int) -> Steps[Loaded]:
    """The journal as it was before that chunk."""
    head, settings = holding.head, pool.registry.settings
    assert head is not None
    model = model.for_rows(head.origin.rows)
    is_usable, bases = check_kind(head, model, index), bases_at(head, index)
    if not (rows := (yield from _read(holding, head.origin.series, 0))):
        raise damage("its `init` is missing")
    journal = StoredJournal(model, settings, from_init=False)
    loaded = Loaded(rows[0].record.value, journal, head.kind == kind_of(model))
    loaded.snapshots = _allocate(pool, bases if is_usable else bases[-1:])
    for snapshot, series in loaded.snapshots.items():
        yield from _load_base(holding, snapshot, series)
    from_init = head.from_init and (is_usable or not index)
    saved = range(*head.saved) if is_usable else range(0)
    journal.apply(Begin(from_init, list(loaded.snapshots), None, saved, head.carried_at))
    if is_usable and model.has_journal:
        yield from _load_entries(holding, head, model, journal)
    journal.apply(Cut(index))
    if is_usable and head.kind.recovery == "rebuild" != model.recovery:
        journal.apply(CarryOver(index))  # its records may follow a rebuild, and have no evidence
    if loaded.has_entries:
        journal.unwritten.clear()
    journal.is_open = True
    if journal.recipe(index) is None:
        text = f"the store no longer has the state before chunk {index}"
        raise Error("lost", text) if loaded.has_entries else _other_kind(head, model)
    return loaded


def _other_kind(head: Head, model: ModelInfo) -> Error:
    ours = kind_of(model)
    differences = ", and ".join(
        f"{name} = {getattr(head.kind, name)!r:.200}, not {getattr(ours, name)!r:.200}"
        for name in ours.__struct_fields__
        if getattr(head.kind, name) != getattr(ours, name)
    )
    text = f"its journal is for a model with {differences}"
    return Error("unknown_model", f"{text}; it waits in the store for such a model")


def has_memory(pool: Pool) -> bool:
    """The last session may exceed it, or one that parking has stored might never come back."""
    return pool.snapshots.nbytes < pool.registry.settings.snapshot_store_bytes


def _allocate(pool: Pool, bases: list[Base]) -> dict[Snapshot, int]:
    if bases and not has_memory(pool):
        raise Error("at_capacity", "other sessions' snapshots take all of snapshot_store_bytes")
    allocated = {pool.snapshots.allocate(each.nbytes, each.next_index): each for each in bases}
    for snapshot, base in allocated.items():
        snapshot.reseed = base.reseed
    return {snapshot: base.series for snapshot, base in allocated.items()}


def _load_base(holding: Holding, snapshot: Snapshot, series: int) -> Steps[None]:
    while not snapshot.complete:
        rows = yield from _read(holding, series, start := len(snapshot.pieces))
        if not rows or rows[-1].number != start + len(rows) - 1:
            raise damage("a piece of its snapshot is missing")
        for row in rows:
            snapshot.add(row.record.value)


def _load_entries(
    holding: Holding, head: Head, model: ModelInfo, journal: StoredJournal
) -> Steps[None]:
    first_count, start = min((head.kind.kept_records or (0, 0))[0], head.run_start), 0
    missing = head.first_entries + head.next_index - head.run_start
    while missing:
        if not (rows := (yield from _read(holding, head.entry_series, start))):
            raise damage(f"{missing} of its entries are missing")
        for row in rows:
            if row.number < first_count or head.run_start <= row.number < head.next_index:
                record = _in_forms(row.record, head.kind.forms, model.forms)
                journal.entries.append(row.number, record)
                missing -= 1
        start = rows[-1].number + 1
    journal.unwritten = journal.entries_by_index()


def _in_forms(record: Record, old: list[tuple[int, int]], new: list[tuple[int, int]]) -> Record:
    """An entry names its form by position. A model's own record is redone without it."""
    if not record.form:
        return record
    return replace(record, form=new.index(form) if (form := old[record.form]) in new else 0)


def _read(holding: Holding, series: int, start: int) -> Steps[list[Row]]:
    if (rows := (yield from ask(Read(holding.id, holding.fence, series, start)))) is None:
        raise Ended(OUTRUN)
    return rows
