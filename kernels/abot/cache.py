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
from tempoact.kernels.arena import Arena, Layout


class Placement(NamedTuple):
    """What every layer of every pass needs to know about a batch of chunks."""

    rows: Tensor  # [batch·tokens]: where the chunk's keys go, in a layer's flattened slots
    turns: Tensor  # [batch, tokens, d/2, 2]
    video: Spans
    text: Spans


class LayerCache(NamedTuple):
    """One layer's part of the arena. Each is [slots, rows, heads, d]."""

    keys: Tensor
    values: Tensor
    anchors: Tensor
    text_keys: Tensor
    text_values: Tensor


def cache_layout(dims: Dims, settings: Settings, dtype: torch.dtype) -> Layout:
    capacity, anchors = _rows(settings, settings.window), _rows(settings, settings.sinks)
    rows = (capacity, capacity, anchors, dims.text_len, dims.text_len)
    return {
        f"{name}.{layer}": ((count, dims.num_heads, dims.head_dim), dtype)
        for layer in range(dims.num_layers)
        for name, count in zip(LayerCache._fields, rows, strict=True)
    }


class Cache:
    def __init__(self, arena: Arena, dims: Dims, settings: Settings) -> None:
        self._dims = dims
        self._settings = settings
        self._capacity = _rows(settings, settings.window)
        self._anchor_rows = _rows(settings, settings.sinks)
        self.layers = [
            LayerCache(*(arena[f"{name}.{layer}"] for name in LayerCache._fields))
            for layer in range(dims.num_layers)
        ]
        device = self.layers[0].keys.device
        times = torch.tensor(settings.reference_times, dtype=torch.int64, device=device)
        self._reference_angles = rotary.angles(times, settings.reference_grid, dims.head_dim)

    def place(self, slots: Tensor, chunks: Tensor, first: bool) -> Placement:
        """`first` says that these are first chunks, which the references precede."""
        settings, device = self._settings, slots.device
        frames = CHUNK_LATENTS * chunks[:, None] + torch.arange(CHUNK_LATENTS, device=device)
        starts = settings.reference_tokens + self._ring_index(frames) * settings.frame_tokens
        rows = (starts[..., None] + torch.arange(settings.frame_tokens, device=device)).flatten(1)
        angles = rotary.angles(frames, settings.grid, self._dims.head_dim)
        if first:
            reference_rows = torch.arange(settings.reference_tokens, device=device)
            rows = torch.cat([reference_rows.expand(len(slots), -1), rows], 1)
            angles = torch.cat([self._reference_angles.expand(len(slots), -1, -1), angles], 1)
        visible = (frames[:, -1] + 1).clamp(max=settings.window)
        lengths = settings.reference_tokens + visible * settings.frame_tokens
        tokens, text_len = rows.shape[1], self._dims.text_len
        return Placement(
            rows=(slots[:, None] * self._capacity + rows).flatten(),
            turns=rotary.turns(angles),
            video=Spans.of(slots, lengths, tokens, self._capacity),
            text=Spans.of(slots, torch.full_like(slots, text_len), tokens, text_len),
        )

    def advance_anchors(self, slots: Tensor, chunks: Tensor) -> None:
        """After the refresh pass of `chunks`, move the anchors to where the next ones see them."""
        if not self._anchor_rows:
            return
        unmoved = (self._anchor_shift(chunks) == 0).view(-1, 1, 1, 1)
        for layer in self.layers:
            keys = layer.keys[slots, : self._anchor_rows]
            layer.anchors.index_copy_(0, slots, torch.where(unmoved, keys, layer.anchors[slots]))
        self.position_anchors(slots, chunks + 1)

    def position_anchors(self, slots: Tensor, chunks: Tensor) -> None:
        if not self._anchor_rows:
            return
        shifts = self._anchor_shift(chunks)[:, None]
        turns = rotary.turns(rotary.angles(shifts, (1, 1), self._dims.head_dim))[:, None]
        for layer in self.layers:
            keys = rotary.rotate(layer.anchors[slots], turns)
            layer.keys[:, : self._anchor_rows].index_copy_(0, slots, keys)

    def live_views(self, slot: int, chunk: int) -> dict[str, Tensor]:
        """The rows that chunk number `chunk`, not the first, inherits from those before it."""
        settings, end = self._settings, CHUNK_LATENTS * chunk
        oldest = max(settings.sinks, end + CHUNK_LATENTS - (settings.window - settings.sinks))
        recent = self._ring_index(torch.arange(min(oldest, end), end)).sort().values.tolist()
        anchored = _rows(settings, min(settings.sinks, end))
        views = {}
        for number, layer in enumerate(self.layers):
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
