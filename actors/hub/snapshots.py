"""Snapshots that pass through the hub: for the journal, a save, a fork or a handoff."""

import math

from tempoact.actors.hub.ownership import Ownership
from tempoact.actors.hub.records import Requester, SessionRecord
from tempoact.actors.hub.registry import Registry
from tempoact.actors.messages import client, cluster
from tempoact.errors import Error
from tempoact.transport.wire.payload import Payload, pack

_LEAST_INTERVAL_S = 1.0  # between one session's snapshots, unless its journal is filling up
_MOST_WAITERS = 64


class Snapshots:
    def __init__(self, registry: Registry, ownership: Ownership) -> None:
        self._hub = registry
        self._settings = registry.settings
        self._ownership = ownership
        self._budget_free_at = -math.inf
        self._swept_at = -math.inf

    def want(self, session: SessionRecord, waiter: Requester | SessionRecord) -> None:
        """Take a snapshot no older than this moment."""
        if len(session.snapshot_waiters) >= _MOST_WAITERS:
            raise Error("busy", f"{_MOST_WAITERS} saves and forks of this session are waiting")
        session.snapshot_waiters.append(waiter)
        self._hub.snapshot_wanted[session.id] = session

    def consider(self, session: SessionRecord) -> None:
        """Called for every chunk, to bound the journal."""
        assert self._hub.model is not None
        journal, now = session.journal, self._hub.out.now
        if journal.has_gap:
            self._hub.unprotected[session.id] = session
        if session.export or self._hub.model.recovery == "reopen":
            return
        filling = 2 * journal.nbytes > self._settings.journal_bytes and not journal.has_gap
        aged = session.next_index - journal.base_index >= self._settings.snapshot_every_chunks
        rested = now >= session.snapshot_tried_at + _LEAST_INTERVAL_S
        if filling or (rested and (aged or journal.has_gap)):
            self._hub.snapshot_due[session.id] = session
            self.start_due()

    def start_due(self) -> None:
        hub, guard = self._hub, self._ownership.guard
        for session in [each for each in hub.snapshot_wanted.values() if _is_free(each)]:
            if hub.snapshot_wanted.pop(session.id, None) and session.snapshot_waiters:
                with guard(session):
                    self._ownership.start_export(session)
        while hub.snapshot_due and hub.out.now >= self._budget_free_at:
            _, session = hub.snapshot_due.popitem(last=False)
            if _is_free(session):
                session.snapshot_tried_at = hub.out.now
                with guard(session):
                    self._start_within_budget(session)

    def tick(self) -> None:
        """An adopted or overflowed session may be idle, with no chunk to prompt its snapshot."""
        hub = self._hub
        if hub.out.now >= self._swept_at + _LEAST_INTERVAL_S:
            self._swept_at = hub.out.now
            for session in list(hub.unprotected.values()):
                if self._is_protected(session):
                    del hub.unprotected[session.id]
                else:
                    hub.snapshot_due[session.id] = session

    def check_room(self, nbytes: int) -> None:
        free_bytes = max(0, self._settings.snapshot_store_bytes - self._hub.snapshot_bytes)
        if nbytes > free_bytes:
            raise Error(
                "too_large",
                f"a snapshot of {nbytes} bytes does not fit in the {free_bytes} that "
                "snapshot_store_bytes leaves free",
            )

    def _is_protected(self, session: SessionRecord) -> bool:
        assert self._hub.model is not None
        if self._hub.model.recovery == "snapshot" and session.next_index:
            return session.journal.snapshot is not None
        return self._ownership.can_rebuild(session)

    def _start_within_budget(self, session: SessionRecord) -> None:
        assert session.owner is not None
        last = session.journal.snapshot
        nbytes = last.nbytes if last else session.owner.state_bytes
        if self._hub.snapshot_bytes + nbytes <= self._settings.snapshot_store_bytes:
            self._budget_free_at = self._hub.out.now + nbytes / self._settings.snapshot_bytes_per_s
            self._ownership.start_export(session)
        else:
            self._hub.counters["snapshots_skipped"] += 1

    # From the session's owner.

    def begin(self, session: SessionRecord, exported: cluster.Exported) -> None:
        export, move = session.export, session.move
        if export is None or export.transfer != exported.transfer:
            return
        if move:
            move.pending, move.frozen_at = exported.pending, self._hub.out.now
        if exported.skeleton:
            session.export = None
            self._ownership.send_state(session, None, skeleton=exported.skeleton)
        else:
            export.snapshot = self._hub.new_snapshot(exported.snapshot_bytes, exported.next_index)

    def add_piece(self, session: SessionRecord, piece: client.Piece) -> None:
        export = session.export
        if export is None or export.snapshot is None or export.transfer != piece.transfer:
            return
        snapshot = export.snapshot
        snapshot.add(piece.data)
        if not snapshot.complete:
            return
        session.export = None
        if session.move:
            self._ownership.send_state(session, snapshot)
            return
        self._hub.counters["snapshots"] += 1
        if self._should_keep(session, asked_for=bool(export.waiters)):
            session.journal.rebase(snapshot)
        for waiter in export.waiters:
            if isinstance(waiter, Requester):
                session.saved = (export.transfer, snapshot)
                self._hub.answer(
                    waiter, pack({"save": export.transfer, "pieces": len(snapshot.pieces)})
                )
            else:
                waiter.journal.rebase(snapshot)
                waiter.awaits_parent = False
                self._hub.recount(waiter)

    def _should_keep(self, session: SessionRecord, *, asked_for: bool) -> bool:
        """A save or a fork goes ahead in a full store, but must not stay there."""
        assert self._hub.model is not None
        if self._hub.model.recovery == "reopen":
            return not session.journal.has_base
        fits = self._hub.snapshot_bytes <= self._settings.snapshot_store_bytes
        replaces = session.journal.snapshot is not None
        return not asked_for or fits or replaces or not self._ownership.can_rebuild(session)

    def fail(self, session: SessionRecord, failure: cluster.ExportFailed) -> None:
        export = session.export
        if export is None or export.transfer != failure.transfer:
            return
        session.export = None
        self._hub.counters["exports_failed"] += 1
        self._ownership.fail_waiters(export.waiters, Error(failure.code, failure.message))
        if session.move:
            self._ownership.abort_handoff(session, failure.message)

    # From the session's client.

    def add_upload(self, session: SessionRecord, piece: client.Piece) -> None:
        if session.upload is None:
            raise Error("bad_message", "this session expects no snapshot")
        try:
            session.upload.add(piece.data)
        except Error as error:
            self._ownership.end(session, "refused", error)
            return
        session.homeless_since = self._hub.out.now  # only a stalled upload times out
        if session.upload.complete:
            session.journal.rebase(session.upload)
            session.upload = None
            self._hub.recount(session)

    def fetch(self, session: SessionRecord, fetch: client.Fetch) -> Payload:
        """The client pulls a save piece by piece, so one that stops reading pins nothing more."""
        if session.saved is None or session.saved[0] != fetch.save:
            raise Error("busy", "another save of this session has replaced this one")
        pieces = session.saved[1].pieces
        if not 0 <= fetch.piece < len(pieces):
            raise Error("bad_message", f"the save has {len(pieces)} pieces")
        if fetch.piece == len(pieces) - 1:
            session.saved = None
        return pieces[fetch.piece]


def _is_free(session: SessionRecord) -> bool:
    return session.owner is not None and session.move is None and session.export is None
