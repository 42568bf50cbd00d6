"""A model's version, derived from its weights and its options."""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from tempoact.kernels.contents import SCALARS, Contents, Place, is_array, is_table
from tempoact.kernels.model import Model
from tempoact.kernels.scratch import Scratch
from tempoact.kernels.state.checksums import checksum

OPTIONS = "_tempoact_options"  # the attribute in which a model carries its `model_options`

_DIGEST = re.compile(r"\+[0-9a-f]{16}\b")
_DEVICE = re.compile(r"(cpu|cuda|mps|xpu)(:\d+)?")
_FILE_NAME = re.compile(r"\S*\w\.[A-Za-z]\w{0,10}")
_MOST_PARTS = 64  # as many as a map in a message can have
# An engine keeps these to itself, whereas the others are loaded as arrays, which are counted.
_ENGINE_FILES = (".engine", ".gguf", ".onnx", ".pb", ".plan", ".tflite", ".trt", ".ubj")
_ARRAY_FILES = (
    ".bin",
    ".ckpt",
    ".h5",
    ".joblib",
    ".npy",
    ".npz",
    ".pkl",
    ".pt",
    ".pth",
    ".safetensors",
)


class Fingerprint(str):
    """One that knows what it was made of, so that the hub can say in what two of them differ."""

    __slots__ = ("name_covers_state", "parts")
    parts: dict[str, str]
    name_covers_state: bool  # the name alone fixes how an exported state goes on

    def __new__(
        cls, text: str, parts: Mapping[str, str], name_covers_state: bool = False
    ) -> "Fingerprint":
        self = super().__new__(cls, text)
        self.parts, self.name_covers_state = _summarise(parts), name_covers_state
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def derive(name: str, parts: Mapping[str, str], name_covers_state: bool = False) -> Fingerprint:
    """A model that has neither weights nor options goes by its name alone."""
    text = f"{name}+{_hash(sorted(parts.items()))}" if parts else name
    return Fingerprint(text, parts, name_covers_state)


def name_of(fingerprint: str) -> str:
    """Without its weights. Saves and profiles of earlier releases have no more than this."""
    return _DIGEST.sub("", fingerprint)


def find_parts(root: Any, path: str, options: Mapping[str, Any]) -> dict[str, str]:
    """What decides a model's results, by where it is kept. Caches and counters are left out."""
    contents, attributes = Contents(root, path), getattr(root, "__dict__", {})
    # What its constructor takes is an option, even if the code that uses it is not the user's.
    constructor = getattr(type(root).__init__, "__code__", None)
    used = contents.names | {*options, *getattr(constructor, "co_varnames", ())}
    places = [place for place in contents.places if _is_used(place, root, used)]
    for name, value in options.items():
        kept = attributes.get(name)
        are_scalars = isinstance(kept, SCALARS) and isinstance(value, SCALARS)
        if not (kept is value or (are_scalars and kept == value)):
            places += Contents(value, f"the option {name}").places
    scratch = Scratch(contents)
    places = [place for place in places if place not in scratch]
    parts = {_tidy(each.path): text for each in places if (text := _describe(each)) is not None}
    has_arrays = any(is_array(each.value) for each in places)
    suffixes = _ENGINE_FILES if has_arrays else (*_ENGINE_FILES, *_ARRAY_FILES)
    named = (each for each in places if _is_path(each.value) and each.is_own)
    return parts | {x.path: text for x in named if (text := _read_files(x.value, suffixes))}


def describe_file(path: Path) -> str:
    return checksum(np.memmap(path, mode="r")) if path.stat().st_size else "empty"


def _is_used(place: Place, root: Any, used: set[str]) -> bool:
    """A model may note things that it never reads again, such as when it was loaded."""
    for each in place.lineage():
        is_note = each.owner is root and each.is_own and not is_array(place.value)
        if each.name == OPTIONS or (
            each.name not in used and (is_note or isinstance(each.owner, type))
        ):
            return False
    return True


def _describe(place: Place) -> str | None:
    """None for what does not count, such as anything that says where the model runs."""
    value = place.value
    if is_array(value):
        try:
            return checksum(value)
        except (TypeError, ValueError, RuntimeError):  # it has no values yet, or is a random key
            return type(value).__name__
    if isinstance(value, Model) and place.parent and type(value).__module__.startswith("tempoact."):
        return _hash(value.fingerprint())
    if not place.is_own or value is None or _is_path(value):
        return None
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, bool | int | float | complex):
        is_pid = "pid" in place.name.lower() and value == os.getpid()
        return None if is_pid else str(value).removesuffix(".0")
    if isinstance(value, str | bytes):  # hashed, since it may be a secret
        return None if isinstance(value, str) and _DEVICE.fullmatch(value) else _hash(value)
    if is_table(value):
        items = value.items() if isinstance(value, dict) else value
        return _hash(
            sorted(map(repr, items)) if isinstance(value, dict | set | frozenset) else value
        )
    return None


def _is_path(value: Any) -> bool:
    """Equal weights lie at other paths on other hosts."""
    if not isinstance(value, str) or not 0 < len(value) < 1024 or not value.strip("./"):
        return isinstance(value, PurePath)
    if value.startswith(("/", "./", "../", "~/")) or _FILE_NAME.fullmatch(value):
        return True
    # A word such as "train" stays a word, though a folder of that name may come and go.
    has_weights = bool(_find_files(value, (*_ENGINE_FILES, *_ARRAY_FILES)))
    return has_weights or ("/" in value and os.path.exists(value))  # noqa: PTH110 - never raises


def _read_files(named: str | PurePath, suffixes: tuple[str, ...]) -> str | None:
    with suppress(OSError):
        if files := _find_files(named, suffixes):
            return _hash(list(map(describe_file, files)))
    return None


def _find_files(named: str | PurePath, suffixes: tuple[str, ...]) -> list[Path]:
    with suppress(OSError, RuntimeError, ValueError):
        path = Path(named).expanduser()
        files = sorted(path.iterdir()) if path.is_dir() else [path]
        return [each for each in files if each.suffix in suffixes and each.is_file()]
    return []


def _tidy(path: str) -> str:
    return path.replace("._orig_mod", "")  # torch.compile's wrapper


def _summarise(parts: Mapping[str, str]) -> dict[str, str]:
    """Join the deepest paths until they are few."""
    depth = 8
    while len(parts) > _MOST_PARTS:
        groups = defaultdict(list)
        for path, text in sorted(parts.items()):
            groups["".join(re.split(r"(?=[.\[])", path)[:depth]) or "its weights"].append(text)
        parts = {path: x[0] if len(x) == 1 else _hash(x) for path, x in groups.items()}
        depth -= 1
    return {f"{path:.100}": f"{text:.40}" for path, text in parts.items()}


def _hash(value: Any) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
