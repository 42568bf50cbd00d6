"""Where a session's state is, and its journeys to and from the device."""

from enum import Enum, auto

from tempoact.actors.actor import EXECUTOR, STAGER, Outbox
from tempoact.actors.messages.cluster import Place
from tempoact.actors.messages.local import CopyOut, Free, Stage, Work
from tempoact.actors.pieces import Snapshot
from tempoact.transport.payload import Payload


class Where(Enum):
    UNOPENED = auto()  # -> DEVICE
    ARRIVING = auto()  # in pieces or on a tensor link; -> STAGED
    STAGED = auto()  # decoded, beside the executor; -> DEVICE
    DEVICE = auto()  # -> HOST
    HOST = auto()  # suspended; -> ARRIVING


class Residence:
    def __init__(self, out: Outbox, address: str, place: Place) -> None:
        self._out = out
        self._address = address
        self._arriving = Snapshot(place.snapshot_bytes) if place.snapshot_bytes else None
        self.suspended: list[Payload] = []
        self.where = Where.ARRIVING if place.snapshot_bytes or place.group else Where.UNOPENED
        if place.group:
            out.send(STAGER, Stage(address, [], place.group, place.skeleton))

    @property
    def work_needed(self) -> Work | None:
        """What the executor must do before the session can step."""
        if self.where is Where.UNOPENED:
            return "open"
        return "restore" if self.where is Where.STAGED else None

    def add_piece(self, piece: Payload) -> None:
        if self._arriving:
            self._arriving.add(piece)
            if self._arriving.complete:
                self._out.send(STAGER, Stage(self._address, self._arriving.pieces))
                self._arriving = None

    def copy_out(self, transfer: int, next_index: int, group: str | None = None) -> None:
        self._out.send(EXECUTOR, CopyOut(self._address, transfer, next_index, group))

    def suspend(self, pieces: list[Payload]) -> None:
        self.where, self.suspended = Where.HOST, pieces
        self._out.send(EXECUTOR, Free(self._address))

    def rouse(self) -> None:
        if self.where is Where.HOST:
            self._out.send(STAGER, Stage(self._address, self.suspended))
            self.where, self.suspended = Where.ARRIVING, []

    def free(self) -> None:
        self._out.send(STAGER, Free(self._address))
        self._out.send(EXECUTOR, Free(self._address))
