"""One named session's account with the store: what has been written, and what to write next."""

import math
from collections import deque
from itertools import count
from typing import Any, NamedTuple

from msgspec.structs import replace

from tempoact.actors.hub.copies.blame import Suspicion
from tempoact.actors.hub.core.lifecycle import Follower
from tempoact.actors.hub.core.members import Session
from tempoact.actors.hub.core.states import State
from tempoact.actors.hub.core.stored_journal import StoredJournal
from tempoact.actors.messages import client
from tempoact.actors.messages.cluster import ModelInfo, Record
from tempoact.actors.messages.store import (
    Base,
    Head,
    Holder,
    Holding,
    JournalKind,
    Name,
    Options,
    Origin,
    Row,
    Write,
    first_series,
)
from tempoact.actors.pieces import Snapshot
from tempoact.errors import Error
from tempoact.transport.wire.codec import Message


class Held(NamedTuple):
    link: str
    message: Message
    after_write: int  # it leaves once this many have been committed
    followers: list[Follower]


class Keeper:
    session: Session  # from its first message on

    def __init__(self, name: Name, holder: Holder, *, was_open: bool = False) -> None:
        self.name = name
        self.holder = holder
        self.was_open = was_open  # for this client, which must then never be refused
        self.is_first_holder = True
        self.holding: Holding | None = None  # until the name has been taken
        self.held: deque[Held] = deque()
        self.closed: client.Closed | None = None  # it leaves last
        self.writes = 0  # with a head
        self.committed = 0
        self.written_at = -math.inf
        # Counted in ticks, so that the hub's own pause is nobody else's delay.
        self.store_wait_s = self.snapshot_wait_s = 0.0
        self.backlog: deque[Row] = deque()  # large, and so written a little at a time
        self._series = count()
        self._head: Head | None = None  # the last one
        self._loaded_at: int | None = None  # its index, until a head of its own is written
        self._origin: Origin | None = None
        self._entry_series = 0
        self._pruned_before = 0
        self._snapshots: dict[Snapshot, int] = {}  # their series
        self._discarded: list[int] = []

    @property
    def journal(self) -> StoredJournal:
        assert isinstance(self.session.journal, StoredJournal)
        return self.session.journal

    @property
    def has_head(self) -> bool:
        """Whether the session has opened, so far as the store may know."""
        return self._head is not None

    @property
    def awaits_snapshot(self) -> bool:
        """Its chunks then stay here, which stops its stream and so bounds its journal."""
        has_whole_draft = self.journal.draft in self._snapshots and not self.backlog
        return not (has_whole_draft or self.closed or self._stays) and self.journal.is_full

    @property
    def _stays(self) -> bool:
        """In the store, it stays with its old model until a new one has made a chunk of it."""
        is_untouched = self.session.ledger.next_index == self._loaded_at
        return bool(is_untouched and self._head and not _is_of(self._head, self.session.model))

    @property
    def _nbytes(self) -> int:
        snapshot_bytes = sum(snapshot.nbytes for snapshot in self._snapshots)
        return self.session.spec.init.nbytes + self.journal.entries.nbytes + snapshot_bytes

    def take(self, holding: Holding) -> None:
        self.holding, self._series = holding, count(first_series(holding.fence))
        self._entry_series = next(self._series)
        self.store_wait_s = 0.0  # the store has answered

    def take_over(
        self, head: Head, index: int, snapshots: dict[Snapshot, int], *, has_entries: bool
    ) -> None:
        """The journal has been loaded up to that chunk, with these of the head's snapshots."""
        self._loaded_at = index
        self._head, self._origin, self._snapshots = head, head.origin, snapshots
        self.is_first_holder = head.only_holder == self.holder.token_hash
        stored = {base.series for base in (*head.bases, head.draft) if base}
        self._discarded = sorted(stored.difference(snapshots.values()))
        if has_entries:
            self._entry_series, self._pruned_before = head.entry_series, head.run_start
        else:
            self._discarded.append(head.entry_series)

    def drop_held(self) -> None:
        dropped, self.held = self.held, deque()
        for follower in (follower for each in dropped for follower in each.followers):
            follower(Error("closed", "the session was interrupted before its chunks were stored"))

    def explain(self, closed: client.Closed) -> client.Closed:
        """Say so if new weights have failed on it, which has done it no harm."""
        new = self.session.model.fingerprint
        old = self._head.version if self._head and self._stays else new
        if old == new or closed.code not in ("bad_snapshot", "model_error"):
            return closed
        text = f"the version {new!r:.200} could not go on with {self.name.text!r}, which is safe "
        return replace(closed, message=f"{text}in the store for {old!r:.200}: {closed.message}")

    def next_write(self, backlog_bytes: int, suspicion: Suspicion | None) -> Write:
        """All new entries, and a little over this much of the backlog."""
        assert self.holding is not None
        journal, session, holding = self.journal, self.session, self.holding
        holding.last_write += 1
        fenced_by = (holding.id, holding.fence, holding.last_write, self.holder.attempt)
        if self._head and self._stays:
            self.writes += 1
            head = replace(self._head, **self._about_holder(suspicion))
            return Write(*fenced_by, self._nbytes, head, [], None, [])
        self._loaded_at = None
        self._origin = self._origin or self._begin()
        self._follow_snapshots()
        rows = [Row(self._entry_series, *entry) for entry in journal.unwritten.items()]
        journal.unwritten.clear()
        while self.backlog and backlog_bytes > 0:
            rows.append(self.backlog.popleft())
            backlog_bytes -= rows[-1].record.nbytes
        # A client that has closed its session asks for no chunk again. One that replaced it may.
        is_final = self.closed and self.closed.reason == "closed" and not session.is_replaced
        reached = session.ledger.next_index if is_final else session.ledger.received
        if journal.draft and not self.backlog and journal.draft.next_index <= reached:
            journal.settle_draft()
            self._follow_snapshots()
        if self._head or not self.backlog:
            self._head = self._next_head(self._origin, suspicion)
            self.writes += 1
        discarded, self._discarded = self._discarded, []
        return Write(*fenced_by, self._nbytes, self._head, rows, self._prune(), discarded)

    def _begin(self) -> Origin:
        """A fork or a restore has a history before its first chunk."""
        spec, journal, series = self.session.spec, self.journal, next(self._series)
        self.backlog.append(Row(series, 0, Record(spec.init)))
        self.backlog += (Row(self._entry_series, *x) for x in journal.entries_by_index().items())
        return Origin(series, spec.seed, spec.is_copy, spec.snapshot_bytes, spec.rows)

    def _follow_snapshots(self) -> None:
        journal, known = self.journal, self._snapshots
        wanted = [*journal.snapshots, journal.draft] if journal.draft else journal.snapshots
        for snapshot in [each for each in known if each not in wanted]:
            self._discarded.append(series := known.pop(snapshot))
            self.backlog = deque(row for row in self.backlog if row.series != series)
        for snapshot in wanted:
            if snapshot not in known:
                known[snapshot] = series = next(self._series)
                pieces = enumerate(snapshot.pieces)
                self.backlog.extend(Row(series, number, Record(piece)) for number, piece in pieces)

    def _prune(self) -> tuple[int, int, int] | None:
        entries = self.journal.entries
        start, self._pruned_before = max(self._pruned_before, entries.first_count), entries.start
        return (self._entry_series, start, entries.start) if start < entries.start else None

    def _next_head(self, origin: Origin, suspicion: Suspicion | None) -> Head:
        session, journal = self.session, self.journal
        spec, model, next_index = session.spec, session.model, session.ledger.next_index
        return Head(
            model=spec.model or "",
            version=model.fingerprint,
            kind=kind_of(model),
            origin=origin,
            next_index=next_index,
            from_init=journal.from_init,
            saved=(journal.saved.start, journal.saved.stop),
            carried_at=journal.carried_at,
            entry_series=self._entry_series,
            run_start=min(journal.entries.start, next_index) if model.has_journal else next_index,
            first_entries=len(journal.entries.first_indices),
            bases=[self._base(snapshot) for snapshot in journal.snapshots],
            draft=self._base(journal.draft) if journal.draft else None,
            is_draft_whole=not self.backlog,
            handovers=session.ledger.handovers,
            has_ended=self.closed is not None and self.closed.reason == "end_of_stream",
            **self._about_holder(suspicion),
        )

    def _about_holder(self, suspicion: Suspicion | None) -> dict[str, Any]:
        """The fields of a head that say nothing of the state."""
        session, spec = self.session, self.session.spec
        if session.state is State.ENDED and self._head:  # it is no longer among the suspects
            suspicion = suspicion_in(self._head)
        return {
            "options": Options(*(getattr(spec, name) for name in Options.__struct_fields__)),
            "worker": session.owner.id if session.owner else None,
            "is_parked": session.state is State.ENDED,
            "only_holder": self.holder.token_hash if self.is_first_holder else None,
            "strikes": sorted(suspicion.strikes) if suspicion else None,
            "fatal_input_id": suspicion.fatal_input_id if suspicion else 0,
            "probation_input_id": suspicion.probation_input_id if suspicion else 0,
        }

    def _base(self, snapshot: Snapshot) -> Base:
        return Base(
            self._snapshots[snapshot], snapshot.next_index, snapshot.nbytes, snapshot.reseed
        )


def suspicion_in(head: Head) -> Suspicion | None:
    if head.strikes is None:
        return None
    fatal_id, probation_id = head.fatal_input_id, head.probation_input_id
    return Suspicion(set(head.strikes), fatal_input_id=fatal_id, probation_input_id=probation_id)


def kind_of(model: ModelInfo) -> JournalKind:
    return JournalKind(model.recovery, model.has_records, model.kept_records, model.forms)


def _is_of(head: Head, model: ModelInfo) -> bool:
    return (head.version, head.kind) == (model.fingerprint, kind_of(model))
