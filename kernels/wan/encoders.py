"""The pretrained encoders of prompts (UMT5) and pictures (the Wan2.2 VAE).

`transformers` and `diffusers` provide the networks. Their sizes are read from the checkpoint's
tensors, whose names are translated to the libraries'.
"""

import html
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tempoact.errors import Error, require
from tempoact.kernels.wan.checkpoint import check_shapes, read
from tempoact.kernels.wan.dims import Dims
from tempoact.kernels.wan.prompts import Encode

# Patterns and their replacements, applied in order.
_UMT5_NAMES = (
    (r"^token_embedding", "shared"),
    (r"^norm\.", "encoder.final_layer_norm."),
    (r"^blocks\.(\d+)", r"encoder.block.\1.layer"),
    (r"\.norm1", ".0.layer_norm"),
    (r"\.norm2", ".1.layer_norm"),
    (r"\.attn", ".0.SelfAttention"),
    (r"\.pos_embedding\.embedding", ".0.SelfAttention.relative_attention_bias"),
    (r"\.ffn\.gate\.0", ".1.DenseReluDense.wi_0"),
    (r"\.ffn\.fc1", ".1.DenseReluDense.wi_1"),
    (r"\.ffn\.fc2", ".1.DenseReluDense.wo"),
)
_VAE_NAMES = (
    (r"^conv1", "quant_conv"),
    (r"^encoder\.conv1", "encoder.conv_in"),
    (r"\.head\.0", ".norm_out"),
    (r"\.head\.2", ".conv_out"),
    (r"\.middle\.0", ".mid_block.resnets.0"),
    (r"\.middle\.1", ".mid_block.attentions.0"),
    (r"\.middle\.2", ".mid_block.resnets.1"),
    (r"\.downsamples\.(\d+)\.downsamples\.2", r".down_blocks.\1.downsampler"),
    (r"\.downsamples\.(\d+)\.downsamples", r".down_blocks.\1.resnets"),
    (r"\.residual\.0", ".norm1"),
    (r"\.residual\.2", ".conv1"),
    (r"\.residual\.3", ".norm2"),
    (r"\.residual\.6", ".conv2"),
    (r"\.shortcut", ".conv_shortcut"),
)

# The statistics by which the DiT's latents are standardised, for each channel of the VAE.
# fmt: off
_LATENT_MEAN = (
    -0.2289, -0.0052, -0.1323, -0.2339, -0.2799, 0.0174, 0.1838, 0.1557,
    -0.1382, 0.0542, 0.2813, 0.0891, 0.1570, -0.0098, 0.0375, -0.1825,
    -0.2246, -0.1207, -0.0698, 0.5109, 0.2665, -0.2108, -0.2158, 0.2502,
    -0.2055, -0.0322, 0.1109, 0.1567, -0.0729, 0.0899, -0.2799, -0.1230,
    -0.0313, -0.1649, 0.0117, 0.0723, -0.2839, -0.2083, -0.0520, 0.3748,
    0.0152, 0.1957, 0.1433, -0.2944, 0.3573, -0.0548, -0.1681, -0.0667,
)
_LATENT_STD = (
    0.4765, 1.0364, 0.4514, 1.1677, 0.5313, 0.4990, 0.4818, 0.5013,
    0.8158, 1.0344, 0.5894, 1.0901, 0.6885, 0.6165, 0.8454, 0.4978,
    0.5759, 0.3523, 0.7135, 0.6804, 0.5833, 1.4146, 0.8986, 0.5659,
    0.7069, 0.5338, 0.4889, 0.4917, 0.4069, 0.4999, 0.6866, 0.4093,
    0.5709, 0.6065, 0.6415, 0.4944, 0.5726, 1.2042, 0.5458, 1.6887,
    0.3971, 1.0600, 0.3943, 0.5537, 0.5444, 0.4089, 0.7468, 0.7744,
)
# fmt: on


def load_umt5(
    path: Path,
    tokenizer_path: Path,
    dims: Dims,
    device: torch.device,
    dtype: torch.dtype,
    streamed: bool,
) -> Encode:
    """If `streamed`, the weights stay in their mapped file, and each layer is copied as it runs."""
    transformers, ftfy = require("transformers", "abot"), require("ftfy", "abot")
    stored = read(path, "token_embedding.weight")
    with _blame(path), torch.device("meta"):
        buckets, heads = stored["blocks.0.pos_embedding.embedding.weight"].shape
        config = transformers.UMT5Config(
            vocab_size=len(stored["token_embedding.weight"]),
            d_model=dims.text_dim,
            d_kv=len(stored["blocks.0.attn.q.weight"]) // heads,
            d_ff=len(stored["blocks.0.ffn.fc1.weight"]),
            num_heads=heads,
            num_layers=sum(name.endswith(".norm1.weight") for name in stored),
            feed_forward_proj="gated-gelu",
            relative_attention_num_buckets=buckets,
            relative_attention_max_distance=128,
            layer_norm_epsilon=1e-6,
            # cuDNN's fused attention would make a new plan for each length of prompt.
            attn_implementation="eager",
        )
        network = transformers.UMT5EncoderModel(config)
    weights = {
        _rename(name, _UMT5_NAMES): x if streamed else x.to(device, dtype)
        for name, x in stored.items()
    }
    words = weights["encoder.embed_tokens.weight"] = weights["shared.weight"]
    _fill(network, weights, path)
    if streamed:
        network.encoder.final_layer_norm.to(device, dtype)
        blocks = network.encoder.block
        network.encoder.block = torch.nn.ModuleList(_Visitor(x, device, dtype) for x in blocks)
    with _blame(tokenizer_path):
        # Not transformers' T5 class, which takes id 2 for unknown text: in UMT5 that is "<s>".
        tokenizer = require("tokenizers", "abot").Tokenizer.from_file(str(tokenizer_path))
        tokenizer.no_padding()
        end = int(tokenizer.token_to_id("</s>"))

    def encode(prompt: str, most_tokens: int) -> Tensor:
        # Other prompts wait for this. ftfy is slow for each line, and quadratic in nested escapes.
        line = html.unescape(html.unescape(prompt)).replace("\n", " ")
        text = " ".join(ftfy.fix_text(line, unescape_html=False).split())
        ids = [*tokenizer.encode(text, add_special_tokens=False).ids[: most_tokens - 1], end]
        tokens = words[torch.tensor([ids], device=words.device)].to(device, dtype)
        embedding: Tensor = network(inputs_embeds=tokens).last_hidden_state[0]
        return embedding

    return encode


class _Visitor(torch.nn.Module):
    """A layer that is on the device only while it runs."""

    def __init__(self, layer: torch.nn.Module, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.layer, self._device, self._dtype = layer, device, dtype

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        weights = {n: x.to(self._device, self._dtype) for n, x in self.layer.named_parameters()}
        return torch.func.functional_call(self.layer, weights, arguments, keywords)


def load_wan_vae(path: Path, dims: Dims, device: torch.device) -> Callable[[Tensor], Tensor]:
    """Return a function from pictures [n, 3, H, W] in [0, 1] to latents [n, C, H/16, W/16]."""
    if dims.latent_channels != len(_LATENT_MEAN):
        raise Error(
            "bad_config", f'image_encoder = "wan" needs {len(_LATENT_MEAN)} latent_channels'
        )
    diffusers = require("diffusers", "abot")
    whole = read(path, "encoder.conv1.weight")
    stored = {name: x for name, x in whole.items() if name.startswith(("encoder.", "conv1."))}
    with _blame(path), torch.device("meta"):
        network = diffusers.AutoencoderKLWan(
            base_dim=len(stored["encoder.conv1.weight"]),
            z_dim=dims.latent_channels,
            dim_mult=[1, 2, 4, 4],
            num_res_blocks=2,
            attn_scales=[],
            temperal_downsample=[False, True, True],
            is_residual=True,
            in_channels=12,
            out_channels=12,
            patch_size=2,
        )
    network.decoder = network.post_quant_conv = torch.nn.Identity()  # TAEHV decodes instead
    weights = {_rename(name, _VAE_NAMES): x.to(device, torch.float32) for name, x in stored.items()}
    _fill(network, weights, path)
    mean, std = (torch.tensor(x, device=device)[:, None, None] for x in (_LATENT_MEAN, _LATENT_STD))

    def encode(pictures: Tensor) -> Tensor:
        latents: Tensor = network.encode(2 * pictures[:, :, None] - 1).latent_dist.mode()
        return (latents[:, :, 0] - mean) / std

    return encode


def _rename(name: str, rules: tuple[tuple[str, str], ...]) -> str:
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name


def _fill(network: Any, weights: dict[str, Tensor], path: Path) -> None:
    check_shapes(path, weights, {name: tuple(x.shape) for name, x in network.state_dict().items()})
    with _blame(path):
        network.load_state_dict(weights, assign=True)
    network.requires_grad_(False).eval()


@contextmanager
def _blame(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise Error("bad_checkpoint", f"{path} is not laid out as expected: {error!r}") from error
