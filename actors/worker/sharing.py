"""Notices an `open` that gives sessions the same memory or object, which a step then changes.

The trials refuse such a model as it starts, so one that has examples is watched only as it opens,
and in vectors, whose rows all open before any steps.
"""

import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tempoact.errors import Error
from tempoact.kernels.footprint import Footprint
from tempoact.kernels.model import Model, Tree
from tempoact.kernels.state.digests import digest, is_generator
from tempoact.kernels.state.ties import (
    SHARED_FROM_OPEN,
    Place,
    can_change,
    has_memory,
    mutable_parts,
    overlap,
    owner_of,
    place_of,
)

_MOST_PARTS = 64  # of one state
_MOST_GIVEN = 256  # the latest arrays whose memory is still in use


class _Given(NamedTuple):
    """An array that a session got. It is not kept alive, since most die with the first step."""

    owner: Callable[[], Any]
    place: Place
    digest: int


class SharingWatch:
    def __init__(self, model: Model, footprint: Footprint, states: Mapping[str, Tree]) -> None:
        # A model that has a `close` may rightly give one buffer to one session after another.
        self._is_watched = type(model).close is Model.close
        self._watches_steps = not model.example_inputs
        self._model, self._states = model, states
        self._held = {id(x.value): x.value for x in footprint.places} if self._is_watched else {}
        self._digests: dict[int, int] = {}  # of held objects by id, as a session first got each
        self._arrays: list[_Given] = []
        self._starts, self._stops = np.zeros((2, 2 * _MOST_GIVEN), np.uint64)  # of their spans
        self._holders: dict[int, str] = {}  # of other objects by id, which may since be reused
        self._ids: dict[str, list[int]] = {}
        self._rows: dict[str, Callable[[], Tree]] = {}
        self._shared: dict[str, tuple[Any, int]] = {}

    def note_open(self, state: Tree, address: str, row: Callable[[], Tree] | None = None) -> None:
        """A vector's row is not among the sessions' states, so `row` returns it as it now is."""
        if not self._is_watched:
            return
        parts = list(mutable_parts(state).items())[:_MOST_PARTS]
        paths = {id(x): (path, x) for path, x in reversed(parts) if not is_generator(x)}
        if len(self._arrays) + _MOST_PARTS > len(self._starts):
            kept = [at for at, x in enumerate(self._arrays) if x.owner() is not None][-_MOST_GIVEN:]
            self._arrays = [self._arrays[at] for at in kept]
            for ends in (self._starts, self._stops):
                ends[: len(kept)] = ends[kept]
        self._ids[address], earlier = list(paths), len(self._arrays)
        if row:
            self._rows[address] = row
        for path, value in paths.values():
            if not has_memory(value):
                first = self._note_object(address, value)
            else:
                first = self._note_array(value, earlier) if can_change(value) else None
            if first is not None:
                self._shared[path] = value, first
        self.compare()

    def forget(self, address: str) -> None:
        self._rows.pop(address, None)
        for key in self._ids.pop(address, ()):
            if self._holders.get(key) == address:
                del self._holders[key]

    def check(self) -> None:
        """Call after each step."""
        if self._watches_steps:
            self.compare()

    def compare(self) -> None:
        for path, (value, first) in self._shared.items():
            if self._digest(value) != first:
                raise Error("model_error", SHARED_FROM_OPEN.format(path))

    def _note_array(self, array: Any, earlier: int) -> int | None:
        """If it meets one of so many earlier arrays, return the digest that it must keep."""
        start, stop = (here := place_of(array)).span()
        meets = (self._starts[:earlier] < stop) & (start < self._stops[:earlier])
        near = (self._arrays[int(at)] for at in meets.nonzero()[0])
        alive = [each for each in near if each.owner() is not None]
        met = [each for each in alive if overlap(here.outline(), each.place.outline())]
        for each in met:
            if each.place == here:
                return each.digest
        now, owner = self._digest(array), owner_of(array)
        # Memory that only a bytearray owns is followed for as long as this array lives.
        is_weak = type(owner).__weakrefoffset__ != 0
        self._starts[len(self._arrays)], self._stops[len(self._arrays)] = start, stop
        self._arrays.append(_Given(weakref.ref(owner if is_weak else array), here, now))
        return now if met else None

    def _note_object(self, address: str, value: Any) -> int | None:
        if (key := id(value)) in self._digests:
            return self._digests[key]
        if key in self._held:
            self._digests[key] = self._digest(value)
            return None
        holder, self._holders[key] = self._holders.get(key, ""), address
        other = self._rows[holder]() if holder in self._rows else self._states.get(holder)
        if any(each is value for each in mutable_parts(other).values()):
            self._held[key], self._digests[key] = value, self._digest(value)
        return self._digests.get(key)

    def _digest(self, value: Any) -> int:
        return digest(value, lambda each: each is self._model or is_generator(each))
