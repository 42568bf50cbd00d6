"""Taking snapshots into the hub: when a journal needs one, or a save or a fork asks."""

import math
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from tempoact.actors.hub.core.journal import AddBase, Recipe
from tempoact.actors.hub.core.lifecycle import Lifecycle
from tempoact.actors.hub.core.loads import Loads
from tempoact.actors.hub.core.members import Session
from tempoact.actors.hub.core.registry import Registry
from tempoact.actors.hub.core.states import Event
from tempoact.actors.messages import client, cluster
from tempoact.actors.pieces import Snapshot
from tempoact.errors import Error

_LEAST_INTERVAL_S = 1.0  # between one session's snapshots, unless its journal is filling up
_VECTOR_INTERVAL_S = 5.0  # it has many leaves to copy, and no player who waits for its replay
# Snapshots that take more of the budget go one at a time, or a host that cannot keep up with it
# would spend ever more memory and cores on them.
_LONGEST_SHARED_S = 1.0
_MOST_HELD_SHARE = 0.1  # of a session's time, for the snapshots that can wait
_MOST_WAITERS = 64
_INTERRUPTIONS = (Event.HAND_OFF, Event.RESUME, Event.LOSE, Event.END)  # these end an export

Waiter = Callable[[Snapshot | Error], None]


@dataclass
class _Export:
    transfer: int
    waiters: list[Waiter]
    snapshot: Snapshot | None = None


@dataclass
class _SizeClass:
    """States within a factor of 16 share a budget, so that none waits for far larger ones."""

    due: OrderedDict[Session, None] = field(default_factory=OrderedDict)
    free_at: float = -math.inf
    alone: Session | None = None  # no other starts while this one's export lasts


class Snapshots:
    def __init__(self, registry: Registry, lifecycle: Lifecycle, loads: Loads) -> None:
        self.nbytes = 0
        self._hub = registry
        self._out = registry.out
        self._settings = registry.settings
        self._lifecycle = lifecycle
        self._loads = loads
        self._waiters: dict[Session, list[Waiter]] = {}  # for an export that has yet to start
        self._last: dict[Session, None] = {}  # these make no chunk after their next snapshot
        self._exports: dict[Session, _Export] = {}
        self._rested_at: dict[Session, float] = {}
        self._unprotected: dict[Session, None] = {}  # could not be rebuilt, when last seen
        self._classes = defaultdict[int, _SizeClass](_SizeClass)
        self._swept_at = -math.inf
        lifecycle.listeners.append(self._hear)

    def allocate(self, nbytes: int, next_index: int = 0) -> Snapshot:
        """It counts in `nbytes` until the last journal, save, fork or move lets go of it."""
        snapshot = Snapshot(nbytes, next_index)
        self.nbytes += nbytes
        weakref.finalize(snapshot, _discount, weakref.ref(self), nbytes)
        return snapshot

    def check_room(self, nbytes: int) -> None:
        free_bytes = max(0, self._settings.snapshot_store_bytes - self.nbytes)
        if nbytes > free_bytes:
            raise Error(
                "too_large",
                f"a snapshot of {nbytes} bytes does not fit in the {free_bytes} that "
                "snapshot_store_bytes leaves free",
            )

    def want(self, session: Session, waiter: Waiter) -> None:
        """Take a snapshot no older than this moment."""
        if session in self._last:
            raise Error("closed", "the session is being parked")
        if len(waiters := self._waiters.setdefault(session, [])) >= _MOST_WAITERS:
            raise Error("busy", f"{_MOST_WAITERS} saves and forks of this session are waiting")
        waiters.append(waiter)

    def want_last(self, session: Session, waiter: Waiter) -> None:
        self._last[session] = None
        self._waiters.setdefault(session, []).append(waiter)

    def consider(self, session: Session) -> None:
        """Called for every chunk, to bound the journal."""
        journal, settings = session.journal, self._settings
        if has_gap := journal.has_gap:
            self._unprotected[session] = None
        elif journal.draft or not journal.needs_snapshots:
            return
        elif 2 * journal.entries.nbytes <= settings.journal_bytes and not self._is_rested(session):
            return  # as for most chunks of a fast session
        if session in self._exports or session.target or not self._loads.may_export(session):
            return
        aged = session.ledger.next_index - journal.base_index >= settings.snapshot_every_chunks
        # Until it has a base of these weights, each recovery would have to report a reset.
        aged |= journal.is_foreign(Recipe(journal.snapshot))
        filling = not has_gap and 2 * journal.unsaved_bytes > settings.journal_bytes
        if filling or ((aged or has_gap) and self._is_rested(session)):
            self._make_due(session, urgent=filling)
            self.start_due()

    def start_due(self) -> None:
        for session in [each for each in self._waiters if self._is_free(each)]:
            if session in self._waiters:  # a bug may have ended it with its parent
                with self._lifecycle.guard(session):
                    self._start_export(session)
        for size_class in list(self._classes.values()):
            while size_class.due and self._may_start(size_class):
                session, _ = size_class.due.popitem(last=False)
                if self._is_free(session):
                    is_vector = session.spec.rows and session.model.has_journal
                    rest_s = _VECTOR_INTERVAL_S if is_vector else _LEAST_INTERVAL_S
                    self._rested_at[session] = self._out.now + rest_s
                    with self._lifecycle.guard(session):
                        self._start_within_budget(session)

    def tick(self) -> None:
        """An adopted or overflowed session may be idle, with no chunk to prompt its snapshot."""
        if self._out.now >= self._swept_at + _LEAST_INTERVAL_S:
            self._swept_at = self._out.now
            for session in list(self._unprotected):
                if self._is_protected(session):
                    del self._unprotected[session]
                elif self._is_rested(session) and self._loads.may_export(session):
                    self._make_due(session)

    def _may_start(self, size_class: _SizeClass) -> bool:
        return self._out.now >= size_class.free_at and size_class.alone not in self._exports

    def _is_free(self, session: Session) -> bool:
        return bool(session.owner) and not session.target and session not in self._exports

    def _is_rested(self, session: Session) -> bool:
        return self._out.now >= self._rested_at.get(session, -math.inf)

    def _is_protected(self, session: Session) -> bool:
        if session.model.recovery == "snapshot" and session.ledger.next_index:
            return session.journal.snapshot is not None
        return session.can_rebuild

    def _expected_bytes(self, session: Session) -> int:
        last = session.journal.snapshot
        return last.nbytes if last else self._loads.state_bytes(session)

    def _make_due(self, session: Session, *, urgent: bool = False) -> None:
        if session.spec.reopen and session.model.recovery == "rebuild":
            return  # once it has reopened, no rebuild would know which records were its first
        # A model's declared size is only the most that a first snapshot can have.
        nbytes = 0 if urgent and not session.journal.snapshot else self._expected_bytes(session)
        due = self._classes[nbytes.bit_length() // 4].due
        due[session] = None
        if urgent:
            due.move_to_end(session, last=False)

    def _start_within_budget(self, session: Session) -> None:
        nbytes = self._expected_bytes(session)
        if self.nbytes + nbytes <= self._settings.snapshot_store_bytes:
            busy_s = nbytes / self._settings.snapshot_bytes_per_s
            size_class = self._classes[nbytes.bit_length() // 4]
            size_class.free_at = self._out.now + busy_s
            size_class.alone = session if busy_s > _LONGEST_SHARED_S else None
            self._start_export(session)
        else:
            self._hub.counters["snapshots_skipped"] += 1

    def _start_export(self, session: Session) -> None:
        transfer = next(self._hub.term.serials)
        self._exports[session] = _Export(transfer, self._waiters.pop(session, []))
        hold_s = session.version.costs.hold_s("snapshot", self._loads.state_bytes(session))
        is_last = session in self._last
        order = cluster.Export(session.id, session.epoch, transfer, hold_s * (not is_last), is_last)
        self._hub.tell(session.owner, order)

    # From the session's owner.

    def begin(self, session: Session, exported: cluster.Exported) -> None:
        export = self._exports.get(session)
        if export and export.transfer == exported.transfer:
            export.snapshot = self.allocate(exported.snapshot_bytes, exported.next_index)
            self._loads.note_size(session, exported.snapshot_bytes)
            if exported.held_s:  # a suspended state is not copied
                session.version.costs.observe(
                    "snapshot", self._loads.state_bytes(session), exported.held_s
                )
                rested_at = self._out.now + exported.held_s / _MOST_HELD_SHARE
                self._rested_at[session] = max(self._rested_at.get(session, 0), rested_at)

    def add_piece(self, session: Session, piece: client.Piece) -> None:
        export = self._exports.get(session)
        if export is None or export.snapshot is None or export.transfer != piece.transfer:
            return
        snapshot = export.snapshot
        snapshot.add(piece.data)
        if snapshot.complete:
            del self._exports[session]
            self._hub.counters["snapshots"] += 1
            self._loads.note_export(session, failed=False)
            if self._should_keep(session, asked_for=bool(export.waiters)):
                session.journal.apply(AddBase(snapshot))
            for waiter in export.waiters:
                waiter(snapshot)

    def fail(self, session: Session, failure: cluster.ExportFailed) -> None:
        export = self._exports.get(session)
        if export and export.transfer == failure.transfer:
            del self._exports[session]
            self._hub.counters["exports_failed"] += 1
            self._loads.note_export(session, failed=True)
            for waiter in export.waiters:
                waiter(Error(failure.code, failure.message))

    def _should_keep(self, session: Session, *, asked_for: bool) -> bool:
        """A save or a fork goes ahead in a full store, but must not stay there."""
        if not session.journal.needs_snapshots:
            return not session.can_rebuild
        fits = self.nbytes <= self._settings.snapshot_store_bytes
        replaces = session.journal.snapshot is not None and not session.model.has_records
        return not asked_for or fits or replaces or not session.can_rebuild

    def _hear(self, session: Session, event: Event, error: Error | None) -> None:
        if event in (Event.ADOPT, Event.ADOPT_SUSPENDED):
            self._unprotected[session] = None
            if session.model.has_records:  # those are on their way, and may be enough
                self._rested_at[session] = self._out.now + _LEAST_INTERVAL_S
        export = self._exports.pop(session, None) if event in _INTERRUPTIONS else None
        if export and export.waiters:  # they wait for the next one
            self._waiters.setdefault(session, [])[:0] = export.waiters
        if event is Event.END and error:
            for size_class in self._classes.values():
                if size_class.alone is session:
                    size_class.alone = None
            self._rested_at.pop(session, None)
            due = (each.due for each in self._classes.values())
            for each in (self._unprotected, self._last, *due):
                each.pop(session, None)
            for waiter in self._waiters.pop(session, ()):
                waiter(error)


def _discount(store: "weakref.ref[Snapshots]", nbytes: int) -> None:
    if snapshots := store():
        snapshots.nbytes -= nbytes
