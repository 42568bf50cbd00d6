"""The self-attention cache: where each token's key lives, and at which position.

A slot's rows are [references | sinks | ring of recent frames], and fill from the front. A chunk
writes over the frames that have just left its window, so repeating a pass does no harm.

Attention depends only on differences of position, so a key is rotated once, by its frame's number
in the stream. References and sinks, together the anchors, are the exception: they keep their
distance from the window, so they move forward with it. Each move starts from a copy of their
original keys, which keeps rounding errors from piling up.
"""

from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from tempoact.kernels.abot import rotary
from tempoact.kernels.abot.attention import Spans
from tempoact.kernels.abot.dims import CHUNK_LATENTS, Dims, Settings
from tempoact.kernels.arena import Arena, Field, Layout


class Placement(NamedTuple):
    """What every layer of every pass needs to know about a batch of chunks."""

    rows: Tensor  # [batch·tokens]: where the chunk's keys go, in a layer's flattened slots
    turns: Tensor  # [batch·tokens, 1, 1, d]: the same for queries, keys and all heads
    spans: Spans


class LayerCache(NamedTuple):
    """One layer's part of the arena. Each is [slots, rows, heads, d]."""

    keys: Tensor
    values: Tensor
    anchors: Tensor


def cache_layout(
    dims: Dims, settings: Settings, dtype: torch.dtype, device: torch.device
) -> Layout:
    capacity, anchors = _rows(settings, settings.window), _rows(settings, settings.sinks)
    rows = (capacity, capacity, anchors)
    order = (2, 0, 1, 3) if device.type == "cpu" else None  # a CPU reads one head at a time
    return {
        f"{name}.{layer}": Field((count, dims.num_heads, dims.head_dim), dtype, order)
        for layer in range(dims.num_layers)
        for name, count in zip(LayerCache._fields, rows, strict=True)
    }


class Cache:
    def __init__(self, arena: Arena, dims: Dims, settings: Settings) -> None:
        self._dims = dims
        self._settings = settings
        self._capacity = _rows(settings, settings.window)
        self._anchor_rows = _rows(settings, settings.sinks)
        self._layers = [
            LayerCache(*(arena[f"{name}.{layer}"] for name in LayerCache._fields))
            for layer in range(dims.num_layers)
        ]
        self._flat = [(x.keys.flatten(0, 1), x.values.flatten(0, 1)) for x in self._layers]
        # `index_copy_` spends its time on each element's address, so it gets the widest elements.
        dtype = self._layers[0].keys.dtype
        self._word = dtype if dims.head_dim * dtype.itemsize % 16 else torch.complex128
        self._flat_words = [[x.view(self._word) for x in pair] for pair in self._flat]
        device = self._layers[0].keys.device
        times = torch.tensor(settings.reference_times, dtype=torch.int64, device=device)
        self._reference_angles = rotary.angles(times, settings.reference_grid, dims.head_dim)
        # Angles are linear in time: those of frame 0, plus a step for each frame since.
        self._frame_offsets = torch.arange(CHUNK_LATENTS, device=device)
        self._grid_angles = rotary.angles(self._frame_offsets[:1], settings.grid, dims.head_dim)
        self._angle_step = rotary.angles(self._frame_offsets[1:2], (1, 1), dims.head_dim)
        self._frame_rows = settings.reference_tokens + torch.arange(
            settings.frame_tokens, device=device
        )

    def place(self, slots: Tensor, chunks: Tensor, first: bool) -> Placement:
        """`first` says that these are first chunks, which the references precede."""
        settings = self._settings
        frames = self._frame_offsets.add(chunks[:, None], alpha=CHUNK_LATENTS)[..., None]
        rows = self._frame_rows.add(self._ring_index(frames), alpha=settings.frame_tokens).flatten(
            1
        )
        angles = self._grid_angles.addcmul(frames[..., None], self._angle_step).flatten(1, 2)
        if first:
            reference_rows = torch.arange(settings.reference_tokens, device=slots.device)
            rows = torch.cat([reference_rows.expand(len(slots), -1), rows], 1)
            angles = torch.cat([self._reference_angles.expand(len(slots), -1, -1), angles], 1)
        visible = (CHUNK_LATENTS * (chunks + 1)).clamp_(max=settings.window)
        lengths = settings.reference_tokens + visible * settings.frame_tokens
        return Placement(
            rows=rows.add(slots[:, None], alpha=self._capacity).flatten(),
            turns=rotary.turns(angles).view(-1, 1, 1, self._dims.head_dim),
            spans=Spans.of(slots, lengths, rows.shape[1], self._capacity),
        )

    def write(
        self, layer: int, rows: Tensor, keys: Tensor, values: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Store a chunk's keys and values; return the layer's, with all slots on one axis."""
        key_words, value_words = self._flat_words[layer]
        key_words.index_copy_(0, rows, keys.view(self._word))
        value_words.index_copy_(0, rows, values.view(self._word))
        return self._flat[layer]

    def advance_anchors(self, slots: Tensor, chunks: Tensor) -> None:
        """After the refresh pass of `chunks`, move the anchors to where the next ones see them."""
        if not self._anchor_rows:
            return
        unmoved = (self._anchor_shift(chunks) == 0).view(-1, 1, 1, 1)
        for layer in self._layers:
            keys = layer.keys[slots, : self._anchor_rows]
            layer.anchors.index_copy_(0, slots, torch.where(unmoved, keys, layer.anchors[slots]))
        self.position_anchors(slots, chunks + 1)

    def position_anchors(self, slots: Tensor, chunks: Tensor) -> None:
        if not self._anchor_rows:
            return
        turns = rotary.turns(self._anchor_shift(chunks).view(-1, 1, 1, 1) * self._angle_step)
        for layer in self._layers:
            keys = rotary.rotate(layer.anchors[slots], turns)
            layer.keys[:, : self._anchor_rows].index_copy_(0, slots, keys)

    def live_views(self, slot: int, chunk: int) -> dict[str, Tensor]:
        """The rows that chunk number `chunk`, not the first, inherits from those before it."""
        settings, end = self._settings, CHUNK_LATENTS * chunk
        oldest = max(settings.sinks, end + CHUNK_LATENTS - (settings.window - settings.sinks))
        recent = self._ring_index(torch.arange(min(oldest, end), end)).sort().values.tolist()
        anchored = _rows(settings, min(settings.sinks, end))
        views = {}
        for number, layer in enumerate(self._layers):
            if anchored:
                views[f"anchor_keys.{number}"] = layer.anchors[slot, :anchored]
                views[f"anchor_values.{number}"] = layer.values[slot, :anchored]
            for part, (start, stop) in enumerate(_runs(recent)):
                rows = slice(_rows(settings, start), _rows(settings, stop))
                views[f"keys.{number}.{part}"] = layer.keys[slot, rows]
                views[f"values.{number}.{part}"] = layer.values[slot, rows]
        return views

    def _ring_index(self, frames: Tensor) -> Tensor:
        window, sinks = self._settings.window, self._settings.sinks
        return torch.minimum(frames, sinks + (frames - sinks) % (window - sinks))

    def _anchor_shift(self, chunks: Tensor) -> Tensor:
        """The frame at position 0: it catches up with the window once positions pass a limit."""
        settings = self._settings
        limit = settings.rebase_limit if settings.positions == "counter" else settings.window
        first, period = limit // CHUNK_LATENTS, (limit - settings.window) // CHUNK_LATENTS + 1
        latest = chunks - (chunks - first) % period
        return (chunks >= first) * (CHUNK_LATENTS * (latest + 1) - settings.window)


def _rows(settings: Settings, frames: int) -> int:
    return settings.reference_tokens + frames * settings.frame_tokens


def _runs(numbers: list[int]) -> list[tuple[int, int]]:
    """The start and stop of each run of consecutive numbers."""
    groups = groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    runs = ([number for _, number in group] for _, group in groups)
    return [(run[0], run[-1] + 1) for run in runs]
