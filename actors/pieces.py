"""A snapshot as the pieces that it travels in. Nobody on its way needs to join them."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from tempoact.errors import Error
from tempoact.transport.wire.payload import Part, Payload


def as_payloads(parts: Iterable[Part]) -> list[Payload]:
    return [Payload(b"", (part,)) for part in parts]


def as_parts(pieces: Iterable[Payload]) -> list[Part]:
    return [part for piece in pieces for part in piece.parts]


@dataclass(eq=False)
class Snapshot:
    nbytes: int
    next_index: int = 0
    pieces: list[Payload] = field(default_factory=list)
    _arrived_bytes: int = 0

    @property
    def complete(self) -> bool:
        return self._arrived_bytes == self.nbytes

    def add(self, piece: Payload) -> None:
        if self._arrived_bytes + piece.nbytes > self.nbytes:
            raise Error("bad_snapshot", f"more than the announced {self.nbytes} bytes arrived")
        if len(self.pieces) > 4096 + self.nbytes // 4096:  # each piece has an overhead
            raise Error("bad_snapshot", "the snapshot comes in too many small pieces")
        self.pieces.append(piece)
        self._arrived_bytes += piece.nbytes
