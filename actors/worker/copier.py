"""Copies a session's state off the device: for a snapshot, a handoff or a suspension."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from tempoact.actors.actor import BATCHER, DRIVER, HUB, Outbox
from tempoact.actors.messages.client import Piece
from tempoact.actors.messages.cluster import (
    Export,
    Exported,
    ExportFailed,
    Pending,
    Place,
    Reset,
    Suspended,
)
from tempoact.actors.messages.local import (
    CopiedOut,
    CopyFailed,
    CopyOut,
    CopyPrepared,
    Free,
    PrepareCopy,
)
from tempoact.actors.worker.lifecycle import Event, Lifecycle, State
from tempoact.actors.worker.transfers import LARGE_BYTES
from tempoact.transport.wire.payload import Payload

_SUSPENSION = 0  # the transfer number of a copy that stays here


class Boundary(NamedTuple):
    """The session as it stands between two chunks."""

    epoch: int
    next_index: int
    pending: Pending
    idle: bool
    reset: Reset | None = None  # that the next chunk will tell of


@dataclass
class _Copy:
    next_index: int
    started_at: float
    released_at: float = math.inf


class Copier:
    def __init__(self, out: Outbox, address: str, place: Place, lifecycle: Lifecycle) -> None:
        self.export: Export | None = None  # wanted, at the next boundary
        self.wants_suspension = False
        self.nbytes = 0
        self._out = out
        self._address = address
        self._session = place.session
        self._suspect = place.session if place.suspected else None
        self._lifecycle = lifecycle
        self._copy: _Copy | None = None
        self._is_making_buffer = False
        self._buffer: CopyPrepared | None = None
        self._suspended: list[Payload] = []

    def is_due(self) -> bool:
        """Whether a copy can start. One goes at a time, which bounds the memory that they take.

        Making a large buffer takes longer than any credit lasts, so the session plays meanwhile.
        """
        export, state = self.export, self._lifecycle.state
        if not (export or self.wants_suspension or self._buffer):
            return False
        is_large = self.nbytes >= LARGE_BYTES and state is not State.SUSPENDED
        if not (export and export.copy and not export.group and is_large):
            self._buffer = None
        elif self._buffer is None:
            if not (self._is_making_buffer or self._copy):
                self._is_making_buffer = True
                self._out.send(DRIVER, PrepareCopy(self._address, self.nbytes))
            return False
        if state is State.SUSPENDED:
            return export is not None
        return state is State.IDLE and bool(export or self.wants_suspension) and not self._copy

    def take_buffer(self, buffer: CopyPrepared) -> None:
        self._is_making_buffer, self._buffer = False, buffer

    def start(self, at: Boundary) -> None:
        export = self.export
        if export and (self._lifecycle.state is State.SUSPENDED or not export.copy):
            pieces = self._suspended * export.copy
            self._answer(CopiedOut(export.transfer, pieces), at, at.next_index)
            return
        transfer, group = (export.transfer, export.group) if export else (_SUSPENSION, None)
        job = CopyOut(self._address, transfer, at.next_index, group, self._suspect, self.nbytes)
        job.reset = at.reset
        if self._buffer:
            job.buffer, self._buffer = self._buffer.buffer, None
        self._copy = _Copy(at.next_index, self._out.now)
        self._lifecycle.apply(Event.COPY if export else Event.SUSPEND)
        self._out.send(BATCHER, job)

    def release(self) -> None:
        if self._copy and self._lifecycle.state is State.COPYING:
            self._copy.released_at = self._out.now
            self._lifecycle.apply(Event.RELEASE)

    def finish(self, result: CopiedOut | CopyFailed, at: Boundary) -> None:
        """A copy that nobody wants any more is discarded."""
        self.release()
        copy, self._copy = self._copy, None
        assert copy is not None
        if result.transfer == _SUSPENSION:
            self._finish_suspension(result, at)
        elif self.export and self.export.transfer == result.transfer:
            until = self._out.now if self.export.freeze else copy.released_at
            self._answer(result, at, copy.next_index, until - copy.started_at)

    def take_suspended(self) -> list[Payload]:
        self._lifecycle.apply(Event.SWAP_IN)
        pieces, self._suspended = self._suspended, []
        return pieces

    def free(self) -> None:
        self._out.send(BATCHER, Free(self._address, self._suspect))

    def _finish_suspension(self, result: CopiedOut | CopyFailed, at: Boundary) -> None:
        is_wanted, self.wants_suspension = self.wants_suspension, False
        if isinstance(result, CopiedOut) and is_wanted and at.idle:
            self._lifecycle.apply(Event.SUSPEND_DONE)
            self._suspended = result.pieces
            self.free()
        else:
            self._lifecycle.apply(Event.RELEASE)
        if is_wanted:
            done, failed = self._lifecycle.state is State.SUSPENDED, isinstance(result, CopyFailed)
            self._out.send(HUB, Suspended(self._session, at.epoch, done, failed))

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
