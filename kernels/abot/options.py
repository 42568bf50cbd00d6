"""The keys of a config's [model_options]: those below, and the fields of Dims and Settings."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any, Literal, get_args, get_origin, get_type_hints

from tempoact.errors import Error
from tempoact.kernels.abot.dims import Dims, Settings


@dataclass(frozen=True, kw_only=True)
class Options:
    weights: str = "acvlab/ABot-World-0-5B-LF"  # or a folder, "builtin:NAME" or "random"
    weights_seed: int = 0
    text_encoder: Literal["umt5", "none"] = "umt5"
    image_encoder: Literal["wan", "taehv", "none"] = "wan"
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    compile: bool = False
    dims: Dims = field(default_factory=Dims)
    settings: Settings = field(default_factory=Settings)

    @classmethod
    def parse(cls, table: Mapping[str, Any]) -> "Options":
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
        if isinstance(value, list | tuple) and all(type(item) is int for item in value):
            return tuple(value)
        wanted = "a list of integers"
    else:
        if type(value) is hint or (hint is float and type(value) is int):
            return hint(value)
        wanted = f"of type {hint.__name__}"
    raise Error("bad_config", f"model_options.{key} must be {wanted}, not {value!r}")
