"""Turns a session's prompt, pictures and seed into the tensors that condition its stream."""

import hashlib
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tempoact.arrays import over_white
from tempoact.errors import require
from tempoact.kernels.heavy import Preparation
from tempoact.kernels.wan import checkpoint, encoders, inputs, preflight, taehv
from tempoact.kernels.wan.dims import CHUNK_LATENTS
from tempoact.kernels.wan.engine import Opening
from tempoact.kernels.wan.options import Options
from tempoact.kernels.wan.prompts import Encode, TextCache
from tempoact.kernels.wan.sampler import SIGMAS
from tempoact.kernels.wan.weights import Weights, encoder_shapes

_MOST_SHRINKAGE = 3  # of a side, beyond which a picture is averaged down first


class Prompt(NamedTuple):
    text: str
    embedding: Tensor  # [tokens, text_dim], without padding


def init_fields(options: Options) -> tuple[str, ...]:
    sees = options.image_encoder != "none"
    usable = {
        "prompt": options.text_encoder != "none",
        "image": sees,
        "references": sees and options.settings.references > 0,
    }
    return tuple(field for field, is_usable in usable.items() if is_usable)


class Conditioner:
    def __init__(
        self,
        options: Options,
        source: checkpoint.Checkpoint,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        dims, settings = options.dims, options.settings
        self._options, self._settings, self._device = options, settings, device
        self._prefix = options.prompt_prefix
        self._prompt_len = dims.text_len - settings.event_len
        self._fields = dict.fromkeys(["prompt", *init_fields(options)])
        self._latent_shape = (dims.latent_channels, *settings.latent_size)
        self._starts = source.starts(self._latent_shape)
        # Trained weights take their first frame for a clean picture, even if it is noise.
        is_trained, sees = bool(source.folders), "image" in self._fields
        self.needs_picture = is_trained and sees and self._starts is None
        self._blank = torch.zeros(1, dims.text_dim, dtype=dtype, device=device)

        self.encode_text: Encode | None = None
        if options.text_encoder == "umt5":
            paths = source.encoder(checkpoint.TEXT_FILE), source.encoder(checkpoint.TOKENIZER_FILE)
            streamed = preflight.streams_text(options, device)
            encode = encoders.load_umt5(*paths, dims, device, dtype, streamed)
            self.encode_text = TextCache(encode, device)

        self._encode_pictures: Callable[[Tensor], Tensor]
        if options.image_encoder == "wan":
            path = source.encoder(checkpoint.VAE_FILE)
            self._encode_pictures = encoders.load_wan_vae(path, dims, device)
        elif options.image_encoder == "taehv":
            stored = source.weights(encoder_shapes(dims), *checkpoint.TAEHV_FILES)
            weights = {name: tensor.float() for name, tensor in stored.items()}
            self._encode_pictures = partial(_encode_with_taehv, weights)

    def read_init(self, init: Any) -> tuple[dict[str, Any], str]:
        """Its fields, and its prompt."""
        fields = inputs.check_fields({} if init is None else init, "init", self._fields)
        return fields, inputs.check_text(fields.get("prompt", ""), "prompt")

    def open(self, init: Any, seed: int) -> tuple[Prompt, Opening]:
        fields, text = self.read_init(init)
        first_latent, references, mask = opening = self.blank_opening()
        if fields.get("image") is not None:
            first_latent.copy_(self._encode_first(inputs.check_image(fields["image"], "image")))
        else:
            first_latent.copy_(self._pick_start(seed))
        if fields.get("references") is not None:
            views = inputs.check_references(fields["references"], self._options)
            size = self._settings.reference_width, self._settings.reference_height
            for slot, image in views.items():
                references[slot], mask[slot] = self._encode_stretched(image, size, "BICUBIC"), 1
        return self.prompt(text), opening

    def blank_opening(self) -> Opening:
        """All zeros. Masked references still take part in attention, as the model expects."""
        count, (rows, columns) = self._settings.references, self._settings.reference_grid
        views = count, self._latent_shape[0], 2 * rows, 2 * columns
        shapes = self._latent_shape, views, (count,)
        return Opening(*(torch.zeros(shape, device=self._device) for shape in shapes))

    def prompt(self, text: str) -> Prompt:
        """Without a text encoder, every prompt has the same blank embedding."""
        if not self.encode_text:
            return Prompt(text, self._blank)
        return Prompt(text, self.encode_text(self._prefixed(text), self._prompt_len))

    def preparation(self, prompt: str | None, event: str | None) -> Preparation | None:
        """What encodes these texts, unless all are known. None is a text that is not needed."""
        texts = [] if prompt is None else [(self._prefixed(prompt), self._prompt_len)]
        if event is not None and self._settings.event_len:
            texts.append((event, self._settings.event_len))
        cache = self.encode_text
        if not isinstance(cache, TextCache) or all(cache.knows(*text) for text in texts):
            return None
        return lambda: [cache(*text) for text in texts]

    def text_rows(self, prompt: Prompt, event: str) -> Tensor:
        """What cross attention reads, up to its last zeros. Any event is at the end."""
        if not (self.encode_text and self._settings.event_len):
            return prompt.embedding
        scene = F.pad(prompt.embedding, (0, 0, 0, self._prompt_len - len(prompt.embedding)))
        return torch.cat([scene, self.encode_text(event, self._settings.event_len)])

    def noise(self, seed: int, chunk: int) -> Tensor:
        """A chunk's four draws. They depend on nothing else, so there is no generator to save."""
        return self._draw((len(SIGMAS), CHUNK_LATENTS, *self._latent_shape), f"{seed}:{chunk}")

    def _prefixed(self, text: str) -> str:
        return text if text.lstrip().startswith(self._prefix) else f"{self._prefix} {text}"

    def _pick_start(self, seed: int) -> Tensor:
        if self._starts is None:
            return self._draw(self._latent_shape, f"{seed}:start")
        return self._starts[seed % len(self._starts)]

    def _draw(self, shape: tuple[int, ...], label: str) -> Tensor:
        # Hashed, because the CPU's generator reads only 32 bits of its seed.
        seed = int.from_bytes(hashlib.blake2b(label.encode(), digest_size=8).digest(), "little")
        # On the host, because what a GPU draws depends on its number of multiprocessors.
        return torch.randn(shape, generator=torch.Generator().manual_seed(seed))

    def _encode_first(self, image: inputs.Image) -> Tensor:
        family, size = self._options.family, (self._settings.width, self._settings.height)
        if not family.crops_picture:
            return self._encode_stretched(image, size, family.picture_filter)
        pillow, tools = require("PIL.Image", "server"), require("PIL.ImageOps", "server")
        picture = _averaged(image, min(_reductions(image, size)))
        return self._encode(tools.fit(picture, size, pillow.Resampling[family.picture_filter]))

    def _encode_stretched(self, image: inputs.Image, size: tuple[int, int], kernel: str) -> Tensor:
        pillow = require("PIL.Image", "server")
        picture = _averaged(image, tuple(_reductions(image, size)))
        return self._encode(picture.resize(size, pillow.Resampling[kernel]))

    def _encode(self, picture: Any) -> Tensor:
        pixels = torch.from_numpy(np.array(picture)).to(self._device)
        return self._encode_pictures(pixels.movedim(-1, 0)[None] / 255)[0]


def _averaged(image: inputs.Image, factors: int | tuple[int, ...]) -> Any:
    is_grey = image.shape[2] == 1
    picture = require("PIL.Image", "server").fromarray(image[..., 0] if is_grey else image)
    return over_white(picture).reduce(factors).convert("RGB")


def _reductions(image: inputs.Image, size: tuple[int, int]) -> list[int]:
    """How many columns and rows to average: that is faster than a filter, and all sessions wait."""
    sides = zip(image.shape[1::-1], size, strict=True)
    return [math.ceil(side / (_MOST_SHRINKAGE * wanted)) for side, wanted in sides]


def _encode_with_taehv(weights: Weights, pictures: Tensor) -> Tensor:
    return taehv.encode(weights, pictures[:, None])[0][:, 0]
