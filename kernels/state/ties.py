"""Arrays of one state that share memory, and must go on doing so wherever the state is rebuilt."""

import math
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterator, Sequence
from itertools import islice, pairwise
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from tempoact.kernels.model import Model
from tempoact.kernels.state.leaves import Leaf, is_strided, is_tensor

SHARED_FROM_OPEN = (
    "`open` gives every session the same {}, which `step` then changes, so they share it. Make a "
    "new one, or a copy, in `open`"
)

_MOST_PARTS, _MOST_NEAR = 1024, 16
_SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_MOST_WORK = 10_000  # to decide whether two arrays overlap, which can take exponential time


class View(NamedTuple):
    """Where an array lies in another's memory, in items of the type that they share."""

    offset: int
    shape: list[int]
    strides: list[int]


def mutable_parts(tree: Any, path: str = "state") -> dict[str, Any]:
    """What could be changed in place, by its path. Those near the root come first."""
    found, waiting, seen = {}, [(path, tree)], set[int]()
    for path, value in waiting:  # which grows
        if has_memory(value):
            found[path] = value
            continue
        members: Iterator[tuple[str, Any]] = iter(())
        if isinstance(value, dict | list | tuple | deque):
            keyed = value.items() if isinstance(value, dict) else enumerate(value)
            rest = ((k, x) for k, x in islice(keyed, _MOST_PARTS) if type(x) not in _SCALARS)
            members = ((f"{path}[{key!r}]", each) for key, each in rest)
        elif is_plain_object(value):
            members = ((f"{path}.{name}", each) for name, each in vars(value).items())
        elif not isinstance(value, set | bytearray | np.random.Generator):
            continue
        if not isinstance(value, tuple):
            found[path] = value
        if id(value) not in seen:
            seen.add(id(value))
            waiting += islice(members, _MOST_PARTS - len(waiting))
    return found


def is_plain_object(value: Any) -> bool:
    """Whether it is data in attributes, and not an array, a network, a tool or a constant."""
    kind: Any = type(value)
    if kind.__module__.partition(".")[0] in sys.stdlib_module_names:
        return kind is SimpleNamespace
    return (
        type(kind).__name__ not in ("EnumMeta", "EnumType")
        and not (callable(value) or hasattr(kind, "__array__"))
        and not isinstance(value, Model | dict | list | tuple | deque | set)
        and kind.__reduce__ is object.__reduce__
        and bool(getattr(value, "__dict__", None))
    )


def has_memory(value: Any) -> bool:
    return isinstance(value, np.ndarray) or (is_tensor(value) and is_strided(value))


class Place(NamedTuple):
    """Where an array lies in memory, in bytes. It keeps nothing alive."""

    start: int
    item_bytes: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def outline(self) -> np.ndarray:
        """An array over the same addresses, which must never be read."""
        layout = {"data": (self.start, True), "shape": self.shape, "strides": self.strides}
        interface = layout | {"typestr": f"|V{self.item_bytes}"}
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    def span(self) -> tuple[int, int]:
        low = high = self.start
        for count, stride in zip(self.shape, self.strides, strict=True):
            low, high = low + min(0, (count - 1) * stride), high + max(0, (count - 1) * stride)
        return low, high + self.item_bytes


def place_of(array: Any) -> Place:
    if not is_tensor(array):
        return Place(array.ctypes.data, array.itemsize, array.shape, array.strides)
    size = array.element_size()
    return Place(
        array.data_ptr(), size, tuple(array.shape), tuple(x * size for x in array.stride())
    )


def outline(array: Any) -> np.ndarray:
    return place_of(array).outline()


def overlap(first: np.ndarray, second: np.ndarray) -> bool:
    try:
        return bool(np.shares_memory(first, second, _MOST_WORK))  # type: ignore[arg-type]
    except RuntimeError:  # it is too hard to say
        return True


def are_tied(first: Any, second: Any) -> bool:
    if not (has_memory(first) and has_memory(second) and first.nbytes and second.nbytes):
        return first is second is not None
    return overlap(outline(first), outline(second))


def find_ties(tree: Any) -> list[tuple[str, str]]:
    """The paths of parts that a write to one would change together."""
    ties, paths, arrays = [], dict[int, str](), []
    if _are_plainly_apart((parts := mutable_parts(tree)).values()):
        return []
    for path, value in parts.items():
        if has_memory(value) and not can_change(value):
            continue
        if paths.setdefault(id(value), path) != path:
            first = paths[id(value)]
            # A history may well hold one array several times, as after `[blank] * 4`.
            if not (has_memory(value) and _sequence_of(path) == _sequence_of(first) is not None):
                ties.append((path, first))
        elif has_memory(value):
            arrays.append((path, outline(value)))
    reaching: list[tuple[str, np.ndarray]] = []
    for path, one in sorted(arrays, key=lambda x: (x[1].ctypes.data, -x[1].nbytes)):
        reaching = [each for each in reaching if np.may_share_memory(one, each[1])][:_MOST_NEAR]
        ties += islice(((path, name) for name, other in reaching if overlap(one, other)), 1)
        reaching.append((path, one))
    return ties


def split_ties(tree: Any, ties: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
    """Those of an original's ties that its copy lacks."""
    parts = mutable_parts(tree) if ties else {}
    return [tie for tie in ties if not are_tied(*map(parts.get, tie))]


def owner_of(array: Any) -> Any:
    """What keeps its memory alive."""
    if type(array) is np.ndarray and array.base is None:
        return array
    while (
        not is_tensor(array)
        and (base := array.obj if isinstance(array, memoryview) else getattr(array, "base", None))
        is not None
    ):
        array = base
    return array.untyped_storage() if is_tensor(array) else array


def can_change(array: Any) -> bool:
    """An input's array cannot, but a read-only view of a writable array can."""
    owner = owner_of(array)
    if not array.nbytes or isinstance(owner, bytes):
        return False
    if is_tensor(array) or array.flags.writeable:
        return True
    return isinstance(owner, np.ndarray) and owner.flags.writeable


def find_views(arrays: Sequence[Any]) -> dict[int, tuple[int, View]]:
    """By position, each array that lies within a dense other one, and that one's position."""
    memories = [_memory_of(array) for array in arrays]
    users, by_memory = Counter(memories), defaultdict(list)
    for position, memory in enumerate(memories):
        if memory is not None and users[memory] > 1 and arrays[position].nbytes:
            by_memory[memory, arrays[position].dtype].append(position)
    views = {}
    for positions in (each for each in by_memory.values() if len(each) > 1):
        layouts = {each: layout for each in positions if (layout := _layout(arrays[each]))}
        spans = {each: _span(layout) for each, layout in layouts.items()}
        dense = {x for x in spans if _is_dense(layouts[x])}
        whole = None
        # A whole comes before all that lies within it.
        for each in sorted(spans, key=lambda x: (spans[x].start, -spans[x].stop, x not in dense)):
            span, layout = spans[each], layouts[each]
            if (
                whole is not None
                and span.stop <= spans[whole].stop
                and _items(layout) <= len(spans[whole])
            ):
                views[each] = whole, layout._replace(offset=layout.offset - spans[whole].start)
            elif each in dense:
                whole = each
    return views


def take_view(whole: Leaf, view: View) -> Leaf:
    """`whole` must be dense. Raise ValueError unless the view lies within it."""
    span = _span(view)
    items = math.prod(whole.shape) if type(whole) is np.ndarray or is_tensor(whole) else 0
    if min(view.shape, default=1) < 1 or span.start < 0 or max(span.stop, _items(view)) > items:
        raise ValueError("a view lies outside its array")
    if isinstance(whole, np.ndarray):
        size, flat = whole.itemsize, whole.ravel("K").view(np.uint8)
        strides = [stride * size for stride in view.strides]
        return np.ndarray(view.shape, whole.dtype, flat.data, view.offset * size, strides)
    if not all(0 <= stride < 2**48 for stride in view.strides):
        raise ValueError("a tensor has an impossible stride")
    return whole.as_strided(view.shape, view.strides, int(whole.storage_offset()) + view.offset)


def _are_plainly_apart(parts: Collection[Any]) -> bool:
    """As in most states, which then need no outlines."""
    if len(set(map(id, parts))) < len(parts):
        return False
    arrays = list(filter(has_memory, parts))
    if len(arrays) < 2 or all(type(each) is np.ndarray and each.base is None for each in arrays):
        return True
    if not all(is_tensor(each) and each.is_contiguous() for each in arrays):
        return False
    spans = sorted((each.data_ptr(), each.nbytes) for each in arrays)
    return all(start + nbytes <= next_start for (start, nbytes), (next_start, _) in pairwise(spans))


def _sequence_of(path: str) -> str | None:
    parent, _, key = path.rpartition("[")
    return parent if key[:-1].isdigit() else None


def _memory_of(array: Any) -> int | None:
    if type(array) is np.ndarray:
        return id(owner_of(array))
    return array.untyped_storage().data_ptr() if is_tensor(array) else None


def _layout(array: Any) -> View | None:
    if is_tensor(array):
        is_lazy = array.is_conj() or array.is_neg()
        return (
            None
            if is_lazy
            else View(array.storage_offset(), list(array.shape), list(array.stride()))
        )
    steps = [array.ctypes.data, *array.strides]
    if any(step % array.itemsize for step in steps):
        return None
    offset, *strides = (step // array.itemsize for step in steps)
    return View(
        offset,
        list(array.shape),
        [x if n > 1 else 1 for x, n in zip(strides, array.shape, strict=True)],
    )


def _span(view: View) -> range:
    reaches = [(n - 1) * stride for n, stride in zip(view.shape, view.strides, strict=True)]
    below, above = sum(x for x in reaches if x < 0), sum(x for x in reaches if x > 0)
    return range(view.offset + below, view.offset + above + 1)


def _is_dense(view: View) -> bool:
    return len(_span(view)) == _items(view) and min(view.strides, default=1) > 0


def _items(view: View) -> int:
    return math.prod(view.shape)
