"""Triton kernels in which each program reads one row once, and holds it in registers.

A Triton tensor's length is a power of two, so a row is a tuple of pieces of `PIECE` elements, in
float32, with zeros past its end. Operands are dense, and only the grid knows the number of rows,
so one build serves any number. A linear map's result comes as the four parts of `fp8.Unscaled`, of
which the last three are None if it has been finished.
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
    sums: tl.tensor,
    row_scales: tl.tensor,
    column_scales: tl.tensor,
    bias: tl.tensor,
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
    tokens = _load(x, row, WIDTH, PIECE)
    updates = _load_mapped(sums, row_scales, column_scales, bias, row, 0, 1, WIDTH, PIECE)
    gates = _load(gate, row * gate_by_row, WIDTH, PIECE)
    totals: tl.tuple = ()
    added = tl.zeros([PIECE], tl.float32)
    for i in tl.static_range(len(tokens)):
        totals += (tokens[i] + updates[i] * gates[i],)
        added += totals[i]
    _store(x, row, totals, WIDTH, PIECE)

    # The squares are taken about the mean, so that a large mean does not swamp the variance.
    mean = tl.sum(added) * (1 / WIDTH)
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
    sums: tl.tensor,
    row_scales: tl.tensor,
    column_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    WIDTH: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    row = _row()
    pieces = _load_mapped(sums, row_scales, column_scales, bias, row, 0, 1, WIDTH, PIECE)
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
def rms_norm(
    sums: tl.tensor,
    row_scales: tl.tensor,
    column_scales: tl.tensor,
    bias: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    row = _row()
    pieces = _load_mapped(sums, row_scales, column_scales, bias, row, 0, 1, WIDTH, PIECE)
    _store(out, row, _rms(pieces, _load(gain, 0, WIDTH, PIECE), eps, WIDTH), WIDTH, PIECE)


@jit
def store(
    sums: tl.tensor,
    row_scales: tl.tensor,
    column_scales: tl.tensor,
    bias: tl.tensor,
    gains: tl.tensor,
    eps: tl.tensor,
    turns: tl.tensor,
    rows: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    row_stride: tl.tensor,
    head_stride: tl.tensor,
    HEAD: tl.constexpr,
    WIDTH: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    """A row of `sums` is a query, a key and a value. Both caches have the same strides."""
    row = _row()
    q = _load_mapped(sums, row_scales, column_scales, bias, row, 0, 3, WIDTH, PIECE)
    k = _load_mapped(sums, row_scales, column_scales, bias, row, 1, 3, WIDTH, PIECE)
    v = _load_mapped(sums, row_scales, column_scales, bias, row, 2, 3, WIDTH, PIECE)
    q = _rotate(_rms(q, _load(gains, 0, WIDTH, PIECE), eps, WIDTH), turns + row * HEAD, HEAD, PIECE)
    k = _rotate(_rms(k, _load(gains, 1, WIDTH, PIECE), eps, WIDTH), turns + row * HEAD, HEAD, PIECE)
    start = tl.load(rows + row) * row_stride
    _store(queries, row, q, WIDTH, PIECE)
    _store_heads(keys + start, head_stride, k, HEAD, WIDTH, PIECE)
    _store_heads(values + start, head_stride, v, HEAD, WIDTH, PIECE)


@jit
def move(
    anchors: tl.tensor,
    anchor_row_stride: tl.tensor,
    anchor_head_stride: tl.tensor,
    sources: tl.tensor,
    turns: tl.tensor,
    rows: tl.tensor,
    keys: tl.tensor,
    row_stride: tl.tensor,
    head_stride: tl.tensor,
    HEAD: tl.constexpr,
    WIDTH: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    source = anchors + tl.load(sources + _row()) * anchor_row_stride
    pieces: tl.tuple = ()
    for i in tl.static_range((WIDTH + PIECE - 1) // PIECE):
        columns = _columns(i, PIECE)
        piece = tl.load(source + _in_heads(columns, anchor_head_stride, HEAD), columns < WIDTH, 0.0)
        pieces += (piece.to(tl.float32),)
    target = keys + tl.load(rows + _row()) * row_stride
    _store_heads(target, head_stride, _rotate(pieces, turns, HEAD, PIECE), HEAD, WIDTH, PIECE)


@jit
def _rms(pieces: tl.tuple, gains: tl.tuple, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    squares = pieces[0] * pieces[0]
    for i in tl.static_range(1, len(pieces)):
        squares += pieces[i] * pieces[i]
    factor = tl.rsqrt(tl.sum(squares) * (1 / WIDTH) + eps)
    y: tl.tuple = ()
    for i in tl.static_range(len(pieces)):
        y += (pieces[i] * factor * gains[i],)
    return y


@jit
def _rotate(
    pieces: tl.tuple, turns: tl.tensor, HEAD: tl.constexpr, PIECE: tl.constexpr
) -> tl.tuple:
    y: tl.tuple = ()
    for i in tl.static_range(len(pieces)):
        real, imaginary = tl.split(pieces[i].reshape(PIECE // 2, 2))
        cos, sin = tl.split(tl.load(turns + _columns(i, PIECE) % HEAD).reshape(PIECE // 2, 2))
        y += (tl.interleave(real * cos - imaginary * sin, real * sin + imaginary * cos),)
    return y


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
def _load_mapped(
    sums: tl.tensor,
    row_scales: tl.tensor,
    column_scales: tl.tensor,
    bias: tl.tensor,
    row: tl.tensor,
    PART: tl.constexpr,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    PIECE: tl.constexpr,
) -> tl.tuple:
    """One of the equal parts of a row, with its scales and bias applied."""
    pieces = _load(sums, row * PARTS + PART, WIDTH, PIECE)
    if row_scales is not None:
        row_scale = tl.load(row_scales + row)
        scales, biases = _load(column_scales, PART, WIDTH, PIECE), _load(bias, PART, WIDTH, PIECE)
        scaled: tl.tuple = ()
        for i in tl.static_range(len(pieces)):
            scaled += (pieces[i] * scales[i] * row_scale + biases[i],)
        pieces = scaled
    return pieces


@jit
def _in_heads(columns: tl.tensor, head_stride: tl.tensor, HEAD: tl.constexpr) -> tl.tensor:
    return columns // HEAD * head_stride + columns % HEAD


@jit
def _store_heads(
    row: tl.tensor,
    head_stride: tl.tensor,
    pieces: tl.tuple,
    HEAD: tl.constexpr,
    WIDTH: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    for i in tl.static_range(len(pieces)):
        columns = _columns(i, PIECE)
        tl.store(row + _in_heads(columns, head_stride, HEAD), pieces[i], columns < WIDTH)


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
