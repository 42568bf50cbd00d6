"""An example observation, which fixes the keys, shapes and dtypes of all others."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from tempoact.arrays import as_array, find_nonfinite, names_in
from tempoact.kernels.model import Tree


class Example:
    """A ValueError says what is wrong with the example, or with a value that should be like it."""

    def __init__(self, tree: Tree, allow_nonfinite: Collection[str] = ()) -> None:
        self._template = to_arrays(tree, "example")
        self.is_dict = isinstance(self._template, dict)
        names = set(names_in(self._template))
        if unknown := [name for name in allow_nonfinite if name not in names]:
            raise ValueError(f"allow_nonfinite names {unknown[0]!r}, but it has {sorted(names)}")
        self._allow_nonfinite = frozenset(allow_nonfinite)
        self.conform(tree, "example")  # NumPy makes text of a list that mixes text and numbers
        self.value = self.conform(self._template, "example")

    def cast(self, value: Tree, name: str) -> Tree:
        """Give a value the example's keys and dtypes."""
        return _conform(value, self._template, name)

    def conform(self, value: Tree, name: str) -> Tree:
        """The same, for a value that has yet to be searched for NaN."""
        conformed = self.cast(value, name)
        if fault := find_nonfinite(conformed, name, self._allow_nonfinite):
            raise ValueError(fault)
        return conformed


def field(value: Mapping[str, Any], key: str, name: str) -> Any:
    if key not in value:
        raise ValueError(f"{name} lacks the key {key!r}")
    return value[key]


def to_arrays(tree: Tree, name: str) -> Tree:
    """Copy each leaf into a plain array."""
    if isinstance(tree, Mapping):
        if odd := [key for key in tree if not isinstance(key, str)]:
            raise ValueError(f"{name} has the key {odd[0]!r}, but keys must be text")
        return {key: to_arrays(each, f"{name}[{key!r}]") for key, each in tree.items()}
    try:
        array = as_array(tree)
    except ValueError as error:
        raise ValueError(f"{name} {error}") from None
    if array is None:
        raise ValueError(f"{name} must hold numbers or text, not a {type(tree).__name__}")
    return np.array(array, array.dtype.newbyteorder("="))


def map_leaves(function: Callable[[Any], Any], tree: Tree) -> Tree:
    if isinstance(tree, dict):
        return {key: map_leaves(function, each) for key, each in tree.items()}
    return function(tree)


def stack(values: Sequence[Tree]) -> Tree:
    """Put a batch axis in front of each array. Text becomes a list."""
    if isinstance(values[0], dict):
        return {key: stack([each[key] for each in values]) for key in values[0]}
    return np.array(values) if isinstance(values[0], np.ndarray) else list(values)


def _conform(value: Tree, template: Tree, name: str) -> Tree:
    if not isinstance(template, dict):
        return _conform_leaf(value, template, name)
    if not isinstance(value, Mapping):
        raise ValueError(f"{name} must be a dict with the keys {list(template)}")
    return {
        key: _conform(field(value, key, name), each, f"{name}[{key!r}]")
        for key, each in template.items()
    }


def _conform_leaf(value: Any, template: np.ndarray, name: str) -> Any:
    is_alike = type(value) is np.ndarray and value.dtype == template.dtype
    if is_alike and value.shape == template.shape and value.dtype.kind in "biuf":
        return value
    if _has_text(value):
        array = np.asarray(value, object)  # a dtype of text would pad every item to the longest
    elif isinstance(value, list):
        try:
            array = np.asarray(value)
        except ValueError:
            raise ValueError(f"{name} has rows of different lengths") from None
    elif (found := as_array(value)) is None:
        raise ValueError(f"{name} must hold numbers or text, not a {type(value).__name__}")
    else:
        array = found
    if array.shape != template.shape:
        raise ValueError(f"{name} must have the shape {template.shape}, not {array.shape}")
    if template.dtype.kind != "U":
        return _cast(array, template.dtype, name)
    if not all(isinstance(each, str) for each in array.flat):
        raise ValueError(f"{name} must hold text")
    return array.tolist()


def _has_text(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_has_text, value))
    return isinstance(value, str | bytes)


def _cast(array: np.ndarray, dtype: np.dtype, name: str) -> np.ndarray:
    """A number may be rounded to a float, but not overflow. Any other must stay what it is."""
    if dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold numbers or text, not {dtype.name}")
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold {dtype}, not {array.dtype.name}")
    with np.errstate(over="ignore", invalid="ignore"):
        cast = array.astype(dtype, copy=False)
    if cast is not array:
        changed = np.isinf(cast) != np.isinf(array) if dtype.kind == "f" else cast != array
        if changed.any():
            raise ValueError(f"{name} has a value that does not fit {dtype}")
    return cast
