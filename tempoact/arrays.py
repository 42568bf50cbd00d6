"""What counts as an array, in inputs, outputs and states alike.

Whatever NumPy reads as one is taken as the plain ndarray that it gives, unless that would change
its meaning.
"""

import math
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from importlib import import_module
from typing import Any

import numpy as np

_ARITHMETIC = ("__add__", "__mul__", "__array_ufunc__")
_SENT_AS_THEY_ARE = (type(None), int, float, str, bytes, bytearray, list, tuple, np.generic)


def as_array(value: Any) -> np.ndarray | None:
    """Return a plain array, which may share the value's memory, or None if it is no array.

    The text of a ValueError says why it cannot be one, and follows the value's name.
    """
    if type(value) is np.ndarray:
        return value
    if isinstance(value, Mapping):  # NumPy would read its keys
        return None
    masked = sys.modules.get("numpy.ma")  # slow to import, and no such array exists until it is
    if masked and isinstance(value, masked.MaskedArray) and masked.is_masked(value):
        raise ValueError("has masked entries, which an array cannot mark: call its filled()")
    if hasattr(type(value), "getpalette") and value.mode in ("P", "PA"):
        raise ValueError(
            'is an image with a palette: use convert("RGB") for its colours, '
            "or np.asarray for its indices"
        )
    if hasattr(type(value), "getpalette") and value.mode in ("CMYK", "HSV", "LAB", "YCbCr"):
        raise ValueError(
            f'is a {value.mode} image, whose array would pass for RGB: use convert("RGB"), '
            "or np.asarray for its own channels"
        )
    try:
        if hasattr(type(value), "getpalette") and "exif" in value.info:  # a photo may lie sideways
            value = import_module("PIL.ImageOps").exif_transpose(value)
        if hasattr(type(value), "detach"):  # a torch tensor, recognised without importing torch
            value = widen_bfloat16(value).numpy(force=True)
        array = np.asarray(value)
    except Exception as error:  # from the value's own code
        raise ValueError(f"is a {type(value).__name__} that NumPy cannot read: {error}") from None
    return None if array.dtype == object and not array.ndim else array


def widen_bfloat16(tensor: Any, *, copy: bool = False) -> Any:
    """NumPy has no bfloat16, so such a tensor is read as float32, which is exact."""
    if str(tensor.dtype) == "torch.bfloat16":
        return tensor.float()
    return tensor.clone() if copy else tensor


def with_plain_arrays(table: dict[str, Any]) -> dict[str, Any]:
    """Convert the values that would be sent as arrays, except tensors, which a device may hold."""
    converted = dict(table)
    for key, value in table.items():
        if isinstance(value, _SENT_AS_THEY_ARE) or hasattr(type(value), "detach"):
            continue
        with suppress(ValueError):  # packing it will say what is wrong
            if (array := as_array(value)) is not None:
                converted[key] = array
    return converted


def acts_as_plain_array(value: Any) -> bool:
    """Whether code that holds it could go on with its plain array, as a moved state's model must.

    It could not if the value has attributes of its own, or arithmetic, as a matrix has.
    """
    if type(value) is np.memmap:  # its attributes only say where its memory is
        return True
    own_classes = (base for base in type(value).__mro__ if base is not np.ndarray)
    if any(name in vars(base) for base in own_classes for name in _ARITHMETIC):
        return False
    shared = dir(np.ndarray) if isinstance(value, np.ndarray) else ("dtype", "ndim", "shape")
    return all(name.startswith("_") for name in set(dir(value)).difference(shared))


def find_nonfinite(tree: Any, name: str, allowed: Collection[str] = ()) -> str | None:
    """Say where nested dicts and lists hold NaN or infinity, if they do.

    Anything goes below a name in `allowed`: a key at any depth, or a dotted path from the top.
    A tree that is no dict has the key "observation", under which a control loop sends it.
    """

    def find(value: Any, dotted: str) -> str | None:
        if isinstance(value, dict | list):
            is_dict = isinstance(value, dict)
            for key, each in value.items() if isinstance(value, dict) else enumerate(value):
                below = f"{dotted}.{key}" if is_dict else dotted
                if is_dict and (key in allowed or below[1:] in allowed):
                    continue
                if (place := find(each, below)) is not None:
                    return f"[{key!r:.80}]{place}"
        elif isinstance(value, float):
            return None if math.isfinite(value) else ""
        elif isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "fc":
            return None if np.isfinite(value).all() else ""
        return None

    if not isinstance(tree, dict) and "observation" in allowed:
        return None
    place = find(tree, "")
    return None if place is None else f"{name}{place} has a NaN or infinite value"


def names_in(tree: Any, above: str = "") -> Iterator[str]:
    """All that `find_nonfinite` could be allowed in nested dicts like this one."""
    if not (above or isinstance(tree, dict)):
        yield "observation"
    for key, each in tree.items() if isinstance(tree, dict) else ():
        yield from (key, above + key, *names_in(each, f"{above}{key}."))
