"""The DiT and sampler in plain eager PyTorch: the tests' oracle and the speed baseline.

It keeps a KV cache and the text keys and works out an action once a chunk, but has no other
trick. It is differentiable and changes nothing in place, so it also serves for training. The
streams of a batch are all the same age.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from tempoact.kernels.wan import rotary
from tempoact.kernels.wan.dims import Dims, Settings
from tempoact.kernels.wan.sampler import LEVELS, SIGMAS, TIMESTEPS_PER_SIGMA
from tempoact.kernels.wan.weights import Weights

KeysValues = tuple[Tensor, Tensor]  # each [B, tokens, dim]; keys are not yet rotated


@dataclass(frozen=True)
class Stream:
    """What a batch of streams knows between two chunks."""

    first_latent: Tensor  # [B, C, H, W]
    references: Tensor  # tokens [B, n, dim] that run only with frame 0; n may be 0
    text: list[KeysValues]  # for each layer
    cache: list[KeysValues]  # for each layer: the references, then `frames`
    frames: tuple[int, ...] = ()  # the latent frames in the cache
    end: int = 0  # the number of latent frames made
    chunk: int = 0
    base: int = 0  # the frame at position 0, when positions are counted


class PlainWorld(ABC):
    """Each family has a subclass, which takes nothing from its serving code's `Family`."""

    prefills = False
    refresh_sigma = 0.0

    def __init__(self, weights: Weights, dims: Dims, settings: Settings, fp8: bool = False) -> None:
        """`fp8` rounds both operands of the blocks' linear maps to e4m3, with a scale for a row."""
        self.weights = weights
        self.dims = dims
        self.settings = settings
        self._fp8 = fp8

    @abstractmethod
    def action(self, keys: Tensor) -> Tensor:
        """What every pass of a chunk needs to know of its key states [B, 8]."""

    def start(
        self,
        prompt: Tensor,
        first_latent: Tensor,
        references: Tensor | None = None,
        reference_mask: Tensor | None = None,
    ) -> Stream:
        """Take prompt embeddings [B, T, E], and references [B, K, C, H, W] with a mask [B, K]."""
        nothing = first_latent.new_zeros(len(first_latent), 0, self.dims.dim)
        tokens = nothing
        if references is not None and reference_mask is not None:
            tokens = (self._patches(references) * reference_mask[..., None, None]).flatten(1, 2)
        cache = [(nothing, nothing)] * self.dims.num_layers
        return Stream(first_latent, tokens, self.text_keys(prompt), cache)

    def chunk(self, stream: Stream, keys: Tensor, noise: Tensor) -> tuple[Tensor, Stream]:
        """Make latents [B, n, C, H, W] from key states [B, 8] and noise [B, steps, n, C, H, W]."""
        action = self.action(keys)
        if self.prefills and not stream.end:
            stream = replace(self.refresh(stream, stream.first_latent[:, None], action), chunk=0)
        stream = self._make_room(stream, noise.shape[2])
        latents = self.denoise(stream, action, noise)
        return latents, self.refresh(stream, latents, action)

    def denoise(self, stream: Stream, action: Tensor, noise: Tensor) -> Tensor:
        clean = torch.zeros_like(noise[:, 0])
        for step, level in enumerate(LEVELS[noise.shape[1]]):
            sigma = SIGMAS[level]
            x = (1 - sigma) * clean + sigma * noise[:, step]
            clean = self.predict(stream, x, sigma, action)
        return clean

    def predict(self, stream: Stream, x: Tensor, sigma: float, action: Tensor) -> Tensor:
        """Estimate the clean latents behind `x`, whose noise level is `sigma`."""
        flow, _ = self.forward(stream, x, (0.0, sigma), action)
        return self._pin_first(stream, x - sigma * flow)

    def refresh(self, stream: Stream, latents: Tensor, action: Tensor) -> Stream:
        """Append clean latents to the cache."""
        stream, end = self._make_room(stream, latents.shape[1]), stream.end + latents.shape[1]
        _, cache = self.forward(stream, latents, (self.refresh_sigma,) * 2, action)
        return replace(
            stream,
            references=stream.references[:, :0],
            cache=cache,
            frames=(*stream.frames, *range(stream.end, end)),
            end=end,
            chunk=stream.chunk + 1,
        )

    def forward(
        self, stream: Stream, x: Tensor, sigmas: tuple[float, float], action: Tensor
    ) -> tuple[Tensor, list[KeysValues]]:
        """One pass: the flow at `x`, and every key and value that self attention saw.

        `sigmas` are the levels of the references and the given first frame, and of the rest.
        """
        stream = self._make_room(stream, x.shape[1])
        video = self._steer_tokens(self._patches(self._pin_first(stream, x)), action).flatten(1, 2)
        tokens = torch.cat([stream.references, video], 1)
        given = stream.references.shape[1] + self.settings.frame_tokens * (stream.end == 0)
        is_noisy = (torch.arange(tokens.shape[1], device=x.device) >= given).long()
        time, modulation = (rows[is_noisy] for rows in self.time([*sigmas]))
        turns = self._turns(stream, x.shape[1])
        cache = []
        for layer in range(self.dims.num_layers):
            tokens, seen = self._block(stream, layer, tokens, modulation, turns, action)
            cache.append(seen)
        shift, scale = (self.weights["head.modulation"] + time[:, None]).unbind(1)
        patches = self._linear("head.head", self._norm(tokens) * (1 + scale) + shift)
        patches = patches[:, -video.shape[1] :]
        patches = patches.reshape(*x.shape[:2], *self.settings.grid, 2, 2, -1)
        return patches.permute(0, 1, 6, 2, 4, 3, 5).reshape(x.shape), cache

    def time(self, sigmas: list[float]) -> tuple[Tensor, Tensor]:
        """For each noise level, its embedding [dim] and its modulation [6, dim]."""
        timesteps = TIMESTEPS_PER_SIGMA * torch.tensor(sigmas, dtype=torch.float64)
        angles = timesteps[:, None] * rotary.frequencies(self.dims.freq_dim, timesteps.device)
        waves = torch.cat([angles.cos(), angles.sin()], 1).to(self.weights["time_embedding.0.bias"])
        time = self._linear("time_embedding.2", F.silu(self._linear("time_embedding.0", waves)))
        return time, self._linear("time_projection.1", F.silu(time)).view(len(sigmas), 6, -1)

    def text_keys(self, prompt: Tensor) -> list[KeysValues]:
        context = self._mlp("text_embedding", prompt)
        layers = range(self.dims.num_layers)
        return [self._keys_values(f"blocks.{layer}.cross_attn", context) for layer in layers]

    def _block(
        self,
        stream: Stream,
        layer: int,
        x: Tensor,
        modulation: Tensor,
        turns: Tensor,
        action: Tensor,
    ) -> tuple[Tensor, KeysValues]:
        name = f"blocks.{layer}"
        m = (self.weights[f"{name}.modulation"] + modulation).unbind(1)

        y = self._norm(x) * (1 + m[1]) + m[0]
        new = self._keys_values(f"{name}.self_attn", y)
        keys, values = (torch.cat(pair, 1) for pair in zip(stream.cache[layer], new, strict=True))
        queries = self._rotate(self._queries(f"{name}.self_attn", y), turns[-x.shape[1] :])
        update = self._attend(f"{name}.self_attn", queries, self._rotate(keys, turns), values)
        x = x + m[2] * self._steer_update(stream, layer, y, update, action)

        x = x + self._read_text(stream, layer, x)

        y = self._norm(x) * (1 + m[4]) + m[3]
        return x + m[5] * self._mlp(f"{name}.ffn", y), (keys, values)

    def _steer_tokens(self, tokens: Tensor, action: Tensor) -> Tensor:
        """The tokens [B, F, rows·columns, dim] that enter the first block."""
        return tokens

    def _steer_update(
        self, stream: Stream, layer: int, y: Tensor, update: Tensor, action: Tensor
    ) -> Tensor:
        """What becomes of the `update` that self attention made from `y`."""
        return update

    def _read_text(self, stream: Stream, layer: int, x: Tensor) -> Tensor:
        gain, bias = self._parameters(f"blocks.{layer}.norm3")
        name = f"blocks.{layer}.cross_attn"
        queries = self._queries(name, self._norm(x) * gain + bias)
        return self._attend(name, queries, *stream.text[layer])

    def _make_room(self, stream: Stream, count: int) -> Stream:
        """Evict what a chunk of `count` frames does not see. Doing so again changes nothing."""
        settings, end = self.settings, stream.end + count
        window, sinks = settings.window, settings.sinks
        evicted = sum(sinks <= frame < end - (window - sinks) for frame in stream.frames)
        if not evicted:
            return stream
        start, stop = settings.rows(sinks), settings.rows(sinks + evicted)

        def evict(tokens: Tensor) -> Tensor:
            return torch.cat([tokens[:, :start], tokens[:, stop:]], 1)

        return replace(
            stream,
            cache=[(evict(keys), evict(values)) for keys, values in stream.cache],
            frames=stream.frames[:sinks] + stream.frames[sinks + evicted :],
            base=end - window if end - stream.base > settings.rebase_limit else stream.base,
        )

    def _turns(self, stream: Stream, count: int) -> Tensor:
        """A unit complex number for each channel pair of each visible token."""
        settings, head_dim = self.settings, self.dims.head_dim
        device = stream.first_latent.device
        own = range(stream.end, stream.end + count)
        frames = torch.tensor([*stream.frames, *own], device=device)
        counted = settings.positions == "counter"
        times = frames - stream.base if counted else torch.arange(len(frames), device=device)
        reference_times = torch.tensor(settings.reference_times, dtype=torch.int64, device=device)
        angles = torch.cat(
            [
                rotary.angles(reference_times, settings.reference_grid, head_dim),
                rotary.angles(times, settings.grid, head_dim),
            ]
        )
        return torch.complex(angles.cos().float(), angles.sin().float())

    def _rotate(self, x: Tensor, turns: Tensor) -> Tensor:
        pairs = torch.view_as_complex(torch.unflatten(x.float(), -1, (self.dims.num_heads, -1, 2)))
        return torch.view_as_real(pairs * turns[:, None]).flatten(2).to(x.dtype)

    def _attend(self, name: str, *queries_keys_values: Tensor) -> Tensor:
        return self._linear(f"{name}.o", self._mix(*queries_keys_values))

    def _mix(self, *queries_keys_values: Tensor) -> Tensor:
        heads = (self.dims.num_heads, -1)
        q, k, v = (torch.unflatten(x, -1, heads).transpose(1, 2) for x in queries_keys_values)
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)

    def _queries(self, name: str, x: Tensor) -> Tensor:
        return self._rms(f"{name}.norm_q", self._linear(f"{name}.q", x))

    def _keys_values(self, name: str, x: Tensor) -> KeysValues:
        keys = self._rms(f"{name}.norm_k", self._linear(f"{name}.k", x))
        return keys, self._linear(f"{name}.v", x)

    def _pin_first(self, stream: Stream, x: Tensor) -> Tensor:
        return x if stream.end else torch.cat([stream.first_latent[:, None], x[:, 1:]], 1)

    def _patches(self, latents: Tensor) -> Tensor:
        """[B, F, C, H, W] to tokens [B, F, H/2·W/2, dim]."""
        weight, bias = self._parameters("patch_embedding")
        tokens = F.conv2d(latents.flatten(0, 1), weight.squeeze(2), bias, stride=2)
        return torch.unflatten(tokens.flatten(2).mT, 0, latents.shape[:2])

    def _mlp(self, name: str, x: Tensor) -> Tensor:
        return self._linear(f"{name}.2", F.gelu(self._linear(f"{name}.0", x), approximate="tanh"))

    def _norm(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, (self.dims.dim,), eps=self.dims.eps)

    def _rms(self, name: str, x: Tensor) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], self.weights[f"{name}.weight"], self.dims.eps)

    def _linear(self, name: str, x: Tensor) -> Tensor:
        weight, bias = self._parameters(name)
        if self._fp8 and name.startswith("blocks."):
            return F.linear(_round_to_e4m3(x), _round_to_e4m3(weight), bias.float()).to(x.dtype)
        return F.linear(x, weight, bias)

    def _parameters(self, name: str) -> tuple[Tensor, Tensor]:
        return self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]


def _round_to_e4m3(x: Tensor) -> Tensor:
    largest = torch.finfo(torch.float8_e4m3fn).max
    scales = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-12) / largest
    return (x / scales).clamp(-largest, largest).to(torch.float8_e4m3fn).float() * scales
