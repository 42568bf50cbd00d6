"""ABot-World's two families, and the model that picks one by its `version`."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from tempoact.errors import Error
from tempoact.kernels.abot.adapter import ActionTable, adapter_shapes
from tempoact.kernels.controls import WASD
from tempoact.kernels.wan import inputs
from tempoact.kernels.wan.checkpoint import as_folder
from tempoact.kernels.wan.dims import KEYS, Dims
from tempoact.kernels.wan.family import Family, Steering
from tempoact.kernels.wan.model import WanWorld
from tempoact.kernels.wan.options import WHERE, Options
from tempoact.kernels.wan.paths import Paths
from tempoact.kernels.wan.weights import Shapes, Weights
from tempoact.validation import PositiveInt

_log = logging.getLogger("tempoact.worker")

# The versions' tensors have the same names and shapes, so only a folder's name or extras tell.
_IRIS_FOLDER = "FantasyDecoder"
_NAMES = {
    "bidirectional": r"iris[-_]bit(?![a-z])",
    "0": r"0[-_.]5b[-_]lf",
    "iris": r"(?<![a-z])iris(?![a-z])|abot.*0[-_.]5(?![b\d])",
}
_WRONG_WEIGHTS = {
    "bidirectional": "is the bidirectional model, which cannot stream",
    "0": "is version 0 of ABot-World, and would run wrongly as Iris: set version = 0",
    "iris": 'is ABot-World Iris, and would run wrongly as version 0: set version = "iris"',
}


@dataclass(frozen=True, kw_only=True)
class Abot(Family):
    """Version 0. An action is a key state, in which bit i stands for KEYS[i]."""

    adapter_factor: PositiveInt = 16

    version: ClassVar[str] = "0"
    defaults: ClassVar[Mapping[str, Any]] = {"weights": "acvlab/ABot-World-0-5B-LF"}
    identity = (
        "({state_format}, Dims(dim={dim}, ffn_dim={ffn_dim}, num_layers={num_layers}, "
        "num_heads={num_heads}, latent_channels={latent_channels}, text_len={text_len}, "
        "text_dim={text_dim}, freq_dim={freq_dim}, eps={eps}, adapter_factor={adapter_factor}, "
        "decoder_widths={decoder_widths}, encoder_width={encoder_width}), "
        "Settings(height={height}, width={width}, window={window}, sinks={sinks}, "
        "positions={positions!r}, rebase_limit={rebase_limit}, references={references}, "
        "reference_height={reference_height}, reference_width={reference_width}), "
        "{token_dtype}, {digests}){fp8}"
    )
    rate = 12
    controls = WASD
    picture_filter = "LANCZOS"
    dit_file = "diffusion_pytorch_model.safetensors"

    def check_options(self, options: Options) -> None:
        if options.settings.event_len:
            raise ValueError("event_len must be 0 for version 0")

    def wrong_weights(self, folder: Path) -> str | None:
        real = folder.resolve() if folder.is_dir() else folder
        named = _named_version(real) or _named_version(folder)
        if named != "bidirectional" and (folder / _IRIS_FOLDER).exists():
            named = "iris"
        return _WRONG_WEIGHTS[named] if named and named != self.version else None

    def steering_shapes(self, dims: Dims) -> Shapes:
        return adapter_shapes(dims, self.adapter_factor)

    def load_steering(self, weights: Weights, options: Options, paths: Paths) -> Steering:
        return ActionTable(weights, options.settings, paths.dtype)

    def read_action(self, fields: Mapping[str, Any]) -> int:
        held = inputs.check_keys(fields.get("keys", "" if "events" in fields else None), "keys")
        pressed = held + inputs.tapped_keys(fields)
        return sum(1 << bit for bit, key in enumerate(KEYS) if key in pressed)

    def check_action(self, recorded: Any) -> int:
        return inputs.check_integer(recorded, "a record's action", 2 ** len(KEYS))

    def stack_actions(self, actions: Sequence[int], frames: int, is_first: bool) -> Tensor:
        return torch.tensor(actions)


@dataclass(frozen=True, kw_only=True)
class Iris(Abot):
    """Version 0.5, which also reads a text of what is happening now."""

    version = "iris"
    defaults: ClassVar[Mapping[str, Any]] = {
        "weights": "acvlab/ABot-World-0-5-5B-Iris",
        "positions": "window",
        "references": 5,
        "event_len": 128,
    }
    identity = Abot.identity + " iris {event_len}"
    controls = replace(WASD, text={"field": "event", "label": "Event"})
    prefills = True
    references_read_text = False
    references_may_be_missing = True
    picture_filter = "BICUBIC"

    def check_options(self, options: Options) -> None:
        if not options.settings.event_len:
            raise ValueError("event_len must be positive for Iris")
        if options.is_released and options.settings.event_len != self.defaults["event_len"]:
            text = "the released Iris reads 384 tokens of a prompt and 128 of an event"
            raise ValueError(f"{text}, so another event_len would cut one of them short: remove it")
        if options.settings.positions == "counter" and options.settings.references:
            raise ValueError('the references of Iris need positions = "window"')
        if options.prompt_prefix:
            raise ValueError('Iris takes no prefix: set prompt_prefix = ""')


_VERSIONS = {"0": Abot, "0.0": Abot, "0.5": Iris, "iris": Iris}


class _Unstated(int):
    """A default that can be told from the same number in a config."""


_UNSTATED = _Unstated(0)


class AbotWorld(WanWorld):
    """Takes the keys of a config's [model_options]."""

    name = "abot-world"

    def __init__(self, version: object = _UNSTATED, **options: Any) -> None:
        if (family := _VERSIONS.get(str(version).lower())) is None:
            text = f"'version' must be one of 0, iris, not {version!r:.40}"
            raise Error("bad_config", f"{WHERE}: {text}")
        super().__init__(Options.parse(family, options))
        weights, folder = self.options.weights, as_folder(self.options.weights)
        is_unnamed = not (_named_version(folder.resolve()) or _named_version(folder))
        if (
            version is _UNSTATED
            and weights != "random"
            and self.options.dims.dim == Dims.dim
            and is_unnamed
        ):
            text = "runs as version 0, though it could as well be Iris: set version to say which"
            _log.warning("weights = %r %s", weights, text)


def _named_version(folder: Path) -> str | None:
    """By the innermost name that tells. Above the folder, a name could as well be its owner's."""
    for depth, part in enumerate(reversed(folder.parts)):
        for version, pattern in _NAMES.items():
            if (not depth or "abot" in part.lower()) and re.search(pattern, part.lower()):
                return version
    return None
