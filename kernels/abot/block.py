"""The arithmetic of one transformer block, before and after its self attention.

Both halves are pure, so `torch.compile` can fuse each once for all layers, and never sees the
arena. The tokens `x` of all sessions are the rows of one matrix.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from tempoact.kernels.abot import rotary
from tempoact.kernels.abot.dims import Dims
from tempoact.kernels.abot.layers import Linear, RmsNorm, modulate
from tempoact.kernels.abot.text import text_attention
from tempoact.kernels.abot.weights import Weights

# Shift, scale and gate for self attention, then the same for the feed-forward network.
# Each is [dim], or [rows, dim] where tokens differ in noise level.
Modulation = Sequence[Tensor]


class Block:
    def __init__(self, weights: Weights, name: str, dims: Dims, dtype: torch.dtype) -> None:
        def linear(*parts: str) -> Linear:
            return Linear.load(weights, dtype, *(f"{name}.{part}" for part in parts))

        self._eps = dims.eps
        self._heads = (dims.num_heads, dims.head_dim)
        self._qkv = linear("self_attn.q", "self_attn.k", "self_attn.v")
        gains = [weights[f"{name}.self_attn.norm_{part}.weight"].to(dtype) for part in "qk"]
        self._qk_norm = RmsNorm(torch.stack(gains), dims.eps)
        self._video_out = linear("self_attn.o")
        self.text = text_attention(dims)(weights, name, dims, dtype)
        self._widen = linear("ffn.0")
        self._narrow = linear("ffn.2")

    def project(
        self, x: Tensor, modulation: Modulation, turns: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Self attention's queries, keys and values, each [rows, heads, d]."""
        shift, scale, *_ = modulation
        rows = x.shape[0]
        qkv = self._qkv(modulate(x, shift, scale, self._eps)).view(rows, 3, -1)
        qk = self._qk_norm(qkv.narrow(1, 0, 2)).view(rows, 2, *self._heads)
        queries, keys = rotary.rotate(qk, turns).unbind(1)
        return queries, keys, qkv.select(1, 2).view(rows, *self._heads)

    def finish(
        self, x: Tensor, mixed: Tensor, modulation: Modulation, text: Sequence[Tensor]
    ) -> Tensor:
        """Add self attention's result `mixed`, cross attention and the feed-forward network."""
        *_, video_gate, shift, scale, gate = modulation
        x = torch.addcmul(x, self._video_out(mixed), video_gate)
        self.text.add_to(x, *text)
        hidden = self._widen(modulate(x, shift, scale, self._eps), gelu=True)
        return x.addcmul_(self._narrow(hidden), gate)
