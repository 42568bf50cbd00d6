"""The action that lies a share of the way from one to another, for each kind of column."""

import math
from collections.abc import Callable

import numpy as np

from tempoact.errors import Error
from tempoact.kernels.actions import Columns, spans

_TINY = 1e-300
_HALF_TURN = math.pi + 1e-6  # float32 rounds pi up
_MOST_RADIANS = 3 * math.tau  # a policy may stray beyond one turn, but not this far

_Mix = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


def mix(columns: Columns, start: np.ndarray, end: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Each has a row for each share. Discrete columns, and whole numbers, stay as in `start`."""
    if start.dtype.kind != "f":
        return start
    first, second = (each.reshape(len(start), -1).astype(float) for each in (start, end))
    mixed = first.copy()
    with np.errstate(over="ignore", invalid="ignore"):  # the guard sees the result
        for kind, span in spans(columns, first.shape[1]):
            if kind != "discrete":
                mixed[:, span] = _MIXES[kind](first[:, span], second[:, span], shares[:, None])
        return mixed.astype(start.dtype).reshape(start.shape)


def _linear(start: np.ndarray, end: np.ndarray, share: np.ndarray) -> np.ndarray:
    """Rounding must not carry it past either end, which may lie on a bound."""
    low, high = np.minimum(start, end), np.maximum(start, end)
    between: np.ndarray = np.clip(start + share * (end - start), low, high)
    return between


def _angle(start: np.ndarray, end: np.ndarray, share: np.ndarray) -> np.ndarray:
    """Across the seam, it stays within the policy's own turn: from -pi, say, or from 0."""
    _check_radians(abs(end - start), "an angle that jumps by")
    turned = start + share * _wrap(end - start)
    middle = math.pi * np.round((start + end) / math.tau)
    crosses = (abs(end - start) > _HALF_TURN) & (share > 0)
    return np.where(crosses, middle + _wrap(turned - middle), _linear(start, end, share))


def _check_radians(sizes: np.ndarray, what: str) -> None:
    """Degrees would be mixed into nonsense: half way from 179 to -179 lies 3.14."""
    if (most := sizes.max()) > _MOST_RADIANS:
        text = f"the model's actions have {what} {most:.3g}, which cannot be radians"
        raise Error("model_error", f'{text}: convert degrees, or declare the column "linear"')


def _wrap(angle: np.ndarray) -> np.ndarray:
    wrapped: np.ndarray = (angle + math.pi) % math.tau - math.pi
    return wrapped


def _quaternion(start: np.ndarray, end: np.ndarray, share: np.ndarray) -> np.ndarray:
    """At an even pace. It does not matter whether the real part comes first or last."""
    start, end = start / _length(start), end / _length(end)
    end = np.where((start * end).sum(1, keepdims=True) < 0, -end, end)  # the same rotation
    arc = 2 * np.arctan2(_length(end - start), _length(end + start)) / math.pi
    between = (1 - share) * np.sinc((1 - share) * arc) * start + share * np.sinc(share * arc) * end
    unit: np.ndarray = between / _length(between)
    return unit


def _rotation_vector(start: np.ndarray, end: np.ndarray, share: np.ndarray) -> np.ndarray:
    """It is longer than half a turn only if one of the policy's own is."""
    between = _quaternion(_as_quaternion(start), _as_quaternion(end), share)
    is_short = np.maximum(_length(start), _length(end)) <= _HALF_TURN
    between = np.where(is_short & (between[:, :1] < 0), -between, between)
    sine = _length(axis := between[:, 1:])
    vector = axis * 2 * np.arctan2(sine, between[:, :1]) / np.maximum(sine, _TINY)
    return np.where(share > 0, vector, start)


def _as_quaternion(vector: np.ndarray) -> np.ndarray:
    _check_radians(angle := _length(vector), "a rotation vector of length")
    return np.hstack([np.cos(angle / 2), vector * np.sinc(angle / math.tau) / 2])


def _length(rows: np.ndarray) -> np.ndarray:
    length: np.ndarray = np.linalg.norm(rows, axis=1, keepdims=True)
    return length


_MIXES: dict[str, _Mix] = {
    "linear": _linear,
    "angle": _angle,
    "quaternion": _quaternion,
    "rotation_vector": _rotation_vector,
}
