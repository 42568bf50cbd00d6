"""What a played session gave, and whether two such results differ by more than rounding."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

Key = tuple[int, str]  # a chunk's index, and the path of a value in its output
Results = dict[Key, Any]

FAILURE = "failure"  # the path under which a session's error is kept
COARSE_ROUNDING = 5e-2  # a relative error: 16 bits leave about two digits

_TINY = 1e-30  # an error that is there, but counts as rounding
_NEAR_ZERO = 1e-3  # the rounding of a smaller value is that of the terms that cancelled in it


def values_in(tree: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(tree, Mapping):
        for key, value in tree.items():
            yield from values_in(value, f"{path}[{key!r}]")
    elif isinstance(tree, list) and not all(type(each) is float for each in tree):
        for position, value in enumerate(tree):
            yield from values_in(value, f"{path}[{position}]")
    else:
        yield path, tree


def signature(tree: Any, name: str, *, from_axis: int = 0) -> dict[str, str]:
    """Each leaf's type and shape, by its path."""
    if isinstance(tree, Mapping):
        parts = (signature(tree[key], f"{name}[{key!r}]", from_axis=from_axis) for key in tree)
        return {path: leaf for part in parts for path, leaf in part.items()}
    if hasattr(type(tree), "ndim"):
        return {name: f"{tree.dtype}{list(tree.shape[from_axis:])}"}
    return {name: type(tree).__name__}


def find_errors(first: Results, second: Results, ignored: Collection[Key] = ()) -> dict[Key, float]:
    """The relative error of each value that differs. It is infinite where rounding cannot be."""
    errors = {
        key: _error(first[key], second[key]) if key in first and key in second else math.inf
        for key in first | second
        if key not in ignored
    }
    return {key: error for key, error in errors.items() if error}


def beyond(errors: Mapping[Key, float], tolerance: float) -> Key | None:
    """Only the first chunk that differs is judged, since a model may amplify its own rounding."""
    index = min((index for index, _ in errors), default=0)
    worst = max(
        (key for key in errors if key[0] == index),
        key=lambda key: (key[1] == FAILURE, errors[key]),
        default=None,
    )
    return worst if worst and errors[worst] > tolerance else None


def _error(first: Any, second: Any) -> float:
    if not isinstance(first, np.ndarray | np.generic | float | list):
        return 0 if type(first) is type(second) and first == second else math.inf
    a, b = np.asarray(first), np.asarray(second)
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return math.inf
    if np.array_equal(a, b, equal_nan=a.dtype.kind in "fc"):
        return 0
    is_picture = a.dtype == np.uint8 and a.ndim > 2
    if not (is_picture or a.dtype.kind in "fc") or (np.isfinite(a) != np.isfinite(b)).any():
        return math.inf
    a, b = (x[np.isfinite(x)].astype(np.result_type(x, np.float32)) for x in (a, b))
    gaps = np.abs(a - b)
    if is_picture and gaps.max() <= 1 and gaps.mean() < 0.25:
        return _TINY
    size = max(float(np.linalg.norm(a)), _NEAR_ZERO)
    return max(float(np.linalg.norm(gaps)) / size, _TINY)
