"""A vector's states, and all that can be done to one of them but a step."""

import logging
from collections.abc import Generator, Hashable, Sequence
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Struct

from tempoact.actors.worker.sharing import SharingWatch
from tempoact.actors.worker.vectors.digests import digest_all
from tempoact.actors.worker.verifier import BY_EXPORT, Verifier
from tempoact.errors import Error
from tempoact.kernels.device.backends import Device
from tempoact.kernels.model import Model, Tree, reseeded
from tempoact.kernels.state.small import Packed, pack_small, unpack_small
from tempoact.transport.wire.payload import Payload, pack, unpack

LIVE, ENDED, EMPTY = range(3)  # a row is empty until it opens, and once it has lost its state

# It yields between calls into the model, where it may be paused for others, or given up.
Work = Generator[None, None, None]

_ANY_BYTES = 2**63
_DIGESTED_ROWS = 64  # at a time. Journals depend on it

_log = logging.getLogger("tempoact.executor")


class Tools(NamedTuple):
    """The executor's, which its vectors share."""

    model: Model
    device: Device
    verifier: Verifier
    sharing: SharingWatch


class Backup(NamedTuple):
    """One row, in host memory."""

    status: int
    state: Packed
    digest: int | None


class _Exported(Struct):
    """Saves store this."""

    states: list[Any]
    status: list[Annotated[int, Meta(ge=LIVE, le=EMPTY)]]
    resets: list[int]
    init: Annotated[list[bytes], Meta(min_length=1)]  # its header and parts, which a reset needs
    seed: int


class Rows:
    def __init__(self, tools: Tools, count: int, init: Payload | None, seed: int) -> None:
        self.states: list[Tree] = [None] * count
        self.status = bytearray([EMPTY]) * count
        self.keys: list[Hashable] = [None] * count
        self.count = count
        self.seed = seed
        self._tools = tools
        self._model = tools.model
        self._init = init or pack(None)  # or else `restore` brings it
        self._resets = [0] * count

    def next_seed(self, row: int) -> int:
        """One that no row has had."""
        self._resets[row] += 1
        return self.seed + self._resets[row] * self.count + row

    def open(self, row: int, seed: int) -> None:
        self.close(row)  # first, since the model may have no spare slot
        self._put(row, self._model.open(unpack(self._init), seed), LIVE)
        self._tools.sharing.note_open(self.states[row])

    def reseed(self, row: int, seed: int) -> None:
        if (status := self.status[row]) != EMPTY:
            self._put(row, reseeded(self._model, self.states[row], seed), status)

    def close(self, row: int) -> None:
        if self.status[row] == EMPTY:
            return
        state, self.states[row], self.status[row] = self.states[row], None, EMPTY
        try:
            self._model.close(state)
        except Exception as error:
            self._tools.device.check_after(error)
            _log.warning("the model could not close a row of a vector", exc_info=error)

    def _put(self, row: int, state: Tree, status: int) -> None:
        self.states[row], self.status[row] = state, status
        hash(key := self._model.batch_key(state))
        self.keys[row] = key

    # Copies of one row.

    def back_up(self, row: int) -> Backup:
        state, verifier = self.states[row], self._tools.verifier
        packed = pack_small(self._model.export(state), _ANY_BYTES)
        assert packed is not None
        return Backup(
            self.status[row], packed, verifier.digest(state) if verifier.converts else None
        )

    def put_back(self, row: int, backup: Backup) -> None:
        self.close(row)
        exported = unpack_small(backup.state, self._tools.device.name)
        self._put(row, state := self._model.restore(exported), backup.status)
        if backup.digest is not None and self._tools.verifier.digest(state) != backup.digest:
            raise Error("model_error", BY_EXPORT)

    # Copies of all.

    def export(self) -> Tree:
        held = zip(self.states, self.status, strict=True)
        states = [None if status == EMPTY else self._model.export(x) for x, status in held]
        init = [self._init.header, *map(bytes, self._init.parts)]
        exported = _Exported(states, list(self.status), self._resets, init, self.seed)
        return msgspec.structs.asdict(exported)

    def restore(self, tree: Tree) -> Work:
        try:
            saved = msgspec.convert(tree, _Exported)
            if {len(saved.states), len(saved.status), len(saved.resets)} != {self.count}:
                raise ValueError(f"it does not have {self.count} rows")
        except (msgspec.ValidationError, ValueError) as error:
            raise Error("bad_snapshot", f"the vector is corrupt: {error!s:.200}") from None
        self._resets, self.seed = saved.resets, saved.seed
        self._init = Payload(saved.init[0], tuple(saved.init[1:]))
        for row, status in enumerate(saved.status):
            if status != EMPTY:
                self._put(row, self._model.restore(saved.states[row]), status)
                yield

    def reseed_all(self, seed: int) -> Work:
        """From here on, seeds are those of a vector that was opened with this one."""
        self.seed, self._resets = seed, [0] * self.count
        for row in range(self.count):
            self.reseed(row, seed + row)
            yield

    def digest(self, rows: Sequence[int]) -> Generator[None, None, int]:
        verifier, digests = self._tools.verifier, []
        held = [self.states[row] for row in rows if self.status[row] != EMPTY]
        if verifier.converts:  # a sound `restore` may change types, which only this digest allows
            for state in held:
                digests.append(verifier.digest(state))
                yield
        elif verifier.compares_states:
            for start in range(0, len(held), _DIGESTED_ROWS):
                digests.append(digest_all(held[start : start + _DIGESTED_ROWS], verifier.digest))
                yield
        return digest_all([0, *digests], verifier.digest)
