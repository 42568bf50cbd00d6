"""The action adapter, which turns eight keys into an addition to every token."""

import torch
from torch import Tensor
from torch.nn import functional as F

from tempoact.kernels.wan.dims import KEYS, Dims, Settings
from tempoact.kernels.wan.family import Steer
from tempoact.kernels.wan.weights import Shapes, Weights, layer_shapes

CHANNELS_PER_KEY = 4

_BORDER_CLASSES = 5  # two padded convolutions disturb two cells at each end of an axis


def adapter_shapes(dims: Dims, factor: int) -> Shapes:
    dim, channels = dims.dim, len(KEYS) * CHANNELS_PER_KEY * factor**2
    return {
        **layer_shapes("act_control_adapter.conv", dim, channels, 2, 2),
        **layer_shapes("act_control_adapter.residual_blocks.0.conv1", dim, dim, 3, 3),
        **layer_shapes("act_control_adapter.residual_blocks.0.conv2", dim, dim, 3, 3),
    }


class ActionTable:
    """The adapter's output for every key state, on a small grid, and each token's cell in that.

    The adapter's input is the same everywhere, so its first convolution is a linear map of the
    keys, and the other two make cells differ only by their distance from the border.
    """

    def __init__(self, weights: Weights, settings: Settings, dtype: torch.dtype) -> None:
        def parameters(name: str) -> tuple[Tensor, Tensor]:
            prefix = f"act_control_adapter.{name}"
            return weights[f"{prefix}.weight"].float(), weights[f"{prefix}.bias"].float()

        weight, bias = parameters("conv")
        bits, states = (torch.arange(n, device=bias.device) for n in (len(KEYS), 2 ** len(KEYS)))
        keys = states[:, None].bitwise_right_shift(bits) % 2
        y = F.linear(keys.float(), weight.reshape(len(bias), len(KEYS), -1).sum(-1), bias)
        rows, columns = (_border_classes(size) for size in settings.grid)
        y = y[..., None, None].expand(-1, -1, rows[-1] + 1, columns[-1] + 1)
        hidden = F.conv2d(y, *parameters("residual_blocks.0.conv1"), padding=1).relu_()
        table = y + F.conv2d(hidden, *parameters("residual_blocks.0.conv2"), padding=1)
        cells = [row * table.shape[-1] + column for row in rows for column in columns]
        self._table = table.flatten(2).mT.to(dtype).contiguous()
        self._cells = torch.tensor(cells, device=bias.device)

    def __call__(self, actions: Tensor, frames: int) -> Steer:
        """Look up key states [batch], in which bit i stands for KEYS[i]."""
        return Steer(self._table[actions[:, None], self._cells.repeat(frames)])


def _border_classes(size: int) -> list[int]:
    if size <= _BORDER_CLASSES:
        return list(range(size))
    return [0, 1, *[2] * (size - 4), 3, 4]
