"""`Fused`, with our own Triton kernels where the compiler's would pass over each row again.

Their shapes follow from the width alone. Nothing is timed, so that like workers round alike.
"""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from tempoact.kernels.wan.fp8 import E4M3, Quantised
from tempoact.kernels.wan.fused import Fused
from tempoact.kernels.wan.rowwise import Modulation, Operand

_ALIGNMENT = 16  # Triton builds a kernel again for an address that is not a multiple of this
_WARP_ELEMENTS = 256  # of each piece: 16 bytes of bfloat16 for each thread
_USUAL_PIECE = 1024
_MOST_PIECES = 8  # more would fill a thread's registers, so a wider row takes more threads


class OnePass(Fused):
    def add_norm(self, x: Tensor, update: Tensor, modulation: Modulation) -> tuple[Tensor, Operand]:
        x, *others = map(_dense, (x, update, *modulation))
        by_row = [int(part.dim() == 2) for part in modulation]
        y = _empty_quantised(x) if self._fp8 else torch.empty_like(x)
        outputs = y if isinstance(y, Quantised) else (y, None)
        _launch(_kernels().add_norm, x, *others, *by_row, float(self._eps), *outputs)
        return x, y

    def quantise(self, x: Tensor) -> Quantised:
        y = _empty_quantised(x)
        _launch(_kernels().quantise, _dense(x), *y)
        return y

    def gelu_quantise(self, x: Tensor) -> Quantised:
        y = _empty_quantised(x)
        _launch(_kernels().gelu_quantise, _dense(x), *y)
        return y


def _kernels() -> ModuleType:
    """Imported on first use, so that a missing Triton fails only this path's start-up trial."""
    from tempoact.kernels.wan import row_kernels

    return row_kernels


def _launch(kernel: Any, x: Tensor, *others: object) -> None:
    rows, width = x.shape
    padded = 1 << (width - 1).bit_length()
    piece = max(min(padded, _USUAL_PIECE), padded // _MOST_PIECES)
    warps = max(1, piece // _WARP_ELEMENTS)
    # Triton launches on the current device's current stream.
    with torch.cuda.device_of(x):  # type: ignore[no-untyped-call]
        kernel[(rows,)](x, *others, WIDTH=width, PIECE=piece, num_warps=warps)


def _dense(x: Tensor) -> Tensor:
    if x.is_contiguous() and not x.data_ptr() % _ALIGNMENT:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def _empty_quantised(x: Tensor) -> Quantised:
    return Quantised(x.new_empty(x.shape, dtype=E4M3), x.new_empty(len(x), 1, dtype=torch.float32))
