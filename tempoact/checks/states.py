"""What the trials read from states themselves, where outputs may not show it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from copy import copy
from typing import Any

import numpy as np

from tempoact.arrays import as_array
from tempoact.checks.results import Results
from tempoact.kernels.contents import SCALARS, Contents, is_array, is_table
from tempoact.kernels.model import Model, Tree
from tempoact.kernels.state.checksums import checksum
from tempoact.kernels.state.leaves import clone, is_tensor
from tempoact.kernels.state.ties import find_views, mutable_parts

_SMALL_BYTES = 16 * 1024


def describe_state(model: Model, state: Tree, *, exported_only: bool = False) -> dict[str, str]:
    """An export may have more than the state, such as its rows of an arena, or less."""
    trees = [_export(model, state), None if exported_only else state]
    return _describe(trees, _held_by(model))


def read_small_values(model: Model, state: Tree) -> Results:
    """Its numbers, texts and small arrays. A cache is seldom among those."""
    found: Results = {}
    for place in Contents(state, "state", _held_by(model)).places:
        value = place.value
        if not place.is_own:
            continue
        if isinstance(value, int | float | str | np.number):
            found[0, place.path] = value
        elif (type(value) is np.ndarray or is_tensor(value)) and value.nbytes <= _SMALL_BYTES:
            with suppress(ValueError):  # NumPy has no such type
                found[0, place.path] = as_array(clone(value))
    return found


def find_shared(model: Model, states: Sequence[Tree], step: Callable[[], object]) -> str | None:
    """What two new states have in common, and a step of the first changes."""
    first, second = (dict(mutable_parts(_export(model, each), "state")) for each in states)
    identities = set(map(_identity, first.values()))
    shared = {path: value for path, value in second.items() if _identity(value) in identities}
    before = {path: _describe(value) for path, value in shared.items()}
    step()
    return next((path for path in shared if _describe(shared[path]) != before[path]), None)


def find_ties(exported: Tree) -> Iterator[str]:
    """Parts of a state that are the same object, or the same memory."""
    found = dict(mutable_parts(exported, "state"))
    paths: dict[int, str] = {}
    for path, value in found.items():
        if paths.setdefault(id(value), path) != path:
            yield f"{path} is the very same as {paths[id(value)]}"
    arrays = {path: value for path, value in found.items() if is_array(value)}
    names = list(arrays)
    for view, (whole, _) in find_views(list(arrays.values())).items():
        yield f"{names[view]} is a view of {names[whole]}"


def taken_apart(tree: Tree) -> Tree:
    """A copy in which no two parts are tied."""
    if isinstance(tree, dict):
        (apart := copy(tree)).update({key: taken_apart(each) for key, each in tree.items()})
        return apart
    if type(tree) in (list, tuple):
        return type(tree)(map(taken_apart, tree))
    return clone(tree) if isinstance(tree, np.ndarray) or is_tensor(tree) else tree


def _export(model: Model, state: Tree) -> Tree:
    try:
        return model.export(state)
    except Exception:  # which the trial of moves reports
        return state


def _held_by(model: Model) -> list[Any]:
    """A state may refer to the weights."""
    return [each for each in (model, *vars(model).values()) if not isinstance(each, SCALARS)]


def _describe(tree: Tree, skipped: Sequence[Any] = ()) -> dict[str, str]:
    places = Contents(tree, "state", skipped).places
    described = {
        x.path: repr(x.value) for x in places if isinstance(x.value, SCALARS) or is_table(x.value)
    }
    return described | {x.path: checksum(x.value) for x in places if is_array(x.value)}


def _identity(value: Any) -> tuple[str, int]:
    if isinstance(value, np.ndarray):
        return "memory", value.ctypes.data
    return ("memory", value.data_ptr()) if is_tensor(value) else ("object", id(value))
