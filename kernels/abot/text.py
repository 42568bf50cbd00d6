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
        queries = self._query_norm(self._raw_queries(x)).view(keys.shape[0], -1, *self._heads)
        mixed = F.scaled_dot_product_attention(queries.transpose(1, 2), keys, values)
        x.add_(self._out(mixed.transpose(1, 2).reshape(x.shape)))

    def _raw_queries(self, x: Tensor) -> Tensor:
        return self._query(modulate(x, self._shift, self._scale, self._eps))


class ShortTextAttention(TextAttention):
    """With few keys, work moves from the tokens to them: the queries' gain and the output map."""

    @staticmethod
    def value_width(dims: Dims) -> int:
        return dims.dim

    def prepare(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        heads, head_dim = self._heads
        keys, _ = super().prepare(keys * self._query_norm.multiplier * head_dim**-0.5, values)
        # A head's shares sum to 1, so each head can carry an equal part of the bias.
        by_head = torch.block_diag(*values.chunk(heads, 1))  # type: ignore[no-untyped-call]
        values = self._out(by_head)
        values -= self._out.bias * (1 - 1 / heads)
        return keys, values.view(heads, keys.shape[1], -1)

    def add_to(self, x: Tensor, keys: Tensor, values: Tensor) -> None:
        batch, queries = keys.shape[0], self._raw_queries(x)
        queries = queries.div_(self._query_norm.divisor(queries)).view(batch, -1, *self._heads)
        scores = torch.bmm(keys.flatten(0, 1), queries.transpose(1, 2).flatten(0, 1).mT)
        shares = scores.softmax(1).view(batch, -1, queries.shape[1])
        x.view(batch, -1, x.shape[1]).baddbmm_(shares.mT, values.flatten(1, 2))


def text_attention(dims: Dims) -> type[TextAttention]:
    return ShortTextAttention if 2 * dims.text_len <= dims.head_dim else TextAttention
