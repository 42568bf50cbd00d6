"""What the trials read from states themselves, where outputs may not show it."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from typing import Any

import numpy as np

from tempoact.kernels.contents import SCALARS, Contents, is_array, is_table
from tempoact.kernels.model import Model, Tree
from tempoact.kernels.state.checksums import checksum
from tempoact.kernels.state.digests import digest, is_generator
from tempoact.kernels.state.leaves import clone, is_tensor
from tempoact.kernels.state.ties import are_tied, find_ties, mutable_parts


def describe_state(model: Model, state: Tree, *, exported_only: bool = False) -> dict[str, str]:
    """An export may have more than the state, such as its rows of an arena, or less."""
    trees = [_export(model, state), None if exported_only else state]
    return _describe(trees, _held_by(model))


def read_generators(model: Model) -> dict[str, int]:
    """How far each of the random generators that the model holds has gone."""
    places = (each for each in Contents(model, "self").places if is_generator(each.value))
    return {each.path: digest(each.value, lambda _: False) for each in places}


def find_shared(model: Model, states: Sequence[Tree], step: Callable[[], object]) -> str | None:
    """What two new states have in common, and a step of the first changes."""
    first, second = (mutable_parts(_export(model, each)) for each in states)
    shared = {
        path: value
        for path, value in second.items()
        if any(are_tied(value, each) for each in (first.get(path), *list(first.values())[:32]))
    }
    before = {path: _describe(value) for path, value in shared.items()}
    step()
    return next((path for path in shared if _describe(shared[path]) != before[path]), None)


def describe_ties(exported: Tree) -> Iterator[str]:
    parts = mutable_parts(exported)
    for one, other in find_ties(exported):
        how = "the very same as" if parts[one] is parts[other] else "a view of"
        yield f"{one} is {how} {other}"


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
