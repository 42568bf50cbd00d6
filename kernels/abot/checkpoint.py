"""Finds a checkpoint's files, checks them, and moves their tensors to a device one at a time."""

import hashlib
import re
from collections import UserDict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, cast
from zipfile import is_zipfile

import torch
from safetensors import safe_open
from torch import Tensor

from tempoact import configs
from tempoact.errors import Error, require
from tempoact.kernels.abot.options import Options
from tempoact.kernels.abot.weights import Shapes, Weights, random_tensor

DIT_FILE = "diffusion_pytorch_model.safetensors"
TAEHV_FILES = ("taew2_2.safetensors", "taew2_2.pth")
VAE_FILE = "Wan2.2_VAE.pth"
TEXT_FILE = "models_t5_umt5-xxl-enc-bf16.pth"
TOKENIZER_FOLDER = "google/umt5-xxl"
TOKENIZER_FILE = f"{TOKENIZER_FOLDER}/tokenizer.json"
STARTS_FILE = "starts.safetensors"

_DIGEST_SAMPLES = 2**16
# The versions' tensors have the same names and shapes, so only a folder's name or extras tell.
_IRIS_FOLDER = "FantasyDecoder"
_NAMES = {
    "bidirectional": r"iris[-_]bit(?![a-z])",
    "0": r"0[-_.]5b[-_]lf",
    "iris": r"(?<![a-z])iris(?![a-z])|abot.*0[-_.]5(?![b\d])",
}


class Checkpoint:
    """A folder of weights, or seeded random ones if `folder` is None."""

    def __init__(self, options: Options, device: torch.device) -> None:
        self.folder = None if options.weights == "random" else _locate(options)
        self.digests: dict[str, bytes] = {}
        """A hash of each tensor that has been read through `weights`."""
        self._seed = options.weights_seed
        self._device = device

    def find(self, *names: str) -> Path:
        """The first of these files that exists."""
        assert self.folder is not None
        for name in names:
            if (self.folder / name).exists():
                return self.folder / name
        raise Error("bad_checkpoint", f"{self.folder} has no {' or '.join(names)}")

    def weights(self, shapes: Shapes, *file_names: str) -> Weights:
        """The tensors in `shapes`. Each look-up makes a new copy on the device."""
        stored = None if self.folder is None else _read_checked(self.find(*file_names), shapes)

        def fetch(name: str) -> Tensor:
            if stored is None:
                tensor = random_tensor(name, shapes[name], self._seed, str(self._device))
            else:
                tensor = stored[name].to(self._device, copy=True)
            self.digests[name] = _digest(tensor)
            return tensor

        return LazyWeights(shapes, fetch)

    def starts(self, shape: tuple[int, ...]) -> Tensor | None:
        """First-frame latents [n, *shape] for sessions that bring no image, if there are any."""
        if self.folder is None or not (path := self.folder / STARTS_FILE).exists():
            return None
        latents = read(path).get("latents")
        if latents is None or latents.shape[1:] != shape or not len(latents):
            raise Error("bad_checkpoint", f"{path} must hold `latents`, each of shape {shape}")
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


def _locate(options: Options) -> Path:
    source = options.weights
    if source.startswith("builtin:"):
        folder = Path(configs.__file__).parent / source.removeprefix("builtin:")
    else:
        folder = Path(source).expanduser()
    _check_version(options, folder)
    if folder.is_dir():
        return folder
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source):
        raise Error("bad_checkpoint", f"weights = {source!r}: there is no folder {folder}")
    wanted = [DIT_FILE, STARTS_FILE, *TAEHV_FILES]
    wanted += [TEXT_FILE, f"{TOKENIZER_FOLDER}/*"] if options.text_encoder == "umt5" else []
    wanted += [VAE_FILE] if options.image_encoder == "wan" else []
    hub = require("huggingface_hub", "abot")
    try:
        return Path(hub.snapshot_download(source, allow_patterns=wanted))
    except Exception as error:
        problem = f"{source} is not a folder, and fetching it from Hugging Face failed: {error}"
        raise Error("bad_checkpoint", problem) from error


def _named_version(folder: Path) -> str | None:
    """By the innermost name that tells. Above the folder, a name could as well be its owner's."""
    for depth, part in enumerate(reversed(folder.parts)):
        for version, pattern in _NAMES.items():
            if (not depth or "abot" in part.lower()) and re.search(pattern, part.lower()):
                return version
    return None


def _check_version(options: Options, folder: Path) -> None:
    real = folder.resolve() if folder.is_dir() else folder
    named = _named_version(real) or _named_version(folder)
    if named != "bidirectional" and (folder / _IRIS_FOLDER).exists():
        named = "iris"
    if named in (None, options.settings.version):
        return
    if named == "bidirectional":
        problem = "is the bidirectional model, which cannot stream"
    elif named == "iris":
        problem = 'is ABot-World Iris, and would run wrongly as version 0: set version = "iris"'
    else:
        problem = "is version 0 of ABot-World, and would run wrongly as Iris: set version = 0"
    raise Error("bad_checkpoint", f"weights = {options.weights!r} {problem}")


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
