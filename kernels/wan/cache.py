"""The self-attention cache: where each token's key lives, and at which position.

A slot's rows are [references | sinks | ring of recent frames], and fill from the front. A chunk
writes over the frames that have just left its window, so repeating a pass does no harm.
A shorter chunk would still have seen some of them, so a retry must not be shorter.

Attention depends only on differences of position, so a key is rotated once, by its frame's number
in the stream. References and sinks, together the anchors, are the exception: they keep their
distance from the window, so they move forward with it. Each move starts from a copy of their
original keys, which keeps rounding errors from piling up.
"""

from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from tempoact.kernels.device.arena import Arena, Layout
from tempoact.kernels.wan import rotary
from tempoact.kernels.wan.attention import Spans, slot_field
from tempoact.kernels.wan.dims import CHUNK_LATENTS, Dims, Settings
from tempoact.kernels.wan.rowwise import Rowwise


class Placement(NamedTuple):
    """What every layer of every pass needs to know about a batch of chunks."""

    rows: Tensor  # [batch·tokens]: where the chunk's keys go, in a layer's flattened slots
    turns: Tensor  # [batch·tokens, d]: the same for queries, keys and all heads
    spans: Spans


class LayerCache(NamedTuple):
    """One layer's part of the arena. Each is [slots·rows, heads, d]."""

    keys: Tensor
    values: Tensor
    anchors: Tensor

    @classmethod
    def of(cls, arena: Arena, layer: int) -> "LayerCache":
        return cls(*(arena[f"{name}.{layer}"].flatten(0, 1) for name in cls._fields))


def cache_layout(
    dims: Dims, settings: Settings, dtype: torch.dtype, device: torch.device, margin: int
) -> Layout:
    capacity = settings.rows(settings.window) + margin
    rows = (capacity, capacity, settings.rows(settings.sinks))
    return {
        f"{name}.{layer}": slot_field(count, (dims.num_heads, dims.head_dim), dtype, device)
        for layer in range(dims.num_layers)
        for name, count in zip(LayerCache._fields, rows, strict=True)
    }


class Cache:
    def __init__(self, arena: Arena, dims: Dims, settings: Settings, rowwise: Rowwise) -> None:
        self.layers = [LayerCache.of(arena, layer) for layer in range(dims.num_layers)]
        self._settings, self._rowwise = settings, rowwise
        self._capacity = arena["keys.0"].shape[1]
        self._anchor_count = settings.rows(settings.sinks)
        self._device = device = arena["keys.0"].device
        times = torch.tensor(settings.reference_times, dtype=torch.int64, device=device)
        self._reference_angles = rotary.angles(times, settings.reference_grid, dims.head_dim)
        # Angles are linear in time: those of frame 0, plus a step for each frame since.
        self._frame_offsets = torch.arange(CHUNK_LATENTS, device=device)
        self._grid_angles = rotary.angles(self._frame_offsets[:1], settings.grid, dims.head_dim)
        self._angle_step = rotary.angles(self._frame_offsets[1:2], (1, 1), dims.head_dim)[0]
        self._frame_rows = torch.arange(settings.rows(0), settings.rows(1), device=device)

    def place(
        self, slots: Tensor, starts: Tensor, count: int, first: bool, full_slot: int | None
    ) -> Placement:
        """For `count` frames from number `starts` on. The references precede the `first` ones."""
        settings = self._settings
        frames = (starts[:, None] + self._frame_offsets[:count])[..., None]
        ring = self._ring_index(frames)
        rows = self._frame_rows.add(ring, alpha=settings.frame_tokens).flatten(1)
        angles = self._grid_angles.addcmul(frames[..., None], self._angle_step).flatten(1, 2)
        if first:
            reference_rows = torch.arange(settings.reference_tokens, device=slots.device)
            rows = torch.cat([reference_rows.expand(len(slots), -1), rows], 1)
            angles = torch.cat([self._reference_angles.expand(len(slots), -1, -1), angles], 1)
        visible = (starts + count).clamp_(max=settings.window)
        lengths = settings.reference_tokens + visible * settings.frame_tokens
        spans = Spans.of(slots, lengths, rows.shape[1], self._capacity)
        spans = spans.of_full_slot(full_slot, settings.rows(settings.window))
        rows = rows.add(slots[:, None], alpha=self._capacity).flatten()
        return Placement(rows, rotary.turns(angles.flatten(0, 1)), spans)

    def keep_anchors(self, slot: int, start: int, end: int) -> None:
        """Copy the anchors among the frames just refreshed, and the references with frame 0."""
        settings = self._settings
        first, last = settings.rows(start) if start else 0, settings.rows(min(end, settings.sinks))
        if first < last:
            source, target = self._rows(slot, first, last), self._anchor_rows(slot, first, last)
            for layer in self.layers:
                layer.anchors[target] = layer.keys[source]

    def move_anchors(self, slot: Tensor, base: Tensor) -> None:
        """Put a slot's anchors where a chunk sees them whose frame `base` is at position 0."""
        offsets = torch.arange(self._anchor_count, device=self._device)
        sources, rows = (offsets.add(slot, alpha=n) for n in (self._anchor_count, self._capacity))
        turns = rotary.turns(base * self._angle_step)
        for layer in self.layers:
            self._rowwise.move(layer.anchors, sources, turns, rows, layer.keys)

    def live_views(self, slot: int, end: int, length: int) -> dict[str, Tensor]:
        """The rows that a chunk of `length` frames inherits from the `end` frames before it."""
        settings, recent = self._settings, sorted(self._inherited(end, length))
        anchored = settings.rows(min(settings.sinks, end))
        views = {}
        for number, layer in enumerate(self.layers):
            if anchored:
                views[f"anchor_keys.{number}"] = layer.anchors[self._anchor_rows(slot, 0, anchored)]
                views[f"anchor_values.{number}"] = layer.values[self._rows(slot, 0, anchored)]
            for part, run in enumerate(_runs(recent)):
                rows = self._rows(slot, *map(settings.rows, run))
                views[f"keys.{number}.{part}"] = layer.keys[rows]
                views[f"values.{number}.{part}"] = layer.values[rows]
        return views

    def fill_unsaved(self, slot: int, end: int, length: int) -> None:
        """A copy of the oldest frame in `live_views` stands in for those that a shorter chunk sees.

        Attention cannot skip a row, and rows of zeros would draw weight from all the others.
        """
        saved, rows = self._inherited(end, length), self._settings.rows
        for place in set(self._inherited(end, 1)).difference(saved) if saved else ():
            source, target = (self._rows(slot, rows(x), rows(x + 1)) for x in (saved[0], place))
            for keys, values, _ in self.layers:
                keys[target], values[target] = keys[source], values[source]

    def _inherited(self, end: int, length: int) -> list[int]:
        """Where in the ring the earlier frames are that a chunk sees, oldest first."""
        window, sinks = self._settings.window, self._settings.sinks
        oldest = max(sinks, end + length - (window - sinks))
        return self._ring_index(torch.arange(min(oldest, end), end)).tolist()

    def _rows(self, slot: int, start: int, stop: int) -> slice:
        return slice(slot * self._capacity + start, slot * self._capacity + stop)

    def _anchor_rows(self, slot: int, start: int, stop: int) -> slice:
        return slice(slot * self._anchor_count + start, slot * self._anchor_count + stop)

    def _ring_index(self, frames: Tensor) -> Tensor:
        window, sinks = self._settings.window, self._settings.sinks
        return torch.minimum(frames, sinks + (frames - sinks) % (window - sinks))


def _runs(numbers: list[int]) -> list[tuple[int, int]]:
    """The start and stop of each run of consecutive numbers."""
    groups = groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    runs = ([number for _, number in group] for _, group in groups)
    return [(run[0], run[-1] + 1) for run in runs]
