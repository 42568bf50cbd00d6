"""Cross attention to the prompt, whose keys and values are prepared once and kept in the slot."""

import torch
from torch import Tensor
from torch.nn import functional as F

from tempoact.kernels.abot.dims import Dims
from tempoact.kernels.abot.layers import Linear, RmsNorm, modulate
from tempoact.kernels.abot.weights import Weights


class TextAttention:
    def __init__(self, weights: Weights, block: str, dims: Dims, dtype: torch.dtype) -> None:
        self._eps = dims.eps
        self._heads = (dims.num_heads, dims.head_dim)
        self._shift = weights[f"{block}.norm3.bias"].to(dtype)
        self._scale = weights[f"{block}.norm3.weight"].to(dtype)
        self._query = Linear.load(weights, dtype, f"{block}.cross_attn.q")
        self._query_norm = RmsNorm(weights[f"{block}.cross_attn.norm_q.weight"].to(dtype), dims.eps)
        self._out = Linear.load(weights, dtype, f"{block}.cross_attn.o")

    @staticmethod
    def value_width(dims: Dims) -> int:
        return dims.head_dim

    def prepare(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """From a prompt's keys and values [text_len, dim] to [heads, text_len, width]."""
        keys, values = (x.view(-1, *self._heads).transpose(0, 1) for x in (keys, values))
        return keys, values

    def add_to(self, x: Tensor, keys: Tensor, values: Tensor) -> None:
        """Takes what `prepare` returned, with a leading batch axis."""
        mixed = F.scaled_dot_product_attention(self._queries(x, keys.shape[0]), keys, values)
        x.add_(self._out(mixed.transpose(1, 2).reshape(x.shape)))

    def _queries(self, x: Tensor, batch: int) -> Tensor:
        queries = self._query_norm(self._query(modulate(x, self._shift, self._scale, self._eps)))
        return queries.view(batch, -1, *self._heads).transpose(1, 2)


class ShortTextAttention(TextAttention):
    """With few keys, it is cheaper to apply the output map to their values than to every token."""

    @staticmethod
    def value_width(dims: Dims) -> int:
        return dims.dim

    def prepare(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        heads, head_dim = self._heads
        keys, _ = super().prepare(keys * head_dim**-0.5, values)
        # A head's shares sum to 1, so each head can carry an equal part of the bias.
        by_head = torch.block_diag(*values.chunk(heads, 1))  # type: ignore[no-untyped-call]
        values = self._out(by_head)
        values -= self._out.bias * (1 - 1 / heads)
        return keys, values.view(heads, keys.shape[1], -1)

    def add_to(self, x: Tensor, keys: Tensor, values: Tensor) -> None:
        batch, dim = keys.shape[0], x.shape[1]
        queries = self._queries(x, batch).flatten(0, 1)
        shares = torch.bmm(keys.flatten(0, 1), queries.mT).softmax(1)
        shares = shares.view(batch, -1, queries.shape[1]).mT
        x.view(batch, -1, dim).baddbmm_(shares, values.flatten(1, 2))


def text_attention(dims: Dims) -> type[TextAttention]:
    return ShortTextAttention if 2 * dims.text_len <= dims.head_dim else TextAttention
