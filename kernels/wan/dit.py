"""The DiT in serving form: fused projections, and tables for all that takes few values.

Latents travel as patches [batch, tokens, 4·channels], in the order in which the head writes them.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from tempoact.kernels.wan import rotary
from tempoact.kernels.wan.attention import Spans
from tempoact.kernels.wan.block import Block
from tempoact.kernels.wan.cache import Cache, Placement
from tempoact.kernels.wan.family import Steer
from tempoact.kernels.wan.fp8 import Mapped
from tempoact.kernels.wan.layers import Linear
from tempoact.kernels.wan.options import Options
from tempoact.kernels.wan.paths import Paths
from tempoact.kernels.wan.rowwise import Modulation
from tempoact.kernels.wan.sampler import SIGMAS, TIMESTEPS_PER_SIGMA
from tempoact.kernels.wan.weights import Weights

# After the denoising passes' levels come those of the refresh, the given frame and the references.
_REFRESH, _GIVEN, _REFERENCE = range(len(SIGMAS), len(SIGMAS) + 3)


class Context(NamedTuple):
    """What stays the same through the passes of a batch of chunks."""

    cache: Cache
    placement: Placement
    text: list[tuple[Tensor, Tensor]]  # each layer's prepared keys and values
    text_spans: Spans
    steer: Steer  # what it adds has zeros for the references
    references: Tensor | None  # tokens [batch, n ≥ 0, dim] if frame 0 is among the frames


class Dit:
    def __init__(self, weights: Weights, options: Options, paths: Paths) -> None:
        """Reads `weights` one tensor at a time, and keeps only what it has converted."""
        dims, dtype = options.dims, paths.dtype
        self._dims, self._settings, self._dtype = dims, options.settings, dtype
        self._add_norm, self.attend = paths.rowwise.add_norm, paths.attention.attend
        self.steering = options.family.load_steering(weights, options, paths)
        self._table = _tabulate_modulations(weights, options).to(dtype)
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

    def embed_patches(self, patches: Tensor) -> Tensor:
        return self._patch(patches.flatten(0, -2).to(self._dtype)).view(*patches.shape[:-1], -1)

    def flow(self, patches: Tensor, level: int, context: Context) -> Tensor:
        """Run one denoising pass. The keys that it leaves in the cache are provisional."""
        batch, tokens, _ = patches.shape
        x, update = self._run_blocks(patches, level, context)
        # The given first frame needs no modulation of its own here, since its flow is not used.
        _, y = self._add_norm(x, update, self._modulations[level][-1], for_head=True)
        assert isinstance(y, Tensor)
        y = y.view(batch, -1, self._dims.dim)[:, -tokens:].flatten(0, 1)
        return self._head(y).view(patches.shape)

    def refresh(self, patches: Tensor, context: Context) -> None:
        """Leave the keys and values of clean `patches` in the cache, and compute nothing more."""
        self._run_blocks(patches, _REFRESH, context)

    def _run_blocks(self, patches: Tensor, level: int, context: Context) -> tuple[Tensor, Mapped]:
        """The tokens and their last update. Each is added with the next norm, to save a pass."""
        cache, placement, text, text_spans, steer, references = context
        tokens, modulations = self.embed_patches(patches), iter(self._modulations[level])
        if references is not None:
            tokens = torch.cat([references, tokens], 1)
            modulations = self._first_modulations(level, tokens)
        x = tokens.flatten(0, 1)
        update: Mapped = steer.added.flatten(0, 1)
        layers = zip(self._blocks, cache.layers, text, strict=True)
        for number, (block, layer, prompt) in enumerate(layers):
            x, y = self._add_norm(x, update, next(modulations))
            queries = block.project(y, placement, layer)
            if level == _REFRESH and block is self._blocks[-1]:
                break
            mixed = self.attend(queries, layer.keys, layer.values, placement.spans)
            update = block.video_out(mixed)
            if steer.branch:
                update = steer.branch(number, y, update)
            x, y = self._add_norm(x, update, next(modulations))
            x, y = self._add_norm(x, block.text(y, *prompt, text_spans), next(modulations))
            update = block.feed_forward(y)
        return x, update

    def _first_modulations(self, level: int, tokens: Tensor) -> Iterator[Modulation]:
        """A row for each token, since the references and the given frame are clean."""
        levels = torch.full(tokens.shape[:2], level, device=tokens.device)
        levels[:, : self._settings.rows(1)] = _REFRESH if level == _REFRESH else _GIVEN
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


def _tabulate_modulations(weights: Weights, options: Options) -> Tensor:
    """[level, norm, 3, dim], for the three norms of each block and then the head's."""

    def linear(name: str, x: Tensor) -> Tensor:
        return F.linear(x, weights[f"{name}.weight"].float(), weights[f"{name}.bias"].float())

    dims, head = options.dims, weights["head.modulation"].float()
    sigmas = [*SIGMAS, options.family.refresh_sigma, 0, 0]
    timesteps = TIMESTEPS_PER_SIGMA * torch.tensor(sigmas, dtype=torch.float64)
    angles = timesteps[:, None] * rotary.frequencies(dims.freq_dim, timesteps.device)
    waves = torch.cat([angles.cos(), angles.sin()], 1).to(head)
    time = linear("time_embedding.2", F.silu(linear("time_embedding.0", waves)))
    shared = linear("time_projection.1", F.silu(time)).view(len(time), 6, -1)

    ones, text_gate = torch.ones_like(time), torch.ones_like(time)
    text_gate[_REFERENCE] = float(options.family.references_read_text)
    rows = [ones]  # the gate of the first update, which is what the actions add
    for block in (f"blocks.{layer}" for layer in range(dims.num_layers)):
        m = (weights[f"{block}.modulation"] + shared).unbind(1)
        text = (ones * weights[f"{block}.norm3.{part}"] for part in ("bias", "weight"))
        rows += [m[0], 1 + m[1], m[2], *text, text_gate, m[3], 1 + m[4], m[5]]
    shift, scale = (head + time[:, None]).unbind(1)
    return torch.stack([*rows, shift, 1 + scale], 1).view(len(time), -1, 3, dims.dim)
