"""Cross attention to the prompt, whose keys and values are prepared once and kept in the slot."""

import torch
from torch import Tensor

from tempoact.kernels.device.arena import Field
from tempoact.kernels.wan.attention import Spans, slot_field
from tempoact.kernels.wan.dims import Dims
from tempoact.kernels.wan.fp8 import Mapped
from tempoact.kernels.wan.fused import Fused
from tempoact.kernels.wan.layers import RmsNorm
from tempoact.kernels.wan.paths import Paths
from tempoact.kernels.wan.projection import Projection
from tempoact.kernels.wan.rowwise import Operand
from tempoact.kernels.wan.weights import Weights


class TextAttention:
    def __init__(self, weights: Weights, name: str, dims: Dims, paths: Paths) -> None:
        self._heads = (dims.num_heads, dims.head_dim)
        self._rowwise, self._attend = paths.rowwise, paths.attention.attend
        self._query, self._key, self._value, self._out = (
            Projection(weights, paths, f"{name}.{part}") for part in "qkvo"
        )
        self._query_norm, self._key_norm = (
            RmsNorm(weights[f"{name}.norm_{part}.weight"].to(paths.dtype), dims.eps)
            for part in "qk"
        )

    @staticmethod
    def fields(dims: Dims, paths: Paths, device: torch.device) -> tuple[Field, Field]:
        rows, heads = dims.text_len + paths.attention.margin, (dims.num_heads, dims.head_dim)
        return (slot_field(rows, heads, paths.dtype, device),) * 2

    @staticmethod
    def select(field: Tensor, slots: Tensor) -> Tensor:
        """What `__call__` takes of a field, for the sessions in `slots`."""
        return field.flatten(0, 1)

    def write(self, context: Tensor, keys: Tensor, values: Tensor) -> None:
        """Fill one slot's fields from the embedded text [text_len, dim]."""
        keys[: len(context)] = self._key_norm(self._key.finished(context)).view(-1, *self._heads)
        values[: len(context)] = self._value.finished(context).view(-1, *self._heads)

    def __call__(self, y: Operand, keys: Tensor, values: Tensor, spans: Spans) -> Mapped:
        queries = self._rowwise.rms_norm(self._query(y), self._query_norm)
        return self._out(self._attend(queries.view(-1, *self._heads), keys, values, spans))


class ShortTextAttention(TextAttention):
    """With few keys, work moves from the tokens to them: the queries' gain and the output map."""

    @staticmethod
    def fields(dims: Dims, paths: Paths, device: torch.device) -> tuple[Field, Field]:
        keys = dims.num_heads, dims.text_len
        return Field((*keys, dims.head_dim), paths.dtype), Field((*keys, dims.dim), paths.dtype)

    @staticmethod
    def select(field: Tensor, slots: Tensor) -> Tensor:
        return field.index_select(0, slots)

    def write(self, context: Tensor, keys: Tensor, values: Tensor) -> None:
        heads, head_dim = self._heads
        scaled = (
            self._key_norm(self._key.finished(context))
            * self._query_norm.multiplier
            * head_dim**-0.5
        )
        keys.copy_(scaled.view(-1, *self._heads).transpose(0, 1))
        by_head = torch.block_diag(*self._value.finished(context).chunk(heads, 1))  # type: ignore[no-untyped-call]
        # A head's shares sum to 1, so each head can carry an equal part of the bias.
        values.copy_(
            (self._out.finished(by_head) - self._out.bias * (1 - 1 / heads)).view(values.shape)
        )

    def __call__(self, y: Operand, keys: Tensor, values: Tensor, spans: Spans) -> Mapped:
        batch, queries = keys.shape[0], self._query.finished(y)
        queries = queries.div_(self._query_norm.divisor(queries)).view(batch, -1, *self._heads)
        scores = torch.bmm(keys.flatten(0, 1), queries.transpose(1, 2).flatten(0, 1).mT)
        shares = scores.softmax(1).view(batch, -1, queries.shape[1])
        return torch.bmm(shares.mT, values.flatten(1, 2)).flatten(0, 1)


def text_attention(dims: Dims, paths: Paths) -> type[TextAttention]:
    """The short form has no output map left to quantise, and nothing to fuse."""
    is_tuned = paths.product is not None or isinstance(paths.rowwise, Fused)
    is_short = 2 * dims.text_len <= dims.head_dim
    return ShortTextAttention if is_short and not is_tuned else TextAttention
