"""Configs: TOML files and overrides, checked key by key."""

import codecs
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta

from tempoact.actors.policies.builtin import BUILTIN
from tempoact.actors.settings import Settings
from tempoact.errors import Error
from tempoact.validation import PositiveInt, as_plain, parse_table

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

BUILTIN_FOLDER = Path(__file__).parent / "configs"
BRIDGES = ("groot", "lerobot", "openpi", "web")

_WITH_WEIGHTS = ("abot-world", "lerobot")
_PATH_KEYS = ("dispatch_log", "keys", "profile")  # in a file, these are relative to that file


@dataclass(frozen=True, kw_only=True)
class Config(Settings):
    """The actors' settings, and those of their drivers. docs/configuration.md explains each."""

    model: str
    model_options: dict[str, Any] = field(default_factory=dict)
    isolation: Literal["thread", "process"] = "thread"
    device: str = "cpu"
    cuda_graphs: bool = False
    profile: str | None = None

    memory_bytes: PositiveInt | None = None
    memory_reserve: Annotated[float, Meta(ge=0, le=0.9)] = 0.1
    slots: PositiveInt | None = None

    bind: str = "tcp://127.0.0.1:*"
    keys: str | None = None
    insecure: bool = False
    link_host: str | None = None

    dispatch_log: str | None = None
    metrics_bind: str | None = None
    probe_bind: str | None = None

    # A bridge runs if its table is present, and checks that table itself.
    groot: dict[str, Any] | None = None
    lerobot: dict[str, Any] | None = None
    openpi: dict[str, Any] | None = None
    web: dict[str, Any] | None = None

    def for_measurement(self) -> "Config":
        """The same server for a measurement: on a port of its own, and with no other listeners."""
        listeners = ("metrics_bind", "probe_bind", *BRIDGES)
        closed: dict[str, Any] = dict.fromkeys(("keys", "dispatch_log", *listeners))
        return replace(self, bind=Config.bind, **closed)


def load_config(
    source: str | os.PathLike[str] | None = None,
    overrides: Mapping[str, Any] = {},
    defaults: Mapping[str, Any] = {},
) -> Config:
    """Read a TOML path or a built-in config's name."""
    in_file = _read(_locate(source)) if source is not None else {}
    values = {**defaults, **in_file}
    if "model" in overrides and overrides["model"] != values.get("model"):
        for key in ("model_options", "profile"):  # they describe the model that was replaced
            values.pop(key, None)
    return parse_config(merge(values, overrides), f"config {source}" if in_file else "config")


def parse_config(values: Mapping[str, Any], where: str = "config") -> Config:
    plain = {key: as_plain(value) for key, value in values.items() if key != "model_options"}
    options = values.get("model_options", {})
    # A user's own class gets the very objects, unless they must go to another process.
    if ":" in str(plain.get("model")) and plain.get("isolation") != "process":
        plain["model_options"] = dict(options) if isinstance(options, Mapping) else options
    else:
        plain["model_options"] = as_plain(options)
    config = parse_table(Config, plain, where)
    if fault := _find_fault(config):
        raise Error("bad_config", f"{where}: {fault}")
    return config


def parse_assignment(assignment: str) -> dict[str, Any]:
    """Read KEY=VALUE, where KEY may be dotted and VALUE is TOML, or else plain text."""
    key, equals, text = assignment.partition("=")
    if not equals:
        raise Error("bad_config", f"{assignment!r} is not of the form KEY=VALUE")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        value = text
    table, _, inner = key.strip().partition(".")
    return {table: {inner: value} if inner else value}


def merge(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Tables are merged key by key."""
    merged = dict(values)
    for key, value in overrides.items():
        if isinstance(value, Mapping) and isinstance(merged.get(key), Mapping):
            value = {**merged[key], **value}
        merged[key] = value
    return merged


def _find_fault(config: Config) -> str | None:
    """What the annotations cannot check."""
    for key in ("min_workers", "workers"):
        if (getattr(config, key) or 0) > (config.max_workers or config.workers):
            return f"'{key}' must not exceed max_workers"
    if config.policy not in BUILTIN and ":" not in config.policy:
        return f"'policy' must be one of {', '.join(BUILTIN)}, not {config.policy!r}"
    if not re.fullmatch(r"cpu|cuda(:\d*)?", config.device):
        return f"'device' must be cpu, cuda or cuda:N, not {config.device!r}"
    return None


def _locate(source: str | os.PathLike[str]) -> Path:
    if not isinstance(source, str | os.PathLike):
        raise Error("bad_config", f"a config is a path or a name, not a {type(source).__name__}")
    builtin = {path.stem: path for path in sorted(BUILTIN_FOLDER.glob("*.toml"))}
    if isinstance(source, str) and source in builtin:
        return builtin[source]
    if not Path(source).is_file():
        names = ", ".join(builtin)
        raise Error("bad_config", f"{source} is neither a file nor a built-in config ({names})")
    return Path(source)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        data = path.read_bytes()
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if wide else "utf-8-sig")
        values: dict[str, Any] = tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except (OSError, UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise Error("bad_config", f"cannot read {path}: {error}") from None
    return values


def _read(path: Path) -> dict[str, Any]:
    values = read_toml(path)
    for key in _PATH_KEYS:
        if isinstance(values.get(key), str):
            values[key] = str(path.parent / Path(values[key]).expanduser())
    if values.get("model") in _WITH_WEIGHTS and isinstance(values.get("model_options"), dict):
        _find_weights_beside(path, values["model_options"])
    return values


def _find_weights_beside(path: Path, options: dict[str, Any]) -> None:
    """`weights` may also be a name, or a folder in the working one, and then stays as it is."""
    weights = options.get("weights")
    if isinstance(weights, str) and weights != "random":
        beside = path.parent / weights
        if beside.is_dir() and not Path(weights).is_dir():
            options["weights"] = str(beside)
