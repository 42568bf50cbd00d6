"""From rows' outputs to a vector's, with no Python work for each row if they are alike.

A batch's outputs become a block at once, because the model may reuse its buffers in the next call.
A column is an array if the values allow, a dict of columns if they are dicts, and else a list.
"""

import math
import sys
from collections.abc import Sequence
from itertools import chain
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import numpy as np

from tempoact.arrays import widen_bfloat16
from tempoact.errors import Error
from tempoact.kernels.model import Model, Withheld, check_items
from tempoact.kernels.state.leaves import is_tensor
from tempoact.transport.wire.columns import pack_list, split
from tempoact.transport.wire.payload import is_sendable, pack, unpack

_NUMBERS = {
    frozenset({bool}): np.bool_,
    frozenset({int}): np.int64,
    frozenset({float}): np.float64,
    frozenset({int, float}): np.float64,
}
_DTYPE = attrgetter("dtype")

_Part = tuple[Sequence[int], Any]  # some rows, and their column


class Block(NamedTuple):
    rows: Sequence[int]
    columns: dict[str, Any]
    items: int


class _Unlike(Exception):
    """The values make no one column."""


def read_blocks(
    model: Model, rows: Sequence[int], outputs: Sequence[Any], row_bytes: int
) -> list[Block]:
    """Raise Error unless each output is valid, and has at most `row_bytes`."""
    for kind in set(map(type, outputs)):
        if not issubclass(kind, dict):
            raise Error("model_error", f"an output must be a dict, not a {kind.__name__}")
        if kind is Withheld:
            raise next(each.error for each in outputs if type(each) is Withheld)
    try:
        return [_read_block(model, rows, outputs, row_bytes)]
    except _Unlike:
        pairs = zip(rows, outputs, strict=True)
        return [_read_block(model, [row], [output], row_bytes) for row, output in pairs]


def _read_block(model: Model, rows: Sequence[int], outputs: Sequence[Any], row_bytes: int) -> Block:
    columns, nbytes = _stack_dicts(outputs)
    if nbytes > row_bytes * len(rows):
        text = f"the output has {nbytes // len(rows)} bytes"
        raise Error("too_large", f"{text}; a row's share of max_message_bytes is {row_bytes}")
    lengths = {key: x.shape[1] for key, x in columns.items() if getattr(x, "ndim", 0) > 1}
    items, *others = set(lengths.values()) or [model.chunk_items]
    if others:
        raise Error("model_error", f"an output's arrays differ in their first axis: {lengths}")
    if items > model.chunk_items:
        check_items(model, {key: columns[key][0] for key in lengths}, items, 0)
    return Block(rows, columns, items)


def _stack_dicts(values: Sequence[Any]) -> tuple[dict[str, Any], int]:
    if len(set(map(len, values))) > 1:
        raise _Unlike
    columns, nbytes = {}, 0
    for key in values[0]:
        if not isinstance(key, str):
            raise Error("model_error", f"the output has the key {key!r:.40}; keys must be text")
        try:
            of_key = list(map(itemgetter(key), values))
        except KeyError:
            raise _Unlike from None
        columns[key], column_bytes = _stack(of_key, key)
        nbytes += column_bytes
    return columns, nbytes


def _stack(values: list[Any], key: str) -> tuple[Any, int]:
    """Return a copy of the values as a column, and its bytes."""
    if (array := _stack_arrays(values)) is not None:
        return array, array.nbytes
    if all(type(each) is dict for each in values):
        return _stack_dicts(values)
    try:
        packed = list(map(pack, values))
    except Error as error:
        raise Error("model_error", f"output[{key!r}] cannot be sent: {error.message}") from None
    copies = list(map(unpack, packed))
    if (array := _stack_arrays(copies)) is not None:  # as of pictures, or of mixed types
        return array, array.nbytes
    if len(copies) > 1 and any(type(each) in (np.ndarray, dict) for each in copies):
        raise _Unlike
    return copies, sum(each.nbytes for each in packed)


def _stack_arrays(values: list[Any]) -> np.ndarray | None:
    kinds, kind = frozenset(map(type, values)), type(values[0])
    try:
        if kinds in _NUMBERS:
            if len(kinds) > 1 and any(type(x) is int and float(x) != x for x in values):
                return None
            return np.array(values, _NUMBERS[kinds])
        if len(kinds) > 1 or len(set(map(_DTYPE, values))) > 1:
            return None
        if kind is np.ndarray or issubclass(kind, np.generic):
            array = np.array(values)
        elif is_tensor(values[0]):
            array = widen_bfloat16(sys.modules["torch"].stack(values)).numpy(force=True)
        else:
            return None
    except (OverflowError, ValueError, RuntimeError, TypeError, AttributeError):  # they are unlike
        return None
    return array if is_sendable(array.dtype) else None


def _fits(column: np.ndarray, dtype: np.dtype) -> bool:
    """NumPy would round a large whole number to make it a float."""
    if column.dtype.kind not in "iu" or dtype.kind in "iu" or not column.size:
        return True
    return max(int(column.max()), -int(column.min())) <= 2**53


class Joiner:
    """Lays blocks out in columns of all rows. A row that has no value gets zeros, or None."""

    def __init__(self, count: int, most_bytes: int) -> None:
        self._count = count
        self._most_bytes = most_bytes
        self._nbytes = 0

    def join(self, blocks: Sequence[Block]) -> dict[str, Any]:
        return self._join_dicts([(block.rows, block.columns) for block in blocks], pads=True)

    def _join_dicts(self, parts: list[_Part], *, pads: bool) -> dict[str, Any]:
        by_key: dict[str, list[_Part]] = {}
        for rows, columns in parts:
            for key, column in columns.items():
                by_key.setdefault(key, []).append((rows, column))
        return {key: self._join(of_key, pads=pads) for key, of_key in by_key.items()}

    def _join(self, parts: list[_Part], *, pads: bool) -> Any:
        """With `pads`, arrays may differ in their axis of items."""
        kinds = {type(column) for _, column in parts}
        if kinds == {dict}:
            return self._join_dicts(parts, pads=False)
        if kinds == {np.ndarray} and len({(x.ndim, x.shape[1 + pads :]) for _, x in parts}) == 1:
            dtype = np.result_type(*{column.dtype for _, column in parts})
            if all(column.dtype == dtype or _fits(column, dtype) for _, column in parts):
                return self._join_arrays(parts, dtype)
        values: list[Any] = [None] * self._count
        for rows, column in parts:
            for row, value in zip(rows, split(column, len(rows)), strict=True):
                values[row] = value
        self._spend(len(packed := pack_list(values)))
        return packed

    def _join_arrays(self, parts: list[_Part], dtype: np.dtype) -> np.ndarray:
        shapes = {column.shape[1:] for _, column in parts}
        shape = (self._count, *max(shapes))
        self._spend(math.prod(shape) * dtype.itemsize)
        if len(shapes) == 1 and [*chain(*(rows for rows, _ in parts))] == [*range(self._count)]:
            joined = np.concatenate([column for _, column in parts], dtype=dtype)
        else:
            joined = np.zeros(shape, dtype)
            for rows, column in parts:
                joined[rows if column.ndim == 1 else (rows, slice(column.shape[1]))] = column
        joined.flags.writeable = False  # so that it is sent without another copy
        return joined

    def _spend(self, nbytes: int) -> None:
        self._nbytes += nbytes
        if self._nbytes > self._most_bytes:
            text = f"the rows' outputs together are over max_message_bytes, {self._most_bytes}"
            raise Error("too_large", text)
