"""The keys of [model_options]: those below, and the fields of Dims, Settings and the family."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from itertools import product
from typing import Any, Literal

from tempoact.errors import Error
from tempoact.kernels.model import Form
from tempoact.kernels.wan.dims import CHUNK_LATENTS, FRAMES_PER_LATENT, Dims, Settings
from tempoact.kernels.wan.family import Family
from tempoact.kernels.wan.sampler import SIGMAS
from tempoact.kernels.wan.weights import Shapes, trunk_shapes
from tempoact.validation import as_plain, check_keys, parse_table

USUAL_FORM = Form(CHUNK_LATENTS * FRAMES_PER_LATENT, len(SIGMAS))
WHERE = "model_options"


@dataclass(frozen=True, kw_only=True)
class Choices:
    """Where the weights come from, and how they are served."""

    weights: str  # a Hugging Face name, a folder, "builtin:NAME" or "random"
    extra_weights: tuple[str, ...] = ()  # where to look for the encoders and decoder that it lacks
    weights_seed: int = 0
    text_encoder: Literal["umt5", "none"] = "umt5"
    text_encoder_on: Literal["auto", "device", "host"] = "auto"
    image_encoder: Literal["wan", "taehv", "none"] = "wan"
    prompt_prefix: str = ""
    dtype: Literal["auto", "float32", "bfloat16", "fp8"] = "auto"
    compile: bool = False
    attention: Literal["auto", "flash3", "flash4", "cudnn", "flash2", "sliced", "gathered"] = "auto"
    recovery: Literal["replay", "rebuild"] = "replay"
    accepts: tuple[str, ...] = ()  # other versions whose worlds it rebuilds; * is any text
    # Each pair of a length and a number of steps is a form.
    chunk_frames: tuple[Literal[12, 8, 4], ...] = (12,)
    denoising_steps: tuple[Literal[4, 3, 2], ...] = (4,)


@dataclass(frozen=True, kw_only=True)
class Options(Choices):
    family: Family
    dims: Dims
    settings: Settings

    def __post_init__(self) -> None:
        if self.settings.event_len >= self.dims.text_len:
            raise ValueError("event_len must be less than text_len")
        for name, usual in zip(("chunk_frames", "denoising_steps"), USUAL_FORM, strict=True):
            if usual not in getattr(self, name):
                raise ValueError(f"{name} must include {usual}, which a first chunk has")
        if self.is_released and self.image_encoder == "taehv":
            text = (
                'image_encoder = "taehv" only roughly makes the latents that the released weights'
            )
            raise ValueError(f'{text} were trained on: set it to "wan"')
        self.family.check_options(self)

    @property
    def is_released(self) -> bool:
        """Whether these are trained weights of the size that their makers release."""
        return self.weights != "random" and self.dims == Dims()

    @property
    def forms(self) -> list[Form]:
        """Those that are enabled, from the usual one down."""
        forms = {Form(*pair) for pair in product(self.chunk_frames, self.denoising_steps)}
        return sorted(forms, reverse=True)

    @property
    def lengths(self) -> list[int]:
        """The latent frames that a chunk may have, from the most down."""
        return sorted({frames // FRAMES_PER_LATENT for frames in self.chunk_frames}, reverse=True)

    @property
    def prefilled_frames(self) -> int:
        """The latent frames that precede chunk 0."""
        return int(self.family.prefills)

    @property
    def dit_shapes(self) -> Shapes:
        return trunk_shapes(self.dims) | self.family.steering_shapes(self.dims)

    @classmethod
    def parse(cls, family: type[Family], given: Mapping[str, Any]) -> "Options":
        table = as_plain({**family.defaults, **given})
        for key in ("extra_weights", "accepts"):
            if isinstance(table.get(key), str):
                table[key] = [table[key]]
        kinds: list[Any] = [Dims, Settings, family, Choices]
        check_keys(table, {each.name for kind in kinds for each in fields(kind)}, WHERE)
        dims, settings, own, choices = (
            parse_table(kind, table, WHERE, ignore_unknown=True) for kind in kinds
        )
        try:
            options = cls(**vars(choices), family=own, dims=dims, settings=settings)
        except ValueError as error:
            raise Error("bad_config", f"{WHERE}: {error}") from None
        if options.weights != "random":
            return options
        # There are no files to read pretrained encoders from.
        no_images = options.image_encoder == "none"
        return replace(options, text_encoder="none", image_encoder="none" if no_images else "taehv")
