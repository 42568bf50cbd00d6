"""Where a session's state is, and the copies that take it to and from the device."""

import math
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from tempoact.actors.actor import BATCHER, DRIVER, HUB, Outbox
from tempoact.actors.messages.client import Piece
from tempoact.actors.messages.cluster import (
    Export,
    Exported,
    ExportFailed,
    Pending,
    Place,
    Suspended,
)
from tempoact.actors.messages.local import (
    Copied,
    CopiedOut,
    CopyFailed,
    CopyOut,
    CopyPrepared,
    Free,
    PrepareCopy,
    Stage,
    Staged,
)
from tempoact.actors.pieces import Snapshot
from tempoact.actors.worker.transfers import LARGE_BYTES
from tempoact.transport.wire.payload import Payload

_SUSPENSION = 0  # the transfer number of a copy that stays here


class Boundary(NamedTuple):
    """The session as it stands between two chunks."""

    epoch: int
    next_index: int
    pending: Pending
    idle: bool


@dataclass
class _Copy:
    next_index: int
    started_at: float
    released_at: float = math.inf


class Location(Enum):
    UNOPENED = auto()  # -> DEVICE
    ARRIVING = auto()  # in pieces or on a tensor channel; -> STAGED
    STAGED = auto()  # decoded, and held in `staged`; -> DEVICE
    DEVICE = auto()  # -> HOST
    HOST = auto()  # suspended; -> ARRIVING


class Residency:
    def __init__(self, out: Outbox, address: str, place: Place, fingerprint: str) -> None:
        self._out = out
        self._address = address
        self._fingerprint = fingerprint
        self._session = place.session
        self._suspect = place.session if place.suspected else None
        self.export: Export | None = None  # wanted, at the next boundary
        self.suspending = False
        self.is_held = False  # the state is being copied, and must not change
        self.nbytes = 0
        self.staged: Staged | None = None
        self._copy: _Copy | None = None
        self._preparing = False
        self._prepared: CopyPrepared | None = None
        self._arriving = Snapshot(place.snapshot_bytes) if place.snapshot_bytes else None
        self._suspended: list[Payload] = []
        self.location = (
            Location.ARRIVING if place.snapshot_bytes or place.group else Location.UNOPENED
        )
        if place.group:
            out.send(DRIVER, Stage(address, fingerprint, [], place.group, place.skeleton))

    def add_piece(self, piece: Payload) -> None:
        if self._arriving:
            self._arriving.add(piece)
            if self._arriving.complete:
                self._out.send(
                    DRIVER, Stage(self._address, self._fingerprint, self._arriving.pieces)
                )
                self._arriving = None

    @property
    def wants_copy(self) -> bool:
        """One at a time, which bounds the memory that copies take."""
        is_prepared = self._prepared is not None or not self._needs_buffer
        return bool(self.export or self.suspending) and self._copy is None and is_prepared

    @property
    def _needs_buffer(self) -> bool:
        """Making a large one takes longer than any credit lasts, so the session plays meanwhile."""
        export = self.export
        is_snapshot = export is not None and export.copy and not export.group
        return is_snapshot and self.location is Location.DEVICE and self.nbytes >= LARGE_BYTES

    def prepare_copy(self) -> None:
        """Ask for the buffer that `export` needs, or give back one that it no longer needs."""
        if not self._needs_buffer:
            self._prepared = None
        elif not (self._prepared or self._preparing or self._copy):
            self._preparing = True
            self._out.send(DRIVER, PrepareCopy(self._address, self.nbytes))

    def take_prepared(self, prepared: CopyPrepared) -> None:
        self._preparing, self._prepared = False, prepared

    def start_copy(self, at: Boundary) -> None:
        """Act on `export` or `suspending`, if the state is in a place where that can be done."""
        export = self.export
        if export and (self.location is Location.HOST or not export.copy):
            self._answer(
                CopiedOut(export.transfer, self._suspended * export.copy), at, at.next_index
            )
        elif self.location is Location.DEVICE:
            transfer, group = (export.transfer, export.group) if export else (_SUSPENSION, None)
            job = CopyOut(self._address, transfer, at.next_index, group, self._suspect, self.nbytes)
            if self._prepared:
                job.buffer, self._prepared = self._prepared.buffer, None
            self._copy, self.is_held = _Copy(at.next_index, self._out.now), True
            self._out.send(BATCHER, job)

    def release(self, copied: Copied) -> None:
        """A suspension holds on to the end, since the state must not outgrow its copy."""
        if self._copy and copied.transfer != _SUSPENSION:
            self._copy.released_at, self.is_held = self._out.now, False

    def finish_copy(self, result: CopiedOut | CopyFailed, at: Boundary) -> None:
        """A copy that nobody wants any more is discarded."""
        copy, self._copy, self.is_held = self._copy, None, False
        assert copy is not None
        if result.transfer == _SUSPENSION and self.suspending:
            self.suspending = False
            if isinstance(result, CopiedOut) and at.idle:
                self.location, self._suspended = Location.HOST, result.pieces
                self._out.send(BATCHER, Free(self._address, self._suspect))
            self._out.send(HUB, Suspended(self._session, at.epoch, self.location is Location.HOST))
        elif self.export and self.export.transfer == result.transfer:
            until = self._out.now if self.export.freeze else min(copy.released_at, self._out.now)
            self._answer(result, at, copy.next_index, until - copy.started_at)

    def _answer(
        self, result: CopiedOut | CopyFailed, at: Boundary, next_index: int, held_s: float = 0.0
    ) -> None:
        export, self.export = self.export, None
        about = (self._session, at.epoch, result.transfer)
        if isinstance(result, CopyFailed):
            self._out.send(HUB, ExportFailed(*about, result.code, result.message))
            return
        nbytes = sum(piece.nbytes for piece in result.pieces)
        self.nbytes = max(self.nbytes, nbytes)  # it may have grown
        pending = at.pending if export and export.freeze else None
        self._out.send(HUB, Exported(*about, next_index, nbytes, result.skeleton, pending, held_s))
        for piece in result.pieces:
            self._out.send(HUB, Piece(self._session, result.transfer, piece))

    def swap_in(self) -> None:
        if self.location is Location.HOST:
            self._out.send(DRIVER, Stage(self._address, self._fingerprint, self._suspended))
            self.location, self._suspended = Location.ARRIVING, []

    def free(self) -> None:
        self._out.send(BATCHER, Free(self._address, self._suspect))
