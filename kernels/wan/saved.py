"""An exported session, and the checks on one that comes back, perhaps from a user's file."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tempoact.errors import Error
from tempoact.kernels.wan.dims import CHUNK_LATENTS
from tempoact.kernels.wan.inputs import MAX_PROMPT_CHARACTERS
from tempoact.kernels.wan.options import Options

SEEDS = 2**64
MAX_CHUNKS = 2**40  # far inside the range in which positions are exact


class Position(NamedTuple):
    end: int  # the number of latent frames made
    base: int  # the frame at position 0
    shortest: int  # the cache is saved as far back as a next chunk of this length sees


class Saved(NamedTuple):
    seed: int
    chunk: int
    prompt: str
    prompt_embedding: Tensor  # much smaller than the text keys that follow from it
    tensors: dict[str, Any]
    position: Position

    def to_plain(self) -> dict[str, Any]:
        return self._asdict() | {"position": self.position._asdict()}


def parse(exported: Any, options: Options, dtype: torch.dtype) -> Saved:
    if not isinstance(exported, dict) or {*exported, "position"} != set(Saved._fields):
        raise _bad(f"it must be a dict with the keys {', '.join(Saved._fields[:-1])}")
    for name, limit in (("seed", SEEDS), ("chunk", MAX_CHUNKS)):
        if type(exported[name]) is not int or not 0 <= exported[name] < limit:
            raise _bad(f"{name} must be an integer from 0 to {limit - 1}")
    fields: dict[str, Any] = {**exported, "position": _parse_position(exported, options)}
    saved = Saved(**fields)
    if not isinstance(saved.prompt, str) or len(saved.prompt) > MAX_PROMPT_CHARACTERS:
        raise _bad(f"prompt must be a string of up to {MAX_PROMPT_CHARACTERS} characters")
    if not isinstance(saved.tensors, dict):
        raise _bad("tensors must be a dict")
    embedding = saved.prompt_embedding
    tokens = len(embedding) if isinstance(embedding, Tensor) and embedding.dim() else 1
    shape = min(tokens, options.dims.text_len - options.settings.event_len), options.dims.text_dim
    _check("prompt_embedding", embedding, shape, dtype)
    return saved


def _parse_position(exported: dict[str, Any], options: Options) -> Position:
    """A stored state may have no position, if all its chunks were whole."""
    chunks, settings = exported["chunk"], options.settings
    whole = _after_whole_chunks(chunks, options)
    fields = exported.get("position", whole._asdict())
    types = {name: type(x) for name, x in fields.items()} if isinstance(fields, dict) else None
    if types != dict.fromkeys(Position._fields, int):
        raise _bad(f"position must be a dict of the integers {', '.join(Position._fields)}")
    end, base, shortest = position = Position(**fields)
    earliest = whole.end - (CHUNK_LATENTS - 1) * max(0, chunks - 1)
    is_reachable = earliest <= end <= whole.end and base in settings.bases(end)
    if not (is_reachable and 1 <= shortest <= CHUNK_LATENTS):
        raise _bad(f"its position is not one that {chunks} chunks can lead to")
    return position


def _after_whole_chunks(chunks: int, options: Options) -> Position:
    settings = options.settings
    given, limit = options.prefilled_frames, settings.position_limit
    first = (limit - given) // CHUNK_LATENTS + 1  # so many chunks pass the limit
    period = (limit - settings.window) // CHUNK_LATENTS + 1
    rebased_end = given + CHUNK_LATENTS * (chunks - (chunks - first) % period)
    base = rebased_end - settings.window if chunks >= first else 0
    return Position(given + CHUNK_LATENTS * chunks, base, CHUNK_LATENTS)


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
    return Error("bad_snapshot", f"this is not a state of this model: {problem}")
