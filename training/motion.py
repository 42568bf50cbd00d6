"""How the camera moves, and how its pose is written into a latent.

A pose is four angles: x and y on a ground that repeats every 2π, yaw, and pitch. A latent holds
their cosines and sines in every cell. One made from the picture would smear as errors build up,
whereas a slightly wrong pose is still a pose, and still decodes to a sharp picture.
"""

import math

import torch
from torch import Tensor

from tempoact.kernels.wan.dims import CHUNK_LATENTS, FRAMES_PER_LATENT, KEYS, PIXELS_PER_LATENT

SIZE_PX = 64
CHUNK_FRAMES = CHUNK_LATENTS * FRAMES_PER_LATENT
STRIDE_PER_FRAME = 0.8 / CHUNK_FRAMES
TURN_RAD_PER_FRAME = 0.35 / CHUNK_FRAMES
# Pitch eases towards +1, 0 or -1, so the view levels itself when I and K are let go.
PITCH_EASING_PER_FRAME = 0.06


def random_poses(count: int) -> Tensor:
    """Poses [count, 4] from everywhere that the keys can lead."""
    return (2 * torch.rand(count, 4) - 1) * torch.tensor([math.pi, math.pi, math.pi, 1])


def random_keys(count: int) -> Tensor:
    """Key states [count, 8]: mostly one or two keys, but sometimes none or opposite ones."""
    return (torch.rand(count, len(KEYS)) < 0.25).float()


def walk(poses: Tensor, keys: Tensor, frames: int) -> Tensor:
    """The poses [B, frames, 4] that follow `poses` [B, 4] while `keys` [B, 8] are held."""
    forward, left, back, right, look_up, look_left, look_down, look_right = keys.unbind(1)
    velocity = STRIDE_PER_FRAME * torch.complex(forward - back, right - left)
    x, y, yaw, pitch = poses.unbind(1)
    path = []
    for _ in range(frames):
        yaw = yaw + TURN_RAD_PER_FRAME * (look_right - look_left)
        pitch = pitch.lerp(look_up - look_down, PITCH_EASING_PER_FRAME)
        stride = velocity * torch.exp(1j * yaw)
        x, y = x + stride.real, y + stride.imag
        path.append(torch.stack([x, y, yaw, pitch], 1))
    return torch.stack(path, 1)


def to_latents(poses: Tensor) -> Tensor:
    """Poses [..., 4] to latents [..., 8, h, w]."""
    cells = SIZE_PX // PIXELS_PER_LATENT
    channels = torch.cat([poses.cos(), poses.sin()], -1)
    return channels[..., None, None].expand(*channels.shape, cells, cells)


def to_poses(latents: Tensor) -> Tensor:
    """The poses [..., 4] nearest to latents [..., 8, h, w], which need not be exact."""
    cosines, sines = latents.mean((-2, -1)).chunk(2, -1)
    return torch.atan2(sines, cosines)
