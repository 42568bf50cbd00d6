"""Digests of live objects, at a bounded cost, to notice that two are not the same.

Equal digests prove nothing beyond the bounds: a large array or list is sampled, and a wide tree is
read only near its root. What a sound `restore` may well change does not count: the order of a
record's fields, the kind of a sequence, and whether a number is NumPy's.
"""

import inspect
import math
import random
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterator
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

import msgspec
import numpy as np
from xxhash import xxh3_64

from tempoact.kernels.state.leaves import host_bytes

_MOST_VALUES = 1024
_WHOLE_BYTES = 8 * 2**20  # of all arrays together
_DEVICE_READ_BYTES = 2**20  # what a sample from an accelerator counts for, as it waits for it
_SAMPLE_ITEMS = 4096
_SCALARS = frozenset({bool, int, float, complex, str})


class _Attributes(dict[str, Any]):
    """An object's, in whichever order they were first assigned."""


class Reading(NamedTuple):
    digest: int
    is_whole: bool  # nothing was sampled, skipped or unreadable


def digest(tree: Any, is_ignored: Callable[[Any], bool]) -> int:
    return read(tree, is_ignored).digest


def read(
    tree: Any, is_ignored: Callable[[Any], bool], field_names: Collection[str] | None = None
) -> Reading:
    """Given `field_names`, the order of a dict that has other keys counts."""
    hasher, values, spare_bytes, is_whole = xxh3_64(), [tree], _WHOLE_BYTES, True
    for value in values:  # which grows
        try:
            value = value.item() if isinstance(value, np.generic) else value
            if is_ignored(value):
                continue
            if type(value) in _SCALARS or isinstance(value, bytes):
                hasher.update(value if isinstance(value, bytes) else repr(value).encode())
            elif is_array(value):
                hasher.update(_layout(value.dtype, value.shape))
                is_near = getattr(value, "is_cpu", True)
                if is_near and value.nbytes <= spare_bytes:
                    spare_bytes -= value.nbytes
                    hasher.update(host_bytes(value))
                    continue
                is_whole = False
                if is_near or spare_bytes >= _DEVICE_READ_BYTES:
                    spare_bytes -= 0 if is_near else _DEVICE_READ_BYTES
                    hasher.update(host_bytes(sample(value)))
            else:
                count, members = _members(value, field_names)
                hasher.update(b"[%d" % count)
                if isinstance(value, deque) and value.maxlen is not None:
                    hasher.update(b"/%d" % value.maxlen)
                is_whole &= len(members) >= count * (1 + isinstance(value, dict))
                if count > 16 and set(map(type, members)) <= {bool, int, float, str}:
                    hasher.update(msgspec.json.encode(members))
                else:
                    is_whole &= len(members) <= _MOST_VALUES - len(values)
                    values += members[: _MOST_VALUES - len(values)]
        except Exception:  # a lock, a module or a sparse tensor counts for nothing
            is_whole = False
    return Reading(hasher.intdigest(), is_whole)


def is_record(value: dict[Any, Any], field_names: Collection[str]) -> bool:
    return not isinstance(value, OrderedDict) and all(key in field_names for key in value)


def is_generator(value: Any) -> bool:
    return isinstance(value, random.Random) or type(value).__name__ in ("Generator", "RandomState")


def is_array(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return not value.dtype.hasobject
    return hasattr(type(value), "data_ptr")  # a torch tensor


def sample(array: Any) -> Any:
    return array[cuts] if (cuts := _cuts(tuple(array.shape))) else array


@lru_cache(maxsize=1024)
def _cuts(shape: tuple[int, ...]) -> tuple[slice, ...]:
    """Keep every seventh of the longest axis, until few enough items are left."""
    sides, steps = list(shape), [1] * len(shape)
    while math.prod(sides) > _SAMPLE_ITEMS:
        axis = sides.index(max(sides))
        sides[axis], steps[axis] = -(-sides[axis] // 7), 7 * steps[axis]
    return tuple(slice(None, None, step) for step in steps) if sides != list(shape) else ()


@lru_cache(maxsize=1024, typed=True)  # NumPy takes longer to name a type than to hash 50 kB
def _layout(dtype: Any, shape: tuple[int, ...]) -> bytes:
    return f"{dtype}{list(shape)}".encode()


def _members(value: Any, field_names: Collection[str] | None) -> tuple[int, list[Any]]:
    """How many it has, and those that are read."""
    if isinstance(value, dict):
        keys = list(islice(reversed(value), _MOST_VALUES))
        if field_names is None or type(value) is _Attributes or is_record(value, field_names):
            keys.sort(key=str)
        return len(value), [each for key in keys for each in (key, value[key])]
    if isinstance(value, set | frozenset):
        return len(value), sorted(value, key=str) if len(value) <= _MOST_VALUES else []
    if isinstance(value, list | tuple | deque):
        items = list(value) if isinstance(value, deque) else value
        return len(items), list(items[:: -1 - len(items) // _SAMPLE_ITEMS])
    if isinstance(value, np.random.Generator):  # its seed no longer matters
        return 1, [value.bit_generator.state]
    if isinstance(value, np.random.RandomState):
        return 1, [value.get_state(legacy=False)]
    if value is None or isinstance(value, type) or inspect.isroutine(value):  # no data
        return 0, []
    parts = value.__reduce_ex__(4)[1:]  # as `copy` takes an object apart
    parts = (list(islice(x, _MOST_VALUES)) if isinstance(x, Iterator) else x for x in parts)
    return 1, [_Attributes(x) if type(x) is dict else x for x in parts]
