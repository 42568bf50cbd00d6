"""Users' values in transit: a msgpack header, and one part for each array."""

import math
import os
import reprlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Final

import msgpack
import msgspec
import numpy as np

from tempoact.arrays import as_array
from tempoact.errors import Error

MAX_DEPTH = 32
MAX_PARTS = 256
MAX_HEADER_BYTES = 64 * 1024

Part = bytes | memoryview
_Borrow = Callable[[np.ndarray], bool]

_ARRAY, _BYTES, _IMAGES = 1, 2, 3  # msgpack extension codes; each takes the next part
_INLINE_BYTES = 4096
_DTYPES = {
    np.dtype(name).str: np.dtype(name)
    for name in ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16")
}
_PLAIN = frozenset({type(None), bool, int, float, str})
_TO_CHECK = frozenset({dict, list, msgpack.Timestamp})
_Ext = msgspec.msgpack.Ext

# glibc keeps freed memory for reuse only up to twice the largest block that it has seen freed.
# Without this one, which is never touched, each copy of a camera's image would fault its pages in.
bytes(16 * 2**20)


class Payload:
    """A packed value. It never changes, so it can be resent, journalled and forwarded unread."""

    # Not a dataclass, whose parts msgspec would copy into the header.
    __slots__ = ("header", "nbytes", "parts")

    def __init__(self, header: bytes, parts: tuple[Part, ...] = ()) -> None:
        if len(header) > MAX_HEADER_BYTES:
            text = f"{len(header)} bytes lie outside arrays; the limit is {MAX_HEADER_BYTES}"
            raise Error("too_large", text)
        if len(parts) > MAX_PARTS:
            raise Error("too_large", f"{len(parts)} arrays; the limit is {MAX_PARTS}")
        self.header: Final = header
        self.parts: Final = parts
        self.nbytes: Final = sum(map(len, parts), len(header)) if parts else len(header)

    def __eq__(self, other: object) -> bool:
        return type(other) is Payload and (self.header, self.parts) == (other.header, other.parts)


@dataclass(frozen=True)
class Images:
    """An array of this shape as JPEG files, end to end. Only an input may hold one."""

    shape: list[int]
    sizes: list[int]
    files: Part


def plain_scalar(value: Any) -> float | str:
    """For msgspec, which takes no subclass, such as NumPy's float64."""
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int | float):
        return int.__int__(value) if isinstance(value, int) else float.__float__(value)
    raise TypeError(f"{value!r:.60} is of the wrong type")


_encode = msgspec.msgpack.Encoder(enc_hook=plain_scalar).encode


def pack(value: Any, *, borrow_read_only: bool = False, owned: Collection[Any] = ()) -> Payload:
    """Pack nested dicts and lists of scalars, bytes and whatever `as_array` takes.

    Arrays are copied, so that their owner may write to them again at once. A read-only flag does
    not stop that, so only the runtime's own are borrowed: those in `owned`, or by that flag.
    """
    borrow = (
        partial(_is_own, borrow_read_only, owned) if borrow_read_only or owned else _is_immutable
    )
    parts: list[Part] = []
    try:
        header = _encode(_lower(value, parts, borrow, ()))
    except (OverflowError, UnicodeEncodeError) as error:
        raise Error("bad_input", f"a number or text cannot be sent: {error}") from None
    return Payload(header, tuple(parts))


def is_sendable(dtype: np.dtype) -> bool:
    return _describe_array(dtype, ()) is not None


def check_size(nbytes: int, limit_bytes: int) -> None:
    if nbytes > limit_bytes:
        raise Error("too_large", f"the value has {nbytes} bytes; the limit is {limit_bytes}")


def unpack(payload: Payload, decode: Callable[[Images], np.ndarray] | None = None) -> Any:
    """Rebuild a value. Its arrays are read-only views of the payload."""
    remaining = list(reversed(payload.parts))

    def take_part(code: int, description: bytes) -> Any:
        if code not in (_ARRAY, _BYTES) and not (code == _IMAGES and decode):
            raise ValueError(f"unknown extension type {code}")
        if not remaining:
            raise ValueError("the header names more parts than came with it")
        part = remaining.pop()
        if code == _IMAGES and decode:
            shape, sizes = msgpack.unpackb(description)
            return decode(Images(shape, sizes, part))
        return bytes(part) if code == _BYTES else _view_array(description, part)

    try:
        value = msgpack.unpackb(payload.header, ext_hook=take_part)
        if remaining:
            raise ValueError(f"{len(remaining)} parts are not named in the header")
        _check_shape(value, 0)
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise Error("bad_message", f"malformed value: {str(error) or repr(error)}") from None
    return value


def has_other_keys(payload: Payload, other: Payload) -> bool:
    """Whether both are dicts, and the first has a key that the second lacks."""
    try:
        first, second = msgpack.unpackb(payload.header), msgpack.unpackb(other.header)
    except (ValueError, TypeError, msgpack.UnpackException):
        return False
    return type(first) is dict and type(second) is dict and not first.keys() <= second.keys()


def _lower(value: Any, parts: list[Part], borrow: _Borrow, path: tuple[str | int, ...]) -> Any:
    if type(value) in _PLAIN:
        return value
    if type(value) is np.ndarray:
        return _lower_array(value, parts, borrow, path)
    if isinstance(value, (dict, list, tuple, Mapping)):
        if len(path) >= MAX_DEPTH:
            raise Error("too_large", f"the value nests deeper than {MAX_DEPTH} levels")
        if isinstance(value, (list, tuple)):
            return [_lower(item, parts, borrow, (*path, i)) for i, item in enumerate(value)]
        table = {}
        for key, item in value.items():
            if not isinstance(key, str):
                raise Error("bad_input", f"{_name(path)} has the key {key!r}; keys must be text")
            table[key] = item if type(item) in _PLAIN else _lower(item, parts, borrow, (*path, key))
        return table
    if isinstance(value, np.generic) and value.dtype.kind in "biufU" and value.dtype.char != "g":
        return value.item()
    if isinstance(value, bytes | bytearray):
        if len(value) <= _INLINE_BYTES:
            return bytes(value)
        parts.append(bytes(value))
        return _Ext(_BYTES, b"")
    if isinstance(value, int | float | str):
        return plain_scalar(value)
    if isinstance(value, Images):
        parts.append(value.files)
        return _Ext(_IMAGES, msgpack.packb((value.shape, value.sizes)))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    try:
        array = as_array(value)
    except ValueError as error:
        raise Error("bad_input", f"{_name(path)} {error}") from None
    if array is None:
        raise Error("bad_input", f"{_name(path)} is a {type(value).__name__}, which cannot be sent")
    return _lower_array(array, parts, _is_immutable, path)


def _is_own(owns_all: bool, owned: Collection[Any], array: np.ndarray) -> bool:
    return owns_all or any(array is each for each in owned) or _is_immutable(array)


def _is_immutable(array: np.ndarray) -> bool:
    """Whether it is all of a `bytes`. A part of one would keep the rest in memory, uncounted."""
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return type(owner) is bytes and len(owner) == array.nbytes


def _lower_array(
    array: np.ndarray, parts: list[Part], borrow: _Borrow, path: tuple[str | int, ...]
) -> Any:
    description = _describe_array(array.dtype, array.shape)
    if description is None:
        if array.dtype.kind == "U":
            return array.tolist()
        if array.dtype.isnative:
            raise Error("bad_input", f"{_name(path)} has dtype {array.dtype}, which cannot be sent")
        return _lower_array(array.astype(array.dtype.newbyteorder("=")), parts, borrow, path)
    if array.nbytes <= _INLINE_BYTES:
        parts.append(array.tobytes())
    else:
        if array.flags.writeable or not (array.flags.c_contiguous and borrow(array)):
            array = np.array(array, order="C")  # unlike tobytes, this releases the GIL
        parts.append(array.reshape(-1).view(np.uint8).data.toreadonly())
    return description


@lru_cache(maxsize=1024)  # a session sends the same shapes again and again
def _describe_array(dtype: np.dtype, shape: tuple[int, ...]) -> _Ext | None:
    if dtype.str not in _DTYPES:
        return None
    return _Ext(_ARRAY, msgpack.packb((dtype.str, shape)))


@lru_cache(maxsize=1024)
def _read_description(description: bytes) -> tuple[np.dtype, list[int], int]:
    name, shape = msgpack.unpackb(description, max_array_len=MAX_DEPTH)
    dtype = _DTYPES.get(name)
    if dtype is None:
        raise ValueError(f"unsupported dtype {reprlib.repr(name)}")
    if type(shape) is not list or not all(type(side) is int and side >= 0 for side in shape):
        raise ValueError(f"impossible shape {reprlib.repr(shape)}")
    return dtype, shape, math.prod(shape) * dtype.itemsize


def _view_array(description: bytes, part: Part) -> np.ndarray:
    dtype, shape, nbytes = _read_description(description)
    if nbytes != len(part):
        raise ValueError(f"{len(part)} bytes do not make a {dtype} array of shape {shape}")
    array = np.frombuffer(part, dtype).reshape(shape)
    if not array.flags.aligned:  # small frames arrive at any offset
        array = array.copy()
    array.flags.writeable = False
    return array


def _check_shape(value: Any, depth: int) -> None:
    if type(value) is dict:
        if bytes in map(type, value):  # msgpack refuses all other keys but text
            raise ValueError("keys must be text")
        value = value.values()
    elif type(value) is msgpack.Timestamp:  # the one extension that bypasses the hook
        raise ValueError("unknown extension type -1")
    elif type(value) is not list:
        return
    if depth >= MAX_DEPTH:
        raise ValueError(f"it nests deeper than {MAX_DEPTH} levels")
    for item in value:
        if type(item) in _TO_CHECK:
            _check_shape(item, depth + 1)


def _name(path: tuple[str | int, ...]) -> str:
    return "value" + "".join(f"[{step!r}]" for step in path)
