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


# x · weightᵀ + bias, in the type of the bias.
Product = Callable[[Quantised, Quantised, Tensor], Tensor]


def quantise(x: Tensor) -> Quantised:
    x = x.float()
    scales = x.abs().amax(-1, keepdim=True).clamp(min=LEAST_PEAK) / LARGEST
    # Some builds cast to NaN from 464 up, but rounding carries no peak that far past 448.
    return Quantised((x * scales.reciprocal()).to(E4M3), scales)


def scaled_product(x: Quantised, weight: Quantised, bias: Tensor) -> Tensor:
    scales = x.scales, weight.scales.view(1, -1)
    # Not `use_fast_accum`, whose short sums err by up to 3% over the feed-forward's long rows.
    return torch._scaled_mm(x.values, weight.values.T, *scales, bias, out_dtype=bias.dtype)


def widened_product(x: Quantised, weight: Quantised, bias: Tensor) -> Tensor:
    """The same numbers, for a CPU without FP8 arithmetic. Both wider types hold e4m3 exactly."""
    sums = x.values.to(bias.dtype) @ weight.values.to(bias.dtype).T
    return torch.addcmul(bias, sums * weight.scales.T, x.scales).to(bias.dtype)
