"""What the columns of an action are, and the guard that each chunk passes before a robot has it."""

import math
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from typing import Any, Literal, get_args
from unicodedata import normalize

import numpy as np

from tempoact.arrays import as_array, find_nonfinite
from tempoact.errors import Error

Kind = Literal["linear", "angle", "rotation_vector", "quaternion", "discrete"]
Columns = list[tuple[str, int]]  # kinds and their counts. A lone count of 0 stands for all
Declared = dict[str, Columns]  # by the output's name, or under ANY_OUTPUT

ANY_OUTPUT = ""
EXAMPLE = 'actions="linear", or a list such as [("linear", 3), ("quaternion", 4), ("discrete", 1)]'

_KINDS = get_args(Kind)
_GROUPS = {"rotation_vector": 3, "quaternion": 4}  # the columns of one rotation
_MOST_COLUMNS = 2**24
_UNIT_TOLERANCE = 0.1  # a network's quaternions are only roughly of length 1


class ShapeError(Error):
    """The actions are of another robot, or of another model."""


def parse_actions(given: Any, key: str = "actions") -> Declared:
    """A list is of the output `key`. A ValueError says what is wrong."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        given = {ANY_OUTPUT if isinstance(given, str) else key: given}
    return {_name(name, "actions"): _parse_columns(each) for name, each in given.items()}


def is_declaration(value: Any) -> bool:
    """A model may have an attribute `actions` for some purpose of its own."""
    if isinstance(value, str):
        return bool(get_close_matches(value.lower(), _KINDS, cutoff=0.75))
    items = list(value.values()) if isinstance(value, Mapping) else value
    return isinstance(items, list | tuple) and any(map(is_declaration, items))


def columns_of(declared: Declared, name: str) -> Columns:
    return declared.get(normalize("NFC", name)) or declared.get(ANY_OUTPUT, [])


def width_of(columns: Columns) -> int:
    """0 if they fit any."""
    return sum(count for _, count in columns)


def spans(columns: Columns, width: int) -> Iterator[tuple[str, slice]]:
    """Each run of columns of one kind, and each rotation by itself."""
    start = 0
    for kind, count in columns:
        count = count or width
        size = _GROUPS.get(kind, count)
        yield from ((kind, slice(at, at + size)) for at in range(start, start + count, size))
        start += count


class Guard:
    """Passes the chunks that one robot may play. The first that it passes fixes their shapes."""

    def __init__(self, actions: Any = None, bounds: Any = None, key: str = "actions") -> None:
        """Both are as users give them, for the output `key` unless they are dicts by output.

        A ValueError says what is wrong with either.
        """
        self.declared = parse_actions(actions, key)
        self.shapes: dict[str, tuple[int, ...]] | None = None  # of one action, by output
        if not isinstance(bounds, Mapping):
            bounds = {} if bounds is None else {key: bounds}
        self._bounds = {_name(name, "bounds"): _parse_bounds(each) for name, each in bounds.items()}
        self._fallbacks: dict[str, tuple[int, ...]] = {}  # their shapes
        self._widths: dict[str, tuple[int, str]] = {}  # with what has fixed each
        for name, columns in self.declared.items():
            self._expect_width(name, width_of(columns), "`actions`")
        for name, by_dtype in self._bounds.items():
            low, _ = by_dtype["d"]
            self._expect_width(name, low.size if low.ndim else 0, "`bounds`")

    @property
    def names(self) -> set[str]:
        """The outputs that it has been told of."""
        return {*self.declared, *self._bounds} - {ANY_OUTPUT}

    def expect_like(self, name: str, fallback: np.ndarray) -> None:
        """A single number stands for any shape."""
        self._expect_width(name, fallback.size if fallback.ndim else 0, "the fallback")
        if fallback.size > 1:
            self._fallbacks[name] = fallback.shape

    def check(self, output: Mapping[str, Any]) -> None:
        """Raise a `model_error`, unless the robot may have every row of the output's arrays."""
        arrays = _arrays_in(output)
        shapes = self._check_shapes(arrays)
        if fault := find_nonfinite(dict(output), "the model's output"):
            raise Error("model_error", fault)
        for name, rows in arrays.items() if self._bounds or self.declared else ():
            if fault := self._find_outside(name, rows) or self._find_bad_quaternion(name, rows):
                raise Error("model_error", f"the model's {name!r} {fault}")
        if self.shapes is None:
            self.shapes = shapes

    def fix_shapes(self, output: Mapping[str, Any]) -> None:
        """From an example, whose values may be anything."""
        self.shapes = None
        self.shapes = self._check_shapes(_arrays_in(output))

    def find_fault(self, name: str, action: np.ndarray) -> str | None:
        """Of one action that the model did not make."""
        shape = (self.shapes or {}).get(name)
        width = self._widths.get(name, (0,))[0] if shape is None else math.prod(shape)
        if action.ndim and width and action.size != width:
            return f"has {action.size} numbers, but an action has {width}"
        if action.size > 1 and shape not in (None, action.shape):
            return f"has the shape {action.shape}, but an action has {shape}"
        if not action.size:
            return None
        if not np.isfinite(action).all():
            return "has a NaN or infinite value"
        row = np.broadcast_to(action.reshape(1, -1), (1, width or action.size))
        return self._find_outside(name, row) or self._find_bad_quaternion(name, row)

    def _expect_width(self, name: str, width: int, source: str) -> None:
        if width:
            known, other = self._widths.setdefault(name, (width, source))
            if known != width:
                raise ValueError(f"{source} has {width} numbers, but {other} has {known}")

    def _check_shapes(self, arrays: dict[str, np.ndarray]) -> dict[str, tuple[int, ...]]:
        shapes = {name: each.shape[1:] for name, each in arrays.items()}
        if not all(each.size for each in arrays.values()):
            raise Error("model_error", "the model's chunk has no actions")
        if shapes == self.shapes:
            return shapes
        if self.shapes is not None:
            text = f"the model's actions now have the shapes {shapes}, and not {self.shapes}"
            raise ShapeError("model_error", text)
        if missing := sorted(self.names - shapes.keys()):
            text = f"`actions` or `bounds` is for {missing[0]!r}, but the model's arrays are"
            raise ShapeError("model_error", f"{text} {list(shapes)}: give a dict by these names")
        for name, shape in shapes.items():
            width, columns = math.prod(shape), columns_of(self.declared, name)
            known, source = self._widths.get(name, (width, ""))
            if known != width:
                text = f"has actions of {width} numbers, but {source} has {known}"
                raise ShapeError("model_error", f"the model's {name!r} {text}")
            if (wanted := self._fallbacks.get(name, shape)) != shape:
                text = f"has actions of the shape {shape}, but the fallback has {wanted}"
                raise ShapeError("model_error", f"the model's {name!r} {text}")
            if columns and not width_of(columns) and width % _GROUPS.get(columns[0][0], 1):
                text = f"has actions of {width} numbers, which cannot all be of {columns[0][0]}s"
                raise ShapeError("model_error", f"the model's {name!r} {text}")
        return shapes

    def _find_outside(self, name: str, rows: np.ndarray) -> str | None:
        if name not in self._bounds:
            return None
        if rows.dtype.kind == "c":
            return "is complex, so it cannot be within `bounds`"
        rows, by_dtype = rows.reshape(len(rows), -1), self._bounds[name]
        low, high = by_dtype.get(rows.dtype.char) or by_dtype["d"]
        if 1 not in (outside := (rows < low) | (rows > high)).tobytes():  # quicker than `any`
            return None
        row, column = np.argwhere(outside)[0]
        least, most = (np.broadcast_to(each, rows.shape[1:])[column] for each in (low, high))
        return f"has {rows[row, column]} in column {column}, outside its bounds {least} to {most}"

    def _find_bad_quaternion(self, name: str, rows: np.ndarray) -> str | None:
        for kind, span in spans(columns_of(self.declared, name), rows.size // len(rows)):
            if kind == "quaternion":
                lengths = np.hypot.reduce(abs(rows.reshape(len(rows), -1)[:, span]), 1, float)
                if abs((worst := lengths[abs(lengths - 1).argmax()]) - 1) > _UNIT_TOLERANCE:
                    return f"has a quaternion of length {worst:.3g}, from column {span.start} on"
        return None


def _arrays_in(output: Mapping[str, Any]) -> dict[str, np.ndarray]:
    return {
        normalize("NFC", name): each
        for name, each in output.items()
        if isinstance(each, np.ndarray) and each.ndim and each.dtype.kind in "biufc"
    }


def _name(name: Any, option: str) -> str:
    if not isinstance(name, str):
        raise ValueError(f"{option} has the key {name!r:.40}, but an output's name is text")
    return normalize("NFC", name)


def _parse_columns(given: Any) -> Columns:
    pairs = [(given, 0)] if isinstance(given, str) else given
    is_list = isinstance(pairs, list | tuple) and len(pairs) > 0
    if not (is_list and all(isinstance(each, list | tuple) and len(each) == 2 for each in pairs)):
        raise ValueError(f"actions cannot be {given!r:.80}: give {EXAMPLE}")
    for kind, count in pairs:
        if not (isinstance(kind, str) and kind in _KINDS):
            raise ValueError(f"actions has the kind {kind!r:.40}, which is none of {_KINDS}")
        group, is_number = _GROUPS.get(kind, 1), isinstance(count, int | float | np.number)
        least = 0 if len(pairs) == 1 else 1
        if not (is_number and least <= count <= _MOST_COLUMNS and count % group == 0):
            wanted = f"a multiple of {group}" if group > 1 else "a positive whole number"
            raise ValueError(f"actions counts {kind} columns, so {count!r:.40} must be {wanted}")
    return [(str(kind), int(count)) for kind, count in pairs]


def _parse_bounds(given: Any) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """For each type of float, since a policy that clips to a bound has rounded it."""
    try:
        low, high = np.broadcast_arrays(*(np.array(as_array(each), float) for each in given))
    except (TypeError, ValueError):
        text = "must be (low, high), each a number or one number for each column"
        raise ValueError(f"bounds {text}, not {given!r:.80}") from None
    if not (low <= high).all():
        raise ValueError("bounds must have no NaN or None, and no low above its high")
    shape = (-1,) if low.ndim else ()
    with np.errstate(over="ignore"):
        return {x: (low.reshape(shape).astype(x), high.reshape(shape).astype(x)) for x in "efd"}
