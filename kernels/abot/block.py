"""The arithmetic of one transformer block, in the three stretches around its two attentions.

The stretches are pure, so `torch.compile` can fuse each once for all layers, and never sees the
arena. Tokens are [batch, tokens, dim].
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from tempoact.kernels.abot import rotary
from tempoact.kernels.abot.dims import Dims
from tempoact.kernels.abot.weights import Weights

# Shift, scale and gate. Each is [dim], or [tokens, dim] where tokens differ in noise level.
Modulation = Sequence[Tensor]


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor

    @classmethod
    def load(cls, weights: Weights, dtype: torch.dtype, *names: str) -> "Linear":
        """One map that computes all the named ones, side by side."""
        weight, bias = (
            torch.cat([weights[f"{name}.{part}"].to(dtype) for name in names])
            for part in ("weight", "bias")
        )
        return cls(weight, bias)

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


class Block:
    def __init__(self, weights: Weights, name: str, dims: Dims, dtype: torch.dtype) -> None:
        def linear(*parts: str) -> Linear:
            return Linear.load(weights, dtype, *(f"{name}.{part}" for part in parts))

        def vector(part: str) -> Tensor:
            return weights[f"{name}.{part}"].to(dtype)

        self.eps = dims.eps
        self.heads = (dims.num_heads, dims.head_dim)
        self.qkv = linear("self_attn.q", "self_attn.k", "self_attn.v")
        self.query_gain = vector("self_attn.norm_q.weight")
        self.key_gain = vector("self_attn.norm_k.weight")
        self.video_out = linear("self_attn.o")
        self.text_norm = vector("norm3.bias"), vector("norm3.weight")
        self.text_query = linear("cross_attn.q")
        self.text_gain = vector("cross_attn.norm_q.weight")
        self.text_out = linear("cross_attn.o")
        self.widen = linear("ffn.0")
        self.narrow = linear("ffn.2")

    def project(
        self, x: Tensor, modulation: Modulation, turns: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Self attention's queries, keys and values."""
        shift, scale, _ = modulation
        q, k, v = self.qkv(modulate(x, shift, scale, self.eps)).chunk(3, -1)
        turns = turns[:, :, None]
        return (
            rotary.rotate(self._normed_heads(q, self.query_gain), turns),
            rotary.rotate(self._normed_heads(k, self.key_gain), turns),
            torch.unflatten(v, -1, self.heads),
        )

    def add_video(self, x: Tensor, mixed: Tensor, gate: Tensor) -> tuple[Tensor, Tensor]:
        """Add self attention's result, and make the queries for the text."""
        x = torch.addcmul(x, self.video_out(mixed.flatten(2)), gate)
        queries = self.text_query(modulate(x, *self.text_norm, self.eps))
        return x, self._normed_heads(queries, self.text_gain)

    def add_text(self, x: Tensor, mixed: Tensor, modulation: Modulation) -> Tensor:
        """Add cross attention's result, then the feed-forward network's."""
        shift, scale, gate = modulation
        x = self.text_out(mixed.flatten(2)).add_(x)
        hidden = F.gelu(self.widen(modulate(x, shift, scale, self.eps)), approximate="tanh")
        return x.addcmul_(self.narrow(hidden), gate)

    def _normed_heads(self, x: Tensor, gain: Tensor) -> Tensor:
        return torch.unflatten(F.rms_norm(x, gain.shape, gain, self.eps), -1, self.heads)


class Stretches(NamedTuple):
    project: Callable[..., tuple[Tensor, Tensor, Tensor]] = Block.project
    add_video: Callable[..., tuple[Tensor, Tensor]] = Block.add_video
    add_text: Callable[..., Tensor] = Block.add_text

    def compiled(self) -> "Stretches":
        return Stretches(*map(partial(torch.compile, fullgraph=True), self))


def modulate(x: Tensor, shift: Tensor, scale: Tensor, eps: float) -> Tensor:
    if shift.dim() == 1:  # the same for every token, so the norm's own kernel applies it
        return F.layer_norm(x, shift.shape, scale, shift, eps)
    return torch.addcmul(shift, F.layer_norm(x, x.shape[-1:], eps=eps), scale)
