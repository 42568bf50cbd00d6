"""The DiT in serving form: fused projections, and tables for all that takes few values.

Latents travel as patches [batch, tokens, 4·channels], in the order in which the head writes them.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from tempoact.kernels.abot import attention
from tempoact.kernels.abot.block import Block
from tempoact.kernels.abot.cache import Cache, Placement
from tempoact.kernels.abot.dims import CHUNK_LATENTS, KEYS, SIGMAS, Dims, Settings
from tempoact.kernels.abot.layers import Linear, modulate
from tempoact.kernels.abot.plain import PlainWorld
from tempoact.kernels.abot.weights import Weights

CLEAN = len(SIGMAS)  # the noise level that follows the sampler's own
_BORDER_CLASSES = 5  # two padded convolutions disturb two cells at each end of an axis


class Context(NamedTuple):
    """What stays the same through the passes of a batch of chunks."""

    cache: Cache
    placement: Placement
    text: list[tuple[Tensor, Tensor]]  # each layer's prepared keys and values
    actions: Tensor  # [batch, tokens, dim]
    references: Tensor | None  # tokens [batch, n ≥ 0, dim] for first chunks, else None


class Dit:
    def __init__(
        self, weights: Weights, dims: Dims, settings: Settings, dtype: torch.dtype, compile: bool
    ) -> None:
        """Reads `weights` one tensor at a time, and keeps only what it has converted."""
        self._dims, self._settings, self._dtype = dims, settings, dtype
        self._halves = Block.project, Block.finish
        if compile:
            # Kernels chosen by timing would round differently from one worker to the next.
            fuse = partial(torch.compile, fullgraph=True, options={"deterministic": True})
            self._halves = fuse(Block.project), fuse(Block.finish)
        self._action_table, self._action_cells = _tabulate_actions(weights, settings, dtype)
        self._block_table, self._head_table = _tabulate_time(weights, dims, settings, dtype)
        self._block_rows = [[x.unbind() for x in level] for level in self._block_table]
        kernel, bias = (weights[f"patch_embedding.{part}"].to(dtype) for part in ("weight", "bias"))
        self._patch = Linear(kernel.movedim(1, -1).flatten(1), bias)
        self._blocks = [Block(weights, f"blocks.{i}", dims, dtype) for i in range(dims.num_layers)]
        self._head = Linear.load(weights, dtype, "head.head")
        text_parts = ("text_embedding", "cross_attn.k.", "cross_attn.v.", "cross_attn.norm_k")
        text = {n: weights[n].to(dtype) for n in weights if any(p in n for p in text_parts)}
        self._text = PlainWorld(text, dims, settings)
        self.attend = attention.choose(bias.device, dtype, dims.head_dim)

    def text_keys(self, embedding: Tensor) -> list[tuple[Tensor, Tensor]]:
        """What each layer's cross attention needs of a prompt [n ≤ text_len, text_dim]."""
        padded = F.pad(embedding.to(self._dtype), (0, 0, 0, self._dims.text_len - len(embedding)))
        layers = zip(self._blocks, self._text.text_keys(padded), strict=True)
        return [block.text.prepare(*pair) for block, pair in layers]

    def embed_actions(self, actions: Tensor) -> Tensor:
        """Look up key states [batch], in which bit i stands for KEYS[i]."""
        return self._action_table[actions[:, None], self._action_cells]

    def embed_patches(self, patches: Tensor) -> Tensor:
        return self._patch(patches.flatten(0, -2).to(self._dtype)).view(*patches.shape[:-1], -1)

    def flow(self, patches: Tensor, level: int, context: Context) -> Tensor:
        """Run one denoising pass. The keys that it leaves in the cache are provisional."""
        x = self._run_blocks(patches, level, context)[:, -patches.shape[1] :].flatten(0, 1)
        shift, scale = self._head_table[level]
        # The given first frame needs no modulation of its own here, since its flow is not used.
        return self._head(modulate(x, shift, scale, self._dims.eps)).view(patches.shape)

    def refresh(self, patches: Tensor, context: Context) -> None:
        """Leave the keys and values of clean `patches` in the cache, and compute nothing more."""
        self._run_blocks(patches, CLEAN, context)

    def _run_blocks(self, patches: Tensor, level: int, context: Context) -> Tensor:
        cache, (rows, turns, spans), text, actions, references = context
        tokens = self.embed_patches(patches).add_(actions)
        (project, finish), modulations = self._halves, iter(self._block_rows[level])
        if references is not None:
            tokens = torch.cat([references, tokens], 1)
            project, finish = Block.project, Block.finish  # too rare to earn their compile time
            modulations = self._first_modulations(level, len(tokens))
        x = tokens.flatten(0, 1)
        for layer, (block, modulation) in enumerate(zip(self._blocks, modulations, strict=True)):
            queries, keys, values = project(block, x, modulation, turns)
            keys, values = cache.write(layer, rows, keys, values)
            if level == CLEAN and block is self._blocks[-1]:
                break
            x = finish(block, x, self.attend(queries, keys, values, spans), modulation, text[layer])
        return x.view(tokens.shape)

    def _first_modulations(self, level: int, batch: int) -> Iterator[tuple[Tensor, ...]]:
        """A row for each token, since the references and the given frame are clean."""
        references, frame = self._settings.reference_tokens, self._settings.frame_tokens
        levels = torch.full(
            (batch, references + CHUNK_LATENTS * frame), level, device=self._block_table.device
        )
        levels[:, : references + frame] = CLEAN
        for table in self._block_table.permute(1, 2, 0, 3).unbind():
            yield table.index_select(1, levels.flatten()).unbind()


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
    """Modulations for the blocks [level, layer, 6, dim] and for the head [level, 2, dim]."""
    wide = {name: weights[name].float() for name in weights if name.startswith("time_")}
    time, modulation = PlainWorld(wide, dims, settings).time([*SIGMAS, 0.0])
    layers = range(dims.num_layers)
    blocks = torch.stack([weights[f"blocks.{i}.modulation"] + modulation for i in layers], 1)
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
