"""A vector's states, and all that can be done to one of them but a step."""

import logging
from collections.abc import Generator, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Struct
from xxhash import xxh3_64_intdigest

from tempoact.actors.messages import local
from tempoact.actors.worker.sharing import SharingWatch
from tempoact.actors.worker.vectors.digests import digest_all
from tempoact.actors.worker.verifier import BY_EXPORT, Notes, Verifier
from tempoact.errors import Error
from tempoact.kernels.device.backends import Device
from tempoact.kernels.model import Model, Tree, reseeded
from tempoact.kernels.state.skeletons import flatten
from tempoact.kernels.state.small import Packed, pack_small, unpack_small
from tempoact.transport.wire.payload import Payload, pack, unpack

LIVE, ENDED, EMPTY = range(3)  # a row is empty until it opens, and once it has lost its state

# It yields between calls into the model, where it may be paused for others, or given up.
Work = Generator[None, None, None]

_ANY_BYTES = 2**63
_PACKED_LEAF_BYTES = 16 * 1024  # which are copied in less time than a leaf is described
_ROW = msgspec.msgpack.Decoder(tuple[Packed | None, Notes])
_DIGESTED_ROWS = 64  # at a time. Journals depend on it
# The verifier sees a row as a session that has no last step.
_ROW_OUT, _ROW_IN = local.CopyOut("", 0, 0, None), local.Task("", "")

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
    notes: Notes


class _Exported(Struct):
    """Saves store this."""

    rows: list[Any]  # each is None, the bytes of a _ROW, or those and a state too large to pack
    status: list[Annotated[int, Meta(ge=LIVE, le=EMPTY)]]
    resets: list[int]
    init: Annotated[list[bytes], Meta(min_length=1)]  # its header and parts, which a reset needs
    seed: int


def reset_origin(seed: int) -> int:
    """Far from the seed, or a vector's resets would repeat the rollouts of the next vector."""
    return seed + xxh3_64_intdigest(str(seed).encode()) % 2**30  # small seeds still fit 31 bits


class Rows:
    def __init__(self, tools: Tools, count: int, init: Payload | None, seed: int) -> None:
        self.states: list[Tree] = [None] * count
        self.status = bytearray([EMPTY]) * count
        self.keys: list[Hashable] = [None] * count
        self.count = count
        self.seed = seed
        self._differs = False  # a copy has changed some row, which the next answer must tell
        self._tools = tools
        self._model = tools.model
        self._init = init or pack(None)  # or else `restore` brings it
        self._resets = [0] * count

    def next_seed(self, row: int) -> int:
        """One that no row has had."""
        self._resets[row] += 1
        return reset_origin(self.seed) + self._resets[row] * self.count + row

    def open(self, row: int, seed: int) -> None:
        self.close(row)  # first, since the model may have no spare slot
        self._put(row, self._model.open(unpack(self._init), seed), LIVE)
        current = partial(self.states.__getitem__, row)
        self._tools.sharing.note_open(current(), self._address(row), current)

    def reseed(self, row: int, seed: int) -> None:
        if (status := self.status[row]) != EMPTY:
            self._put(row, reseeded(self._model, self.states[row], seed), status)

    def close(self, row: int) -> None:
        if self.status[row] == EMPTY:
            return
        state, self.states[row], self.status[row] = self.states[row], None, EMPTY
        self._tools.sharing.forget(self._address(row))
        try:
            self._model.close(state)
        except Exception as error:
            self._tools.device.check_after(error)
            _log.warning("the model could not close a row of a vector", exc_info=error)

    def _address(self, row: int) -> str:
        return f"{id(self)}/{row}"

    def _put(self, row: int, state: Tree, status: int) -> None:
        self.states[row], self.status[row] = state, status
        hash(key := self._model.batch_key(state))
        self.keys[row] = key

    # Copies of one row.

    def back_up(self, row: int) -> Backup:
        packed = pack_small(self._model.export(state := self.states[row]), _ANY_BYTES)
        assert packed is not None
        return Backup(self.status[row], packed, self._tools.verifier.describe(_ROW_OUT, state))

    def put_back(self, row: int, backup: Backup) -> None:
        self.close(row)
        exported = unpack_small(backup.state, self._tools.device.name)
        self._put(row, state := self._model.restore(exported), backup.status)
        notes, verifier = backup.notes, self._tools.verifier
        if notes.state is not None and verifier.digest(state) != notes.state:
            raise Error("model_error", BY_EXPORT)
        if notes.ties:  # which may be harmless, so the row goes on
            self._differs |= verifier.copy_differs(_ROW_IN, state, Notes(ties=notes.ties))

    # Copies of all.

    def export(self, tree: dict[str, Any]) -> Work:
        """Fill `tree`. A row of small arrays becomes one leaf, so that thousands fit in a file."""
        init = [self._init.header, *map(bytes, self._init.parts)]
        exported, most_bytes = _Exported([], list(self.status), self._resets, init, self.seed), 0
        for state, status in zip(self.states, self.status, strict=True):
            if status == EMPTY:
                exported.rows.append(None)
                continue
            own, notes = self._model.export(state), self._tools.verifier.describe(_ROW_OUT, state)
            most_bytes = most_bytes or _PACKED_LEAF_BYTES * (1 + len(flatten(own)[1]))
            packed = pack_small(own, most_bytes)
            row = msgspec.msgpack.encode((packed, notes))
            exported.rows.append(row if packed else (row, own))
            yield
        tree.update(msgspec.structs.asdict(exported))

    def restore(self, tree: Tree) -> Work:
        with _reading_a_file():
            saved = msgspec.convert(tree, _Exported)
            if {len(saved.rows), len(saved.status), len(saved.resets)} != {self.count}:
                raise ValueError(f"it does not have {self.count} rows")
        self._resets, self.seed = saved.resets, saved.seed
        self._init = Payload(saved.init[0], tuple(saved.init[1:]))
        for row, (status, each) in enumerate(zip(saved.status, saved.rows, strict=True)):
            if status == EMPTY:
                continue
            with _reading_a_file():
                encoded, exported = each if type(each) is tuple else (each, None)
                packed, notes = _ROW.decode(encoded)
                exported = unpack_small(packed, self._tools.device.name) if packed else exported
            self._put(row, state := self._model.restore(exported), status)
            self._differs |= self._tools.verifier.copy_differs(_ROW_IN, state, notes)
            yield

    def take_differs(self) -> bool:
        differs, self._differs = self._differs, False
        return differs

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


@contextmanager
def _reading_a_file() -> Iterator[None]:
    try:
        yield
    except (msgspec.DecodeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise Error("bad_snapshot", f"the vector is corrupt: {error!s:.200}") from None
