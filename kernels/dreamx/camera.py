"""From a player's keys and axes to the camera's poses within one chunk.

Attention sees only how the poses of one chunk differ, so each chunk starts at the identity, and a
session stores no pose. The camera's x is to the right, its y down and its z forward.
"""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tempoact.kernels.wan import inputs
from tempoact.kernels.wan.dims import CHUNK_LATENTS, FRAMES_PER_LATENT

# Each input field, and the keys for its −1 and its 1.
AXES = {"right": ("A", "D"), "back": ("W", "S"), "turn": ("J", "L"), "look": ("I", "K")}
USUAL_SPEED = 1.5  # degrees in a video frame, at the end of an axis
MOST_SPEED = 10
FOCAL_LENGTHS = (32000 / 33 / 1920, 32000 / 33 / 1080)

_DISTANCE_PER_DEGREE = 0.05
_CHUNK_FRAMES = CHUNK_LATENTS * FRAMES_PER_LATENT
# The video frames whose poses a chunk's latent frames take. Chunk 0 begins with a lone frame.
_FIRST_POSED, _LATER_POSED = (0, 1, 5), (0, 4, 8)
_MOTION_SHAPE = _LATER_POSED[-1], len(AXES)
_LENS = np.diag([*FOCAL_LENGTHS, 1, 1])

# Each axis times the speed, for the step into each video frame from the second to the last posed.
Motion = NDArray[np.float64]


def read_motion(fields: Mapping[str, Any]) -> Motion:
    """Keys, taps and axes add up, to no more than the end of each axis."""
    given, taps = fields.get("keys", ""), inputs.tapped_keys(fields)
    by_frame = given if isinstance(given, list | tuple) else [given]
    if not 1 <= len(by_frame) <= _CHUNK_FRAMES:
        raise ValueError(f"a list of keys must have 1 to {_CHUNK_FRAMES} entries, one for a frame")
    pressed = [inputs.check_keys(keys, "keys") + taps for keys in by_frame]
    pressed += pressed[-1:] * (_CHUNK_FRAMES - len(pressed))
    by_keys = [
        [(more in keys) - (less in keys) for less, more in AXES.values()]
        for keys in pressed[1 : 1 + _MOTION_SHAPE[0]]
    ]
    axes = [_number(fields.get(name, 0), name, -1, 1) for name in AXES]
    speed = _number(fields.get("speed", USUAL_SPEED), "speed", 0, MOST_SPEED)
    motion: Motion = speed * np.add(by_keys, axes).clip(-1, 1)
    return motion


def check_motion(value: Any) -> Motion:
    is_array = isinstance(value, np.ndarray) and value.dtype == np.float64
    if not (is_array and value.shape == _MOTION_SHAPE and (abs(value) <= MOST_SPEED).all()):
        wanted = f"float64 {list(_MOTION_SHAPE)}, from -{MOST_SPEED} to {MOST_SPEED}"
        raise ValueError(f"a record's action must be an array of {wanted}")
    return np.array(value)


def projections(motions: Motion, is_first: bool) -> NDArray[np.float32]:
    """For a batch of motions, each latent frame's projection and inverse: [batch, 3, 2, 4, 4]."""
    poses = [np.broadcast_to(np.eye(4), (len(motions), 4, 4))]
    for step in _steps(motions).swapaxes(0, 1):
        poses.append(poses[-1] @ step)
    posed = np.stack([poses[frame] for frame in (_FIRST_POSED if is_first else _LATER_POSED)], 1)
    inverses = posed @ np.linalg.inv(_LENS)
    return np.stack([np.linalg.inv(inverses), inverses], 2).astype(np.float32)


def _steps(motions: Motion) -> NDArray[np.float64]:
    """Rigid maps [..., 4, 4]: pitch, then yaw, and a move along the turned axes."""
    right, back, turn, look = np.moveaxis(motions, -1, 0)
    move = np.tile(np.eye(4), (*right.shape, 1, 1))
    move[..., 0, 3], move[..., 2, 3] = _DISTANCE_PER_DEGREE * right, -_DISTANCE_PER_DEGREE * back
    return _rotation(turn, 2, 0) @ _rotation(-look, 1, 2) @ move


def _rotation(degrees: NDArray[np.float64], start: int, end: int) -> NDArray[np.float64]:
    """It turns the axis `start` towards the axis `end`."""
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    matrices = np.tile(np.eye(4), (*degrees.shape, 1, 1))
    matrices[..., start, start] = matrices[..., end, end] = cos
    matrices[..., end, start], matrices[..., start, end] = sin, -sin
    return matrices


def _number(value: Any, name: str, least: float, most: float) -> float:
    if isinstance(value, np.ndarray) and not value.ndim:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, Real) or not least <= float(value) <= most:
        raise ValueError(f"{name} must be a number from {least} to {most}, not {value!r:.40}")
    return float(value)
