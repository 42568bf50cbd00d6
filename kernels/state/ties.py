"""Arrays of one state that share memory, and must go on doing so wherever the state is rebuilt."""

import math
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tempoact.kernels.state.leaves import Leaf, is_tensor

SHARED_FROM_OPEN = (
    "`open` gives every session the same {}, which `step` then changes, so they share it. Make a "
    "new one, or a copy, in `open`"
)


class View(NamedTuple):
    """Where an array lies in another's memory, in items of the type that they share."""

    offset: int
    shape: list[int]
    strides: list[int]


def mutable_parts(tree: Any, path: str, depth: int = 8) -> Iterator[tuple[str, Any]]:
    """All that could be changed in place, by its path."""
    if isinstance(tree, dict | list | set | deque | np.ndarray) or is_tensor(tree):
        yield path, tree
    if depth and isinstance(tree, dict | list | tuple):
        for key, each in tree.items() if isinstance(tree, dict) else enumerate(tree):
            if not isinstance(each, int | float | str):
                yield from mutable_parts(each, f"{path}[{key!r}]", depth - 1)


def find_views(arrays: Sequence[Any]) -> dict[int, tuple[int, View]]:
    """By position, each array that lies within a dense other one, and that one's position."""
    by_memory = defaultdict(list)
    for position, array in enumerate(arrays):
        if (type(array) is np.ndarray or is_tensor(array)) and array.nbytes:
            by_memory[_memory_of(array), array.dtype].append(position)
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


def _memory_of(array: Any) -> int:
    if is_tensor(array):
        return int(array.untyped_storage().data_ptr())
    while (
        base := array.obj if isinstance(array, memoryview) else getattr(array, "base", None)
    ) is not None:
        array = base
    return id(array)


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
