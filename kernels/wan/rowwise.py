"""All that a block does between its matrix products, as eager operators. `fused` has the same."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from tempoact.kernels.wan import rotary
from tempoact.kernels.wan.fp8 import Mapped, Quantised, finished, quantise
from tempoact.kernels.wan.layers import RmsNorm, modulate

# The gate of the update that is still to be added, then the shift and scale of the norm after it.
# Each is [dim], or [rows, dim] where tokens differ in noise level.
Modulation = tuple[Tensor, ...]
Operand = Tensor | Quantised  # of a linear map
Results = tuple[Tensor, ...]


class Rowwise:
    """Tokens are the rows of a matrix. A method may overwrite its first argument."""

    def __init__(self, eps: float, fp8: bool) -> None:
        self._eps, self._fp8 = eps, fp8

    def add_norm(
        self, x: Tensor, update: Mapped, modulation: Modulation, *, for_head: bool = False
    ) -> tuple[Tensor, Operand]:
        """Add one sublayer's update to the tokens, and make the next one's input from them.

        The head's input is never quantised.
        """
        gate, shift, scale = modulation
        y = modulate(x.addcmul_(finished(update), gate), shift, scale, self._eps)
        return x, quantise(y) if self._fp8 and not for_head else y

    def quantise(self, x: Tensor) -> Quantised:
        return quantise(x)

    def gelu_quantise(self, x: Mapped) -> Quantised:
        return quantise(F.gelu(finished(x), approximate="tanh"))

    def rms_norm(self, x: Mapped, norm: RmsNorm) -> Tensor:
        return norm(finished(x))

    def store(
        self, qkv: Mapped, norm: RmsNorm, turns: Tensor, rows: Tensor, keys: Tensor, values: Tensor
    ) -> Tensor:
        """Normalise and rotate. Put keys and values in `rows` of the cache; return the queries."""
        qkv, heads = finished(qkv).view(len(rows), 3, -1), keys.shape[1:]
        qk = norm(qkv.narrow(1, 0, 2)).view(len(qkv), 2, *heads)
        queries, new_keys = rotary.rotate(qk, turns.view(len(qkv), 1, 1, -1)).unbind(1)
        _put(keys, rows, new_keys)
        _put(values, rows, qkv.select(1, 2).view(-1, *heads))
        return queries

    def move(
        self, anchors: Tensor, sources: Tensor, turns: Tensor, rows: Tensor, keys: Tensor
    ) -> None:
        """Turn the rows `sources` of `anchors` by one set of angles, into `rows` of `keys`."""
        _put(keys, rows, rotary.rotate(anchors.index_select(0, sources), turns))

    def fuse(
        self, function: Callable[..., Results], by_row: Sequence[Mapped], *rest: object
    ) -> Results:
        """Call a family's own function of tensors that have a row for each token."""
        return function(*by_row, *rest)


def _put(cache: Tensor, rows: Tensor, x: Tensor) -> None:
    # `index_copy_` spends its time on each element's address, so it gets the widest elements.
    if not x.shape[-1] * x.itemsize % 16:
        cache, x = cache.view(torch.complex128), x.view(torch.complex128)
    cache.index_copy_(0, rows, x)
