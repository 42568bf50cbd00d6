"""A snapshot as the pieces that it travels in. Nobody on its way needs to join them."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from tempoact.errors import Error
from tempoact.kernels.state.leaves import host_buffer
from tempoact.transport.wire.payload import Part, Payload

_BLOCK_BYTES = 128 * 2**20


def as_payloads(parts: Iterable[Part]) -> list[Payload]:
    return [Payload(b"", (part,)) for part in parts]


def as_parts(pieces: Iterable[Payload]) -> list[Part]:
    return [part for piece in pieces for part in piece.parts]


@dataclass(eq=False)
class Snapshot:
    """A large one is gathered in blocks of huge pages. In the small pages that it arrives in,
    freeing it would stop the loop for about 0.1 s a gigabyte."""

    nbytes: int
    next_index: int = 0
    pieces: list[Payload] = field(default_factory=list)
    reseed: int | None = None  # what a restore of it must do to get the state that it stands for
    _original: "Snapshot | None" = None  # which counts for these pieces as long as it lives
    _arrived_bytes: int = 0
    _unfilled: np.ndarray | None = None

    @property
    def complete(self) -> bool:
        return self._arrived_bytes == self.nbytes

    def reseeded(self, seed: int) -> "Snapshot":
        return replace(self, reseed=seed, _original=self)

    def add(self, piece: Payload) -> None:
        if self._arrived_bytes + piece.nbytes > self.nbytes:
            raise Error("bad_snapshot", f"more than the announced {self.nbytes} bytes arrived")
        if len(self.pieces) > 4096 + self.nbytes // 4096:  # each piece has an overhead
            raise Error("bad_snapshot", "the snapshot comes in too many small pieces")
        if self.nbytes >= _BLOCK_BYTES:
            piece = Payload(piece.header, tuple(map(self._gather, piece.parts)))
        self.pieces.append(piece)
        self._arrived_bytes += piece.nbytes

    def _gather(self, part: Part) -> Part:
        if self._unfilled is None or self._unfilled.size < len(part):
            self._unfilled = host_buffer(max(len(part), _BLOCK_BYTES))
        target, self._unfilled = np.split(self._unfilled, [len(part)])
        np.copyto(target, np.frombuffer(part, np.uint8))
        return target.data.toreadonly()
