"""What a session hands to its user."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from tempoact.actors.messages import client
from tempoact.kernels.model import Form
from tempoact.transport.wire import h264, jpeg, video
from tempoact.transport.wire.payload import unpack

Reset = Literal["rebuilt", "snapshot", "reopen"]


@dataclass(frozen=True)
class Timing:
    """Where a chunk's time went on its worker."""

    queue_s: float
    """The time from the input's arrival, or from the previous chunk if that is later, to the start
    of the step."""
    compute_s: float
    """The time from the start of the step to its output."""
    batch_size: int
    """The number of sessions in that step."""


class _Run(NamedTuple):
    decoder: h264.Decoder
    videos: tuple[video.Video, ...]


class Runs:
    """Each of a session's H.264 outputs since the last key chunk, with its decoder.

    A chunk keeps its run, so it can be decoded whichever others are dropped or never read.
    """

    def __init__(self) -> None:
        self._runs: dict[str, _Run] = {}

    def extend(self, chunk: client.Chunk) -> dict[str, _Run]:
        data = unpack(chunk.data) if chunk.h264 else {}
        earlier, self._runs = self._runs if chunk.delta else {}, {}
        for name in chunk.h264:
            decoder, videos = earlier.get(name) or (h264.Decoder(), ())
            latest = video.from_wire(data[name], key=not chunk.delta)
            self._runs[name] = _Run(decoder, (*videos, latest))
        return self._runs


class Chunk:
    """One step's output. Its arrays are read-only, and their first axis counts its items."""

    def __init__(
        self,
        message: client.Chunk,
        reset: Reset | None,
        runs: Runs | None = None,
        version: str = "",
    ) -> None:
        self.index = message.index
        """The chunk's number, from 0. Numbers never repeat, and only `"latest"` delivery leaves
        gaps."""
        self.input_id = message.input_id
        """The id of the input that made it, or of its last event if the session was paused. A
        session's inputs and events count together, from 1."""
        self.items = message.items
        """The length of its arrays' first axis."""
        self.final = message.final
        """Whether the model ended the stream with it."""
        self.paused = message.paused
        """Whether the model ended its turn with it."""
        self.key = not message.delta
        """Whether a viewer of its `videos` can start here."""
        self.reset = reset
        """How the state changed just before this chunk, or `None` if it did not. `"snapshot"` and
        `"reopen"` mean that it went back to an earlier state. `"rebuilt"` means that it was not
        reproduced exactly, or met other weights. See docs/sessions.md#recovery."""
        self.version = version
        """The fingerprint of the model that made it."""
        self._message = message
        self._runs = runs.extend(message) if runs else {}

    @cached_property
    def data(self) -> dict[str, Any]:
        """The model's output. It is decoded on first use, by the thread that asks for it."""
        data: dict[str, Any] = unpack(self._message.data)
        for name, run in self._runs.items():
            data[name] = run.decoder.decode(run.videos)
        return jpeg.decompress(data, self._message.jpeg) if self._message.jpeg else data

    @property
    def videos(self) -> dict[str, video.Video]:
        """A `Video` for each output that came as JPEG or H.264, still compressed."""
        if not self._message.jpeg:
            return {name: run.videos[-1] for name, run in self._runs.items()}
        data = unpack(self._message.data)
        return {name: video.from_wire(data[name], key=True) for name in self._message.jpeg}

    @property
    def form(self) -> Form | None:
        """Its `Form`, or `None` if the model has no forms."""
        return self._message.form and Form(*self._message.form)

    @property
    def event_id(self) -> int:
        """The id of the last event that it applied, or 0 if it applied none."""
        return self._message.event_id

    @property
    def timing(self) -> Timing:
        """Its `Timing`."""
        return Timing(self._message.queue_s, self._message.compute_s, self._message.batch_size)

    def __repr__(self) -> str:
        return f"Chunk(index={self.index}, input_id={self.input_id}, items={self.items})"


@dataclass(frozen=True)
class Frame:
    """One item of a chunk. `frame[key]` is short for `frame.data[key]`."""

    chunk: Chunk
    """The `Chunk` that it belongs to."""
    offset: int
    """Its position in that chunk, from 0."""

    @property
    def input_id(self) -> int:
        """The id of the input that made its chunk."""
        return self.chunk.input_id

    @property
    def data(self) -> dict[str, Any]:
        """This item's row of each array, and the values that describe the whole chunk."""
        return {
            key: value[self.offset] if isinstance(value, np.ndarray) and value.ndim else value
            for key, value in self.chunk.data.items()
        }

    def __getitem__(self, key: str) -> Any:
        return self.data[key]
