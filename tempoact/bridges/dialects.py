"""The three ways in which robots put NumPy arrays into MessagePack."""

import io
import math
import re
from contextlib import suppress
from itertools import accumulate
from operator import mul
from typing import Any, Literal, NoReturn

import msgpack
import numpy as np

from tempoact.errors import Error, describe
from tempoact.transport.wire.payload import MAX_DEPTH

Dialect = Literal["npy", "msgpack-numpy", "openpi"]

# A byte of MessagePack can become 70 in memory, so a limit on bytes is not enough.
_MAX_ITEMS = 4096  # in one list or map
_MAX_VALUES = 65_536  # in a whole message
_DTYPE_NAME = re.compile(r"[<>|=]?[\w?]{1,16}")  # leaves out all that NumPy would parse as fields


class Budget:
    """What one stage of reading may make of a request, counted before it is made if it can be."""

    def __init__(self, max_bytes: float = math.inf) -> None:
        self._max_bytes = max_bytes
        self._values = self._bytes = 0

    def spend(self, values: int, nbytes: int = 0) -> None:
        self._values += values
        self._bytes += nbytes
        if self._values > _MAX_VALUES:
            raise Error("too_large", f"the request makes over {_MAX_VALUES} values")
        if self._bytes > self._max_bytes:
            raise Error("too_large", f"the request makes over {self._max_bytes} bytes")


def parse(frame: bytes | memoryview) -> dict[Any, Any]:
    """Read a message's structure, and leave its arrays in their envelopes."""
    budget = Budget()

    def count(container: Any) -> Any:
        budget.spend(1 + len(container))
        return container

    def refuse_extension(*_: object) -> NoReturn:
        raise ValueError("it uses an extension type")

    try:
        message = msgpack.unpackb(
            frame,
            list_hook=count,
            object_hook=count,
            ext_hook=refuse_extension,
            max_array_len=_MAX_ITEMS,
            max_map_len=_MAX_ITEMS,
        )
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        reason = str(error) or type(error).__name__
        raise Error("bad_message", f"cannot read the request as MessagePack: {reason}") from None
    if not isinstance(message, dict):
        raise Error("bad_message", f"a request must be a map, not {type(message).__name__}")
    return message


def decode(parsed: dict[Any, Any]) -> tuple[dict[str, Any], Dialect | None]:
    """Open the envelopes, and name the dialect of the first. Arrays of text become lists."""
    dialects: list[Dialect] = []
    budget = Budget()

    def walk(value: Any, path: tuple[Any, ...]) -> Any:
        if not isinstance(value, dict | list):
            return value
        if len(path) >= MAX_DEPTH:
            raise Error("too_large", f"the request nests deeper than {MAX_DEPTH} levels")
        if isinstance(value, list):
            return [walk(item, (*path, index)) for index, item in enumerate(value)]
        for marker, (dialect, read) in _ENVELOPES.items():
            if marker in value:
                dialects.append(dialect)
                try:
                    return _text_as_lists(read(value), budget)
                except Exception as error:  # NumPy's header parser alone raises five types
                    reason = describe(error, "bad_input").message
                    raise Error("bad_input", f"{name_of(path)} is refused: {reason}") from None
        return {key: walk(item, (*path, key)) for key, item in value.items()}

    decoded = walk(parsed, ())
    if not isinstance(decoded, dict):
        raise Error("bad_input", "expected a map of names to values, not a bare array")
    return decoded, next(iter(dialects), None)


def encode(value: Any, dialect: Dialect) -> bytes:
    def wrap(array: Any) -> Any:
        if not isinstance(array, np.ndarray | np.generic) or array.dtype.kind not in "biufcSU":
            raise TypeError(f"{array!r:.60} cannot be sent")
        # As a plain number, since openpi's chunk broker indexes every array that it finds.
        return _envelope(np.asarray(array), dialect) if array.ndim else array.item()

    frame: bytes = msgpack.packb(value, default=wrap)
    return frame


def name_of(path: tuple[Any, ...]) -> str:
    return f"{'.'.join(map(str, path))!r:.200}"


def _envelope(array: np.ndarray, dialect: Dialect) -> dict[Any, Any]:
    if dialect == "npy":
        file = io.BytesIO()
        np.save(file, array, allow_pickle=False)
        return {"__ndarray_class__": True, "as_npy": file.getvalue()}
    dtype, shape, data = array.dtype.str, array.shape, array.tobytes()
    if dialect == "openpi":
        return {b"__ndarray__": True, b"data": data, b"dtype": dtype, b"shape": shape}
    return {b"nd": True, b"type": dtype, b"kind": b"", b"shape": shape, b"data": data}


def _read_npy(envelope: dict[Any, Any]) -> Any:
    # np.load would allocate whatever the header claims, before it looks at the data.
    content = envelope.get(b"as_npy") or envelope["as_npy"]
    file = io.BytesIO(content)
    if np.lib.format.read_magic(file) == (1, 0):
        shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(file)
    else:
        shape, fortran_order, dtype = np.lib.format.read_array_header_2_0(file)
    data = memoryview(content)[file.tell() :]
    return _view(data, dtype.str, shape, "F" if fortran_order else "C")


def _read_msgpack_numpy(envelope: dict[Any, Any]) -> Any:
    # msgpack-numpy gives a kind only for these two, and vllm-omni for every dtype.
    kind = envelope.get(b"kind")
    dtype = kind if kind in (b"O", b"V", "O", "V") else envelope[b"type"]
    if envelope[b"nd"]:
        return _view(envelope[b"data"], dtype, envelope[b"shape"])
    return _view(envelope[b"data"], dtype, ()).item()


def _read_complex(envelope: dict[Any, Any]) -> Any:
    return np.array(complex(envelope[b"data"]))


def _read_openpi_array(envelope: dict[Any, Any]) -> Any:
    return _view(envelope[b"data"], envelope[b"dtype"], envelope[b"shape"])


def _read_openpi_scalar(envelope: dict[Any, Any]) -> Any:
    if not isinstance(envelope[b"data"], int | float | str | bytes):
        raise Error("bad_input", "a scalar must hold one number or text")
    return envelope[b"data"]


def _view(data: bytes | memoryview, name: Any, shape: Any, order: Literal["C", "F"] = "C") -> Any:
    dtype = _read_dtype(name)
    if len(shape) > MAX_DEPTH or not all(type(side) is int and side >= 0 for side in shape):
        raise Error("bad_input", f"{shape!r:.80} is not a shape")
    if math.prod(shape) * dtype.itemsize != len(data):
        raise Error("bad_input", f"{len(data)} bytes do not make {dtype} of shape {shape!r:.80}")
    return np.frombuffer(data, dtype).reshape(shape, order=order)


def _text_as_lists(value: Any, budget: Budget) -> Any:
    if not (isinstance(value, np.ndarray) and value.dtype.kind in "SU"):
        return value
    budget.spend(sum(accumulate(value.shape, mul)))  # (2**40, 0) has no bytes, but that many lists
    return value.tolist()


def _read_dtype(name: Any) -> np.dtype:
    """Any of NumPy's names for a type of number or text, such as "<f4", "float32" or "f"."""
    name = name.decode(errors="replace") if isinstance(name, bytes) else name
    if isinstance(name, str) and _DTYPE_NAME.fullmatch(name):
        with suppress(TypeError):
            if (dtype := np.dtype(name)).kind in "biufcSU":
                return dtype
    known = "NumPy's types of number and text; all others, such as objects, are never decoded"
    raise Error("bad_input", f"its dtype {name!r:.40} is not among {known}")


_ENVELOPES: dict[str | bytes, tuple[Dialect, Any]] = {
    "__ndarray_class__": ("npy", _read_npy),
    b"__ndarray_class__": ("npy", _read_npy),
    b"nd": ("msgpack-numpy", _read_msgpack_numpy),
    b"complex": ("msgpack-numpy", _read_complex),
    b"__ndarray__": ("openpi", _read_openpi_array),
    b"__npgeneric__": ("openpi", _read_openpi_scalar),
}
