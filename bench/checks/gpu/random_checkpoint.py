"""Writes seeded random files with the released checkpoint's names and layout."""

import json
import math
import struct
from pathlib import Path

import torch

from tempoact.errors import require
from tempoact.kernels.wan import checkpoint, weights
from tempoact.kernels.wan.dims import Dims
from tempoact.kernels.wan.options import Options
from tempoact.kernels.wan.weights import Shapes

WORDS = ("<pad>", "</s>", "<s>", "<unk>", "▁a", "▁red", "▁hill", "▁&")

_TYPE_NAMES = {torch.float32: "F32", torch.bfloat16: "BF16"}
_UMT5_LAYERS = 2
_UMT5_BUCKETS = 32
_VAE_STAGES = ((1, 1), (1, 2), (2, 4), (4, 4))  # the widths in and out, over the first one


def write_world(folder: Path, options: Options, dtype: torch.dtype = torch.float32) -> None:
    """The DiT and TAEHV. In float32 they are the tensors that `weights = "random"` draws."""
    _stream_safetensors(folder / options.family.dit_file, options.dit_shapes, dtype)
    write_taehv(folder, options.dims)


def write_taehv(folder: Path, dims: Dims) -> None:
    taehv = weights.random_weights(weights.decoder_shapes(dims) | weights.encoder_shapes(dims))
    grow = taehv["decoder.7.conv.weight"]  # a file may be trained for a larger stride in time
    taehv["decoder.7.conv.weight"] = torch.cat([torch.zeros_like(grow), grow])
    torch.save(taehv, folder / checkpoint.TAEHV_FILES[-1])


def write_encoders(
    folder: Path, dims: Dims, text_hidden: int = 10240, text_heads: int = 64, vae_width: int = 160
) -> None:
    """Two layers of UMT5 and the VAE's encoder, by default at their released widths."""
    umt5 = weights.random_weights(_umt5_shapes(dims.text_dim, text_hidden, text_heads))
    for layer in range(_UMT5_LAYERS):  # T5 keeps attention's scale in these weights
        umt5[f"blocks.{layer}.attn.q.weight"] *= (dims.text_dim / text_heads) ** -0.5
    torch.save({name: x.bfloat16() for name, x in umt5.items()}, folder / checkpoint.TEXT_FILE)
    vae = weights.random_weights(_vae_shapes(vae_width, dims.latent_channels))
    torch.save(vae, folder / checkpoint.VAE_FILE)


def write_tokenizer(folder: Path) -> None:
    """It knows only `WORDS`, whose special tokens have UMT5's ids."""
    tokenizers = require("tokenizers", "abot")
    model = tokenizers.models.Unigram([(word, -1.0) for word in WORDS], WORDS.index("<unk>"))
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    (folder / checkpoint.TOKENIZER_FOLDER).mkdir(parents=True)
    tokenizer.save(str(folder / checkpoint.TOKENIZER_FILE))


def _stream_safetensors(path: Path, shapes: Shapes, dtype: torch.dtype) -> None:
    """One tensor at a time: the library's writer wants them all in memory."""
    entries, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + math.prod(shape) * dtype.itemsize
        entries[name] = {"dtype": _TYPE_NAMES[dtype], "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        for name, shape in shapes.items():
            tensor = weights.random_tensor(name, shape, seed=0).to(dtype)
            file.write(tensor.view(torch.uint8).numpy().data)


def _umt5_shapes(width: int, hidden: int, heads: int) -> Shapes:
    block: Shapes = {"norm1": (width,), "norm2": (width,)}
    block["pos_embedding.embedding"] = (_UMT5_BUCKETS, heads)
    block |= {f"attn.{part}": (width, width) for part in "qkvo"}
    block |= dict.fromkeys(["ffn.gate.0", "ffn.fc1"], (hidden, width))
    block["ffn.fc2"] = (width, hidden)
    shapes: Shapes = {"token_embedding": (len(WORDS), width), "norm": (width,)}
    for layer in range(_UMT5_LAYERS):
        shapes |= {f"blocks.{layer}.{name}": shape for name, shape in block.items()}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def _vae_shapes(base: int, channels: int) -> Shapes:
    shapes: Shapes = {}

    def conv(name: str, *shape: int) -> None:
        shapes.update({f"{name}.weight": shape, f"{name}.bias": shape[:1]})

    def residual(name: str, inputs: int, outputs: int) -> None:
        for index, width in ((0, inputs), (3, outputs)):
            shapes[f"{name}.residual.{index}.gamma"] = (width, 1, 1, 1)
        conv(f"{name}.residual.2", outputs, inputs, 3, 3, 3)
        conv(f"{name}.residual.6", outputs, outputs, 3, 3, 3)
        if inputs != outputs:
            conv(f"{name}.shortcut", outputs, inputs, 1, 1, 1)

    conv("encoder.conv1", base, 12, 3, 3, 3)
    for stage, (narrow, wide) in enumerate(_VAE_STAGES):
        name, width = f"encoder.downsamples.{stage}.downsamples", base * wide
        residual(f"{name}.0", base * narrow, width)
        residual(f"{name}.1", width, width)
        if stage < 3:
            conv(f"{name}.2.resample.1", width, width, 3, 3)
        if stage in (1, 2):
            conv(f"{name}.2.time_conv", width, width, 3, 1, 1)
    for index in (0, 2):
        residual(f"encoder.middle.{index}", width, width)
    shapes["encoder.middle.1.norm.gamma"] = (width, 1, 1)
    conv("encoder.middle.1.to_qkv", 3 * width, width, 1, 1)
    conv("encoder.middle.1.proj", width, width, 1, 1)
    shapes["encoder.head.0.gamma"] = (width, 1, 1, 1)
    conv("encoder.head.2", 2 * channels, width, 3, 3, 3)
    conv("conv1", 2 * channels, 2 * channels, 1, 1, 1)
    conv("conv2", channels, channels, 1, 1, 1)  # this and the decoder are there to be left out
    conv("decoder.conv1", 4, channels, 3, 3, 3)
    return shapes
