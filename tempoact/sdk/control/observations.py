"""An observation's way to the model: frozen by the tick, then checked on the I/O thread."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from tempoact.arrays import as_array, find_nonfinite
from tempoact.errors import Error
from tempoact.transport.wire.payload import MAX_DEPTH

_ndarray = np.ndarray
_IMMUTABLE = (float, int, str, bytes, type(None), np.generic)


def freeze(value: Any) -> Any:
    """Copy what its owner could change. An array becomes a tuple, and a tuple a list.

    A tick comes after a sleep and finds the caches cold, so each new path through NumPy costs it
    ten microseconds. `tobytes` is the shortest, and unlike `copy` it never gives up the GIL.
    """
    if type(value) is _ndarray:
        return value.tobytes(), value.dtype, value.shape
    if isinstance(value, _IMMUTABLE):
        return value
    if isinstance(value, dict | Mapping):
        frozen = {}
        for key, each in value.items():
            frozen[key] = freeze(each)
        return frozen
    if isinstance(value, list | tuple):
        return list(map(freeze, value))
    if isinstance(value, bytearray):
        return bytes(value)
    try:
        array = as_array(value)
    except ValueError as error:
        raise Error("bad_input", f"a value in the observation {error}") from None
    return value if array is None else freeze(array)


def frozen_bytes(frozen: Any) -> int:
    """What freezing it copied, roughly."""
    if isinstance(frozen, dict):
        return sum(map(frozen_bytes, frozen.values()))
    if isinstance(frozen, list):
        return sum(map(frozen_bytes, frozen))
    return len(frozen[0]) if isinstance(frozen, tuple) else 0


def thaw(frozen: Any, allow_nonfinite: Collection[str]) -> dict[str, Any]:
    """The model's input, but for its "control" key."""
    observation = _thaw(frozen, ())
    if fault := find_nonfinite(observation, "observation", allow_nonfinite):
        raise Error("bad_input", f"{fault}, and is not in allow_nonfinite")
    if not isinstance(observation, dict):
        return {"observation": observation}
    if "control" in observation:
        raise Error("bad_input", 'the key "control" is reserved for the step and the delay')
    return observation


def _thaw(value: Any, path: tuple[Any, ...]) -> Any:
    if len(path) >= MAX_DEPTH:
        raise Error("too_large", f"the observation nests deeper than {MAX_DEPTH} levels")
    if isinstance(value, dict):
        return {key: _thaw(each, (*path, key)) for key, each in value.items()}
    if isinstance(value, list):
        return [_thaw(each, (*path, index)) for index, each in enumerate(value)]
    if not isinstance(value, tuple):
        return value
    data, dtype, shape = value
    if dtype.kind not in "biufcU":
        raise refusal(path, f"has dtype {dtype}, which cannot be sent")
    return np.frombuffer(data, dtype).reshape(shape)


def refusal(path: tuple[Any, ...], fault: str) -> Error:
    name = "observation" + "".join(f"[{step!r}]" for step in path)
    return Error("bad_input", f"{name} {fault}")
