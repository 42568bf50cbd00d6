"""A small state as bytes, quickly enough to be done in every step."""

from itertools import accumulate, pairwise
from typing import Any

import msgspec
import numpy as np

from tempoact.kernels.model import Tree
from tempoact.kernels.state.leaves import host_bytes
from tempoact.kernels.state.skeletons import flatten, leaf_bytes, unflatten

Packed = tuple[str, bytes]  # a skeleton and its leaves end to end, or "" and a flat state's msgpack

_FLAT = frozenset({type(None), bool, int, float, str})


def pack_small(state: Tree, most_bytes: int) -> Packed | None:
    """None if it is too large. Raise as `flatten` does."""
    flat = _as_flat(state, most_bytes) if type(state) is dict else None
    if flat is not None or type(state) in _FLAT:
        try:
            content = msgspec.msgpack.encode(state if flat is None else flat)
            return ("", content) if len(content) <= most_bytes else None
        except (OverflowError, UnicodeEncodeError):
            pass
    skeleton, leaves = flatten(state)
    if len(skeleton.encode()) + sum(leaf.nbytes for leaf in leaves) > most_bytes:
        return None
    return skeleton, b"".join(map(host_bytes, leaves))


def unpack_small(packed: Packed, device: str) -> Tree:
    skeleton, content = packed
    if skeleton:
        flat, ends = np.frombuffer(content, np.uint8), accumulate(leaf_bytes(skeleton), initial=0)
        return unflatten(skeleton, [flat[start:end] for start, end in pairwise(ends)], device)
    state = msgspec.msgpack.decode(content)
    for key, value in state.items() if type(state) is dict else ():
        if type(value) is list:
            state[key] = np.frombuffer(value[2], value[0]).reshape(value[1]).copy()
    return state


def _as_flat(state: dict[Any, Any], most_bytes: int) -> dict[str, Any] | None:
    """If it has only scalars, and arrays that share no memory. `flatten` takes thrice as long."""
    flat, arrays = {}, set[int]()
    for key, value in state.items():
        if type(key) is not str:
            return None
        if type(value) in _FLAT:
            flat[key] = value
        elif (
            type(value) is np.ndarray
            and value.base is None
            and id(value) not in arrays
            and value.nbytes <= most_bytes
            and value.dtype.kind in "biuf"
            and value.flags.c_contiguous
        ):
            arrays.add(id(value))
            flat[key] = value.dtype.str, value.shape, value.tobytes()
        else:
            return None
    return flat
