"""Vectors: their operations and results, and their blocking and their asyncio form."""

import asyncio
import os
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import msgspec
import numpy as np

from tempoact.actors.messages import client
from tempoact.arrays import as_array
from tempoact.errors import Error
from tempoact.sdk import arguments, operations, saves
from tempoact.sdk.actor import ClientActor
from tempoact.sdk.base import AsyncSessionBase, BlockingSessionBase, SessionBase
from tempoact.sdk.operations import Operation
from tempoact.sdk.remote import RemoteSession
from tempoact.sdk.results import Chunk, Reset, Timing
from tempoact.transport.wire.columns import pack_list, unpack_lists
from tempoact.transport.wire.payload import MAX_DEPTH, Payload, pack


class VectorChunk:
    """What one call made of all rows. Its arrays are read-only, with a first axis of rows."""

    def __init__(self, chunk: Chunk) -> None:
        self.index = chunk.index
        """The call's number, from 0."""
        self.reset = chunk.reset
        """How a recovery has changed all rows since the last step, as for `Chunk.reset`."""
        self.version = chunk.version
        """The fingerprint of the model that made it."""
        self._chunk = chunk
        self._errors_were_read = False

    @cached_property
    def data(self) -> dict[str, Any]:
        """The outputs. Numbers and arrays become arrays, and other values become lists. A row that
        has failed, has ended or lacks a key has zeros there, or `None` in a list. If a row has
        failed, this raises its error until you have read `errors`."""
        if self._errors and not self._errors_were_read:  # or the zeros would pass for an output
            first = next(iter(self._errors.values()))
            raise Error(first.code, f"{first.message}; read `errors` to go on with the other rows")
        columns: dict[str, Any] = unpack_lists(self._chunk.data["data"])
        return columns

    @property
    def errors(self) -> dict[int, Error]:
        """A dict from each row that failed to its `Error`."""
        self._errors_were_read = True
        return self._errors

    @cached_property
    def _errors(self) -> dict[int, Error]:
        packed = self._chunk.data.get("errors")
        listed = msgspec.msgpack.decode(packed) if packed else ()
        return {row: Error(code, f"row {row}: {text}") for row, code, text in listed}

    @property
    def items(self) -> np.ndarray:
        """How many items each row has made. A row with fewer than others is padded with zeros."""
        return np.asarray(self._chunk.data["items"])

    @property
    def final(self) -> np.ndarray:
        """Whether each row has ended, here or earlier. It then rests until it is replaced."""
        return np.asarray(self._chunk.data["final"])

    @property
    def paused(self) -> np.ndarray:
        """Whether each row's output was a `Pause`."""
        return np.asarray(self._chunk.data["paused"])

    @property
    def timing(self) -> Timing:
        """Its `Timing`."""
        return self._chunk.timing

    def __repr__(self) -> str:
        return (
            f"VectorChunk(index={self.index}, rows={len(self.items)}, errors={len(self._errors)})"
        )


# What a caller asks, packed on its own thread. The worker checks the rows.


def new_spec(rows: Any, init: Any, **options: Any) -> client.Open:
    rows = arguments.whole(rows)
    if type(rows) is not int or not 1 <= rows <= client.MOST_ROWS:
        raise Error("bad_input", f"a vector has 1 to {client.MOST_ROWS} rows, not {rows!r:.60}")
    return arguments.new_spec(init, rows=rows, **options)


def pack_step(value: Any) -> Payload:
    try:
        return pack({"do": "step", "value": value})
    except Error as error:
        if error.code != "too_large":
            raise
    # The limits on arrays, and on the bytes beside them, are then for each row.
    return pack({"do": "step", "value": _pack_lists(value, MAX_DEPTH)})


def _pack_lists(column: Any, depth: int) -> Any:
    if isinstance(column, Mapping) and depth:
        return {key: _pack_lists(each, depth - 1) for key, each in column.items()}
    if isinstance(column, np.ndarray) and column.dtype.kind == "U":
        column = column.tolist()
    if isinstance(column, list | tuple) and len(column) <= client.MOST_ROWS:
        return pack_list(column)
    return column


def pack_reset(count: int, rows: Any, seeds: Any) -> Payload:
    rows = range(count) if rows is None else rows
    return pack({"do": "reset", "rows": _rows(rows, count), "seeds": _seeds(seeds)})


def pack_copy(count: int, source: Any, rows: Any, seeds: Any) -> Payload:
    sources, rows = _numbers(source, "source"), _rows(rows, count)
    sources = sources * len(rows) if len(sources) == 1 else sources
    return pack({"do": "copy", "sources": sources, "rows": rows, "seeds": _seeds(seeds)})


def _rows(rows: Any, count: int) -> list[int]:
    listed = _as_list(rows)
    if not listed or set(map(type, listed)) != {bool}:
        numbers = _numbers(listed, "rows")
        if len(numbers) == count > 2 and set(numbers) <= {0, 1}:
            raise Error("bad_input", "a mask of rows must hold bools, not 0 and 1: use mask != 0")
        return numbers
    if len(listed) != count:
        raise Error("bad_input", f"a mask of rows must have {count} entries, not {len(listed)}")
    return [row for row, is_chosen in enumerate(listed) if is_chosen]


def _seeds(seeds: Any) -> list[int] | None:
    return None if seeds is None else _numbers(seeds, "seeds")


def _numbers(given: Any, name: str) -> list[int]:
    numbers = list(map(arguments.whole, _as_list(given)))
    for odd in (each for each in numbers if type(each) is not int):
        raise Error("bad_input", f"{name} must be whole numbers, not {odd!r:.60}")
    return numbers


def _as_list(given: Any) -> list[Any]:
    if isinstance(given, list | tuple | range):  # NumPy would round large seeds
        if len(given) > client.MOST_ROWS:
            raise Error("bad_input", f"{len(given)} numbers are more than any vector has rows")
        return list(map(arguments.plain, given))
    try:
        array = as_array(given)
    except ValueError:
        array = None
    return [given] if array is None else _as_list(np.atleast_1d(array).tolist())


# Operations.


def step(actor: ClientActor, session: RemoteSession, value: Payload) -> Operation[VectorChunk]:
    """It also tells of a reset that came with a chunk which its caller may not have read."""
    chunk, unread = (yield from operations.step(session, value, None)), session.playback
    chunk.reset = _reset_of(chunk)
    while unread:
        if (earlier := unread.take_chunk(actor.now)).index > chunk.index:
            unread.put_back(earlier)
            break
        chunk.reset = chunk.reset or _reset_of(earlier)
        session.note_taken()
    return VectorChunk(chunk)


def change(session: RemoteSession, value: Payload) -> Operation[VectorChunk]:
    """A reset or a copy."""
    chunk = yield from operations.step(session, value, None)
    chunk.reset = _reset_of(chunk)
    if chunk.reset:
        session.keep_unclaimed(chunk)
    return VectorChunk(chunk)


def _reset_of(chunk: Chunk) -> Reset | None:
    return chunk.reset or ("rebuilt" if chunk.data.get("rebuilt") else None)


class _VectorBase(SessionBase):
    @property
    def rows(self) -> int:
        """The number of states that it holds."""
        return self._remote.spec.rows


class Vector(_VectorBase, BlockingSessionBase):
    """Many states of one model, which step together. Each call applies exactly once.

    `Client.open_vector` returns one. See docs/vectors.md.
    """

    def step(self, value: Any, *, timeout: float | None = None) -> VectorChunk:
        """Step every row that has not ended. Each value has a first axis that counts the rows."""
        return self._connection.run(step(self._actor, self._remote, pack_step(value)), timeout)

    def reset(
        self, rows: Any = None, seeds: Any = None, *, timeout: float | None = None
    ) -> VectorChunk:
        """Open these rows afresh. `rows` is a number, a list, a mask, or `None` for all.

        Without `seeds`, each gets a seed that no row of this vector has had. It follows from the
        vector's own seed, but lies far from it.
        """
        resetting = change(self._remote, pack_reset(self.rows, rows, seeds))
        return self._connection.run(resetting, timeout)

    def copy(
        self, source: Any, rows: Any, seeds: Any = None, *, timeout: float | None = None
    ) -> VectorChunk:
        """Give these rows the state of the row `source`, or each that of its own in a list.

        All sources are read first, so rows can swap. With `seeds`, the model's `reseed` then gives
        each copy a future of its own.
        """
        copying = change(self._remote, pack_copy(self.rows, source, rows, seeds))
        return self._connection.run(copying, timeout)

    def save(self, path: str | os.PathLike[str], *, timeout: float | None = None) -> None:
        """Write all rows to a file for `Client.restore_vector`."""
        saving = operations.save(self._actor, self._remote, None, False)
        saves.write(path, self._connection.run(saving, timeout))

    def fork(
        self, *, seed: int | None = None, name: str | None = None, timeout: float | None = None
    ) -> "Vector":
        """Open a copy of the vector, which is stored if it has a `name`.

        With a `seed`, row i is reseeded with `seed + i`.
        """
        forking = operations.fork(self._actor, self._remote, None, name, seed)
        return Vector(self._connection, self._connection.run(forking, timeout))


class AsyncVector(_VectorBase, AsyncSessionBase):
    """The asyncio form of `Vector`."""

    async def step(self, value: Any, *, timeout: float | None = None) -> VectorChunk:
        stepping = step(self._actor, self._remote, pack_step(value))
        return await self._connection.run_async(stepping, timeout)

    async def reset(
        self, rows: Any = None, seeds: Any = None, *, timeout: float | None = None
    ) -> VectorChunk:
        resetting = change(self._remote, pack_reset(self.rows, rows, seeds))
        return await self._connection.run_async(resetting, timeout)

    async def copy(
        self, source: Any, rows: Any, seeds: Any = None, *, timeout: float | None = None
    ) -> VectorChunk:
        copying = change(self._remote, pack_copy(self.rows, source, rows, seeds))
        return await self._connection.run_async(copying, timeout)

    async def save(self, path: str | os.PathLike[str], *, timeout: float | None = None) -> None:
        saving = operations.save(self._actor, self._remote, None, False)
        saved = await self._connection.run_async(saving, timeout)
        await asyncio.to_thread(saves.write, path, saved)

    async def fork(
        self, *, seed: int | None = None, name: str | None = None, timeout: float | None = None
    ) -> "AsyncVector":
        forking = operations.fork(self._actor, self._remote, None, name, seed)
        return AsyncVector(self._connection, await self._connection.run_async(forking, timeout))
