"""A vector's values in transit: each is a column, whose first axis counts the rows."""

from collections.abc import Sequence
from typing import Any

import msgpack
import numpy as np

from tempoact.errors import Error
from tempoact.transport.wire.payload import Payload, pack, unpack


def split(column: Any, rows: int, name: str = "value") -> list[Any]:
    """Each row's value, as a session of its own would have been given it."""
    if column is None:
        return [None] * rows
    if type(column) is dict:
        values: list[Any] = [{} for _ in range(rows)]
        for key, inner in column.items():
            for value, each in zip(values, split(inner, rows, f"{name}[{key!r}]"), strict=True):
                value[key] = each
        return values
    if type(column) is np.ndarray and column.shape[:1] == (rows,):
        return list(column.tolist() if column.ndim == 1 else column)
    if type(column) is list and len(column) == rows:
        return column
    if type(column) is np.ndarray:
        found = f"has the shape {list(column.shape)}"
    else:
        found = f"is a list of {len(column)}" if type(column) is list else f"is {column!r:.60}"
    raise Error("bad_input", f"{name} needs a first axis of {rows}, one for each row, but {found}")


def pack_list(values: Sequence[Any]) -> bytes:
    """As bytes, since all rows together may exceed a payload's limits on its header and parts."""
    packed: bytes = msgpack.packb([(each.header, *each.parts) for each in map(pack, values)])
    return packed


def unpack_lists(column: Any) -> Any:
    if type(column) is dict:
        return {key: unpack_lists(each) for key, each in column.items()}
    if type(column) is bytes:
        return [unpack(Payload(header, tuple(parts))) for header, *parts in msgpack.unpackb(column)]
    return column
