"""A chunk's work on the device: sample, decode, refresh.

`step` and `commit` take the slot, chunk number and key state of each session as tensors, and
keep nothing on the host. So one CUDA Graph for each batch size serves sessions of any age.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tempoact.kernels.abot import taehv
from tempoact.kernels.abot.cache import Cache, cache_layout
from tempoact.kernels.abot.dims import CHUNK_LATENTS, SIGMAS, Dims, Settings
from tempoact.kernels.abot.dit import Context, Dit, from_patches, to_patches
from tempoact.kernels.abot.text import text_attention
from tempoact.kernels.abot.weights import Weights
from tempoact.kernels.arena import Arena, Field, Layout


class Opening(NamedTuple):
    """What a first chunk starts from, in float32. In a batch, each has a leading axis."""

    first_latent: Tensor  # [C, H, W]
    references: Tensor  # [K, C, H, W], where K may be 0
    reference_mask: Tensor  # [K]


def decoder_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Eight bits of colour need more than bfloat16's eight bits of precision."""
    return torch.float16 if device.type == "cuda" and dtype != torch.float32 else torch.float32


def slot_layout(dims: Dims, settings: Settings, dtype: torch.dtype, device: torch.device) -> Layout:
    shapes = taehv.decoder_memory_shapes(dims, settings.latent_size)
    memory = Field((sum(map(math.prod, shapes)),), decoder_dtype(dtype, device))
    layers, text = range(dims.num_layers), (dims.num_heads, dims.text_len)
    value_width = text_attention(dims).value_width(dims)
    return {
        **cache_layout(dims, settings, dtype, device),
        **{f"text_keys.{i}": Field((*text, dims.head_dim), dtype) for i in layers},
        **{f"text_values.{i}": Field((*text, value_width), dtype) for i in layers},
        "decoder_memory": memory,
        # What `step` leaves for `commit`.
        "next_decoder_memory": memory,
        "latents": Field(
            (CHUNK_LATENTS, dims.latent_channels, *settings.latent_size), torch.float32
        ),
    }


class Engine:
    def __init__(
        self, dit: Dit, decoder: Weights, arena: Arena, dims: Dims, settings: Settings
    ) -> None:
        self.dit = dit
        self.decoder = decoder
        self.arena = arena
        self.cache = Cache(arena, dims, settings)
        self._settings = settings
        layers = range(dims.num_layers)
        self._text = [(arena[f"text_keys.{i}"], arena[f"text_values.{i}"]) for i in layers]
        self._memory_shapes = taehv.decoder_memory_shapes(dims, settings.latent_size)

    def step(
        self, slots: Tensor, chunks: Tensor, actions: Tensor, noise: Tensor, *opening: Tensor
    ) -> Tensor:
        """Frames, uint8 [batch, n, height, width, 3]. First chunks also take an `Opening`."""
        frames = self.decode(slots, self.denoise(slots, chunks, actions, noise, *opening))
        return frames[:, taehv.LEAD_IN_FRAMES :] if opening else frames

    def commit(self, slots: Tensor, chunks: Tensor, actions: Tensor, *opening: Tensor) -> None:
        self.refresh(slots, chunks, actions, *opening)
        memory = self.arena["next_decoder_memory"].index_select(0, slots)
        self.arena["decoder_memory"].index_copy_(0, slots, memory)

    def denoise(
        self, slots: Tensor, chunks: Tensor, actions: Tensor, noise: Tensor, *opening: Tensor
    ) -> Tensor:
        context = self._context(slots, chunks, actions, opening)
        given = to_patches(Opening(*opening).first_latent[:, None]) if opening else None

        def pin(x: Tensor) -> Tensor:
            return x if given is None else torch.cat([given, x[:, given.shape[1] :]], 1)

        draws = to_patches(noise).unbind(1)
        clean = draws[0]  # any value will do: the first level is pure noise
        for level, (sigma, draw) in enumerate(zip(SIGMAS, draws, strict=True)):
            x = pin(clean.lerp(draw, sigma))
            clean = x.sub(self.dit.flow(x, level, context), alpha=sigma)
        latents = from_patches(pin(clean), self._settings.grid)
        self.arena["latents"].index_copy_(0, slots, latents)
        return latents

    def decode(self, slots: Tensor, latents: Tensor) -> Tensor:
        packed = self.arena["decoder_memory"].index_select(0, slots)
        parts = packed.split_with_sizes([math.prod(shape) for shape in self._memory_shapes], 1)
        memory = [
            torch.unflatten(x, 1, shape)
            for x, shape in zip(parts, self._memory_shapes, strict=True)
        ]
        frames, memory = taehv.decode(self.decoder, latents.to(packed.dtype), memory)
        packed = torch.cat([x.flatten(1) for x in memory], 1)
        self.arena["next_decoder_memory"].index_copy_(0, slots, packed)
        return frames.movedim(2, -1).clamp_(0, 1).mul_(255).to(torch.uint8).contiguous()

    def refresh(self, slots: Tensor, chunks: Tensor, actions: Tensor, *opening: Tensor) -> None:
        patches = to_patches(self.arena["latents"].index_select(0, slots))
        self.dit.refresh(patches, self._context(slots, chunks, actions, opening))
        self.cache.advance_anchors(slots, chunks)

    def write_prompt(self, slot: int, embedding: Tensor) -> None:
        for (keys, values), prepared in zip(self._text, self.dit.text_keys(embedding), strict=True):
            keys[slot], values[slot] = prepared

    def live_views(self, slot: int, chunk: int) -> dict[str, Tensor]:
        """All that chunk number `chunk`, not the first, needs from its slot, but for the prompt."""
        memory = self.arena["decoder_memory"][slot]
        return {**self.cache.live_views(slot, chunk), "decoder_memory": memory}

    def _context(
        self, slots: Tensor, chunks: Tensor, actions: Tensor, opening: tuple[Tensor, ...]
    ) -> Context:
        embedded = self.dit.embed_actions(actions)
        references = embedded[:, :0] if opening else None
        if opening and self._settings.references:
            _, latents, mask = opening
            tokens = self.dit.embed_patches(to_patches(latents[:, :, None]))
            references = tokens.mul_(mask[..., None, None]).flatten(1, 2)
        placement = self.cache.place(slots, chunks, first=bool(opening))
        text = [(k.index_select(0, slots), v.index_select(0, slots)) for k, v in self._text]
        return Context(self.cache, placement, text, embedded, references)
