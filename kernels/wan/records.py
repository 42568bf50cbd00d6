"""The record of a chunk, and the checks on one that comes back, perhaps from a user's file."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tempoact.kernels.wan import inputs, saved, taehv
from tempoact.kernels.wan.dims import CHUNK_LATENTS, Settings
from tempoact.kernels.wan.family import Action
from tempoact.kernels.wan.options import Options

_REBUILT_WINDOWS = 2  # each makes one more layer's keys exact, and brings the deeper ones closer
_MOST_RECORDS = 32  # 14.4 MB at full size, which leaves a save of 25 MB room for its pictures


class Record(NamedTuple):
    """All that a chunk's refresh needs. It stands alone, since those before it may be missing."""

    seed: int
    chunk: int
    start: int  # its first latent frame
    base: int  # the frame that it saw at position 0
    action: Action
    prompt: str  # not the embedding, which can be nine times the size of the latents
    event: str
    latents: Tensor  # [frames, C, H, W], in float32 or bfloat16

    def to_plain(self) -> dict[str, Any]:
        """Texts go as bytes, because two of the longest would overfill a payload's header."""
        texts = {"prompt": self.prompt.encode(), "event": self.event.encode()}
        is_narrow = self.latents.dtype == torch.bfloat16  # which NumPy lacks
        latents = self.latents.view(torch.int16) if is_narrow else self.latents
        return self._asdict() | texts | {"latents": latents}


def count_kept(options: Options) -> tuple[int, int]:
    """How many of the first and of the latest records a rebuild needs, if all chunks are short."""
    settings, shortest = options.settings, min(options.lengths)

    def covering(frames: int, length: int) -> int:
        return math.ceil(max(frames, taehv.REMEMBERED_LATENTS) / length)

    # Chunk 0 is whole, and always counts: it uses up the opening, which has the references.
    later_sinks = max(0, settings.sinks - options.prefilled_frames - CHUNK_LATENTS)
    first = 1 + math.ceil(later_sinks / shortest)
    # Whole chunks pay for each record that short ones need, so those get no more than the ring.
    ring = settings.window - settings.sinks
    short = min(covering(_REBUILT_WINDOWS * ring, shortest), _MOST_RECORDS - first)
    whole = covering(_REBUILT_WINDOWS * settings.window, CHUNK_LATENTS)
    return first, max(whole, short, covering(ring, shortest))


def parse_record(value: Any, options: Options) -> Record:
    """`check_follows` checks its position."""
    fields = inputs.check_fields(value, "a record", Record._fields)
    if missing := [name for name in Record._fields if name not in fields]:
        raise ValueError(f"a record lacks the key {missing[0]!r}")
    seed = inputs.check_integer(fields["seed"], "a record's seed", saved.SEEDS)
    chunk = inputs.check_integer(fields["chunk"], "a record's chunk", saved.MAX_CHUNKS - 1)
    action = options.family.check_action(fields["action"])
    prompt, event = _text(fields, "prompt"), _text(fields, "event")
    if event and not options.settings.event_len:
        raise ValueError("a record has an event, which this model does not take")
    frame = options.dims.latent_channels, *options.settings.latent_size
    lengths = options.lengths if chunk else [CHUNK_LATENTS]
    latents = _latents(fields["latents"], [[length, *frame] for length in lengths])
    return Record(seed, chunk, fields["start"], fields["base"], action, prompt, event, latents)


def check_follows(
    record: Record, seed: int, chunks: int, end: int, base: int, settings: Settings
) -> None:
    """Whether it may come next in a session with this seed, number of chunks and position."""
    if record.seed != seed:
        raise ValueError(f"a record has the seed {record.seed}, but its session has {seed}")
    gap = record.chunk - chunks
    if gap < 0:
        raise ValueError(f"the record of chunk {record.chunk} came after chunk {chunks - 1}")
    if gap and (not chunks or end < settings.sinks):
        raise ValueError(f"the record of chunk {chunks} is missing, and a rebuild needs it")
    _check_position(record, "start", range(end + gap, end + CHUNK_LATENTS * gap + 1))
    end = record.start + len(record.latents)
    base = settings.rebase(base, end)
    _check_position(record, "base", settings.bases(end) if gap else range(base, base + 1))


def _check_position(record: Record, name: str, possible: range) -> None:
    value = getattr(record, name)
    if type(value) is not int or value not in possible:
        wanted = possible[0] if len(possible) == 1 else f"{possible[0]} to {possible[-1]}"
        raise ValueError(f"the record of chunk {record.chunk} must have the {name} {wanted}")


def _text(fields: dict[str, Any], name: str) -> str:
    try:
        text = bytes.decode(fields[name])
    except (TypeError, UnicodeDecodeError):
        raise ValueError(f"a record's {name} must be UTF-8 bytes") from None
    return inputs.check_text(text, f"a record's {name}")


def _latents(value: Any, shapes: list[list[int]]) -> Tensor:
    if not isinstance(value, np.ndarray) or value.dtype not in (np.float32, np.int16):
        raise ValueError("a record's latents must be an array of float32, or of bfloat16 as int16")
    if (shape := list(value.shape)) not in shapes:
        wanted = " or ".join(map(str, shapes))
        raise ValueError(f"a record's latents must have the shape {wanted}, not {shape}")
    latents = torch.from_numpy(value.copy())  # torch takes no read-only array
    return latents.view(torch.bfloat16) if latents.dtype == torch.int16 else latents
