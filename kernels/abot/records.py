"""The record of a chunk, and the checks on one that comes back, perhaps from a user's file."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tempoact.kernels.abot import inputs, saved, taehv
from tempoact.kernels.abot.dims import CHUNK_LATENTS, KEYS, Dims, Settings

_REBUILT_WINDOWS = 2  # each makes one more layer's keys exact, and brings the deeper ones closer


class Record(NamedTuple):
    """All that a chunk's refresh needs. It stands alone, since those before it may be missing."""

    seed: int
    chunk: int
    start: int  # its first latent frame
    base: int  # the frame that it saw at position 0
    action: int
    prompt: str  # not the embedding, which can be nine times the size of the latents
    event: str
    latents: Tensor  # [frames, C, H, W], in float32 or bfloat16

    def to_plain(self) -> dict[str, Any]:
        """Texts go as bytes, because two of the longest would overfill a payload's header."""
        texts = {"prompt": self.prompt.encode(), "event": self.event.encode()}
        is_narrow = self.latents.dtype == torch.bfloat16  # which NumPy lacks
        latents = self.latents.view(torch.int16) if is_narrow else self.latents
        return self._asdict() | texts | {"latents": latents}


def count_kept(settings: Settings) -> tuple[int, int]:
    """How many of the first and of the latest records a rebuild needs."""
    first = math.ceil((settings.sinks - settings.prefills) / CHUNK_LATENTS)
    latest_frames = max(_REBUILT_WINDOWS * settings.window, taehv.REMEMBERED_LATENTS)
    # Chunk 0 always counts: it uses up the opening, which has the references.
    return max(first, 1), math.ceil(latest_frames / CHUNK_LATENTS)


def parse_record(value: Any, dims: Dims, settings: Settings) -> Record:
    fields = inputs.check_fields(value, "a record", Record._fields)
    if missing := [name for name in Record._fields if name not in fields]:
        raise ValueError(f"a record lacks the key {missing[0]!r}")
    seed = _integer(fields, "seed", saved.SEEDS)
    chunk = _integer(fields, "chunk", saved.MAX_CHUNKS - 1)
    action = _integer(fields, "action", 2 ** len(KEYS))
    prompt, event = _text(fields, "prompt"), _text(fields, "event")
    if event and not settings.event_len:
        raise ValueError("a record has an event, which only Iris takes")
    latents = _latents(fields["latents"], dims, settings)
    # An export counts only chunks, so any other position would be lost in the next one.
    end, base = saved.position_after(chunk + 1, settings)
    start = end - len(latents)
    for name, expected in (("start", start), ("base", base)):
        if type(fields[name]) is not int or fields[name] != expected:
            raise ValueError(f"the record of chunk {chunk} must have the {name} {expected}")
    return Record(seed, chunk, start, base, action, prompt, event, latents)


def check_follows(record: Record, seed: int, chunks: int, settings: Settings) -> None:
    """Whether it may come next in a session that has this seed, and has made so many chunks."""
    if record.seed != seed:
        raise ValueError(f"a record has the seed {record.seed}, but its session has {seed}")
    if record.chunk < chunks:
        raise ValueError(f"the record of chunk {record.chunk} came after chunk {chunks - 1}")
    if record.chunk > chunks and chunks < count_kept(settings)[0]:
        raise ValueError(f"the record of chunk {chunks} is missing, and a rebuild needs it")


def _integer(fields: dict[str, Any], name: str, limit: int) -> int:
    value = fields[name]
    if type(value) is not int or not 0 <= value < limit:
        raise ValueError(f"a record's {name} must be an integer from 0 to {limit - 1}")
    return value


def _text(fields: dict[str, Any], name: str) -> str:
    try:
        text = bytes.decode(fields[name])
    except (TypeError, UnicodeDecodeError):
        raise ValueError(f"a record's {name} must be UTF-8 bytes") from None
    return inputs.check_text(text, f"a record's {name}")


def _latents(value: Any, dims: Dims, settings: Settings) -> Tensor:
    shape = CHUNK_LATENTS, dims.latent_channels, *settings.latent_size
    if not isinstance(value, np.ndarray) or value.dtype not in (np.float32, np.int16):
        raise ValueError("a record's latents must be an array of float32, or of bfloat16 as int16")
    if value.shape != shape:
        raise ValueError(
            f"a record's latents must have the shape {list(shape)}, not {list(value.shape)}"
        )
    latents = torch.from_numpy(value.copy())  # torch takes no read-only array
    return latents.view(torch.bfloat16) if latents.dtype == torch.int16 else latents
