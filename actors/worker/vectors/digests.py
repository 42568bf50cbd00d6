"""A digest of many states at once, at a few microseconds for each.

States that are alike are read leaf by leaf, across the rows. Whatever is unlike, large or on a
device gets the digest that a session's state has.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from operator import attrgetter, itemgetter, methodcaller
from typing import Any

import msgspec
import numpy as np
from xxhash import xxh3_64

from tempoact.kernels.state.leaves import is_tensor

_MOST_DEPTH = 4
_MOST_MEMBERS = 64
_MOST_LEAF_BYTES = 2**18
_SCALARS = frozenset({type(None), bool, int, float, str})
_NBYTES, _DTYPE, _SHAPE = map(attrgetter, ("nbytes", "dtype", "shape"))
_AS_ARRAY = methodcaller("numpy")  # which refuses a tensor on a device, and bfloat16


def digest_all(values: Sequence[Any], digest: Callable[[Any], int | None], depth: int = 0) -> int:
    first, kinds = values[0], set(map(type, values))
    if kinds <= _SCALARS:
        return xxh3_64(repr(values).encode()).intdigest()
    with suppress(LookupError, TypeError, ValueError, RuntimeError):  # they are not alike after all
        if len(kinds) == 1 and (type(first) is np.ndarray or is_tensor(first)):
            return _digest_arrays(list(map(_AS_ARRAY, values)) if is_tensor(first) else values)
        is_small = kinds in ({dict}, {list}, {tuple}) and len(first) <= _MOST_MEMBERS
        if is_small and depth < _MOST_DEPTH and len(set(map(len, values))) == 1:
            keys = sorted(first, key=str) if type(first) is dict else range(len(first))
            columns = (list(map(itemgetter(key), values)) for key in keys)
            return digest_all([0, *(digest_all(x, digest, depth + 1) for x in columns)], digest)
    return digest_all(list(map(digest, values)), digest)


def _digest_arrays(arrays: Sequence[np.ndarray]) -> int:
    if max(map(_NBYTES, arrays)) > _MOST_LEAF_BYTES:
        raise ValueError("they are too large to be read whole")
    if any(dtype.hasobject for dtype in set(map(_DTYPE, arrays))):
        raise TypeError("they hold only addresses")
    hasher = xxh3_64(msgspec.msgpack.encode(list(map(_SHAPE, arrays))))
    for array in map(np.ascontiguousarray, arrays):
        hasher.update(array.data)
    return hasher.intdigest()
