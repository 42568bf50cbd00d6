"""The name and shape of every tensor in a checkpoint, and seeded random values for them."""

import math
import zlib
from collections.abc import Mapping

import torch
from torch import Tensor

from tempoact.kernels.wan.dims import Dims

Shapes = dict[str, tuple[int, ...]]
Weights = Mapping[str, Tensor]

# TAEHV's three stages: the index of each one's first layer, and its stride in time.
DECODER_STAGES = ((3, 1), (9, 2), (15, 2))
ENCODER_STAGES = ((2, 2), (7, 2), (12, 1))
BLOCKS_PER_STAGE = 3
PACKED_COLOURS = 12  # RGB at the four pixels of a 2×2 square


def trunk_shapes(dims: Dims) -> Shapes:
    dim = dims.dim
    shapes = {
        **layer_shapes("patch_embedding", dim, dims.latent_channels, 1, 2, 2),
        **layer_shapes("text_embedding.0", dim, dims.text_dim),
        **layer_shapes("text_embedding.2", dim, dim),
        **layer_shapes("time_embedding.0", dim, dims.freq_dim),
        **layer_shapes("time_embedding.2", dim, dim),
        **layer_shapes("time_projection.1", 6 * dim, dim),
        **layer_shapes("head.head", 4 * dims.latent_channels, dim),
        "head.modulation": (1, 2, dim),
    }
    for layer in range(dims.num_layers):
        block = f"blocks.{layer}"
        for attention in (f"{block}.self_attn", f"{block}.cross_attn"):
            for projection in "qkvo":
                shapes |= layer_shapes(f"{attention}.{projection}", dim, dim)
            shapes[f"{attention}.norm_q.weight"] = shapes[f"{attention}.norm_k.weight"] = (dim,)
        shapes |= layer_shapes(f"{block}.norm3", dim)
        shapes |= layer_shapes(f"{block}.ffn.0", dims.ffn_dim, dim)
        shapes |= layer_shapes(f"{block}.ffn.2", dim, dims.ffn_dim)
        shapes[f"{block}.modulation"] = (1, 6, dim)
    return shapes


def decoder_shapes(dims: Dims) -> Shapes:
    widths = dims.decoder_widths
    shapes = layer_shapes("decoder.1", widths[0], dims.latent_channels, 3, 3)
    for stage, (first, stride) in enumerate(DECODER_STAGES):
        width = widths[stage]
        shapes |= _memory_blocks("decoder", first, width)
        shapes[f"decoder.{first + 4}.conv.weight"] = (stride * width, width, 1, 1)
        shapes[f"decoder.{first + 5}.weight"] = (widths[stage + 1], width, 3, 3)
    return shapes | layer_shapes("decoder.22", PACKED_COLOURS, widths[-1], 3, 3)


def encoder_shapes(dims: Dims) -> Shapes:
    width = dims.encoder_width
    shapes = layer_shapes("encoder.0", width, PACKED_COLOURS, 3, 3)
    for first, stride in ENCODER_STAGES:
        shapes[f"encoder.{first}.conv.weight"] = (width, stride * width, 1, 1)
        shapes[f"encoder.{first + 1}.weight"] = (width, width, 3, 3)
        shapes |= _memory_blocks("encoder", first + 2, width)
    return shapes | layer_shapes("encoder.17", dims.latent_channels, width, 3, 3)


def random_weights(shapes: Shapes) -> dict[str, Tensor]:
    return {name: random_tensor(name, shape, seed=0) for name, shape in shapes.items()}


def random_tensor(name: str, shape: tuple[int, ...], seed: int, device: str = "cpu") -> Tensor:
    """Float32 values that depend only on the arguments, scaled to keep activations near 1."""
    if device == "meta":
        return torch.empty(shape, device=device)
    generator = torch.Generator(device).manual_seed(zlib.crc32(f"{seed}:{name}".encode()))
    values = torch.randn(shape, generator=generator, device=device)
    if name.endswith(("bias", "modulation")):
        return values.mul_(0.1)
    if len(shape) == 1:
        return values.mul_(0.1).add_(1)
    return values.mul_(math.prod(shape[1:]) ** -0.5)


def layer_shapes(name: str, *shape: int) -> Shapes:
    return {f"{name}.weight": shape, f"{name}.bias": shape[:1]}


def _memory_blocks(network: str, first: int, width: int) -> Shapes:
    shapes: Shapes = {}
    for index in range(first, first + BLOCKS_PER_STAGE):
        for conv, inputs in ((0, 2 * width), (2, width), (4, width)):
            shapes |= layer_shapes(f"{network}.{index}.conv.{conv}", width, inputs, 3, 3)
    return shapes
