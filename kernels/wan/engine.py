"""A chunk's work on the device: sample, decode, refresh.

`step`, `recall` and `commit` take each session's slot, first frame and action as tensors, and
keep nothing on the host. So one CUDA Graph for each batch size and form serves sessions of any age,
whatever the lengths of their earlier chunks. Only `step` depends on the number of steps.
"""

import copy
import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from tempoact.kernels.device.arena import Arena, Field, Layout
from tempoact.kernels.wan import taehv
from tempoact.kernels.wan.attention import Spans
from tempoact.kernels.wan.cache import Cache, cache_layout
from tempoact.kernels.wan.dims import CHUNK_LATENTS, Dims, Settings
from tempoact.kernels.wan.dit import Context, Dit, from_patches, to_patches
from tempoact.kernels.wan.options import Options
from tempoact.kernels.wan.paths import Paths
from tempoact.kernels.wan.sampler import LEVELS, SIGMAS
from tempoact.kernels.wan.text import text_attention
from tempoact.kernels.wan.weights import Weights


class Opening(NamedTuple):
    """What a first chunk starts from, in float32. In a batch, each has a leading axis."""

    first_latent: Tensor  # [C, H, W]
    references: Tensor  # [K, C, H, W], where K may be 0
    reference_mask: Tensor  # [K]


def decoder_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Eight bits of colour need more than bfloat16's eight bits of precision."""
    return torch.float16 if device.type == "cuda" and dtype != torch.float32 else torch.float32


def slot_layout(dims: Dims, settings: Settings, paths: Paths, device: torch.device) -> Layout:
    shapes = taehv.decoder_memory_shapes(dims, settings.latent_size)
    memory = Field((sum(map(math.prod, shapes)),), decoder_dtype(paths.dtype, device))
    text_keys, text_values = text_attention(dims, paths).fields(dims, paths, device)
    return {
        **cache_layout(dims, settings, paths.dtype, device, paths.attention.margin),
        **{f"text_keys.{i}": text_keys for i in range(dims.num_layers)},
        **{f"text_values.{i}": text_values for i in range(dims.num_layers)},
        "decoder_memory": memory,
        # What `step` or `recall` leaves for `commit`.
        "next_decoder_memory": memory,
        "latents": Field(
            (CHUNK_LATENTS, dims.latent_channels, *settings.latent_size), torch.float32
        ),
    }


class Engine:
    def __init__(
        self, dit: Dit, decoder: Weights, arena: Arena, options: Options, paths: Paths
    ) -> None:
        dims, settings = options.dims, options.settings
        self.dit = dit
        self.decoder = decoder
        self.arena = arena
        self.cache = Cache(arena, dims, settings, paths.rowwise)
        self._settings, self._family = settings, options.family
        self._latents = arena["latents"]
        self._full_slot: int | None = None
        layers = range(dims.num_layers)
        self._text = [(arena[f"text_keys.{i}"], arena[f"text_values.{i}"]) for i in layers]
        self._select = text_attention(dims, paths).select
        self._text_len, self._text_capacity = dims.text_len, dims.text_len + paths.attention.margin
        self._memory_shapes = taehv.decoder_memory_shapes(dims, settings.latent_size)

    def for_full_slot(self, slot: int) -> "Engine":
        """This engine, for batches of that slot alone once its window is full."""
        engine = copy.copy(self)
        engine._full_slot = slot
        return engine

    def for_length(self, length: int) -> "Engine":
        """This engine, for chunks of fewer latent frames."""
        engine = copy.copy(self)
        engine._latents = self._latents[:, :length]
        return engine

    def prefill(self, slots: Tensor, actions: Tensor, *opening: Tensor) -> None:
        """Put the references and the given frame in the cache, before a first chunk."""
        context = self._context(slots, torch.zeros_like(slots), actions, 1, opening)
        self.dit.refresh(to_patches(Opening(*opening).first_latent[:, None]), context)

    def step(
        self, slots: Tensor, starts: Tensor, actions: Tensor, noise: Tensor, *opening: Tensor
    ) -> Tensor:
        """Frames, uint8 [batch, 4n, height, width, 3], from noise [batch, steps, n, C, H, W].

        First chunks also take an `Opening`.
        """
        latents = self.denoise(slots, starts, actions, noise, *self._not_prefilled(opening))
        frames = self.decode(slots, self._with_prefilled(latents, opening))
        return frames[:, taehv.LEAD_IN_FRAMES :] if opening else frames

    def recall(
        self, slots: Tensor, starts: Tensor, actions: Tensor, latents: Tensor, *opening: Tensor
    ) -> None:
        """Leave for `commit` what the `step` did that made these latents."""
        self._latents.index_copy_(0, slots, latents)
        memory = self._read_memory(slots)
        latents = self._with_prefilled(latents, opening).to(memory[0].dtype)
        self._leave_memory(slots, taehv.remember(self.decoder, latents, memory))

    def commit(self, slots: Tensor, starts: Tensor, actions: Tensor, *opening: Tensor) -> None:
        self.refresh(slots, starts, actions, *self._not_prefilled(opening))
        memory = self.arena["next_decoder_memory"].index_select(0, slots)
        self.arena["decoder_memory"].index_copy_(0, slots, memory)

    def denoise(
        self, slots: Tensor, starts: Tensor, actions: Tensor, noise: Tensor, *opening: Tensor
    ) -> Tensor:
        context = self._context(slots, starts, actions, noise.shape[2], opening)
        given = to_patches(Opening(*opening).first_latent[:, None]) if opening else None

        def pin(x: Tensor) -> Tensor:
            return x if given is None else torch.cat([given, x[:, given.shape[1] :]], 1)

        draws = to_patches(noise).unbind(1)
        clean = draws[0]  # any value will do: the first level is pure noise
        for level, draw in zip(LEVELS[len(draws)], draws, strict=True):
            sigma = SIGMAS[level]
            x = pin(clean.lerp(draw, sigma))
            clean = x.sub(self.dit.flow(x, level, context), alpha=sigma)
        latents = from_patches(pin(clean), self._settings.grid)
        self._latents.index_copy_(0, slots, latents)
        return latents

    def decode(self, slots: Tensor, latents: Tensor) -> Tensor:
        memory = self._read_memory(slots)
        frames, memory = taehv.decode_to_bytes(self.decoder, latents.to(memory[0].dtype), memory)
        self._leave_memory(slots, memory)
        return frames

    def refresh(self, slots: Tensor, starts: Tensor, actions: Tensor, *opening: Tensor) -> None:
        latents = self._latents.index_select(0, slots)
        context = self._context(slots, starts, actions, latents.shape[1], opening)
        self.dit.refresh(to_patches(latents), context)

    def write_prompt(self, slot: int, embedding: Tensor) -> None:
        self.dit.write_text(embedding, [(keys[slot], values[slot]) for keys, values in self._text])

    def live_views(self, slot: int, end: int, length: int) -> dict[str, Tensor]:
        """All but the prompt that a chunk of `length` frames or more needs from those before it."""
        memory = self.arena["decoder_memory"][slot]
        return {**self.cache.live_views(slot, end, length), "decoder_memory": memory}

    def _not_prefilled(self, opening: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """What of an opening joins the first chunk's passes."""
        return () if self._family.prefills else opening

    def _with_prefilled(self, latents: Tensor, opening: tuple[Tensor, ...]) -> Tensor:
        """What the decoder takes: a prefilled frame precedes the first chunk."""
        if opening and self._family.prefills:
            return torch.cat([Opening(*opening).first_latent[:, None], latents], 1)
        return latents

    def _read_memory(self, slots: Tensor) -> list[Tensor]:
        packed, shapes = self.arena["decoder_memory"].index_select(0, slots), self._memory_shapes
        parts = packed.split_with_sizes([math.prod(shape) for shape in shapes], 1)
        return [torch.unflatten(x, 1, shape) for x, shape in zip(parts, shapes, strict=True)]

    def _leave_memory(self, slots: Tensor, memory: list[Tensor]) -> None:
        packed = torch.cat([x.flatten(1) for x in memory], 1)
        self.arena["next_decoder_memory"].index_copy_(0, slots, packed)

    def _context(
        self,
        slots: Tensor,
        starts: Tensor,
        actions: Tensor,
        count: int,
        opening: tuple[Tensor, ...],
    ) -> Context:
        steer = self.dit.steering(actions, count)
        references = steer.added[:, :0] if opening else None
        if opening and self._settings.references:
            _, latents, mask = opening
            tokens = self.dit.embed_patches(to_patches(latents[:, :, None]))
            references = tokens.mul_(mask[..., None, None]).flatten(1, 2)
            steer = steer._replace(added=F.pad(steer.added, (0, 0, references.shape[1], 0)))
        placement = self.cache.place(slots, starts, count, bool(opening), self._full_slot)
        text = [(self._select(k, slots), self._select(v, slots)) for k, v in self._text]
        text_spans = self._text_spans(slots, placement.spans.tokens)
        return Context(self.cache, placement, text, text_spans, steer, references)

    def _text_spans(self, slots: Tensor, tokens: int) -> Spans:
        lengths = torch.full_like(slots, self._text_len)
        spans = Spans.of(slots, lengths, tokens, self._text_capacity)
        return spans.of_full_slot(self._full_slot, self._text_len)
