"""The procedural world: an evening panorama over repeating meadows, lakes and fields.

Only training and evaluation call this renderer. Served frames come from the networks.
"""

import math
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F

from motion import SIZE_PX

VIEW_RAD = 1.5  # across the picture, and also from its top to its bottom
HORIZON_RAD = 0.08  # above the picture's centre
TILT_RAD = 0.22  # at a pitch of 1
SKY_TOP_RAD = 1.0
EYE_HEIGHT = 1.15
HAZE_DISTANCE = 8.0
TEXELS = 256


def render(poses: Tensor, size_px: int = SIZE_PX) -> Tensor:
    """Pictures [..., 3, size, size] in [0, 1] from poses [..., 4].

    The camera is cylindrical, so turning and tilting slide the picture without warping it.
    """
    x, y, yaw, pitch = poses.reshape(-1, 4, 1, 1).unbind(1)
    offsets = VIEW_RAD * ((torch.arange(size_px) + 0.5) / size_px - 0.5)
    azimuth = yaw + offsets
    elevation = TILT_RAD * pitch - HORIZON_RAD - offsets[:, None]
    distance = EYE_HEIGHT / (-elevation).clamp(min=0.02)
    sky = _sample(_panorama(), _wrap(azimuth), 2 * elevation / SKY_TOP_RAD - 1)
    ground_x, ground_y = x + distance * azimuth.cos(), y + distance * azimuth.sin()
    ground = _sample(_ground(), _wrap(ground_x), _wrap(ground_y))
    # Haze hides the far ground, whose detail is finer than a pixel.
    clearness = torch.exp(-((distance / HAZE_DISTANCE) ** 3))
    return sky.lerp(ground, clearness[:, None]).reshape(*poses.shape[:-1], 3, size_px, size_px)


@cache
def _panorama() -> Tensor:
    """Everything above the horizon: [3, elevation, azimuth]."""
    azimuth = torch.linspace(-math.pi, math.pi, 4 * TEXELS)
    elevation = torch.linspace(0, SKY_TOP_RAD, TEXELS)[:, None]

    def blob(at_azimuth: float, at_elevation: float, width: float, height: float) -> Tensor:
        across = math.pi * _wrap(azimuth - at_azimuth)
        return torch.hypot(across / width, (elevation - at_elevation) / height)

    def ridge(height: float, *waves: tuple[int, float]) -> Tensor:
        crest = sum((size * torch.sin(n * azimuth + n * n) for n, size in waves), elevation * 0)
        return _edge(height + crest - elevation, 0.006)

    sunward = (1 + azimuth.cos()) / 2
    low_sky = _colour("f7b7c4").lerp(_colour("ffd98e"), sunward)
    sky = low_sky.lerp(_colour("3f86d9"), _edge(elevation - 0.42, 0.14))
    sun = blob(0.0, 0.40, 0.11, 0.11)
    layers = [
        ("ffe2a0", torch.exp(-(sun**2) / 9)),
        ("fffdf0", _edge(1 - sun, 0.08)),
        ("fff3ee", _edge(1 - blob(1.0, 0.52, 0.28, 0.055), 0.16)),
        ("fff3ee", _edge(1 - blob(1.1, 0.58, 0.14, 0.06), 0.16)),
        ("ffe6ea", _edge(1 - blob(2.7, 0.47, 0.32, 0.05), 0.16)),
        ("fff3ee", _edge(1 - blob(-1.4, 0.50, 0.26, 0.055), 0.16)),
        ("fff3ee", _edge(1 - blob(-1.47, 0.56, 0.13, 0.06), 0.16)),
        ("f4f4ff", _edge(1 - blob(-2.5, 0.55, 0.06, 0.06), 0.12)),
        ("7a6fb5", ridge(0.20, (2, 0.05), (5, 0.06), (9, 0.035))),
        ("39598a", ridge(0.08, (3, 0.04), (7, 0.03))),
        ("4f9a7d", _edge(0.012 - elevation, 0.004)),
    ]
    return _paint(sky, layers)


@cache
def _ground() -> Tensor:
    """One tile of the ground: [3, y, x]."""
    x = torch.linspace(-math.pi, math.pi, TEXELS)
    y = x[:, None]

    def patch(at_x: float, at_y: float, radius: float) -> Tensor:
        distance = math.pi * torch.hypot(_wrap(x - at_x), _wrap(y - at_y))
        return _edge(radius - distance, 0.07)

    grass = _colour("4fa352").lerp(_colour("86c45a"), (1 + torch.sin(x + y)) / 2)
    layers = [
        ("e6d9a0", patch(0.0, 0.0, 1.55)),
        ("3fa3dc", patch(0.0, 0.0, 1.3)),
        ("f4c84a", patch(3.0, 1.0, 1.05)),
        ("e8788c", patch(-1.6, 3.0, 0.85)),
        ("276e4a", patch(1.7, -2.4, 0.95)),
    ]
    return _paint(grass, layers)


def _paint(canvas: Tensor, layers: list[tuple[str, Tensor]]) -> Tensor:
    for colour, opacity in layers:
        canvas = canvas.lerp(_colour(colour), opacity)
    return canvas


def _colour(code: str) -> Tensor:
    return torch.tensor(list(bytes.fromhex(code)))[:, None, None] / 255


def _edge(depth: Tensor, softness: float) -> Tensor:
    return torch.sigmoid(depth / softness)


def _wrap(angle: Tensor) -> Tensor:
    """An angle as a texture coordinate in [-1, 1]."""
    turns = angle / math.tau
    return 2 * (turns - turns.round())


def _sample(texture: Tensor, across: Tensor, down: Tensor) -> Tensor:
    grid = torch.view_as_real(torch.complex(across, down))  # pairs, broadcast to one shape
    textures = texture.expand(len(grid), -1, -1, -1)
    return F.grid_sample(textures, grid, padding_mode="border", align_corners=True)
