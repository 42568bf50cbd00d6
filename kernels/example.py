"""An example observation, which fixes the keys, shapes and dtypes of all others."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tempoact.arrays import as_array
from tempoact.kernels.model import Tree


class Example:
    """A ValueError says what is wrong with the example, or with a value that should be like it."""

    def __init__(self, tree: Tree, allow_nonfinite: Collection[str] = ()) -> None:
        self._template = to_arrays(tree, "example")
        self.is_dict = isinstance(self._template, dict)
        # A control loop sends anything but a dict under this key.
        keys = set(_keys(self._template)) if self.is_dict else {"observation"}
        if unknown := [key for key in allow_nonfinite if key not in keys]:
            raise ValueError(f"allow_nonfinite names {unknown[0]!r}, but it has {sorted(keys)}")
        self._nonfinite_keys = frozenset(allow_nonfinite)
        self.conform(tree, "example")  # NumPy makes text of a list that mixes text and numbers
        self.value = self.conform(self._template, "example")

    def conform(self, value: Tree, name: str) -> Tree:
        """Give a value the example's keys and dtypes."""
        finite = self.is_dict or not self._nonfinite_keys
        return self._conform(value, self._template, name, finite=finite)

    def _conform(self, value: Tree, template: Tree, name: str, *, finite: bool) -> Tree:
        if not isinstance(template, dict):
            return _conform_leaf(value, template, name, finite=finite)
        if not isinstance(value, Mapping):
            raise ValueError(f"{name} must be a dict with the keys {list(template)}")
        return {
            key: self._conform(
                field(value, key, name),
                each,
                f"{name}[{key!r}]",
                finite=finite and key not in self._nonfinite_keys,
            )
            for key, each in template.items()
        }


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
    return np.stack(values) if isinstance(values[0], np.ndarray) else list(values)


def _keys(tree: Tree) -> Iterator[str]:
    for key, each in tree.items() if isinstance(tree, dict) else ():
        yield key
        yield from _keys(each)


def _conform_leaf(value: Any, template: np.ndarray, name: str, *, finite: bool) -> Any:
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
        return _cast(array, template.dtype, name, finite=finite)
    if not all(isinstance(each, str) for each in array.flat):
        raise ValueError(f"{name} must hold text")
    return array.tolist()


def _has_text(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_has_text, value))
    return isinstance(value, str | bytes)


def _cast(array: np.ndarray, dtype: np.dtype, name: str, *, finite: bool) -> np.ndarray:
    """A number may be rounded to a float, but not overflow. Any other must stay what it is."""
    if dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold numbers or text, not {dtype.name}")
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold {dtype}, not {array.dtype.name}")
    with np.errstate(over="ignore", invalid="ignore"):
        cast = array.astype(dtype, copy=False)
    if dtype.kind == "f" and finite:
        if not np.isfinite(cast).all():
            raise ValueError(f"{name} has a value that is NaN or infinite as {dtype}")
    elif cast is not array:
        changed = np.isinf(cast) != np.isinf(array) if dtype.kind == "f" else cast != array
        if changed.any():
            raise ValueError(f"{name} has a value that does not fit {dtype}")
    return cast
