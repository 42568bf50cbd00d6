"""A transformer block's three sublayers. Each takes normalised tokens, and returns their update.

The tokens of all sessions are the rows of one matrix.
"""

import torch
from torch import Tensor

from tempoact.kernels.wan.cache import LayerCache, Placement
from tempoact.kernels.wan.dims import Dims
from tempoact.kernels.wan.fp8 import Mapped
from tempoact.kernels.wan.layers import RmsNorm
from tempoact.kernels.wan.paths import Paths
from tempoact.kernels.wan.projection import Projection
from tempoact.kernels.wan.rowwise import Operand
from tempoact.kernels.wan.text import text_attention
from tempoact.kernels.wan.weights import Weights


class Block:
    def __init__(self, weights: Weights, name: str, dims: Dims, paths: Paths) -> None:
        self._rowwise = paths.rowwise
        self._qkv = Projection(weights, paths, *(f"{name}.self_attn.{part}" for part in "qkv"))
        gains = [weights[f"{name}.self_attn.norm_{part}.weight"] for part in "qk"]
        self._qk_norm = RmsNorm(torch.stack(gains).to(paths.dtype), dims.eps)
        self.video_out = Projection(weights, paths, f"{name}.self_attn.o")
        self.text = text_attention(dims, paths)(weights, f"{name}.cross_attn", dims, paths)
        self._widen = Projection(weights, paths, f"{name}.ffn.0")
        self._narrow = Projection(weights, paths, f"{name}.ffn.2")

    def project(self, y: Operand, placement: Placement, cache: LayerCache) -> Tensor:
        """Put self attention's keys and values in the cache, and return its queries."""
        where = placement.turns, placement.rows, cache.keys, cache.values
        return self._rowwise.store(self._qkv(y), self._qk_norm, *where)

    def feed_forward(self, y: Operand) -> Mapped:
        return self._narrow(self._widen.with_gelu(y))
