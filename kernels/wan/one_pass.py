"""`Fused`, with our own Triton kernels, since the compiler's would pass over each row again.

Their shapes follow from the width alone. Nothing is timed, so that like workers round alike.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from tempoact.kernels.wan.fp8 import E4M3, Mapped, Quantised
from tempoact.kernels.wan.fused import Fused
from tempoact.kernels.wan.layers import RmsNorm
from tempoact.kernels.wan.rowwise import Modulation, Operand

_ALIGNMENT = 16  # Triton builds a kernel again for an address that is not a multiple of this
_WARP_ELEMENTS = 256  # of each piece: 16 bytes of bfloat16 for each thread
_USUAL_PIECE = 1024
_MOST_PIECES = 8  # more would fill a thread's registers, so a wider row takes more threads


class OnePass(Fused):
    def add_norm(
        self, x: Tensor, update: Mapped, modulation: Modulation, *, for_head: bool = False
    ) -> tuple[Tensor, Operand]:
        x, by_row = _dense(x), [int(part.dim() == 2) for part in modulation]
        y = _empty_quantised(x) if self._fp8 and not for_head else torch.empty_like(x)
        inputs = *_parts(update), *map(_dense, modulation), *by_row, float(self._eps)
        outputs = y if isinstance(y, Quantised) else (y, None)
        _launch(_kernels().add_norm, x.shape, x, *inputs, *outputs)
        return x, y

    def quantise(self, x: Tensor) -> Quantised:
        y = _empty_quantised(x)
        _launch(_kernels().quantise, x.shape, _dense(x), *y)
        return y

    def gelu_quantise(self, x: Mapped) -> Quantised:
        sums, *rest = _parts(x)
        y = _empty_quantised(sums)
        _launch(_kernels().gelu_quantise, sums.shape, sums, *rest, *y)
        return y

    def rms_norm(self, x: Mapped, norm: RmsNorm) -> Tensor:
        sums, *rest = _parts(x)
        y = torch.empty_like(sums)
        _launch(_kernels().rms_norm, y.shape, sums, *rest, _dense(norm.gain), float(norm.eps), y)
        return y

    def store(
        self, qkv: Mapped, norm: RmsNorm, turns: Tensor, rows: Tensor, keys: Tensor, values: Tensor
    ) -> Tensor:
        queries = keys.new_empty(len(rows), *keys.shape[1:])
        inputs = *_parts(qkv), _dense(norm.gain), float(norm.eps), _dense(turns), _dense(rows)
        outputs = queries, keys, values, *keys.stride()[:2]
        _launch(_kernels().store, queries.flatten(1).shape, *inputs, *outputs, HEAD=keys.shape[2])
        return queries

    def move(
        self, anchors: Tensor, sources: Tensor, turns: Tensor, rows: Tensor, keys: Tensor
    ) -> None:
        inputs = *anchors.stride()[:2], *map(_dense, (sources, turns, rows))
        _, heads, head_dim = keys.shape
        shape = len(rows), heads * head_dim
        _launch(_kernels().move, shape, anchors, *inputs, keys, *keys.stride()[:2], HEAD=head_dim)


def _kernels() -> ModuleType:
    """Imported on first use, so that a missing Triton fails only this path's start-up trial."""
    from tempoact.kernels.wan import row_kernels

    return row_kernels


def _launch(kernel: Any, shape: Sequence[int], x: Tensor, *others: object, **sizes: int) -> None:
    rows, width = shape
    padded = 1 << (width - 1).bit_length()
    piece = max(min(padded, _USUAL_PIECE), padded // _MOST_PIECES)
    warps = max(1, piece // _WARP_ELEMENTS)
    # Triton launches on the current device's current stream.
    with torch.cuda.device_of(x):  # type: ignore[no-untyped-call]
        kernel[(rows,)](x, *others, WIDTH=width, PIECE=piece, num_warps=warps, **sizes)


def _parts(x: Mapped) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    if isinstance(x, Tensor):
        return _dense(x), None, None, None
    return _dense(x.sums), _dense(x.row_scales), _dense(x.column_scales), _dense(x.bias)


def _dense(x: Tensor) -> Tensor:
    if x.is_contiguous() and not x.data_ptr() % _ALIGNMENT:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def _empty_quantised(x: Tensor) -> Quantised:
    return Quantised(x.new_empty(x.shape, dtype=E4M3), x.new_empty(len(x), 1, dtype=torch.float32))
