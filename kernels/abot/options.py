"""The keys of a config's [model_options]: those below, and the fields of Dims and Settings."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from numbers import Real
from typing import Any, Literal, get_args, get_origin, get_type_hints

from tempoact.errors import Error
from tempoact.kernels.abot.dims import Dims, Settings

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
    dims: Dims = field(default_factory=Dims)
    settings: Settings = field(default_factory=Settings)

    def __post_init__(self) -> None:
        if self.settings.event_len >= self.dims.text_len:
            raise ValueError("event_len must be less than text_len")
        if self.prompt_prefix and self.settings.version == "iris":
            raise ValueError('Iris takes no prefix: set prompt_prefix = ""')

    @classmethod
    def parse(cls, table: Mapping[str, Any]) -> "Options":
        version = table.get("version", 0)
        table = {**table, "version": _VERSION_NAMES.get(str(version).lower(), version)}
        if table["version"] == "iris":
            table = _IRIS_DEFAULTS | table
        hints = {owner: get_type_hints(owner) for owner in (cls, Dims, Settings)}
        del hints[cls]["dims"], hints[cls]["settings"]
        known = [key for keys in hints.values() for key in keys]
        if unknown := next((key for key in table if key not in known), None):
            advice = "".join(f"; did you mean {x}?" for x in get_close_matches(unknown, known, 1))
            raise Error("bad_config", f"unknown key model_options.{unknown}{advice}")
        own, dims, settings = (
            {key: _typed(key, value, keys[key]) for key, value in table.items() if key in keys}
            for keys in hints.values()
        )
        if own.get("weights") == "random":  # there are no files to read pretrained encoders from
            own["text_encoder"] = "none"
            own["image_encoder"] = "none" if own.get("image_encoder") == "none" else "taehv"
        try:
            return cls(**own, dims=Dims(**dims), settings=Settings(**settings))
        except ValueError as error:
            raise Error("bad_config", f"model_options: {error}") from None


def _typed(key: str, value: Any, hint: Any) -> Any:
    if get_origin(hint) is Literal:
        if isinstance(value, str) and value in get_args(hint):
            return value
        wanted = "one of " + ", ".join(map(repr, get_args(hint)))
    elif get_origin(hint) is tuple:
        if isinstance(value, list | tuple) and all(map(_is_whole, value)):
            return tuple(map(int, value))
        wanted = "a list of integers"
    else:
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        is_number = hint in (int, float) and _is_whole(value)
        if type(value) is hint or is_number or (hint is float and isinstance(value, float)):
            return hint(value)
        wanted = f"of type {hint.__name__}"
    raise Error("bad_config", f"model_options.{key} must be {wanted}, not {value!r}")


def _is_whole(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and float(value).is_integer()
