"""Teach TAEHV's decoder to draw the view from a pose, and its encoder to find the pose again."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

import motion
from descent import descend, interleave
from scenery import render
from tempoact.kernels.wan import taehv
from tempoact.kernels.wan.dims import FRAMES_PER_LATENT, Dims
from tempoact.kernels.wan.weights import (
    DECODER_STAGES,
    Shapes,
    Weights,
    decoder_shapes,
    encoder_shapes,
    random_weights,
)

Decode = Callable[[Tensor, list[Tensor] | None], tuple[Tensor, list[Tensor]]]

THUMBNAIL_PX_PER_CELL = 8
LATENT_NOISE = 0.01  # the DiT's latents are not exact either
RESTART_CHANCE = 0.1


def fit_decoder(dims: Dims, thumbnail_steps: int, steps: int) -> Weights:
    """Most of the learning is in the first stage and most of the cost is not, so it goes first."""
    weights = _initial_weights(decoder_shapes(dims))
    weights["decoder.1.weight"] *= 2
    weights["decoder.22.weight"] *= 0.1
    weights["decoder.22.bias"].fill_(0.5)

    first_stage = ("decoder.1.", "decoder.3.", "decoder.4.", "decoder.5.")
    sketcher = {name: weight for name, weight in weights.items() if name.startswith(first_stage)}
    pixels = FRAMES_PER_LATENT * 3 * THUMBNAIL_PX_PER_CELL**2
    sketcher["head.weight"] = torch.zeros(pixels, dims.decoder_widths[0])
    losses = interleave(partial(_drawing_losses, partial(_sketch, sketcher), batch=32))
    descend("thumbnails", sketcher, losses, thumbnail_steps, rate=3e-3)

    losses = interleave(partial(_drawing_losses, partial(taehv.decode, weights), batch=8))
    descend("decoder", weights, losses, steps, rate=2.5e-3)
    return weights


def fit_encoder(dims: Dims, steps: int) -> Weights:
    weights = _initial_weights(encoder_shapes(dims))
    # As if the pixels were standardised: they lie close together, around mid-grey.
    weights["encoder.0.weight"] *= 5
    weights["encoder.0.bias"] = -0.55 * weights["encoder.0.weight"].sum((1, 2, 3))
    descend("encoder", weights, _locating_losses(weights, batch=16), steps, rate=5e-3)
    return weights


def _initial_weights(shapes: Shapes) -> dict[str, Tensor]:
    weights = random_weights(shapes)
    for name, weight in weights.items():
        if name.endswith("conv.4.weight"):
            weight *= 0.3  # so that each residual block starts near the identity
    return weights


def _drawing_losses(decode: Decode, batch: int) -> Iterator[Tensor]:
    """Decode walks a latent at a time, with the memory that a served stream would have."""
    while True:
        path = motion.random_poses(batch)[:, None].expand(-1, FRAMES_PER_LATENT, -1)
        memory = None
        while memory is None or torch.rand(()) > RESTART_CHANCE:
            latents = motion.to_latents(path[:, -1:])
            frames, memory = decode(latents + LATENT_NOISE * torch.randn_like(latents), memory)
            # Nearly absolute error, which keeps edges sharper than squared error does.
            yield F.smooth_l1_loss(frames, render(path, frames.shape[-1]), beta=0.05)
            memory = [tensor.detach() for tensor in memory]
            path = motion.walk(path[:, -1], motion.random_keys(batch), FRAMES_PER_LATENT)


def _sketch(
    weights: Weights, latents: Tensor, memory: list[Tensor] | None
) -> tuple[Tensor, list[Tensor]]:
    """Like `taehv.decode`, but a throwaway linear head follows the first stage."""
    blocks = taehv._MemoryBlocks(weights, "decoder", memory)
    x = taehv._conv(weights, "decoder.1", 3 * torch.tanh(latents.movedim(2, -1) / 3)).relu()
    x = blocks.run_stage(DECODER_STAGES[0][0], x)
    cells = 0.5 + F.linear(x, weights["head.weight"]) / math.sqrt(x.shape[-1])
    frames = F.pixel_shuffle(cells.movedim(-1, 2), THUMBNAIL_PX_PER_CELL)
    return torch.unflatten(frames, 2, (FRAMES_PER_LATENT, 3)).flatten(1, 2), blocks.memory


def _locating_losses(weights: Weights, batch: int) -> Iterator[Tensor]:
    while True:
        poses = motion.random_poses(batch)[:, None]
        latents, _ = taehv.encode(weights, render(poses))
        yield F.mse_loss(latents, motion.to_latents(poses))
