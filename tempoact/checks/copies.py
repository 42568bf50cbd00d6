"""What copies of a state change in it, and which of those changes are no loss.

Outputs show only what the first chunks read. So a field that a move or a redo changes is spared
from the checks in traffic only if the next step makes it right again, as it does a cache.
"""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from tempoact.checks.results import COARSE_ROUNDING, find_errors
from tempoact.kernels.footprint import Footprint
from tempoact.kernels.model import Model, Tree
from tempoact.kernels.state.digests import is_array, read, sample
from tempoact.kernels.state.fields import fields_of, name_tie, ties_of
from tempoact.kernels.state.ties import split_ties

# Relative errors that another order of sums can cause, by the bytes of a number.
_ROUNDING = {8: 1e-11, 4: 1e-4}
_NARROWED = 1e-2  # a copy that is as near as this was carried, but in too few bits


class _Field(NamedTuple):
    digest: int
    unordered: int
    rest: int  # the digest without its real numbers
    reals: list[tuple[int, np.ndarray]]  # samples, each with the bytes of one number
    entries: int  # if it is a dict
    may_be_handle: bool


Picture = dict[str, _Field]


class Copy(NamedTuple):
    """One play's move or redo."""

    changed: set[str]
    narrowed: set[str]
    emptied: set[str]
    split: set[str]
    later: dict[int, Picture]  # by the number of chunks made


class Comparer:
    def __init__(self, model: Model, is_coarse: bool) -> None:
        self._model, self._is_coarse = model, is_coarse
        self._names = Footprint(model).field_names

    def picture(self, state: Tree) -> Picture:
        return {path: self._read(x) for path, x in fields_of(state, self._names).items()}

    def note(self, original: Tree) -> tuple[Picture, list[tuple[str, str]]]:
        return self.picture(original), ties_of(original)

    def compare(self, noted: tuple[Picture, list[tuple[str, str]]], copied: Tree) -> Copy:
        (before, ties), after = noted, self.picture(copied)
        changed = changed_fields(before, after)
        narrowed = {
            path
            for path in self.beyond_rounding(before, after) & before.keys() & after.keys()
            if max(_errors(before[path], after[path]), default=math.inf) < _NARROWED
        }
        emptied = {x for x in before if before[x].entries and not (x in after and after[x].entries)}
        return Copy(changed, narrowed, emptied, set(map(name_tie, split_ties(copied, ties))), {})

    def find_lasting(self, copy: Copy, usual: dict[int, Picture]) -> set[str]:
        """A table, such as a memo, has until the end of the play to fill again."""
        if not (moments := sorted(copy.later.keys() & usual.keys())):
            return set()
        soon, end = (
            self.beyond_rounding(usual[moments[n]], copy.later[moments[n]]) for n in (0, -1)
        )
        own, theirs = usual[moments[-1]], copy.later[moments[-1]]
        tables = copy.emptied & own.keys() & theirs.keys()
        refilled = {path for path in tables if own[path].unordered == theirs[path].unordered}
        soon, end = soon - refilled, end - refilled
        lasting = copy.narrowed | (copy.changed & (soon | end))
        return lasting | (copy.split if end - copy.changed else set())

    def beyond_rounding(self, first: Picture, second: Picture) -> set[str]:
        changed = changed_fields(first, second)
        both = changed & first.keys() & second.keys()
        return changed - {path for path in both if self._is_near(first[path], second[path])}

    def _is_near(self, first: _Field, second: _Field) -> bool:
        sizes = [size for size, _ in first.reals]
        if sizes != [size for size, _ in second.reals]:
            return False
        fine = {} if self._is_coarse else _ROUNDING
        limits = (_ROUNDING[8] if x == 8 else fine.get(x, COARSE_ROUNDING) for x in sizes)
        errors = _errors(first, second)
        return bool(sizes) and all(x <= most for x, most in zip(errors, limits, strict=False))

    def _read(self, value: Any) -> _Field:
        reals: list[tuple[int, np.ndarray]] = []

        def take_real(each: Any) -> bool:
            if type(each) is float:
                reals.append((8, np.array(each)))
            elif is_array(each) and "float" in str(each.dtype):
                part = sample(each)
                part = part.cpu().double().numpy(force=True) if hasattr(part, "cpu") else part
                reals.append((each.itemsize, np.array(part, np.float64)))
            else:
                return each is self._model
            return True

        whole = read(value, lambda each: each is self._model, self._names).digest
        rest = read(value, take_real, self._names).digest
        items = value if isinstance(value, list | tuple) else [value]
        may_be_handle = all(isinstance(each, int | str | np.integer) for each in items)
        entries = len(value) if isinstance(value, dict) else 0
        unordered = read(value, lambda each: each is self._model).digest if entries else whole
        return _Field(whole, unordered, rest, reals, entries, may_be_handle)


def changed_fields(first: Picture, second: Picture) -> set[str]:
    both = first.keys() & second.keys()
    return (first.keys() ^ second.keys()) | {x for x in both if first[x].digest != second[x].digest}


def find_memos(copy: Copy, usual: dict[int, Picture]) -> set[str]:
    """Tables that fill again, but lack earlier entries. Nothing shows whether that matters."""
    if (end := max(copy.later.keys() & usual.keys(), default=None)) is None:
        return set()
    tables = copy.emptied & copy.later[end].keys() & usual[end].keys()
    return {x for x in tables if 0 < copy.later[end][x].entries < usual[end][x].entries}


def possible_handles(picture: Picture, among: Collection[str]) -> set[str]:
    return {path for path in among if path in picture and picture[path].may_be_handle}


def _errors(first: _Field, second: _Field) -> list[float]:
    if first.rest != second.rest or len(first.reals) != len(second.reals):
        return [math.inf]
    pairs = zip(first.reals, second.reals, strict=True)
    return [find_errors({(0, ""): a}, {(0, ""): b}).get((0, ""), 0) for (_, a), (_, b) in pairs]
