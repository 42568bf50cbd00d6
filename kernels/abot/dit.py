"""The DiT in serving form: fused projections, and tables for all that takes few values.

Latents travel as patches [batch, tokens, 4·channels], in the order in which the head writes them.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from tempoact.kernels.abot import rotary
from tempoact.kernels.abot.attention import Spans
from tempoact.kernels.abot.block import Block
from tempoact.kernels.abot.cache import Cache, Placement
from tempoact.kernels.abot.dims import KEYS, SIGMAS, TIMESTEPS_PER_SIGMA, Dims, Settings
from tempoact.kernels.abot.layers import Linear, modulate
from tempoact.kernels.abot.paths import Paths
from tempoact.kernels.abot.rowwise import Modulation
from tempoact.kernels.abot.weights import Weights

# After the sampler's own noise levels come those of clean frames, and of references.
CLEAN = len(SIGMAS)
_REFERENCE = CLEAN + 1
_BORDER_CLASSES = 5  # two padded convolutions disturb two cells at each end of an axis


class Context(NamedTuple):
    """What stays the same through the passes of a batch of chunks."""

    cache: Cache
    placement: Placement
    text: list[tuple[Tensor, Tensor]]  # each layer's prepared keys and values
    text_spans: Spans
    actions: Tensor  # [batch, tokens, dim], with zeros for the references
    references: Tensor | None  # tokens [batch, n ≥ 0, dim] if frame 0 is among the frames


class Dit:
    def __init__(self, weights: Weights, dims: Dims, settings: Settings, paths: Paths) -> None:
        """Reads `weights` one tensor at a time, and keeps only what it has converted."""
        self._dims, self._settings, self._dtype = dims, settings, paths.dtype
        self._add_norm, self.attend = paths.rowwise.add_norm, paths.attention.attend
        dtype = paths.dtype
        self._action_table, self._action_cells = _tabulate_actions(weights, settings, dtype)
        self._table = _tabulate_modulations(weights, dims, settings).to(dtype)
        self._modulations = [[x.unbind() for x in level] for level in self._table]
        kernel, bias = (weights[f"patch_embedding.{part}"].to(dtype) for part in ("weight", "bias"))
        self._patch = Linear(kernel.movedim(1, -1).flatten(1), bias)
        self._blocks = [Block(weights, f"blocks.{i}", dims, paths) for i in range(dims.num_layers)]
        self._head = Linear.load(weights, dtype, "head.head")
        self._text = [Linear.load(weights, dtype, f"text_embedding.{i}") for i in (0, 2)]

    def write_text(self, embedding: Tensor, layers: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Fill each layer's text keys and values from a prompt [n ≤ text_len, text_dim]."""
        padded = F.pad(embedding.to(self._dtype), (0, 0, 0, self._dims.text_len - len(embedding)))
        context = self._text[1](self._text[0](padded, gelu=True))
        for block, (keys, values) in zip(self._blocks, layers, strict=True):
            block.text.write(context, keys, values)

    def embed_actions(self, actions: Tensor, frames: int) -> Tensor:
        """Look up key states [batch], in which bit i stands for KEYS[i]."""
        return self._action_table[actions[:, None], self._action_cells.repeat(frames)]

    def embed_patches(self, patches: Tensor) -> Tensor:
        return self._patch(patches.flatten(0, -2).to(self._dtype)).view(*patches.shape[:-1], -1)

    def flow(self, patches: Tensor, level: int, context: Context) -> Tensor:
        """Run one denoising pass. The keys that it leaves in the cache are provisional."""
        batch, tokens, _ = patches.shape
        x, update = (
            rows.view(batch, -1, self._dims.dim)[:, -tokens:].flatten(0, 1)
            for rows in self._run_blocks(patches, level, context)
        )
        # The given first frame needs no modulation of its own here, since its flow is not used.
        gate, shift, scale = self._modulations[level][-1]
        y = modulate(x.addcmul_(update, gate), shift, scale, self._dims.eps)
        return self._head(y).view(patches.shape)

    def refresh(self, patches: Tensor, context: Context) -> None:
        """Leave the keys and values of clean `patches` in the cache, and compute nothing more."""
        self._run_blocks(patches, CLEAN, context)

    def _run_blocks(self, patches: Tensor, level: int, context: Context) -> tuple[Tensor, Tensor]:
        """The tokens and their last update. Each is added with the next norm, to save a pass."""
        cache, placement, text, text_spans, actions, references = context
        tokens, modulations = self.embed_patches(patches), iter(self._modulations[level])
        if references is not None:
            tokens = torch.cat([references, tokens], 1)
            modulations = self._first_modulations(level, tokens)
        x, update = tokens.flatten(0, 1), actions.flatten(0, 1)
        for block, layer, prompt in zip(self._blocks, cache.layers, text, strict=True):
            x, y = self._add_norm(x, update, next(modulations))
            queries = block.project(y, placement, layer)
            if level == CLEAN and block is self._blocks[-1]:
                break
            mixed = self.attend(queries, layer.keys, layer.values, placement.spans)
            x, y = self._add_norm(x, block.video_out(mixed), next(modulations))
            x, y = self._add_norm(x, block.text(y, *prompt, text_spans), next(modulations))
            update = block.feed_forward(y)
        return x, update

    def _first_modulations(self, level: int, tokens: Tensor) -> Iterator[Modulation]:
        """A row for each token, since the references and the given frame are clean."""
        levels = torch.full(tokens.shape[:2], level, device=tokens.device)
        levels[:, : self._settings.rows(1)] = CLEAN
        levels[:, : self._settings.rows(0)] = _REFERENCE
        for table in self._table.permute(1, 2, 0, 3).unbind():
            yield table.index_select(1, levels.flatten()).unbind()


def to_patches(latents: Tensor) -> Tensor:
    """[..., frames, C, H, W] to [..., frames·H/2·W/2, 4·C]."""
    *batch, _, channels, height, width = latents.shape
    cells = latents.reshape(-1, channels, height // 2, 2, width // 2, 2)
    return cells.permute(0, 2, 4, 3, 5, 1).reshape(*batch, -1, 4 * channels)


def from_patches(patches: Tensor, grid: tuple[int, int]) -> Tensor:
    cells = patches.reshape(len(patches), -1, *grid, 2, 2, patches.shape[-1] // 4)
    return cells.permute(0, 1, 6, 2, 4, 3, 5).flatten(5, 6).flatten(3, 4)


def _tabulate_modulations(weights: Weights, dims: Dims, settings: Settings) -> Tensor:
    """[level, norm, 3, dim], for the three norms of each block and then the head's."""

    def linear(name: str, x: Tensor) -> Tensor:
        return F.linear(x, weights[f"{name}.weight"].float(), weights[f"{name}.bias"].float())

    head = weights["head.modulation"].float()
    timesteps = TIMESTEPS_PER_SIGMA * torch.tensor([*SIGMAS, 0, 0], dtype=torch.float64)
    angles = timesteps[:, None] * rotary.frequencies(dims.freq_dim, timesteps.device)
    waves = torch.cat([angles.cos(), angles.sin()], 1).to(head)
    time = linear("time_embedding.2", F.silu(linear("time_embedding.0", waves)))
    shared = linear("time_projection.1", F.silu(time)).view(len(time), 6, -1)

    ones, text_gate = torch.ones_like(time), torch.ones_like(time)
    if settings.version == "iris":  # its references skip cross attention
        text_gate[_REFERENCE] = 0
    rows = [ones]  # the gate of the first update, which is the actions
    for block in (f"blocks.{layer}" for layer in range(dims.num_layers)):
        m = (weights[f"{block}.modulation"] + shared).unbind(1)
        text = (ones * weights[f"{block}.norm3.{part}"] for part in ("bias", "weight"))
        rows += [m[0], 1 + m[1], m[2], *text, text_gate, m[3], 1 + m[4], m[5]]
    shift, scale = (head + time[:, None]).unbind(1)
    return torch.stack([*rows, shift, 1 + scale], 1).view(len(time), -1, 3, dims.dim)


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
    cell_numbers = torch.tensor(cells, device=bias.device)
    return table.flatten(2).mT.to(dtype).contiguous(), cell_numbers


def _border_classes(size: int) -> list[int]:
    if size <= _BORDER_CLASSES:
        return list(range(size))
    return [0, 1, *[2] * (size - 4), 3, 4]
