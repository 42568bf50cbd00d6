"""ABot-World's DiT and sampler in plain eager PyTorch: the tests' oracle and the speed baseline.

It keeps a KV cache and the text keys and runs the action adapter once a chunk, but has no other
trick. It is differentiable and changes nothing in place, so it also serves for training. The
streams of a batch are all the same age.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from tempoact.kernels.abot import rotary
from tempoact.kernels.abot.dims import LEVELS, SIGMAS, TIMESTEPS_PER_SIGMA, Dims, Settings
from tempoact.kernels.abot.weights import CHANNELS_PER_KEY, Weights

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


class PlainWorld:
    def __init__(self, weights: Weights, dims: Dims, settings: Settings) -> None:
        self.weights = weights
        self.dims = dims
        self.settings = settings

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
        if self.settings.prefills and not stream.end:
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
        flow, _ = self.forward(stream, x, sigma, action)
        return self._pin_first(stream, x - sigma * flow)

    def refresh(self, stream: Stream, latents: Tensor, action: Tensor) -> Stream:
        """Append clean latents to the cache."""
        stream, end = self._make_room(stream, latents.shape[1]), stream.end + latents.shape[1]
        _, cache = self.forward(stream, latents, 0.0, action)
        return replace(
            stream,
            references=stream.references[:, :0],
            cache=cache,
            frames=(*stream.frames, *range(stream.end, end)),
            end=end,
            chunk=stream.chunk + 1,
        )

    def forward(
        self, stream: Stream, x: Tensor, sigma: float, action: Tensor
    ) -> tuple[Tensor, list[KeysValues]]:
        """One pass: the flow at `x`, and every key and value that self attention saw."""
        stream = self._make_room(stream, x.shape[1])
        video = (self._patches(self._pin_first(stream, x)) + action[:, None]).flatten(1, 2)
        tokens = torch.cat([stream.references, video], 1)
        # The references and the given first frame are clean, whatever the level of the rest.
        given = stream.references.shape[1] + self.settings.frame_tokens * (stream.end == 0)
        is_noisy = (torch.arange(tokens.shape[1], device=x.device) >= given).long()
        time, modulation = (rows[is_noisy] for rows in self.time([0.0, sigma]))
        turns = self._turns(stream, x.shape[1])
        cache = []
        for layer in range(self.dims.num_layers):
            tokens, seen = self._block(stream, layer, tokens, modulation, turns)
            cache.append(seen)
        shift, scale = (self.weights["head.modulation"] + time[:, None]).unbind(1)
        patches = self._linear("head.head", self._norm(tokens) * (1 + scale) + shift)
        patches = patches[:, -video.shape[1] :]
        patches = patches.reshape(*x.shape[:2], *self.settings.grid, 2, 2, -1)
        return patches.permute(0, 1, 6, 2, 4, 3, 5).reshape(x.shape), cache

    def action(self, keys: Tensor) -> Tensor:
        """What key states [B, 8] add to the tokens of every frame: [B, rows·columns, dim]."""
        channels = keys.repeat_interleave(CHANNELS_PER_KEY * self.dims.adapter_factor**2, 1)
        image = channels[..., None, None].expand(-1, -1, *self.settings.latent_size)
        y = self._conv("act_control_adapter.conv", image, stride=2)
        hidden = self._conv("act_control_adapter.residual_blocks.0.conv1", y, padding=1).relu()
        y = y + self._conv("act_control_adapter.residual_blocks.0.conv2", hidden, padding=1)
        return y.flatten(2).mT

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
        self, stream: Stream, layer: int, x: Tensor, modulation: Tensor, turns: Tensor
    ) -> tuple[Tensor, KeysValues]:
        name = f"blocks.{layer}"
        m = (self.weights[f"{name}.modulation"] + modulation).unbind(1)

        y = self._norm(x) * (1 + m[1]) + m[0]
        new = self._keys_values(f"{name}.self_attn", y)
        keys, values = (torch.cat(pair, 1) for pair in zip(stream.cache[layer], new, strict=True))
        queries = self._rotate(self._queries(f"{name}.self_attn", y), turns[-x.shape[1] :])
        x = x + m[2] * self._attend(f"{name}.self_attn", queries, self._rotate(keys, turns), values)

        gain, bias = self._parameters(f"{name}.norm3")
        y = self._norm(x) * gain + bias
        queries = self._queries(f"{name}.cross_attn", y)
        update = self._attend(f"{name}.cross_attn", queries, *stream.text[layer])
        skipped = stream.references.shape[1] if self.settings.version == "iris" else 0
        x = x + (F.pad(update[:, skipped:], (0, 0, skipped, 0)) if skipped else update)

        y = self._norm(x) * (1 + m[4]) + m[3]
        return x + m[5] * self._mlp(f"{name}.ffn", y), (keys, values)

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
        heads = (self.dims.num_heads, -1)
        q, k, v = (torch.unflatten(x, -1, heads).transpose(1, 2) for x in queries_keys_values)
        mixed = F.scaled_dot_product_attention(q, k, v)
        return self._linear(f"{name}.o", mixed.transpose(1, 2).flatten(2))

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
        return F.rms_norm(x, (self.dims.dim,), self.weights[f"{name}.weight"], self.dims.eps)

    def _linear(self, name: str, x: Tensor) -> Tensor:
        return F.linear(x, *self._parameters(name))

    def _conv(self, name: str, x: Tensor, stride: int = 1, padding: int = 0) -> Tensor:
        return F.conv2d(x, *self._parameters(name), stride, padding)

    def _parameters(self, name: str) -> tuple[Tensor, Tensor]:
        return self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]


class PlainFp8World(PlainWorld):
    """Rounds both operands of the blocks' linear maps to e4m3, each row by a scale of its own."""

    def _linear(self, name: str, x: Tensor) -> Tensor:
        if not name.startswith("blocks."):
            return super()._linear(name, x)
        weight, bias = self._parameters(name)
        return F.linear(_round_to_e4m3(x), _round_to_e4m3(weight), bias.float()).to(x.dtype)


def _round_to_e4m3(x: Tensor) -> Tensor:
    largest = torch.finfo(torch.float8_e4m3fn).max
    scales = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-12) / largest
    return (x / scales).clamp(-largest, largest).to(torch.float8_e4m3fn).float() * scales
