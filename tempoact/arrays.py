"""What counts as an array, in inputs, outputs and states alike.

Whatever NumPy reads as one is taken as the plain ndarray that it gives, unless that would change
its meaning.
"""

import math
import struct
import sys
from collections import UserList, deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from importlib import import_module
from typing import Any

import numpy as np

_ARITHMETIC = ("__add__", "__mul__", "__array_ufunc__")
_SENT_AS_THEY_ARE = (type(None), int, float, str, bytes, bytearray, list, tuple, np.generic)
_ORIENTATION = 0x0112
# ImageOps.exif_transpose writes the other tags again, and fails on some that cameras store.
_TURNS = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE"}
_TURNS |= {6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90"}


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
    if is_image := hasattr(type(value), "getpalette"):  # recognised without importing Pillow
        _check_mode(value)
    try:
        if is_image:
            value = upright(value)
            if value.mode == "RGB" and "transparency" in value.info:  # an array cannot mark that
                value = over_white(value)
        if hasattr(type(value), "detach"):  # a torch tensor, recognised without importing torch
            value = widen_bfloat16(value).numpy(force=True)
        array = np.asarray(value)
    except Exception as error:  # from the value's own code
        raise ValueError(f"is a {type(value).__name__} that NumPy cannot read: {error}") from None
    if isinstance(value, deque | UserList) and array.dtype != object:
        _check_elements(value, array.dtype, type(value).__name__)
    return None if array.dtype == object and not array.ndim else array


def _check_elements(values: Any, dtype: np.dtype, holder: str) -> None:
    """NumPy gives all elements one type, even if that turns a number into text or rounds it."""
    for each in values:
        if isinstance(each, list | tuple | deque | UserList):
            _check_elements(each, dtype, holder)
            continue
        try:
            own = as_array(each)
        except ValueError as error:
            raise ValueError(f"has an element that {error}") from None
        if own is None or own.dtype.kind == dtype.kind:
            continue
        is_rounded = own.dtype.kind in "iu" and own.astype(dtype).tolist() != own.tolist()
        if is_rounded or dtype.kind == "U":
            raise ValueError(
                f"is a {holder} of mixed types, which one array would change: make it a list"
            )


def _check_mode(image: Any) -> None:
    is_keyed = "transparency" in image.info
    cure = f'convert("{"RGBA" if is_keyed or image.mode[-1] in "Aa" else "RGB"}")'
    if image.mode in ("P", "PA"):
        raise ValueError(
            f"is an image with a palette: use {cure} for its colours, or np.asarray for its indices"
        )
    if image.mode in ("CMYK", "HSV", "LAB", "YCbCr", "RGBa", "La"):
        raise ValueError(
            f"is a {image.mode} image, whose array would pass for RGB: use {cure}, "
            "or np.asarray for its own channels"
        )
    if image.mode == "L" and is_keyed:
        raise ValueError(
            f"is a grey image with a transparent level: use {cure} for a picture, "
            "or np.asarray for its levels"
        )


def upright(image: Any) -> Any:
    """A PIL image as viewers show it. Its orientation may be in EXIF, XMP or a PNG's text."""
    image.load()  # which finds tags that follow the pixels, and turns a TIFF
    try:
        turn = _TURNS.get(image.getexif().get(_ORIENTATION))
    except (SyntaxError, ValueError, struct.error):  # viewers ignore damaged tags too
        return image
    return image.transpose(import_module("PIL.Image").Transpose[turn]) if turn else image


def over_white(image: Any) -> Any:
    """A PIL image without its transparency, so that colours which nobody sees count for nothing."""
    if image.mode in ("L", "RGB") and "transparency" not in image.info:
        return image
    image = image if image.mode == "RGBA" else image.convert("RGBA")
    paper = import_module("PIL.Image").new("RGB", image.size, "white")
    paper.paste(image, mask=image)
    return paper


def widen_bfloat16(tensor: Any, *, copy: bool = False) -> Any:
    """NumPy has no bfloat16, so such a tensor is read as float32, which is exact."""
    if str(tensor.dtype) == "torch.bfloat16":
        return tensor.float()
    return tensor.clone() if copy else tensor


def with_plain_arrays(table: dict[str, Any]) -> dict[str, Any]:
    """Convert the values that would be sent as arrays, except tensors, which a device may hold."""
    converted = dict(table)
    for key, value in table.items():
        kind = type(value)
        if kind is np.ndarray or isinstance(value, _SENT_AS_THEY_ARE) or hasattr(kind, "detach"):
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
            # With cold caches, `all` costs a small array several times as much.
            return "" if 0 in np.isfinite(value).tobytes() else None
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
