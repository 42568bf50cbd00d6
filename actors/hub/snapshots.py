"""Snapshots that the hub takes in: for the journal, a save, a fork or a restore."""

import math
import weakref
from collections import OrderedDict
from dataclasses import dataclass

from tempoact.actors.hub.lifecycle import Event, Lifecycle, Session, State
from tempoact.actors.hub.registry import Registry, Requester
from tempoact.actors.messages import client, cluster
from tempoact.actors.pieces import Snapshot
from tempoact.errors import Error
from tempoact.transport.wire.payload import Payload, pack

_LEAST_INTERVAL_S = 1.0  # between one session's snapshots, unless its journal is filling up
_MOST_WAITERS = 64
_INTERRUPTIONS = (Event.HAND_OFF, Event.RESUME, Event.LOSE, Event.END)  # these end an export

_Waiter = Requester | Session  # a save or a fork


@dataclass
class _Export:
    transfer: int
    waiters: list[_Waiter]
    snapshot: Snapshot | None = None


@dataclass
class _Upload:
    snapshot: Snapshot
    piece_at: float = -math.inf


class Snapshots:
    def __init__(self, registry: Registry, lifecycle: Lifecycle) -> None:
        self.nbytes = 0
        self._hub = registry
        self._out = registry.out
        self._settings = registry.settings
        self._lifecycle = lifecycle
        self._waiters: dict[Session, list[_Waiter]] = {}  # for an export that has yet to start
        self._exports: dict[Session, _Export] = {}
        self._uploads: dict[Session, _Upload] = {}
        self._saves: dict[Session, tuple[int, Snapshot]] = {}  # that clients are fetching
        self._tried_at: dict[Session, float] = {}
        self._due = OrderedDict[Session, None]()  # for their journals' sake
        self._unprotected: dict[Session, None] = {}  # could not be rebuilt, when last seen
        self._budget_free_at = -math.inf
        self._swept_at = -math.inf
        lifecycle.listeners.append(self._hear)

    def allocate(self, nbytes: int, next_index: int = 0) -> Snapshot:
        """It counts in `nbytes` until the last journal, save, fork or move lets go of it."""
        snapshot = Snapshot(nbytes, next_index)
        self.nbytes += nbytes
        weakref.finalize(snapshot, _discount, weakref.ref(self), nbytes)
        return snapshot

    def want(self, session: Session, waiter: _Waiter) -> None:
        """Take a snapshot no older than this moment."""
        if len(waiters := self._waiters.setdefault(session, [])) >= _MOST_WAITERS:
            raise Error("busy", f"{_MOST_WAITERS} saves and forks of this session are waiting")
        waiters.append(waiter)

    def consider(self, session: Session) -> None:
        """Called for every chunk, to bound the journal."""
        journal = session.journal
        if journal.has_gap:
            self._unprotected[session] = None
        if session in self._exports or session.target or self._hub.model.recovery == "reopen":
            return
        filling = 2 * journal.nbytes > self._settings.journal_bytes and not journal.has_gap
        aged = (
            session.stream.next_index - journal.base_index >= self._settings.snapshot_every_chunks
        )
        rested = self._out.now >= self._tried_at.get(session, -math.inf) + _LEAST_INTERVAL_S
        if filling or (rested and (aged or journal.has_gap)):
            self._due[session] = None
            self.start_due()

    def start_due(self) -> None:
        for session in [each for each in self._waiters if self._is_free(each)]:
            if session in self._waiters:  # a bug may have ended it with its parent
                with self._lifecycle.guard(session):
                    self._start_export(session)
        while self._due and self._out.now >= self._budget_free_at:
            session, _ = self._due.popitem(last=False)
            if self._is_free(session):
                self._tried_at[session] = self._out.now
                with self._lifecycle.guard(session):
                    self._start_within_budget(session)

    def tick(self) -> None:
        now, limit_s = self._out.now, self._settings.recovery_timeout_s
        for session in list(self._lifecycle.in_state[State.PREPARING]):
            upload = self._uploads.get(session)
            if upload and now >= max(session.since, upload.piece_at) + limit_s:
                text = f"no piece of its snapshot arrived for {limit_s:g} s"
                self._lifecycle.end(session, "refused", Error("timeout", text))
            elif not upload and now >= session.since + limit_s:
                text = f"its parent gave no snapshot within {limit_s:g} s"
                self._lifecycle.end(session, "lost", Error("lost", text))
        # An adopted or overflowed session may be idle, with no chunk to prompt its snapshot.
        if now >= self._swept_at + _LEAST_INTERVAL_S:
            self._swept_at = now
            for session in list(self._unprotected):
                if self._is_protected(session):
                    del self._unprotected[session]
                else:
                    self._due[session] = None

    def _is_free(self, session: Session) -> bool:
        return bool(session.owner) and not session.target and session not in self._exports

    def _is_protected(self, session: Session) -> bool:
        if self._hub.model.recovery == "snapshot" and session.stream.next_index:
            return session.journal.snapshot is not None
        return session.can_rebuild

    def _start_within_budget(self, session: Session) -> None:
        assert session.owner is not None
        last = session.journal.snapshot
        nbytes = last.nbytes if last else session.owner.state_bytes
        if self.nbytes + nbytes <= self._settings.snapshot_store_bytes:
            self._budget_free_at = self._out.now + nbytes / self._settings.snapshot_bytes_per_s
            self._start_export(session)
        else:
            self._hub.counters["snapshots_skipped"] += 1

    def _start_export(self, session: Session) -> None:
        transfer = next(self._hub.transfers)
        self._exports[session] = _Export(transfer, self._waiters.pop(session, []))
        self._hub.tell(session.owner, cluster.Export(session.id, session.epoch, transfer))

    # From the session's owner.

    def begin(self, session: Session, exported: cluster.Exported) -> None:
        export = self._exports.get(session)
        if export and export.transfer == exported.transfer:
            export.snapshot = self.allocate(exported.snapshot_bytes, exported.next_index)

    def add_piece(self, session: Session, piece: client.Piece) -> None:
        export = self._exports.get(session)
        if export is None or export.snapshot is None or export.transfer != piece.transfer:
            return
        snapshot = export.snapshot
        snapshot.add(piece.data)
        if not snapshot.complete:
            return
        del self._exports[session]
        self._hub.counters["snapshots"] += 1
        if self._should_keep(session, asked_for=bool(export.waiters)):
            session.journal.rebase(snapshot)
        for waiter in export.waiters:
            if isinstance(waiter, Session):
                self._start_from(waiter, snapshot)
            else:
                self._saves[session] = (export.transfer, snapshot)
                about = {"save": export.transfer, "pieces": len(snapshot.pieces)}
                self._hub.answer(waiter, pack(about))

    def fail(self, session: Session, failure: cluster.ExportFailed) -> None:
        export = self._exports.get(session)
        if export and export.transfer == failure.transfer:
            del self._exports[session]
            self._hub.counters["exports_failed"] += 1
            self._refuse(export.waiters, Error(failure.code, failure.message))

    def _should_keep(self, session: Session, *, asked_for: bool) -> bool:
        """A save or a fork goes ahead in a full store, but must not stay there."""
        if self._hub.model.recovery == "reopen":
            return not session.journal.has_base
        fits = self.nbytes <= self._settings.snapshot_store_bytes
        replaces = session.journal.snapshot is not None
        return not asked_for or fits or replaces or not session.can_rebuild

    # From the session's client.

    def check_room(self, nbytes: int) -> None:
        free_bytes = max(0, self._settings.snapshot_store_bytes - self.nbytes)
        if nbytes > free_bytes:
            raise Error(
                "too_large",
                f"a snapshot of {nbytes} bytes does not fit in the {free_bytes} that "
                "snapshot_store_bytes leaves free",
            )

    def expect_upload(self, session: Session) -> None:
        self._uploads[session] = _Upload(self.allocate(session.spec.snapshot_bytes))

    def add_upload(self, session: Session, piece: client.Piece) -> None:
        if (upload := self._uploads.get(session)) is None:
            raise Error("bad_message", "this session expects no snapshot")
        try:
            upload.snapshot.add(piece.data)
        except Error as error:
            self._lifecycle.end(session, "refused", error)
            return
        upload.piece_at = self._out.now
        if upload.snapshot.complete:
            self._start_from(session, self._uploads.pop(session).snapshot)

    def fetch(self, session: Session, fetch: client.Fetch) -> Payload:
        """The client pulls a save piece by piece, so one that stops reading pins nothing more."""
        save = self._saves.get(session)
        if save is None or save[0] != fetch.save:
            raise Error("busy", "another save of this session has replaced this one")
        pieces = save[1].pieces
        if not 0 <= fetch.piece < len(pieces):
            raise Error("bad_message", f"the save has {len(pieces)} pieces")
        if fetch.piece == len(pieces) - 1:
            del self._saves[session]
        return pieces[fetch.piece]

    def _start_from(self, session: Session, snapshot: Snapshot) -> None:
        session.journal.rebase(snapshot)
        if session.state is State.PREPARING:
            self._lifecycle.apply(session, Event.PREPARED)

    def _refuse(self, waiters: list[_Waiter], error: Error) -> None:
        for waiter in waiters:
            if isinstance(waiter, Session):
                self._lifecycle.end(waiter, "refused", error)
            else:
                self._hub.answer(waiter, error)

    def _hear(self, session: Session, event: Event, error: Error | None) -> None:
        if event in (Event.ADOPT, Event.ADOPT_SUSPENDED):
            self._unprotected[session] = None
        export = self._exports.pop(session, None) if event in _INTERRUPTIONS else None
        if export and export.waiters:  # they wait for the next one
            self._waiters.setdefault(session, [])[:0] = export.waiters
        if event is Event.END and error:
            for each in (self._uploads, self._saves, self._tried_at, self._due, self._unprotected):
                each.pop(session, None)
            self._refuse(self._waiters.pop(session, []), error)


def _discount(store: "weakref.ref[Snapshots]", nbytes: int) -> None:
    if snapshots := store():
        snapshots.nbytes -= nbytes
