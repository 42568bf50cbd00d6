"""The keys of a config's [model_options], and the checkpoint that they name."""

import hashlib
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

import msgspec

from tempoact.errors import Error, explaining_os_errors, require
from tempoact.kernels.identity import Fingerprint, describe_file
from tempoact.validation import PositiveFloat, PositiveInt

FINGERPRINT_PREFIX = "lerobot-"

_TRAINING_SUBFOLDER = "pretrained_model"
_NEEDED = ("config.json", "policy_preprocessor.json", "policy_postprocessor.json")
# Weights, configs and tokenizers. A repository's pickles are never fetched.
_FETCHED = ("*.safetensors", "*.json", "*.model", "*.txt", "*.jinja")
_READ_BYTES = 2**20


@dataclass(frozen=True, kw_only=True)
class Options:
    """docs/reference/bridges.md explains each."""

    weights: str
    revision: str | None = None
    rate: PositiveFloat | None = None
    action_steps: PositiveInt | None = None
    cameras: dict[str, tuple[PositiveInt, PositiveInt]] = field(default_factory=dict)
    robot_type: str = ""
    rtc: Literal["auto", "guided", "trained", "off"] = "auto"
    rtc_horizon: PositiveInt | None = None
    statistics: str | None = None
    statistics_prefix: str = ""
    trust_remote_code: bool = False


def find_checkpoint(options: Options) -> Path:
    folder = Path(options.weights).expanduser()
    if not folder.is_dir():
        folder = _download(options)
    if (folder / _TRAINING_SUBFOLDER).is_dir():
        folder /= _TRAINING_SUBFOLDER
    missing = [name for name in _NEEDED if not (folder / name).is_file()]
    if not any(folder.glob("model*.safetensors")):
        missing.append("model.safetensors")
    if missing:
        text = f"{folder} is no LeRobot policy with its processors: it lacks {', '.join(missing)}"
        raise Error("bad_checkpoint", text)
    return folder


def find_statistics(options: Options) -> Path | None:
    if options.statistics is None:
        return None
    given = Path(options.statistics).expanduser()
    for path in (given, given / "stats.json", given / "meta" / "stats.json"):
        if path.is_file():
            return path
    raise Error("bad_config", f"statistics: {given} is no file, and has no meta/stats.json")


def fingerprint(folder: Path, options: Options) -> str:
    """It follows all that decides the actions, and not where the files lie."""
    settings = asdict(options) | {"weights": None, "revision": None}
    # Where they are not used, these leave the fingerprints of earlier releases as they were.
    del settings["statistics"], settings["trust_remote_code"]
    if not options.statistics_prefix:
        del settings["statistics_prefix"]
    digest = hashlib.sha256(msgspec.json.encode(settings, order="sorted"))
    parts = {f"the option {name}": repr(value) for name, value in settings.items()}
    paths = [folder / "config.json", *folder.glob("model*.safetensors"), *folder.glob("policy_*")]
    paths += folder.rglob("*.py") if options.trust_remote_code else ()
    files = {str(path.relative_to(folder)): path for path in sorted(filter(Path.is_file, paths))}
    if statistics := find_statistics(options):
        files["the statistics"] = statistics
    for name, path in files.items():
        digest.update(f"{name} {path.stat().st_size}".encode())
        with explaining_os_errors("bad_checkpoint", f"read {path}"), path.open("rb") as file:
            parts[name] = describe_file(path)
            while block := file.read(_READ_BYTES):
                digest.update(block)
    return Fingerprint(FINGERPRINT_PREFIX + digest.hexdigest()[:32], parts)


def _download(options: Options) -> Path:
    name = options.weights
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        raise Error("bad_checkpoint", f"weights = {name!r}: there is no such folder")
    fetch = require("huggingface_hub", "lerobot").snapshot_download
    patterns = [*_FETCHED, "*.py"] if options.trust_remote_code else list(_FETCHED)
    try:
        return Path(fetch(name, revision=options.revision, allow_patterns=patterns))
    except Exception as error:
        text = f"{name} is not a folder, and fetching it from Hugging Face failed: {error}"
        raise Error("bad_checkpoint", text) from error
