"""Linear maps and norms over rows [n, channels], each on the fastest kernel for its device."""

import math
import platform
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional as F

from tempoact.kernels.wan.weights import Weights

# oneDNN multiplies faster than the default BLAS, but is slow to call.
_ONEDNN_MIN_MULTIPLIES = 8_000_000
_REPACKING_ROWS = 96  # the BLAS repacks its weight in every call, for the cost of so many rows
_TYPICAL_ROWS = 96
_HAS_ONEDNN = platform.machine() in ("x86_64", "AMD64") and hasattr(
    torch.ops.mkldnn, "_linear_pointwise"
)
# With AVX2 alone, a tanh costs more than the product before it, and most in oneDNN's fused GELU.
_SLOW_TANH = torch.backends.cpu.get_cpu_capability() == "AVX2"
GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715


class Linear:
    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        # A CPU reads float32 fastest by input channel. All other kernels read by output channel.
        by_input = weight.is_cpu and weight.dtype == torch.float32
        self._by_input = weight.T.contiguous() if by_input else weight.T
        self.bias = bias
        self._packed: Tensor | None = None
        self._onednn_min_rows = _ONEDNN_MIN_MULTIPLIES // weight.numel() - _REPACKING_ROWS
        if _HAS_ONEDNN and weight.is_cpu and weight.dtype == torch.float32:
            self._packed = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)

    @classmethod
    def load(cls, weights: Weights, dtype: torch.dtype, *names: str) -> "Linear":
        """One map that computes all the named ones, side by side."""
        weight, bias = (
            torch.cat([weights[f"{name}.{part}"].to(dtype) for name in names])
            for part in ("weight", "bias")
        )
        return cls(weight, bias)

    def __call__(self, x: Tensor, gelu: bool = False) -> Tensor:
        on_x86 = self._packed is not None
        if on_x86 and gelu and _SLOW_TANH:
            return _gelu_by_sigmoid(self(x))
        if on_x86 and x.shape[0] > self._onednn_min_rows:
            activation, variant = ("gelu", "tanh") if gelu else ("none", "")
            kernel = torch.ops.mkldnn._linear_pointwise.default
            return cast(Tensor, kernel(x, self._packed, self.bias, activation, [], variant))
        y = torch.addmm(self.bias, x, self._by_input)
        return F.gelu(y, approximate="tanh") if gelu else y


class RmsNorm:
    """Normalises the last axis, and multiplies by a gain. It may overwrite its argument."""

    def __init__(self, gain: Tensor, eps: float) -> None:
        self.gain, self.eps = gain, eps
        width = gain.shape[-1]
        # x / √(mean(x²) + ε) = √width · x / hypot(‖x‖, √(width·ε))
        self.multiplier = gain * width**0.5
        self._floor = gain.new_full((), (width * eps) ** 0.5)

    def __call__(self, x: Tensor) -> Tensor:
        if x.is_cpu and x.dtype == torch.float32:  # where PyTorch has no fused kernel
            return x.div_(self.divisor(x)).mul_(self.multiplier)
        return F.rms_norm(x, x.shape[-1:], eps=self.eps).mul_(self.gain)

    def divisor(self, x: Tensor) -> Tensor:
        """The norm is x · multiplier / divisor, for callers that can apply each more cheaply."""
        length: Tensor = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        return length.hypot_(self._floor)


def _gelu_by_sigmoid(x: Tensor) -> Tensor:
    """The tanh form of the GELU, in place, by (1 + tanh u) / 2 = sigmoid 2u."""
    slope = x.new_full((), GELU_SLOPE).addcmul(x, x, value=GELU_SLOPE * GELU_CUBIC)
    return x.mul_(slope.mul_(x).sigmoid_())


def modulate(x: Tensor, shift: Tensor, scale: Tensor, eps: float) -> Tensor:
    """Layer norm, with a shift and scale that are [channels], or else differ for each row."""
    if shift.dim() == 1:
        return torch.layer_norm(x, shift.shape, scale, shift, eps)
    return torch.addcmul(shift, torch.layer_norm(x, x.shape[-1:], eps=eps), scale)
