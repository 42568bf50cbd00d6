"""Rotary positions over time, rows and columns. Angles are float64: streams run for days."""

import torch
from torch import Tensor


def angles(times: Tensor, grid: tuple[int, int], head_dim: int) -> Tensor:
    """Each channel pair's angle in frames at `times` [..., F]: [..., F·rows·columns, d/2]."""
    space_width = 2 * (head_dim // 6)
    rows, columns = (torch.arange(size, device=times.device) for size in grid)
    axes = torch.broadcast_tensors(times[..., None, None], rows[:, None], columns)
    widths = (head_dim - 2 * space_width, space_width, space_width)
    bands = [
        axis[..., None] * frequencies(width, times.device)
        for axis, width in zip(axes, widths, strict=True)
    ]
    return torch.cat(bands, -1).flatten(-4, -2)


def frequencies(width: int, device: torch.device) -> Tensor:
    return 10000.0 ** -(torch.arange(0, width, 2, dtype=torch.float64, device=device) / width)
