"""The work of `rowwise`, with each method compiled to a kernel that reads its inputs once.

The compiler sees no matrix product, no attention and no layer, and leaves the number of rows open.
So a few small functions serve every batch, chunk and arena, and none is compiled during traffic.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from tempoact.kernels.wan.fp8 import (
    Mapped,
    Quantised,
    Unscaled,
    dtype_of,
    finished,
    in_float32,
    quantise,
)
from tempoact.kernels.wan.layers import GELU_CUBIC, GELU_SLOPE, RmsNorm
from tempoact.kernels.wan.rowwise import Modulation, Operand, Results, Rowwise

OPTIONS: dict[str, Any] = {
    "deterministic": True,  # kernels chosen by timing would round differently on each worker
    "compile_threads": 1,  # a pool of processes would take longer to start than it saves
    # Computing a value again is cheaper than writing it out in float32 and reading it back.
    "realize_reads_threshold": 64,
    "realize_acc_reads_threshold": 64,
    "realize_opcount_threshold": 256,
}


class Fused(Rowwise):
    def add_norm(
        self, x: Tensor, update: Mapped, modulation: Modulation, *, for_head: bool = False
    ) -> tuple[Tensor, Operand]:
        if isinstance(update, Unscaled):  # in a pass of its own, to halve what must be compiled
            [update] = self.fuse(_finished, [update])
        _vary_rows(x, update, *(part for part in modulation if part.dim() == 2))
        quantises = self._fp8 and not for_head
        y = _compiled(_add_norm)(x, update, *modulation, self._eps, quantises)
        return x, Quantised(*y) if quantises else y[0]

    def quantise(self, x: Tensor) -> Quantised:
        _vary_rows(x)
        return Quantised(*_compiled(_quantise)(x))

    def gelu_quantise(self, x: Mapped) -> Quantised:
        _vary_rows(x)
        return Quantised(*_compiled(_gelu_quantise)(x))

    def rms_norm(self, x: Mapped, norm: RmsNorm) -> Tensor:
        _vary_rows(x)
        return _compiled(_rms_norm)(x, norm.gain, norm.eps)[0]

    def store(
        self, qkv: Mapped, norm: RmsNorm, turns: Tensor, rows: Tensor, keys: Tensor, values: Tensor
    ) -> Tensor:
        _vary_rows(qkv, turns, rows, keys, values)
        return _compiled(_store)(qkv, norm.gain, norm.eps, turns, rows, keys, values)[0]

    def move(
        self, anchors: Tensor, sources: Tensor, turns: Tensor, rows: Tensor, keys: Tensor
    ) -> None:
        _vary_rows(anchors, sources, rows, keys)
        _compiled(_move)(anchors, sources, turns, rows, keys)

    def fuse(
        self, function: Callable[..., Results], by_row: Sequence[Mapped], *rest: object
    ) -> Results:
        _vary_rows(*by_row)
        return _compiled(function)(*by_row, *rest)


@cache
def _compiled(function: Callable[..., Results]) -> Callable[..., Results]:
    return torch.compile(function, fullgraph=True, dynamic=False, options=OPTIONS)


def _vary_rows(*operands: Mapped) -> None:
    for x in operands:
        for tensor in (x.sums, x.row_scales) if isinstance(x, Unscaled) else (x,):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)


def _finished(x: Unscaled) -> Results:
    return (finished(x),)


def _add_norm(
    x: Tensor, update: Tensor, gate: Tensor, shift: Tensor, scale: Tensor, eps: float, fp8: bool
) -> Results:
    x.addcmul_(update, gate)
    # By plain sums, which take a fraction of the instructions of `layer_norm`'s running variance.
    wide = x.float()
    mean = wide.mean(-1, keepdim=True)
    variance = (wide.square().mean(-1, keepdim=True) - mean.square()).clamp(min=0)
    y = (wide - mean) * (variance + eps).rsqrt() * scale + shift
    return tuple(quantise(y)) if fp8 else (y.to(x.dtype),)


def _quantise(x: Tensor) -> Results:
    return tuple(quantise(x))


def _gelu_quantise(x: Mapped) -> Results:
    """By a sigmoid, which is cheaper than a tanh: this kernel waits for arithmetic, not memory."""
    x = in_float32(x)
    return tuple(quantise(x * torch.sigmoid(x * GELU_SLOPE * (1 + GELU_CUBIC * x * x))))


def _rms_norm(x: Mapped, gain: Tensor, eps: float) -> Results:
    return (_rms(in_float32(x), gain, eps).to(dtype_of(x)),)


def _store(
    qkv: Mapped, gain: Tensor, eps: float, turns: Tensor, rows: Tensor, keys: Tensor, values: Tensor
) -> Results:
    q, k, v = in_float32(qkv).chunk(3, 1)
    # Only loops that are known to be equally long are fused.
    torch._check(rows.shape[0] == q.shape[0])  # type: ignore[no-untyped-call]
    shape, turns = (-1, *keys.shape[1:]), turns[:, None]
    keys[rows] = _rotate(_rms(k, gain[1], eps).view(shape), turns).to(keys.dtype)
    values[rows] = v.view(shape).to(values.dtype)
    return (_rotate(_rms(q, gain[0], eps).view(shape), turns).to(dtype_of(qkv)),)


def _move(anchors: Tensor, sources: Tensor, turns: Tensor, rows: Tensor, keys: Tensor) -> Results:
    keys[rows] = _rotate(anchors[sources].float(), turns).to(keys.dtype)
    return ()


def _rms(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * gain


def _rotate(x: Tensor, turns: Tensor) -> Tensor:
    """In real arithmetic, and one expression for both halves of a pair, so that it fuses."""
    pairs, turns = torch.unflatten(x, -1, (-1, 2)), torch.unflatten(turns, -1, (-1, 2))
    signs = 2 * torch.arange(2, device=x.device) - 1
    return (pairs * turns[..., :1] + pairs.flip(-1) * turns[..., 1:] * signs).flatten(-2)
