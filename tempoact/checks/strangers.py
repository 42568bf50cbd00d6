"""Made-up values for the sessions that keep a session under trial company."""

import re
from collections.abc import Iterator

import numpy as np

from tempoact.kernels.model import Tree

_ADDRESS = re.compile(r"[./]\S")  # a path, a file or a host, which is never made up
_MOST_LONGER_BYTES = 2**20

Route = tuple[str | int, ...]  # the keys that lead to a part of a value


def vary(value: Tree, with_text: bool) -> Tree:
    """A value that is much like it. Whole numbers only shrink, since they may be indices."""
    if isinstance(value, dict):
        return {key: vary(each, with_text) for key, each in value.items()}
    if isinstance(value, list):
        return [vary(each, with_text) for each in value]
    if isinstance(value, str):  # backwards, since a part of a command might still be obeyed
        return value[::-1] if with_text and not _ADDRESS.search(value) else value
    if isinstance(value, np.ndarray) and value.dtype.kind in "fu":
        ramp = np.resize(np.arange(1, 8, dtype=np.float32) / 16, value.shape)
        if value.dtype.kind == "f":
            return np.asarray(value / 2 + ramp, value.dtype)
        if value.dtype == np.uint8 and value.ndim > 2:  # a picture
            return np.asarray(value / 2 + 255 * ramp, np.uint8)
    if type(value) is int or (isinstance(value, np.ndarray) and value.dtype.kind in "iu"):
        return value - (value > 0) * (value - value // 2)
    return value / 2 + 1 / 16 if isinstance(value, float) else value


def find_routes(value: Tree, route: Route = ()) -> Iterator[Route]:
    """To each part that `stretch` may change."""
    if isinstance(value, dict):
        for key, each in value.items():
            yield from find_routes(each, (*route, key))
    elif isinstance(value, list | np.ndarray | str | int):
        yield route
        if isinstance(value, list) and value:
            yield from find_routes(value[0], (*route, 0))


def stretch(value: Tree, route: Route, *, in_length: bool, may_count_up: bool) -> Tree:
    """Change one part in a way that `vary` does not, since the model may well refuse that.

    It gets longer, or else its flags turn over and its zeros become ones.
    """
    if route:
        (key, *rest), changed = route, value.copy()
        changed[key] = stretch(value[key], (*rest,), in_length=in_length, may_count_up=may_count_up)
        return changed
    if in_length:
        if isinstance(value, str):
            return value if _ADDRESS.search(value) else f"{value[::-1]} {value[::-1]}a".strip()
        if isinstance(value, np.ndarray) and value.ndim and value.nbytes <= _MOST_LONGER_BYTES:
            return np.concatenate([value, value[:2]])
        return value + value[:2] if isinstance(value, list) else value
    if isinstance(value, list):
        return [stretch(each, (), in_length=False, may_count_up=may_count_up) for each in value]
    if isinstance(value, np.ndarray) and value.dtype.kind == "b":
        return np.asarray(~value)
    if may_count_up and isinstance(value, np.ndarray) and value.dtype.kind in "iu":
        ones = np.resize(np.array([1, 0, 1], value.dtype), value.shape)
        return value if value.any() else ones
    if type(value) is bool:
        return not value
    return 1 if may_count_up and type(value) is int and not value else value
