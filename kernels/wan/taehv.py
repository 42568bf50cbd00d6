"""TAEHV, the small streaming autoencoder between latents and RGB frames.

Both directions take a batch of streams and the memory that their previous call returned, or
None at the start of a stream. They are differentiable and write to none of their arguments.
Activations are [stream, frame, row, column, channel], which convolutions run fastest on.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from tempoact.kernels.wan.dims import FRAMES_PER_LATENT, Dims
from tempoact.kernels.wan.weights import (
    BLOCKS_PER_STAGE,
    DECODER_STAGES,
    ENCODER_STAGES,
    Weights,
)

# The decoder's first frames precede the picture that a stream starts from: callers drop them.
LEAD_IN_FRAMES = FRAMES_PER_LATENT - 1
REMEMBERED_LATENTS = 8  # the decoder's memory depends on no earlier ones


def decode(
    weights: Weights, latents: Tensor, memory: Sequence[Tensor] | None = None
) -> tuple[Tensor, list[Tensor]]:
    """Turn latents [B, T, C, h, w] into frames [B, 4T, 3, 16h, 16w].

    Pixels are meant to lie in [0, 1], but clamping, which stops gradients, is left to the caller.
    """
    cells, memory = _decode_cells(weights, latents, memory)
    return _to_pixels(cells).movedim(-1, 2), memory


def decode_to_bytes(
    weights: Weights, latents: Tensor, memory: Sequence[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    """As `decode`, but the frames are uint8 [B, 4T, 16h, 16w, 3]."""
    cells, memory = _decode_cells(weights, latents, memory)
    return _to_pixels(cells.clamp_(0, 1).mul_(255).to(torch.uint8)).contiguous(), memory


def remember(weights: Weights, latents: Tensor, memory: Sequence[Tensor]) -> list[Tensor]:
    """The memory that `decode` returns, without the largest layers, which only make frames."""
    blocks = _MemoryBlocks(weights, "decoder", memory)
    _run_decoder_blocks(weights, latents, blocks)
    return blocks.memory


def encode(
    weights: Weights, frames: Tensor, memory: Sequence[Tensor] | None = None
) -> tuple[Tensor, list[Tensor]]:
    """Turn frames [B, T, 3, H, W] in [0, 1] into latents [B, ceil(T/4), C, H/16, W/16]."""
    blocks = _MemoryBlocks(weights, "encoder", memory)
    padding = [frames[:, -1:]] * (-frames.shape[1] % FRAMES_PER_LATENT)
    x = F.pixel_unshuffle(torch.cat([frames, *padding], 1), 2).movedim(2, -1).contiguous()
    x = _conv(weights, "encoder.0", x).relu_()
    for first, stride in ENCODER_STAGES:
        x = torch.unflatten(x, 1, (-1, stride)).movedim(2, -2).flatten(-2)
        x = F.linear(x, weights[f"encoder.{first}.conv.weight"].flatten(1))
        x = blocks.run_stage(first + 2, _conv(weights, f"encoder.{first + 1}", x, stride=2))
    return _conv(weights, "encoder.17", x).movedim(-1, 2), blocks.memory


def decoder_memory_shapes(dims: Dims, latent_size: tuple[int, int]) -> list[tuple[int, ...]]:
    """The shapes of one stream's decoder memory, for which zeros stand at its start."""
    rows, columns = latent_size
    return [
        (rows << stage, columns << stage, dims.decoder_widths[stage])
        for stage in range(len(DECODER_STAGES))
        for _ in range(BLOCKS_PER_STAGE)
    ]


class _MemoryBlocks:
    """Runs the residual blocks that also see the frame before, and collects their last inputs."""

    def __init__(self, weights: Weights, network: str, earlier: Sequence[Tensor] | None) -> None:
        self._weights = weights
        self._network = network
        self._earlier = earlier
        self.memory: list[Tensor] = []

    def run_stage(self, first: int, x: Tensor) -> Tensor:
        for index in range(first, first + BLOCKS_PER_STAGE):
            name = f"{self._network}.{index}.conv"
            last = self._earlier[len(self.memory)] if self._earlier else torch.zeros_like(x[:, 0])
            self.memory.append(x[:, -1])
            y = torch.cat([x, torch.cat([last[:, None], x[:, :-1]], 1)], -1)
            y = _conv(self._weights, f"{name}.0", y).relu_()
            y = _conv(self._weights, f"{name}.2", y).relu_()
            x = _conv(self._weights, f"{name}.4", y).add_(x).relu_()
        return x


def _decode_cells(
    weights: Weights, latents: Tensor, memory: Sequence[Tensor] | None
) -> tuple[Tensor, list[Tensor]]:
    blocks = _MemoryBlocks(weights, "decoder", memory)
    x = _enlarge(weights, *DECODER_STAGES[-1], _run_decoder_blocks(weights, latents, blocks))
    return _conv(weights, "decoder.22", x.relu_()), blocks.memory


def _to_pixels(cells: Tensor) -> Tensor:
    """Each cell is 2×2 pixels."""
    x = torch.unflatten(cells, -1, (3, 2, 2)).permute(0, 1, 2, 5, 3, 6, 4)
    return x.flatten(4, 5).flatten(2, 3)


def _run_decoder_blocks(weights: Weights, latents: Tensor, blocks: _MemoryBlocks) -> Tensor:
    """The decoder, as far as its last block with a memory."""
    x = 3 * torch.tanh(latents.movedim(2, -1).contiguous() / 3)
    x = _conv(weights, "decoder.1", x).relu_()
    *earlier, (last, _) = DECODER_STAGES
    for first, stride in earlier:
        x = _enlarge(weights, first, stride, blocks.run_stage(first, x))
    return blocks.run_stage(last, x)


def _enlarge(weights: Weights, first: int, stride: int, x: Tensor) -> Tensor:
    """The end of a decoder's stage: `stride` times the frames, with sides twice as long."""
    # Growing in time commutes with upsampling in space, and costs a quarter when done first.
    x = F.linear(x, weights[f"decoder.{first + 4}.conv.weight"].flatten(1))
    x = torch.unflatten(x, -1, (stride, -1)).movedim(-2, 2)
    x = x[:, :, :, :, None, :, None].expand(-1, -1, -1, -1, 2, -1, 2, -1)
    return _conv(weights, f"decoder.{first + 5}", _merge_pairs(x.contiguous()))


def _conv(weights: Weights, name: str, x: Tensor, stride: int = 1) -> Tensor:
    images = x.flatten(0, 1).movedim(-1, 1)
    images = F.conv2d(images, weights[f"{name}.weight"], weights.get(f"{name}.bias"), stride, 1)
    return torch.unflatten(images.movedim(1, -1), 0, x.shape[:2])


def _merge_pairs(x: Tensor) -> Tensor:
    """[B, T, t, H, h, W, w, C] to [B, T·t, H·h, W·w, C]."""
    return x.flatten(5, 6).flatten(3, 4).flatten(1, 2)
