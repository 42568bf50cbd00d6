"""Saves, forks and restores: how a state leaves for a client, or becomes a new session's.

A copy of a named session waits for its chunks to be stored, or it could show a past that is undone.
"""

import math
from collections import deque
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

from tempoact.actors.entries import Entries
from tempoact.actors.hub.copies.snapshots import Snapshots
from tempoact.actors.hub.core.journal import AddBase, Begin, Cut, Recipe
from tempoact.actors.hub.core.lifecycle import Lifecycle
from tempoact.actors.hub.core.members import Session
from tempoact.actors.hub.core.registry import Registry, Requester
from tempoact.actors.hub.core.states import Event, State
from tempoact.actors.messages import client
from tempoact.actors.messages.cluster import Handover, Record
from tempoact.actors.pieces import Snapshot
from tempoact.errors import Error
from tempoact.transport.wire.payload import Payload, pack

# Its version could change between the request and the copy.
_MAY_REOPEN = "a session that may reopen cannot be saved, forked or restored"


@dataclass
class _Upload:
    snapshot: Snapshot | None  # None for a compact save, whose pieces are records
    entries: Entries | None = None
    chunks: deque[int] = field(default_factory=deque)  # whose records have yet to arrive
    latest_from: int = 0  # where their last unbroken run begins
    piece_at: float = -math.inf


class Saves:
    def __init__(self, registry: Registry, lifecycle: Lifecycle, snapshots: Snapshots) -> None:
        self._hub = registry
        self._lifecycle = lifecycle
        self._snapshots = snapshots
        self._uploads: dict[Session, _Upload] = {}
        self._downloads: dict[Session, tuple[int, Snapshot]] = {}
        lifecycle.listeners.append(self._hear)

    def check_copy(self, spec: client.Open, parent: Session | None) -> None:
        if (spec.reopen and spec.is_copy) or (parent and parent.spec.reopen):
            raise Error("bad_input", _MAY_REOPEN)
        if parent and parent.spec.rows != spec.rows:
            raise Error("bad_input", f"its parent is {client.describe_rows(parent.spec.rows)}")
        if spec.reseed is not None and (parent is None or spec.at is not None):
            raise Error("bad_input", "only a fork without `at` takes `reseed`")
        if spec.snapshot_bytes:
            self._snapshots.check_room(spec.snapshot_bytes)

    def save(self, session: Session, request: client.Save, requester: Requester) -> None:
        if session.spec.reopen:
            raise Error("bad_input", _MAY_REOPEN)
        if not request.compact:
            if request.at is not None:
                raise Error("bad_message", "only a compact save takes `at`; fork there instead")
            self._snapshots.want(session, partial(self._offer, session, requester, {}))
            return
        model, journal = session.model, session.journal
        if not model.kept_records:
            raise Error("bad_input", "a compact save needs a model with records and kept_records")
        at = self._past_index(session, request.at)
        if (recipe := journal.compact_recipe(at)) is None:
            why = "a full save has none of this session's records, nor has a fork with a seed"
            why = _not_back_to(at) if journal.from_init else why
            raise Error("bad_input", f"no compact save is possible: {why}")
        count = len(recipe.indices)
        if count > client.MOST_SAVED_RECORDS:  # or no Open could restore it
            text = f"a compact save holds at most {client.MOST_SAVED_RECORDS} records"
            raise Error("too_large", f"{text}, and the model's kept_records ask for {count}")
        pieces = [session.spec.init, *(journal.entries[index].value for index in recipe.indices)]
        about = {
            "fingerprint": model.fingerprint,
            "seed": session.spec.seed,
            "index": at,
            "chunks": recipe.indices,
        }
        if _is_only_close(session, recipe) or session.ledger.is_reset_at(at):
            about["rebuilt"] = True
        self._offer(session, requester, about, Snapshot(0, at, pieces))

    def fetch(self, session: Session, fetch: client.Fetch) -> Payload:
        """The client pulls a save piece by piece, so one that stops reading pins nothing more."""
        download = self._downloads.get(session)
        if download is None or download[0] != fetch.save:
            raise Error("busy", "another save of this session has replaced this one")
        pieces = download[1].pieces
        if not 0 <= fetch.piece < len(pieces):
            raise Error("bad_message", f"the save has {len(pieces)} pieces")
        if fetch.piece == len(pieces) - 1:
            del self._downloads[session]
        return pieces[fetch.piece]

    def fork(self, parent: Session, child: Session) -> None:
        if child.spec.at is None:
            self._snapshots.want(parent, partial(self._fork_from, parent, child))
            return
        if not parent.model.has_records:
            text = '`record` and `redo`, and the recovery "replay" or "rebuild"'
            raise Error("bad_input", f"to go back in time, a model needs {text}")
        at = self._past_index(parent, child.spec.at)
        if (recipe := parent.journal.recipe(at)) is None:
            raise Error("bad_input", _not_back_to(at))
        child.journal.apply(parent.journal.origin())
        # Under "replay", a gap is that of a compact save, from which the parent also began.
        is_close = _is_only_close(parent, recipe)
        self._start(child, at, rebuilt=is_close or parent.ledger.is_reset_at(at))

    def expect_upload(self, session: Session, spec: client.Open) -> None:
        model = session.model
        if spec.snapshot_bytes:
            self._uploads[session] = _Upload(self._snapshots.allocate(spec.snapshot_bytes))
        elif not (
            session.spec.fingerprint or spec.fingerprint in (model.fingerprint, *model.accepted)
        ):
            text = f"the file is of another model: {spec.fingerprint!r:.200}"
            text += f", not {model.fingerprint!r}; its weights or its options differ"
            raise Error("bad_snapshot", text)
        elif not model.kept_records:
            raise Error(
                "bad_snapshot", "the file is a compact save, but the model keeps no records"
            )
        else:
            gap_ends = (chunk for before, chunk in pairwise(spec.chunks) if chunk != before + 1)
            latest_from = max([0, *spec.chunks[:1], *gap_ends])
            entries = Entries(model, self._hub.settings)
            self._uploads[session] = _Upload(None, entries, deque(spec.chunks), latest_from)
            self._finish_records(session)

    def add_upload(self, session: Session, piece: client.Piece) -> None:
        if (upload := self._uploads.get(session)) is None:
            raise Error("bad_message", "this session expects no snapshot")
        upload.piece_at = self._hub.out.now
        try:
            if upload.snapshot:
                upload.snapshot.add(piece.data)
                if upload.snapshot.complete:
                    session.journal.apply(AddBase(upload.snapshot))
                    self._start(session, 0)
            elif upload.entries:
                upload.entries.append(upload.chunks.popleft(), Record(piece.data))
                self._finish_records(session)
        except Error as error:
            self._lifecycle.end(session, "refused", error)

    def tick(self) -> None:
        now, limit_s = self._hub.out.now, self._hub.settings.recovery_timeout_s
        for session in list(self._lifecycle.in_state[State.PREPARING]):
            upload = self._uploads.get(session)
            # A parent that is recovered or moved begins its snapshot again.
            parent = self._lifecycle.sessions.get(session.spec.parent or "", session)
            if upload and now >= max(session.since, upload.piece_at) + limit_s:
                text = f"no piece of its snapshot arrived for {limit_s:g} s"
                self._lifecycle.end(session, "refused", Error("timeout", text))
            elif not upload and now >= max(session.since, parent.since) + limit_s:
                text = f"its parent gave no snapshot within {limit_s:g} s"
                self._lifecycle.end(session, "lost", Error("lost", text))

    def _past_index(self, session: Session, at: int | None) -> int:
        now, rewind_chunks = session.ledger.next_index, self._hub.settings.rewind_chunks
        if at is not None and not (oldest := max(0, now - rewind_chunks)) <= at <= now:
            text = f"at must be a chunk index from {oldest} to {now}, not {at}"
            raise Error("bad_input", f"{text} (rewind_chunks is {rewind_chunks})")
        return now if at is None else at

    def _offer(
        self,
        session: Session,
        requester: Requester,
        about: dict[str, object],
        saved: Snapshot | Error,
    ) -> None:
        if isinstance(saved, Error):
            self._hub.answer(requester, saved)
            return
        download = self._downloads.get(session)
        # Saves that share a snapshot share its number.
        number = download[0] if download and download[1] is saved else next(self._hub.term.serials)
        self._downloads[session] = (number, saved)
        offer = pack({"save": number, "pieces": len(saved.pieces), **about})
        self._lifecycle.follow(session, lambda error: self._hub.answer(requester, error or offer))

    def _fork_from(self, parent: Session, child: Session, snapshot: Snapshot | Error) -> None:
        if isinstance(snapshot, Error):
            self._lifecycle.end(child, "refused", snapshot)
            return
        if child.spec.reseed is not None:  # its history begins here, as a restored session's does
            snapshot = snapshot.reseeded(child.spec.reseed)
        elif parent.model.has_records:
            child.journal.apply(parent.journal.origin())
        child.journal.apply(AddBase(snapshot))
        # After new weights it may be built from records, which lack the snapshot's reset.
        is_foreign = child.journal.is_foreign(child.journal.recipe(snapshot.next_index))
        self._start(child, snapshot.next_index, rebuilt=is_foreign, parent=parent)

    def _finish_records(self, session: Session) -> None:
        """Once all have arrived. Another config may have kept fewer of them than this one does."""
        upload, at = self._uploads[session], session.spec.at or 0
        if upload.chunks:
            return
        session.journal.apply(Begin(True, (), upload.entries, range(upload.latest_from, at)))
        if (recipe := session.journal.compact_recipe(at)) is None:
            text = "the file lacks records that the model needs, or they exceed journal_bytes"
            raise Error("bad_snapshot", text)
        is_close = recipe.has_gap or _is_only_close(session, recipe)
        self._start(session, at, rebuilt=session.spec.rebuilt or is_close)

    def _start(
        self,
        session: Session,
        next_index: int,
        *,
        rebuilt: bool = False,
        parent: Session | None = None,
    ) -> None:
        """A snapshot holds its own reset, but records cannot."""
        self._uploads.pop(session, None)
        session.ledger.start_at(next_index)
        if rebuilt:
            session.ledger.handovers = [Handover(next_index, "rebuild", session.model.fingerprint)]
        session.journal.apply(Cut(next_index))
        if parent:
            self._lifecycle.follow(parent, partial(self._release, session))
        else:
            self._release(session, None)

    def _release(self, copy: Session, error: Error | None) -> None:
        if copy.state is State.PREPARING:
            if error:
                self._lifecycle.end(copy, "refused", error)
            else:
                self._lifecycle.apply(copy, Event.PREPARED)

    def _hear(self, session: Session, event: Event, _: Error | None) -> None:
        if event is Event.END:
            self._uploads.pop(session, None)
            self._downloads.pop(session, None)


def _is_only_close(session: Session, recipe: Recipe) -> bool:
    """The `redo` of a model that rebuilds may be lossy, even if no record is left out."""
    is_rebuilt = session.model.recovery == "rebuild" and bool(recipe.indices)
    return is_rebuilt or session.journal.is_foreign(recipe)


def _not_back_to(at: int) -> str:
    why = "it begins at a restore or a hub's restart, and holds at most journal_bytes"
    return f"the session's journal does not go back to chunk {at}; {why}"
