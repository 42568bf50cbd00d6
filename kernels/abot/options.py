"""The keys of a config's [model_options]: those below, and the fields of Dims and Settings."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from itertools import product
from typing import Any, Literal

from tempoact.kernels.abot.dims import CHUNK_LATENTS, FRAMES_PER_LATENT, SIGMAS, Dims, Settings
from tempoact.kernels.model import Form
from tempoact.validation import as_plain, check_keys, parse_table

USUAL_FORM = Form(CHUNK_LATENTS * FRAMES_PER_LATENT, len(SIGMAS))

_WHERE = "model_options"
_VERSION_NAMES = {"0": "0", "0.0": "0", "0.5": "iris", "iris": "iris"}
_IRIS_DEFAULTS = {
    "weights": "acvlab/ABot-World-0-5-5B-Iris",
    "positions": "window",
    "references": 5,
    "event_len": 128,
}


@dataclass(frozen=True, kw_only=True)
class Options:
    weights: str = "acvlab/ABot-World-0-5B-LF"  # or a folder, "builtin:NAME" or "random"
    weights_seed: int = 0
    text_encoder: Literal["umt5", "none"] = "umt5"
    image_encoder: Literal["wan", "taehv", "none"] = "wan"
    prompt_prefix: str = ""
    dtype: Literal["auto", "float32", "bfloat16", "fp8"] = "auto"
    compile: bool = False
    attention: Literal["auto", "flash3", "flash4", "cudnn", "flash2", "sliced", "gathered"] = "auto"
    recovery: Literal["replay", "rebuild"] = "replay"
    # Each pair of a length and a number of steps is a form.
    chunk_frames: tuple[Literal[12, 8, 4], ...] = (12,)
    denoising_steps: tuple[Literal[4, 3, 2], ...] = (4,)
    dims: Dims = field(default_factory=Dims)
    settings: Settings = field(default_factory=Settings)

    def __post_init__(self) -> None:
        if self.settings.event_len >= self.dims.text_len:
            raise ValueError("event_len must be less than text_len")
        if self.prompt_prefix and self.settings.version == "iris":
            raise ValueError('Iris takes no prefix: set prompt_prefix = ""')
        for name, usual in zip(("chunk_frames", "denoising_steps"), USUAL_FORM, strict=True):
            if usual not in getattr(self, name):
                raise ValueError(f"{name} must include {usual}, which a first chunk has")

    @property
    def forms(self) -> list[Form]:
        """Those that are enabled, from the usual one down."""
        forms = {Form(*pair) for pair in product(self.chunk_frames, self.denoising_steps)}
        return sorted(forms, reverse=True)

    @property
    def lengths(self) -> list[int]:
        """The latent frames that a chunk may have, from the most down."""
        return sorted({frames // FRAMES_PER_LATENT for frames in self.chunk_frames}, reverse=True)

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "Options":
        version = given.get("version", 0)
        table = as_plain({**given, "version": _VERSION_NAMES.get(str(version).lower(), version)})
        if table["version"] == "iris":
            table = _IRIS_DEFAULTS | table
        parts = {"dims": Dims, "settings": Settings}
        known = {each.name for kind in (cls, *parts.values()) for each in fields(kind)}
        check_keys(table, known - parts.keys(), _WHERE)
        for name, kind in parts.items():
            table[name] = parse_table(kind, table, _WHERE, ignore_unknown=True)
        options = parse_table(cls, table, _WHERE, ignore_unknown=True)
        if options.weights != "random":
            return options
        # There are no files to read pretrained encoders from.
        no_images = options.image_encoder == "none"
        return replace(options, text_encoder="none", image_encoder="none" if no_images else "taehv")
