"""A model's version, derived from its weights and its options."""

import ast
import hashlib
import inspect
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum
from pathlib import Path, PurePath
from types import ModuleType
from typing import Any

import numpy as np

from tempoact.kernels.contents import SCALARS, Contents, Place, is_array, is_table
from tempoact.kernels.deferred import find_named_files, load_cached, reads_files
from tempoact.kernels.libraries import is_shown_whole, read_settings
from tempoact.kernels.model import Model
from tempoact.kernels.scratch import Scratch
from tempoact.kernels.source import parse
from tempoact.kernels.state.checksums import checksum

OPTIONS = "_tempoact_options"  # the attribute in which a model carries its `model_options`

_DIGEST = re.compile(r"\+[0-9a-f]{16}\b")
_DEVICE = re.compile(r"(cpu|cuda|mps|xpu)(:\d+)?")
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
_OTHER_FILES = (".csv", ".json", ".jsonl", ".log", ".model", ".toml", ".txt", ".yaml", ".yml")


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
    scratch = Scratch(contents := Contents(root, path))
    if cached := load_cached(scratch):
        also = [Place(name, value, True, contents.places[0]) for name, value in cached.items()]
        scratch = Scratch(contents := Contents(root, path, also=also))
    # What its constructor takes is an option, even if the code that uses it is not the user's.
    constructor = getattr(type(root).__init__, "__code__", None)
    used = contents.names | {*options, *getattr(constructor, "co_varnames", ())}
    places = [x for x in contents.places if _is_used(x, root, used) and x not in scratch]
    attributes = {each.name: each.value for each in places if each.owner is root}
    for name, value in options.items():
        kept = attributes.get(name)
        are_scalars = isinstance(kept, SCALARS) and isinstance(value, SCALARS)
        if not (kept is value or (are_scalars and kept == value)):
            given = Contents(value, f"the option {name}").places
            places += [each for each in given if each not in scratch]
    parts = {_tidy(x.path): text for x in places if (text := _describe(x, root)) is not None}
    is_loaded = any(is_array(each.value) for each in places) and not reads_files(contents.names)
    suffixes = _ENGINE_FILES if is_loaded else (*_ENGINE_FILES, *_ARRAY_FILES)
    named = {each.path: each.value for each in places if each.is_own and _is_path(each.value)}
    named |= {text: text for text in find_named_files(scratch) if _is_path(text)}
    return parts | {x: text for x, file in named.items() if (text := _read_files(file, suffixes))}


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


def _describe(place: Place, root: Any) -> str | None:
    """None for what does not count, such as anything that says where the model runs."""
    value = place.value
    if is_array(value):
        if isinstance(value, np.ndarray) and value.dtype.kind == "O":
            return _hash(value.tolist())
        try:
            return checksum(value)
        except (TypeError, ValueError, RuntimeError):  # it has no values yet, or is a random key
            return type(value).__name__
    if isinstance(value, Model) and place.parent and type(value).__module__.startswith("tempoact."):
        return _hash(value.fingerprint())
    if settings := read_settings(value):
        return _hash(settings)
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
    if is_shown_whole(value):
        return _hash(value)
    return None if value is root else _name_choice(place)


def _name_choice(place: Place) -> str | None:
    """A function or a class that is kept as data, as an activation is, and not just called."""
    value = place.value
    is_code = isinstance(value, type | ModuleType | np.ufunc) or inspect.isroutine(value)
    is_code |= callable(value) and hasattr(value, "__wrapped__")
    name = str(getattr(value, "__name__", ""))
    # A module's name is often an alias, and a script's is another in each process.
    is_import = isinstance(value, ModuleType) and isinstance(place.owner, ModuleType)
    if not is_code or is_import or place.name in (name, "__wrapped__", "__class__"):
        return None
    if name == "<lambda>" and inspect.isfunction(value):
        return _hash([ast.unparse(each) for each in parse(value.__code__)])
    return name


def _is_path(value: Any) -> bool:
    """Equal weights lie at other paths on other hosts."""
    if not isinstance(value, str) or not 0 < len(value) < 1024 or not value.strip("./"):
        return isinstance(value, PurePath)
    exists = os.path.exists(os.path.expanduser(value))  # noqa: PTH110, PTH111 - these never raise
    if value.startswith(("/", "./", "../", "~/")):
        return exists or " " not in value or value.count("/") > 1  # "/imagine a cat" is text
    if " " not in value and value.endswith((*_ENGINE_FILES, *_ARRAY_FILES, *_OTHER_FILES)):
        return True
    # "train" and "runs/train" stay text, though a folder of that name may come and go.
    is_file = exists and not {".", "/"}.isdisjoint(value) and Path(value).is_file()
    return is_file or bool(_find_files(value, (*_ENGINE_FILES, *_ARRAY_FILES)))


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
