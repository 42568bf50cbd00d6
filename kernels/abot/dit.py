"""The DiT in serving form: fused projections, and tables for all that takes few values.

Latents travel as patches [batch, tokens, 4·channels], in the order in which the head writes them.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from tempoact.kernels.abot import attention
from tempoact.kernels.abot.block import Block, Linear, Stretches, modulate
from tempoact.kernels.abot.cache import Cache, Placement
from tempoact.kernels.abot.dims import CHUNK_LATENTS, KEYS, SIGMAS, Dims, Settings
from tempoact.kernels.abot.plain import KeysValues, PlainWorld
from tempoact.kernels.abot.weights import Weights

CLEAN = len(SIGMAS)  # the noise level that follows the sampler's own
_BORDER_CLASSES = 5  # two padded convolutions disturb two cells at each end of an axis


class Context(NamedTuple):
    """What stays the same through the passes of a batch of chunks."""

    cache: Cache
    placement: Placement
    actions: Tensor  # [batch, tokens, dim]
    references: Tensor | None  # tokens [batch, n ≥ 0, dim] for first chunks, else None


class Dit:
    def __init__(
        self, weights: Weights, dims: Dims, settings: Settings, dtype: torch.dtype, compile: bool
    ) -> None:
        """Reads `weights` one tensor at a time, and keeps only what it has converted."""
        self._dims, self._settings, self._dtype = dims, settings, dtype
        self._stretches = Stretches().compiled() if compile else Stretches()
        self._action_table, self._action_cells = _tabulate_actions(weights, settings, dtype)
        self._block_table, self._head_table = _tabulate_time(weights, dims, settings, dtype)
        self._block_rows = [[x.unbind() for x in layer.unbind()] for layer in self._block_table]
        patch = Linear.load(weights, dtype, "patch_embedding")
        self._patch = Linear(patch.weight.movedim(1, -1).flatten(1), patch.bias)
        self._blocks = [Block(weights, f"blocks.{i}", dims, dtype) for i in range(dims.num_layers)]
        self._head = Linear.load(weights, dtype, "head.head")
        text_parts = ("text_embedding", "cross_attn.k.", "cross_attn.v.", "cross_attn.norm_k")
        text = {n: weights[n].to(dtype) for n in weights if any(p in n for p in text_parts)}
        self._text = PlainWorld(text, dims, settings)
        self.attend = attention.choose(patch.bias.device, dtype, dims.head_dim)

    def text_keys(self, embedding: Tensor) -> list[KeysValues]:
        """Each layer's keys and values for a prompt's embedding [n ≤ text_len, text_dim]."""
        padding = self._dims.text_len - len(embedding)
        return self._text.text_keys(F.pad(embedding.to(self._dtype), (0, 0, 0, padding)))

    def embed_actions(self, actions: Tensor) -> Tensor:
        """Look up key states [batch], in which bit i stands for KEYS[i]."""
        return self._action_table[actions[:, None], self._action_cells]

    def embed_patches(self, patches: Tensor) -> Tensor:
        return self._patch(patches.to(self._dtype))

    def flow(self, patches: Tensor, level: int, context: Context) -> Tensor:
        """Run one denoising pass. The keys that it leaves in the cache are provisional."""
        x = self._run_blocks(patches, level, context)
        shift, scale = self._head_table[level]
        # The given first frame needs no modulation of its own here, since its flow is not used.
        return self._head(modulate(x[:, -patches.shape[1] :], shift, scale, self._dims.eps))

    def refresh(self, patches: Tensor, context: Context) -> None:
        """Leave the keys and values of clean `patches` in the cache, and compute nothing more."""
        self._run_blocks(patches, CLEAN, context)

    def _run_blocks(self, patches: Tensor, level: int, context: Context) -> Tensor:
        cache, placement, actions, references = context
        x = self.embed_patches(patches).add_(actions)
        stretches = self._stretches
        if references is not None:
            x = torch.cat([references, x], 1)
            stretches = Stretches()  # first chunks are too rare to earn their compile time
        for number, (block, layer) in enumerate(zip(self._blocks, cache.layers, strict=True)):
            modulation = self._modulation(number, level, first=references is not None)
            queries, keys, values = stretches.project(block, x, modulation[:3], placement.turns)
            layer.keys.flatten(0, 1).index_copy_(0, placement.rows, keys.flatten(0, 1))
            layer.values.flatten(0, 1).index_copy_(0, placement.rows, values.flatten(0, 1))
            if level == CLEAN and block is self._blocks[-1]:
                break
            mixed = self.attend(queries, layer.keys, layer.values, placement.video)
            x, queries = stretches.add_video(block, x, mixed, modulation[2])
            mixed = self.attend(queries, layer.text_keys, layer.text_values, placement.text)
            x = stretches.add_text(block, x, mixed, modulation[3:])
        return x

    def _modulation(self, layer: int, level: int, first: bool) -> tuple[Tensor, ...]:
        if not first or level == CLEAN:
            return self._block_rows[layer][level]
        table, frame_tokens = self._block_table[layer, :, :, None], self._settings.frame_tokens
        given = table[CLEAN].expand(-1, self._settings.reference_tokens + frame_tokens, -1)
        noisy = table[level].expand(-1, (CHUNK_LATENTS - 1) * frame_tokens, -1)
        return torch.cat([given, noisy], 1).unbind()


def to_patches(latents: Tensor) -> Tensor:
    """[..., frames, C, H, W] to [..., frames·H/2·W/2, 4·C]."""
    *batch, _, channels, height, width = latents.shape
    cells = latents.reshape(-1, channels, height // 2, 2, width // 2, 2)
    return cells.permute(0, 2, 4, 3, 5, 1).reshape(*batch, -1, 4 * channels)


def from_patches(patches: Tensor, grid: tuple[int, int]) -> Tensor:
    cells = patches.reshape(len(patches), CHUNK_LATENTS, *grid, 2, 2, -1)
    return cells.permute(0, 1, 6, 2, 4, 3, 5).flatten(5, 6).flatten(3, 4)


def _tabulate_time(
    weights: Weights, dims: Dims, settings: Settings, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Modulations for the blocks [layer, level, 6, dim] and for the head [level, 2, dim]."""
    wide = {name: weights[name].float() for name in weights if name.startswith("time_")}
    time, modulation = PlainWorld(wide, dims, settings).time([*SIGMAS, 0.0])
    layers = range(dims.num_layers)
    blocks = torch.stack([weights[f"blocks.{i}.modulation"] + modulation for i in layers])
    head = weights["head.modulation"] + time[:, None]
    blocks[:, :, 1::3] += 1  # the checkpoint's scales are offsets from 1
    head[:, 1] += 1
    return blocks.to(dtype), head.to(dtype)


def _tabulate_actions(
    weights: Weights, settings: Settings, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The adapter's output [key state, cell, dim] on a small grid, and each token's cell in it.

    The adapter's input is the same everywhere, so its first convolution is a linear map of the
    keys, and the other two make cells differ only by their distance from the border.
    """

    def parameters(name: str) -> tuple[Tensor, Tensor]:
        prefix = f"act_control_adapter.{name}"
        return weights[f"{prefix}.weight"].float(), weights[f"{prefix}.bias"].float()

    weight, bias = parameters("conv")
    bits = torch.arange(len(KEYS), device=bias.device)
    keys = torch.arange(2 ** len(KEYS), device=bias.device)[:, None].bitwise_right_shift(bits) % 2
    y = F.linear(keys.float(), weight.reshape(len(bias), len(KEYS), -1).sum(-1), bias)
    rows, columns = (_border_classes(size) for size in settings.grid)
    y = y[..., None, None].expand(-1, -1, rows[-1] + 1, columns[-1] + 1)
    hidden = F.conv2d(y, *parameters("residual_blocks.0.conv1"), padding=1).relu_()
    table = y + F.conv2d(hidden, *parameters("residual_blocks.0.conv2"), padding=1)
    cells = [row * table.shape[-1] + column for row in rows for column in columns]
    cell_numbers = torch.tensor(cells * CHUNK_LATENTS, device=bias.device)
    return table.flatten(2).mT.to(dtype).contiguous(), cell_numbers


def _border_classes(size: int) -> list[int]:
    if size <= _BORDER_CLASSES:
        return list(range(size))
    return [0, 1, *[2] * (size - 4), 3, 4]
