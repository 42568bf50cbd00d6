"""A digest of many states at once, at a few microseconds for each.

States that are alike are read leaf by leaf, across the rows. Whatever is unlike, large or on a
device gets the digest that a session's state has.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from ctypes import c_char
from operator import attrgetter, itemgetter
from typing import Any

import msgspec
import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest

from tempoact.kernels.state.leaves import is_tensor

_MOST_DEPTH = 4
_MOST_MEMBERS = 64
_MOST_LEAF_BYTES = 2**18
_SCALARS = frozenset({type(None), bool, int, float, str})
_NBYTES, _DTYPE, _IS_CPU = map(attrgetter, ("nbytes", "dtype", "is_cpu"))


def digest_all(values: Sequence[Any], digest: Callable[[Any], int | None], depth: int = 0) -> int:
    first, kinds = values[0], set(map(type, values))
    with suppress(LookupError, TypeError, ValueError, RuntimeError):  # they are not alike after all
        if kinds <= _SCALARS:
            return xxh3_64_intdigest(repr(values).encode())
        if len(kinds) == 1 and (type(first) is np.ndarray or is_tensor(first)):
            return _digest_arrays(values)
        is_small = kinds in ({dict}, {list}, {tuple}) and len(first) <= _MOST_MEMBERS
        if is_small and depth < _MOST_DEPTH and len(set(map(len, values))) == 1:
            keys = sorted(first, key=str) if type(first) is dict else range(len(first))
            columns = (list(map(itemgetter(key), values)) for key in keys)
            return digest_all([0, *(digest_all(x, digest, depth + 1) for x in columns)], digest)
    return digest_all(list(map(digest, values)), digest)


def _digest_arrays(arrays: Sequence[Any]) -> int:
    (dtype, *others), sizes = set(map(_DTYPE, arrays)), list(map(_NBYTES, arrays))
    if others or max(sizes) > _MOST_LEAF_BYTES:
        raise ValueError("they are unlike, or too large to be read whole")
    if is_tensor(arrays[0]):
        if dtype.is_complex or not all(map(_IS_CPU, arrays)):
            raise TypeError("their values do not simply lie in the host's memory")
        tensors = list(map(type(arrays[0]).contiguous, arrays))  # alive until they are read
        contents = _memory_of(tensors, sizes)
    elif dtype.hasobject:
        raise TypeError("they hold only addresses")
    else:
        contents = map(np.ascontiguousarray, arrays)
    hasher = xxh3_64(msgspec.msgpack.encode(sizes))
    for content in contents:
        hasher.update(content)
    return hasher.intdigest()


def _memory_of(tensors: list[Any], sizes: list[int]) -> Iterator[Any]:
    """`Tensor.numpy` would take as long as the hash. Rows of one batch often lie end to end."""
    start = end = 0
    for address, size in zip(map(type(tensors[0]).data_ptr, tensors), sizes, strict=True):
        if address != end:
            yield (c_char * (end - start)).from_address(start) if start else b""
            start = address
        end = address + size
    yield (c_char * (end - start)).from_address(start) if start else b""
