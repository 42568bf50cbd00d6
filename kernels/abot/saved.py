"""An exported session, and the checks on one that comes back, perhaps from a user's file."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tempoact.errors import Error
from tempoact.kernels.abot.dims import CHUNK_LATENTS, Dims, Settings
from tempoact.kernels.abot.inputs import MAX_PROMPT_CHARACTERS

SEEDS = 2**64
MAX_CHUNKS = 2**40  # far inside the range in which positions are exact


class Saved(NamedTuple):
    seed: int
    chunk: int
    prompt: str
    prompt_embedding: Tensor  # much smaller than the text keys that follow from it
    tensors: dict[str, Any]


def parse(exported: Any, dims: Dims, settings: Settings, dtype: torch.dtype) -> Saved:
    if not isinstance(exported, dict) or set(exported) != set(Saved._fields):
        raise _bad(f"it must be a dict with the keys {', '.join(Saved._fields)}")
    saved = Saved(**exported)
    for name, limit in (("seed", SEEDS), ("chunk", MAX_CHUNKS)):
        if type(exported[name]) is not int or not 0 <= exported[name] < limit:
            raise _bad(f"{name} must be an integer from 0 to {limit - 1}")
    if not isinstance(saved.prompt, str) or len(saved.prompt) > MAX_PROMPT_CHARACTERS:
        raise _bad(f"prompt must be a string of up to {MAX_PROMPT_CHARACTERS} characters")
    if not isinstance(saved.tensors, dict):
        raise _bad("tensors must be a dict")
    embedding = saved.prompt_embedding
    tokens = len(embedding) if isinstance(embedding, Tensor) and embedding.dim() else 1
    shape = min(tokens, dims.text_len - settings.event_len), dims.text_dim
    _check("prompt_embedding", embedding, shape, dtype)
    return saved


def position_after(chunks: int, settings: Settings) -> tuple[int, int]:
    """The frames made and the frame at position 0. The format counts chunks, all of them whole."""
    given, limit = int(settings.prefills), settings.position_limit
    first = (limit - given) // CHUNK_LATENTS + 1  # so many chunks pass the limit
    period = (limit - settings.window) // CHUNK_LATENTS + 1
    rebased_end = given + CHUNK_LATENTS * (chunks - (chunks - first) % period)
    return given + CHUNK_LATENTS * chunks, rebased_end - settings.window if chunks >= first else 0


def copy_tensors(tensors: dict[str, Any], targets: dict[str, Tensor]) -> None:
    if odd := tensors.keys() ^ targets.keys():
        raise _bad(f"the tensor {min(map(str, odd)):.40} is missing or unexpected")
    for name, target in targets.items():
        _check(name, tensors[name], tuple(target.shape), target.dtype)
        target.copy_(tensors[name])


def _check(name: str, value: Any, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    if not isinstance(value, Tensor) or value.shape != shape or value.dtype != dtype:
        raise _bad(f"{name} must be a {dtype} tensor of shape {list(shape)}")


def _bad(problem: str) -> Error:
    return Error("bad_snapshot", f"this is not a state of this ABot-World model: {problem}")
