"""Linear maps in e4m3, with a scale for each token and for each output channel."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

E4M3 = torch.float8_e4m3fn
LARGEST = torch.finfo(E4M3).max
LEAST_PEAK = 1e-12  # so that a row of zeros has a scale


class Quantised(NamedTuple):
    values: Tensor  # [rows, channels], e4m3
    scales: Tensor  # [rows, 1], float32

    def widened(self) -> Tensor:
        return self.values.float() * self.scales


class Unscaled(NamedTuple):
    """A linear map's sums of e4m3 products. The kernel that reads them next applies the rest.

    An H100 multiplies a third faster when the product itself has no scales to apply.
    """

    sums: Tensor  # [rows, outputs], in the type of the bias
    row_scales: Tensor  # [rows, 1]
    column_scales: Tensor  # [outputs, 1]
    bias: Tensor


Mapped = Tensor | Unscaled  # what a linear map gives
Product = Callable[[Tensor, Tensor, torch.dtype], Tensor]  # x · weightᵀ, from e4m3


def dtype_of(x: Mapped) -> torch.dtype:
    return x.dtype if isinstance(x, Tensor) else x.sums.dtype


def in_float32(x: Mapped) -> Tensor:
    if isinstance(x, Tensor):
        return x.float()
    return x.sums * x.column_scales.T * x.row_scales + x.bias


def finished(x: Mapped) -> Tensor:
    return x if isinstance(x, Tensor) else in_float32(x).to(x.sums.dtype)


def quantise(x: Tensor) -> Quantised:
    x = x.float()
    scales = x.abs().amax(-1, keepdim=True).clamp(min=LEAST_PEAK) / LARGEST
    # Some builds cast to NaN from 464 up, but rounding carries no peak that far past 448.
    return Quantised((x * scales.reciprocal()).to(E4M3), scales)


def linear(product: Product, x: Quantised, weight: Quantised, bias: Tensor) -> Unscaled:
    return Unscaled(product(x.values, weight.values, bias.dtype), x.scales, weight.scales, bias)


def native_product(device: torch.device) -> Product:
    one = torch.ones((), device=device)
    # Not `use_fast_accum`, whose short sums err by up to 3% over the feed-forward's long rows.
    return lambda x, weight, dtype: torch._scaled_mm(x, weight.T, one, one, out_dtype=dtype)


def widened_product(x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """The same numbers, for a CPU without FP8 arithmetic. Both wider types hold e4m3 exactly."""
    return x.to(dtype) @ weight.to(dtype).T
