"""DreamX-World's family, and its model."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from tempoact.kernels.controls import WASD
from tempoact.kernels.dreamx import attention, camera
from tempoact.kernels.wan.dims import Dims
from tempoact.kernels.wan.family import Family, RandomRows, Steering
from tempoact.kernels.wan.model import WanWorld
from tempoact.kernels.wan.options import Options
from tempoact.kernels.wan.paths import Paths
from tempoact.kernels.wan.rowwise import Rowwise
from tempoact.kernels.wan.sampler import TIMESTEPS_PER_SIGMA
from tempoact.kernels.wan.weights import Shapes, Weights
from tempoact.validation import PositiveInt

_FIELD_OF_KEYS = {"".join(keys): field for field, keys in camera.AXES.items()}


@dataclass(frozen=True, kw_only=True)
class DreamX(Family):
    attn_compress: PositiveInt = 4  # camera attention is narrower than the tokens by this factor

    defaults: ClassVar[Mapping[str, Any]] = {
        "weights": "GD-ML/DreamX-World-5B",
        # Its makers take the encoders from Wan. Of these three, only ABot-World has the decoder.
        "extra_weights": ["Wan-AI/Wan2.2-TI2V-5B", "acvlab/ABot-World-0-5B-LF"],
        "height": 704,
        "width": 1280,
        "window": 12,
        "sinks": 3,
        "positions": "window",
    }
    identity = (
        "{state_format} {dim} {ffn_dim} {num_layers} {num_heads} {latent_channels} {text_len} "
        "{text_dim} {freq_dim} {eps} {attn_compress} {decoder_widths} {encoder_width} {height} "
        "{width} {window} {sinks} {positions} {rebase_limit} {prompt_prefix!r} {token_dtype}{fp8} "
        "{digests}"
    )
    rate = 16
    # The same keys, but a mouse or a stick moves the camera by any amount.
    controls = replace(
        WASD,
        axes=[
            *({"keys": x["keys"]} for x in WASD.axes),
            *({**x, "keys": None, "field": _FIELD_OF_KEYS[x["keys"]]} for x in WASD.axes),
        ],
    )
    action_fields = ("keys", "events", *camera.AXES, "speed")
    refresh_sigma = 0.1 / TIMESTEPS_PER_SIGMA
    picture_filter = "BILINEAR"
    crops_picture = False
    dit_file = "model.safetensors"

    def check_options(self, options: Options) -> None:
        if options.settings.references or options.settings.event_len:
            raise ValueError("DreamX-World has neither references nor an event_len: remove them")
        if options.dims.head_dim % (self.attn_compress * attention.RUN):
            raise ValueError(f"dim must be a multiple of {attention.RUN}·attn_compress·num_heads")
        if min(options.lengths) < 2:
            cure = "take 4 out of chunk_frames"
            raise ValueError(f"a chunk of 4 frames has one pose, so no key would steer it: {cure}")

    def wrong_weights(self, folder: Path) -> str | None:
        is_bidirectional = any(x.lower().endswith("dreamx-world-5b-cam") for x in folder.parts)
        return "is the model that is not causal, and cannot stream" if is_bidirectional else None

    def steering_shapes(self, dims: Dims) -> Shapes:
        return attention.camera_shapes(dims, dims.dim // self.attn_compress)

    def load_steering(self, weights: Weights, options: Options, paths: Paths) -> Steering:
        return attention.CameraAttention(weights, options, paths)

    def read_action(self, fields: Mapping[str, Any]) -> camera.Motion:
        return camera.read_motion(fields)

    def check_action(self, recorded: Any) -> camera.Motion:
        return camera.check_motion(recorded)

    def stack_actions(
        self, actions: Sequence[camera.Motion], frames: int, is_first: bool
    ) -> Tensor:
        return torch.from_numpy(camera.projections(np.stack(actions), is_first)[:, :frames])

    def try_steering(
        self, options: Options, fast: Rowwise, random: RandomRows
    ) -> Iterator[tuple[str, Tensor, Tensor]]:
        width = options.dims.dim // self.attn_compress
        return attention.try_fused(width, options.dims, fast, random)


class DreamXWorld(WanWorld):
    """Takes the keys of a config's [model_options]."""

    name = "dreamx-world"

    def __init__(self, **options: Any) -> None:
        super().__init__(Options.parse(DreamX, options))
