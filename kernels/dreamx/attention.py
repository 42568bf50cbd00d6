"""Camera attention: a small second attention in every block, within the chunk and with no cache.

Every four adjacent channels are a vector, which a matrix of its token's frame multiplies. So a
query meets a key as seen from its own camera.
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from tempoact.kernels.wan.dims import Dims
from tempoact.kernels.wan.family import RandomRows, Steer
from tempoact.kernels.wan.fp8 import Mapped, dtype_of, in_float32
from tempoact.kernels.wan.options import Options
from tempoact.kernels.wan.paths import Paths
from tempoact.kernels.wan.projection import Projection
from tempoact.kernels.wan.rowwise import Operand, Rowwise
from tempoact.kernels.wan.weights import Shapes, Weights, layer_shapes

RUN = 4  # channels


def camera_shapes(dims: Dims, width: int) -> Shapes:
    shapes: Shapes = {}
    for name in _names(dims):
        for part in "qkv":
            shapes |= layer_shapes(f"{name}.{part}_proj", width, dims.dim)
        shapes |= layer_shapes(f"{name}.out_proj", dims.dim, width)
        shapes[f"{name}.norm_q.weight"] = shapes[f"{name}.norm_k.weight"] = (width,)
    return shapes


class CameraAttention:
    def __init__(self, weights: Weights, options: Options, paths: Paths) -> None:
        self._dims, self._frame_tokens = options.dims, options.settings.frame_tokens
        self._dtype, self._rowwise = paths.dtype, paths.rowwise
        self._layers = [
            (
                Projection(weights, paths, *(f"{name}.{part}_proj" for part in "qkv")),
                torch.stack([weights[f"{name}.norm_{x}.weight"] for x in "qk"]).to(paths.dtype),
                Projection(weights, paths, f"{name}.out_proj"),
            )
            for name in _names(options.dims)
        ]

    def __call__(self, projections: Tensor, frames: int) -> Steer:
        """Take each frame's projection and its inverse, [batch, frames, 2, 4, 4] in float32."""
        batch, tokens = len(projections), frames * self._frame_tokens
        by_token = projections.flatten(0, 1).repeat_interleave(self._frame_tokens, 0)
        nothing = projections.new_zeros((batch, tokens, self._dims.dim), dtype=self._dtype)
        return Steer(nothing, partial(self._attend, batch, by_token))

    def _attend(
        self, batch: int, matrices: Tensor, layer: int, y: Operand, update: Mapped
    ) -> Tensor:
        project, gains, out = self._layers[layer]
        qkv = self._rowwise.fuse(_into_world, (project(y), matrices), gains, self._dims.eps)
        shape = batch, len(matrices) // batch, self._dims.num_heads, -1
        q, k, v = (x.view(shape).transpose(1, 2) for x in qkv)
        mixed = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(len(matrices), -1)
        seen = out(*self._rowwise.fuse(_into_camera, (mixed, matrices)))
        return self._rowwise.fuse(_add, (update, seen))[0]


def try_fused(
    width: int, dims: Dims, fast: Rowwise, random: RandomRows
) -> Iterator[tuple[str, Tensor, Tensor]]:
    qkv, mixed, matrices = random.mapped(3 * width), random.rows(width), random.rows(2, RUN, RUN)
    matrices, gains = matrices.float(), random.rows(width)[:2].clone()
    got = fast.fuse(_into_world, (qkv, matrices), gains, dims.eps)
    expected = _into_world(in_float32(qkv), matrices, gains.float(), dims.eps)
    yield from zip(("a camera's query", "its key", "its value"), got, expected, strict=True)
    [seen] = fast.fuse(_into_camera, (mixed, matrices))
    yield "a camera's output", seen, _into_camera(mixed.float(), matrices)[0]
    updates = random.mapped(dims.dim), random.mapped(dims.dim)
    yield "a sum of updates", fast.fuse(_add, updates)[0], _add(*map(in_float32, updates))[0]


def _names(dims: Dims) -> list[str]:
    return [f"blocks.{layer}.cam_self_attn" for layer in range(dims.num_layers)]


def _into_world(qkv: Mapped, matrices: Tensor, gains: Tensor, eps: float) -> tuple[Tensor, ...]:
    q, k, v = in_float32(qkv).chunk(3, 1)
    q, k = (
        x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * gain
        for x, gain in ((q, gains[0]), (k, gains[1]))
    )
    projection, inverse = matrices.unbind(1)
    parts = _multiply(projection.mT, q), _multiply(inverse, k), _multiply(inverse, v)
    return tuple(x.to(dtype_of(qkv)) for x in parts)


def _into_camera(mixed: Tensor, matrices: Tensor) -> tuple[Tensor, ...]:
    return (_multiply(matrices[:, 0], mixed.float()).to(mixed.dtype),)


def _add(update: Mapped, other: Mapped) -> tuple[Tensor, ...]:
    return ((in_float32(update) + in_float32(other)).to(dtype_of(update)),)


def _multiply(matrices: Tensor, x: Tensor) -> Tensor:
    """Column by column, because a compiler fuses sums and leaves matrix products alone."""
    runs = torch.unflatten(x, 1, (-1, RUN))
    terms = [runs[..., i, None] * matrices[:, None, :, i] for i in range(RUN)]
    return (terms[0] + terms[1] + terms[2] + terms[3]).flatten(1)
