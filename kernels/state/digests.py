"""Digests of live objects, at a bounded cost, to notice that two are not the same.

Equal digests prove nothing beyond the bounds: a large array or list is sampled, and a wide tree is
read only near its root. What a sound `restore` may well change does not count: a dict's order, the
kind of a sequence, and whether a number is NumPy's.
"""

import inspect
import random
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import msgspec
import numpy as np
from xxhash import xxh3_64

from tempoact.kernels.contents import functions_of, globals_of
from tempoact.kernels.model import Model
from tempoact.kernels.state.leaves import host_bytes

_MOST_VALUES = 1024
_WHOLE_BYTES = 8 * 2**20  # of all arrays together
_DEVICE_READ_BYTES = 2**20  # what a sample from an accelerator counts for, as it waits for it
_SAMPLE_ITEMS = 4096
_SCALARS = frozenset({bool, int, float, complex, str})


def digest(tree: Any, is_ignored: Callable[[Any], bool]) -> int:
    hasher, values, spare_bytes = xxh3_64(), [tree], _WHOLE_BYTES
    for value in values:  # which grows
        with suppress(Exception):  # a lock, a module or a sparse tensor counts for nothing
            value = value.item() if isinstance(value, np.generic) else value
            if is_ignored(value):
                continue
            if type(value) in _SCALARS or isinstance(value, bytes):
                hasher.update(value if isinstance(value, bytes) else repr(value).encode())
            elif _is_array(value):
                hasher.update(f"{value.dtype}{list(value.shape)}".encode())
                is_near = getattr(value, "is_cpu", True)
                if is_near and value.nbytes <= spare_bytes:
                    spare_bytes -= value.nbytes
                    hasher.update(host_bytes(value))
                elif is_near or spare_bytes >= _DEVICE_READ_BYTES:
                    spare_bytes -= 0 if is_near else _DEVICE_READ_BYTES
                    hasher.update(host_bytes(_sample(value)))
            else:
                count, members = _members(value)
                hasher.update(b"[%d" % count)
                if count > 16 and set(map(type, members)) <= {bool, int, float, str}:
                    hasher.update(msgspec.json.encode(members))
                else:
                    values += members[: _MOST_VALUES - len(values)]
    return hasher.intdigest()


def digest_of_model(model: Model) -> int:
    """Of all that its methods can keep between calls, but for their random generators."""
    kept: list[Any] = [vars(model)]
    for kind in type(model).__mro__[: type(model).__mro__.index(Model)]:
        for name, member in vars(kind).items():
            for function in functions_of(member):
                with suppress(ValueError):  # a cell that is still empty
                    kept += [cell.cell_contents for cell in function.__closure__ or ()]
                kept += globals_of(function).values()
            if not name.startswith("__"):
                kept.append(member)
    return digest(kept, lambda value: value is model or _is_generator(value))


def _is_generator(value: Any) -> bool:
    return isinstance(value, random.Random) or type(value).__name__ in ("Generator", "RandomState")


def _is_array(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return not value.dtype.hasobject
    return hasattr(type(value), "data_ptr")  # a torch tensor


def _sample(array: Any) -> Any:
    while np.prod(array.shape) > _SAMPLE_ITEMS:
        array = array[(*[slice(None)] * int(np.argmax(array.shape)), slice(None, None, 7))]
    return array


def _members(value: Any) -> tuple[int, list[Any]]:
    """How many it has, and those that are read."""
    if isinstance(value, dict):
        keys = sorted(islice(reversed(value), _MOST_VALUES), key=str)
        return len(value), [each for key in keys for each in (key, value[key])]
    if isinstance(value, set | frozenset):
        return len(value), sorted(value, key=str) if len(value) <= _MOST_VALUES else []
    if isinstance(value, list | tuple | deque):
        items = list(value) if isinstance(value, deque) else value
        return len(items), list(items[:: -1 - len(items) // _SAMPLE_ITEMS])
    if isinstance(value, np.random.Generator):  # its seed no longer matters
        return 1, [value.bit_generator.state]
    if value is None or isinstance(value, type) or inspect.isroutine(value):  # no data
        return 0, []
    parts = value.__reduce_ex__(4)[1:]  # as `copy` takes an object apart
    return 1, [list(islice(x, _MOST_VALUES)) if isinstance(x, Iterator) else x for x in parts]
