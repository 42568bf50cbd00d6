"""Triton kernels in which each program reads one row once, and holds it in registers.

A Triton tensor's length is a power of two, so a row is a tuple of pieces of `PIECE` elements, in
float32, with zeros past its end. Operands are dense, and only the grid knows the number of rows,
so one build serves any number.
"""

import math
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from tempoact.kernels.wan import fp8, layers

Decorator = Callable[[Callable[..., Any]], Any]
jit: Decorator = triton.jit
# Triton would otherwise build a kernel for each combination of these, the first time it saw one.
jit_once: Decorator = triton.jit(do_not_specialize=["gate_by_row", "shift_by_row", "scale_by_row"])

_LARGEST = tl.constexpr(fp8.LARGEST)
_LEAST_PEAK = tl.constexpr(fp8.LEAST_PEAK)
# The GELU is x / (1 + 2^(x · (_LINEAR + _CUBIC · x²))).
_LINEAR = tl.constexpr(-layers.GELU_SLOPE / math.log(2))
_CUBIC = tl.constexpr(_LINEAR.value * layers.GELU_CUBIC)


@jit_once
def add_norm(
    x: tl.tensor,
    update: tl.tensor,
    gate: tl.tensor,
    shift: tl.tensor,
    scale: tl.tensor,
    gate_by_row: tl.tensor,
    shift_by_row: tl.tensor,
    scale_by_row: tl.tensor,
    eps: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    WIDTH: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    """Each `by_row` is 0 or 1. With None for `out_scales`, the result is not quantised."""
    row = _row()
    tokens, updates = _load(x, row, WIDTH, PIECE), _load(update, row, WIDTH, PIECE)
    gates = _load(gate, row * gate_by_row, WIDTH, PIECE)
    totals: tl.tuple = ()
    sums = tl.zeros([PIECE], tl.float32)
    for i in tl.static_range(len(tokens)):
        totals += (tokens[i] + updates[i] * gates[i],)
        sums += totals[i]
    _store(x, row, totals, WIDTH, PIECE)

    # The squares are taken about the mean, so that a large mean does not swamp the variance.
    mean = tl.sum(sums) * (1 / WIDTH)
    centred: tl.tuple = ()
    squares = tl.zeros([PIECE], tl.float32)
    for i in tl.static_range(len(totals)):
        centred += (tl.where(_columns(i, PIECE) < WIDTH, totals[i] - mean, 0.0),)
        squares += centred[i] * centred[i]
    factor = tl.rsqrt(tl.sum(squares) * (1 / WIDTH) + eps)

    shifts = _load(shift, row * shift_by_row, WIDTH, PIECE)
    scales = _load(scale, row * scale_by_row, WIDTH, PIECE)
    y: tl.tuple = ()
    for i in tl.static_range(len(centred)):
        y += (centred[i] * factor * scales[i] + shifts[i],)
    if out_scales is None:
        _store(out, row, y, WIDTH, PIECE)
    else:
        _store_quantised(out, out_scales, row, y, WIDTH, PIECE)


@jit
def gelu_quantise(
    x: tl.tensor, out: tl.tensor, out_scales: tl.tensor, WIDTH: tl.constexpr, PIECE: tl.constexpr
) -> None:
    row = _row()
    pieces = _load(x, row, WIDTH, PIECE)
    y: tl.tuple = ()
    for i in tl.static_range(len(pieces)):
        piece = pieces[i]
        # Twice by an inverse root, since a division spends instructions on checking its range.
        root = tl.rsqrt(1 + tl.exp2(piece * (_LINEAR + _CUBIC * (piece * piece))))
        y += (piece * root * root,)
    _store_quantised(out, out_scales, row, y, WIDTH, PIECE)


@jit
def quantise(
    x: tl.tensor, out: tl.tensor, out_scales: tl.tensor, WIDTH: tl.constexpr, PIECE: tl.constexpr
) -> None:
    row = _row()
    _store_quantised(out, out_scales, row, _load(x, row, WIDTH, PIECE), WIDTH, PIECE)


@jit
def _row() -> tl.tensor:
    return tl.program_id(0).to(tl.int64)  # a large batch has more than 2³¹ elements


@jit
def _columns(index: tl.constexpr, PIECE: tl.constexpr) -> tl.tensor:
    return index * PIECE + tl.arange(0, PIECE)


@jit
def _load(matrix: tl.tensor, row: tl.tensor, WIDTH: tl.constexpr, PIECE: tl.constexpr) -> tl.tuple:
    pieces: tl.tuple = ()
    for i in tl.static_range((WIDTH + PIECE - 1) // PIECE):
        columns = _columns(i, PIECE)
        pieces += (tl.load(matrix + row * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32),)
    return pieces


@jit
def _store(
    matrix: tl.tensor, row: tl.tensor, pieces: tl.tuple, WIDTH: tl.constexpr, PIECE: tl.constexpr
) -> None:
    for i in tl.static_range(len(pieces)):
        columns = _columns(i, PIECE)
        tl.store(matrix + row * WIDTH + columns, pieces[i], columns < WIDTH)


@jit
def _store_quantised(
    values: tl.tensor,
    scales: tl.tensor,
    row: tl.tensor,
    pieces: tl.tuple,
    WIDTH: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    peaks = tl.abs(pieces[0])
    for i in tl.static_range(1, len(pieces)):
        peaks = tl.maximum(peaks, tl.abs(pieces[i]))
    scale = tl.maximum(tl.max(peaks), _LEAST_PEAK) * (1 / _LARGEST)
    tl.store(scales + row, scale)
    inverse = 1 / scale
    scaled: tl.tuple = ()
    for i in tl.static_range(len(pieces)):
        scaled += (pieces[i] * inverse,)
    _store(values, row, scaled, WIDTH, PIECE)
