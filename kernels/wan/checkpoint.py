"""Finds a checkpoint's files, checks them, and moves their tensors to a device one at a time."""

import hashlib
import re
from collections import UserDict
from collections.abc import Callable, Iterable
from itertools import chain
from pathlib import Path
from typing import Any, cast
from zipfile import is_zipfile

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from tempoact import configs
from tempoact.errors import Error, require
from tempoact.kernels.identity import describe_file
from tempoact.kernels.state.checksums import checksum
from tempoact.kernels.wan.options import Options
from tempoact.kernels.wan.weights import Shapes, Weights, random_tensor

TAEHV_FILES = ("taew2_2.safetensors", "taew2_2.pth")
VAE_FILE = "Wan2.2_VAE.pth"
TEXT_FILE = "models_t5_umt5-xxl-enc-bf16.pth"
TOKENIZER_FOLDER = "google/umt5-xxl"
TOKENIZER_FILE = f"{TOKENIZER_FOLDER}/tokenizer.json"
STARTS_FILE = "starts.safetensors"

_DIGEST_SAMPLES = 2**16


class Checkpoint:
    """Folders of weights, of which the first has the DiT. With none, the weights are random."""

    def __init__(self, options: Options, device: torch.device) -> None:
        self.folders = [] if options.weights == "random" else _gather(options)
        self.digests: dict[str, bytes] = {}
        """A hash of a sample of each tensor that has been read through `weights`."""
        self.parts: dict[str, str] = {}
        """A checksum of all that has been read from files, by its file and its name there."""
        self._seed = options.weights_seed
        self._device = device

    def find(self, *names: str) -> Path:
        """The first of these files that exists."""
        return _find(self.folders, names)

    def encoder(self, name: str) -> Path:
        """The file of a pretrained encoder or its tokenizer."""
        path = self.find(name)
        if path.suffix == ".json":
            self.parts[name] = describe_file(path)
        else:
            stored = read(path)  # whose names may have any prefix
            self.parts[name] = checksum(np.array([checksum(stored[x]) for x in sorted(stored)]))
        return path

    def weights(self, shapes: Shapes, *file_names: str) -> Weights:
        """The tensors in `shapes`. Each look-up makes a new copy on the device."""
        stored = _read_checked(self.find(*file_names), shapes) if self.folders else None

        def fetch(name: str) -> Tensor:
            if stored is None:
                tensor = random_tensor(name, shapes[name], self._seed, str(self._device))
            else:
                self.parts[f"{file_names[0]}[{name!r}]"] = checksum(tensor := stored[name])
                tensor = tensor.to(self._device, copy=True)
            self.digests[name] = _digest(tensor)
            return tensor

        return LazyWeights(shapes, fetch)

    def starts(self, shape: tuple[int, ...]) -> Tensor | None:
        """First-frame latents [n, *shape] for sessions that bring no image, if there are any."""
        if not self.folders or not (path := self.folders[0] / STARTS_FILE).exists():
            return None
        latents = read(path).get("latents")
        if latents is None or latents.shape[1:] != shape or not len(latents):
            raise Error("bad_checkpoint", f"{path} must hold `latents`, each of shape {shape}")
        self.parts[STARTS_FILE] = checksum(latents)
        return latents.to(self._device, torch.float32, copy=True)


def read(path: Path, known_name: str | None = None) -> Weights:
    """Map a file into memory. Its pages are read on use, and the system can drop them again.

    Trainers' wrappers put a prefix on every name. Whatever precedes `known_name` is taken off.
    """
    try:
        stored = _map_safetensors(path) if path.suffix == ".safetensors" else _map_torch(path)
    except Error:
        raise
    except Exception as error:  # each format has several exception types of its own
        raise Error("bad_checkpoint", f"cannot read {path}: {error}") from error
    if known_name is None or known_name in stored:
        return stored
    prefixes = sorted(x.removesuffix(known_name) for x in stored if x.endswith(f".{known_name}"))
    if len(prefixes) > 1:
        raise Error("bad_checkpoint", f"{path} holds several models: {', '.join(prefixes)}")
    prefix = "".join(prefixes)
    names = [name.removeprefix(prefix) for name in stored if name.startswith(prefix)]
    return LazyWeights(names, lambda name: stored[prefix + name])


def _map_safetensors(path: Path) -> Weights:
    """Each tensor has a mapping of its own, so that its pages leave the process with it."""

    def fetch(name: str) -> Tensor:
        with safe_open(path, "pt") as file:
            return cast(Tensor, file.get_tensor(name))

    with safe_open(path, "pt") as file:
        return LazyWeights(file.keys(), fetch)


def _map_torch(path: Path) -> Weights:
    stored = torch.load(path, map_location="cpu", weights_only=True, mmap=is_zipfile(path))
    if not isinstance(stored, dict) or not all(isinstance(x, Tensor) for x in stored.values()):
        raise Error("bad_checkpoint", f"{path} is not a table of tensors")
    return stored


def check_shapes(path: Path, stored: Weights, shapes: Shapes) -> None:
    for name, shape in shapes.items():
        if name not in stored:
            raise Error("bad_checkpoint", f"{path} has no tensor {name}")
        if (found := tuple(stored[name].shape)) != shape:
            raise Error("bad_checkpoint", f"{path}: {name} has shape {found}, not {shape}")


def _read_checked(path: Path, shapes: Shapes) -> Weights:
    whole = read(path, next(iter(shapes)))

    def fetch(name: str) -> Tensor:
        # A TAEHV file may be trained for a larger stride in time: its last frames' rows apply.
        grows = re.fullmatch(r"decoder\.\d+\.conv\.weight", name)
        return whole[name][-shapes[name][0] :] if grows else whole[name]

    stored = LazyWeights(whole, fetch)
    check_shapes(path, stored, shapes)
    if extra := [name for name in stored if name.startswith("blocks.") and name not in shapes]:
        raise Error("bad_checkpoint", f"{path} has {extra[0]}, which these dimensions do not use")
    return stored


def as_folder(source: str) -> Path:
    """Which need not exist, since a source may also be a name on Hugging Face."""
    if source.startswith("builtin:"):
        return Path(configs.__file__).parent / source.removeprefix("builtin:")
    return Path(source).expanduser()


def _gather(options: Options) -> list[Path]:
    """Each further source is asked only for what those before it lack."""
    if problem := options.family.wrong_weights(as_folder(options.weights)):
        raise Error("bad_checkpoint", f"weights = {options.weights!r} {problem}")
    wanted: list[tuple[str, ...]] = [TAEHV_FILES]
    wanted += [(TEXT_FILE,), (TOKENIZER_FILE,)] if options.text_encoder == "umt5" else []
    wanted += [(VAE_FILE,)] if options.image_encoder == "wan" else []
    own = options.family.dit_file, STARTS_FILE
    folders = [_fetch(options.weights, [*own, *chain(*wanted)])]
    _find(folders, own[:1])  # before gigabytes more are fetched
    for source in options.extra_weights:
        if wanted := [names for names in wanted if not _existing(folders, names)]:
            folders.append(_fetch(source, [*chain(*wanted)]))
    return folders


def _fetch(source: str, names: list[str]) -> Path:
    if (folder := as_folder(source)).is_dir():
        return folder
    if folder.exists():
        raise Error("bad_checkpoint", f"weights {source!r} is a file: name its folder")
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source):
        raise Error("bad_checkpoint", f"weights {source!r}: there is no folder {folder}")
    hub = require("huggingface_hub", "abot")
    try:
        return Path(hub.snapshot_download(source, allow_patterns=names))
    except Exception as error:
        problem = f"{source} is not a folder, and fetching it from Hugging Face failed: {error}"
        raise Error("bad_checkpoint", problem) from error


def _existing(folders: list[Path], names: tuple[str, ...]) -> list[Path]:
    return [folder / name for folder in folders for name in names if (folder / name).exists()]


def _find(folders: list[Path], names: tuple[str, ...]) -> Path:
    if found := _existing(folders, names):
        return found[0]
    others = "".join(f", and nor has {folder}" for folder in folders[1:])
    raise Error("bad_checkpoint", f"{folders[0]} has no {' or '.join(names)}{others}")


def _digest(tensor: Tensor) -> bytes:
    """Hash a small tensor whole, and an even sample of a large one."""
    if tensor.is_meta:
        return b""
    stride = tensor.numel() // _DIGEST_SAMPLES | 1  # odd, so as to visit every column
    sample = tensor.flatten()[::stride].float().contiguous()
    return hashlib.sha256(sample.cpu().numpy().tobytes()).digest()


class LazyWeights(UserDict[str, Any]):
    def __init__(self, names: Iterable[str], fetch: Callable[[str], Tensor]) -> None:
        self.data = dict.fromkeys(names, fetch)

    def __getitem__(self, name: str) -> Any:
        return self.data[name](name)
