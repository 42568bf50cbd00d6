"""What a model keeps outside its states, as it was at one moment, so that a trial can go back."""

import random
import re
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from types import CellType
from typing import Any

import numpy as np

from tempoact.kernels.contents import Contents, Place
from tempoact.kernels.model import Model
from tempoact.kernels.state.checksums import checksum
from tempoact.kernels.state.leaves import clone, is_tensor

_MOST_COPIED_BYTES = 64 * 2**20
_GENERATOR_NAME = re.compile(r"(^|_)(p?rng|key|seed|random|generator)$", re.IGNORECASE)  # as JAX's


class _Kept:
    """`read` gives what can be compared, and `write` puts back what there was at first."""

    def __init__(self, path: str, read: Callable[[], Any], write: Callable[[], object]) -> None:
        self.path, self.read, self._write, self._first = path, read, write, read()

    def has_changed(self) -> bool:
        return bool(self.read() != self._first)

    def put_back(self) -> None:
        if self.has_changed():
            self._write()


class Memory:
    def __init__(self, model: Model, *, with_data: bool = True) -> None:
        self._shared = list(_shared_generators())
        self._generators: list[_Kept] = []
        self._data: list[_Kept] = []
        self._used: list[_Kept] = []
        self._held: list[_Kept] = []
        contents, spare_bytes = Contents(model, "self"), _MOST_COPIED_BYTES
        for place in contents.places:
            self._generators += _generator(place.path, place.value)
            assigned = contents.names if id(place.value) in contents.receivers else set()
            for name, kept in _variables(place, assigned):
                (self._generators if _GENERATOR_NAME.search(name) else self._data).append(kept)
            self._data += _container(place) if with_data else ()
            if with_data and _is_writable(place.value) and place.value.nbytes <= spare_bytes / 2:
                spare_bytes -= place.value.nbytes
                self._data.append(_array(place))

    def changed_data(self) -> list[str]:
        return [each.path for each in self._data if each.has_changed()]

    def hold(self) -> list[str]:
        """From now on, `before_call` puts back the generators that have been used. Name them."""
        self.before_call()
        self._held = list(self._used)
        return list(dict.fromkeys(each.path for each in self._held))

    def before_call(self) -> None:
        unused = (each for each in self._generators + self._shared if each not in self._used)
        self._used += [each for each in unused if each.has_changed()]
        for each in self._held:
            each.put_back()

    def describe_chance(self) -> str:
        """Equal after two calls only if they drew as many numbers."""
        return "".join(x for each in self._held if isinstance(x := each.read(), str))

    def rewind_data(self) -> None:
        for each in self._data:
            each.put_back()

    def rewind_generators(self, *, shared: bool) -> None:
        """The rest of the program may be drawing from the shared ones too."""
        for each in self._generators + self._shared * shared:
            each.put_back()


def _shared_generators() -> Iterator[_Kept]:
    yield _state("Python's global generator", random.getstate, random.setstate)
    yield _state("NumPy's global generator", np.random.get_state, np.random.set_state)
    if torch := getattr(sys.modules.get("torch"), "torch", None):
        yield from _generator("torch's global generator", torch.default_generator)
        if (cuda := torch.cuda).is_initialized():
            yield _state("torch's global generator", cuda.get_rng_state, cuda.set_rng_state)


def _generator(path: str, value: Any) -> Iterator[_Kept]:
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        yield _state(path, lambda: bits.state, partial(setattr, bits, "state"))
    elif type(value) is random.Random:
        yield _state(path, value.getstate, value.setstate)
    elif type(value) in (np.random.RandomState, getattr(sys.modules.get("torch"), "Generator", 0)):
        yield _state(path, value.get_state, value.set_state)


def _state(path: str, read: Callable[[], Any], write: Callable[[Any], object]) -> _Kept:
    def describe(state: Any) -> str:
        if isinstance(state, dict):
            return "".join(map(describe, state.values()))
        if isinstance(state, tuple) and len(state) < 8:
            return "".join(map(describe, state))
        return checksum(state) if hasattr(state, "ndim") else str(hash(state))

    return _Kept(path, lambda: describe(read()), partial(write, read()))


def _variables(place: Place, assigned: set[str]) -> Iterator[tuple[str, _Kept]]:
    """The variable that has this value, and the attributes that the value may yet be given."""
    owner, value = place.owner, place.value
    name = "cell_contents" if isinstance(owner, CellType) else place.name
    if owner is not None and not name.startswith("[") and getattr(owner, name, None) is value:
        write = partial(setattr, owner, name, value)
        yield place.name, _Kept(place.path, lambda: id(getattr(owner, name, None)), write)
    if assigned and isinstance(attributes := getattr(value, "__dict__", None), dict):
        for new in sorted(assigned - set(attributes)):
            read, remove = partial(attributes.__contains__, new), partial(attributes.pop, new)
            yield new, _Kept(f"{place.path}.{new}", read, remove)


def _container(place: Place) -> Iterator[_Kept]:
    if isinstance(live := place.value, dict | list | set | deque):
        items = list(live.items() if isinstance(live, dict) else live)

        def read() -> list[int]:
            return list(map(id, [*live, *live.values()] if isinstance(live, dict) else live))

        def write() -> None:
            live.clear()
            (live.update if isinstance(live, dict | set) else live.extend)(items)

        yield _Kept(place.path, read, write)


def _is_writable(value: Any) -> bool:
    if is_tensor(value):
        return str(value.layout) == "torch.strided" and not (value.is_meta or value.is_nested)
    return isinstance(value, np.ndarray) and value.flags.writeable


def _array(place: Place) -> _Kept:
    live, first = place.value, clone(place.value)

    def write() -> None:
        with sys.modules["torch"].inference_mode() if is_tensor(live) else nullcontext():
            live[...] = first

    return _Kept(place.path, partial(checksum, live), write)
