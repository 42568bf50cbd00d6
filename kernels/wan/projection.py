"""A block's linear maps, in the type that the worker has chosen."""

import torch
from torch import Tensor

from tempoact.kernels.wan import fp8
from tempoact.kernels.wan.layers import Linear
from tempoact.kernels.wan.paths import Paths
from tempoact.kernels.wan.rowwise import Operand
from tempoact.kernels.wan.weights import Weights


class Projection:
    """The named linear maps as one, side by side, in FP8 if the paths have it."""

    def __init__(self, weights: Weights, paths: Paths, *names: str) -> None:
        self._product, self._rowwise = paths.product, paths.rowwise
        if self._product is None:
            self._linear = Linear.load(weights, paths.dtype, *names)
            self.bias = self._linear.bias
            return
        parts = [fp8.quantise(weights[f"{name}.weight"]) for name in names]
        self._weight = fp8.Quantised(*(torch.cat(x) for x in zip(*parts, strict=True)))
        self.bias = torch.cat([weights[f"{name}.bias"].to(paths.dtype) for name in names])

    def __call__(self, x: Operand) -> fp8.Mapped:
        if self._product is None:
            assert isinstance(x, Tensor)
            return self._linear(x)
        x = self._rowwise.quantise(x) if isinstance(x, Tensor) else x
        return fp8.linear(self._product, x, self._weight, self.bias)

    def finished(self, x: Operand) -> Tensor:
        return fp8.finished(self(x))

    def with_gelu(self, x: Operand) -> Operand:
        if isinstance(x, Tensor):
            return self._linear(x, gelu=True)
        return self._rowwise.gelu_quantise(self(x))
