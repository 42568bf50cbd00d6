"""Reads a recording, also one that a kill or a full disk has cut short."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO, cast

from tempoact.errors import Code, Error, describe, explaining_os_errors, require
from tempoact.sdk.recording import messages
from tempoact.sdk.recording.file import checked_path
from tempoact.sdk.results import Chunk, Reset, Runs
from tempoact.transport.wire.payload import Payload, unpack

_MAGIC = b"\x89MCAP0\r\n"  # at the start, and at the end of a finished file
_KINDS = {topic: kind for kind, topic in messages.TOPICS.items()}


@dataclass(frozen=True, eq=False)
class RecordedChunk:
    """A control loop's chunk in a recording."""

    index: int
    """Its number among the loop's chunks."""
    step: int
    """The step of the observation that it was made from."""
    version: str
    """The fingerprint of the model that made it."""
    reset: Reset | None
    """How the model's state changed just before it, as for `Chunk.reset`."""
    timing: SimpleNamespace
    """An object with the attributes of a `LoopTiming`."""
    data: dict[str, Any] = field(repr=False)
    """The model's whole output."""


@dataclass(frozen=True, eq=False)
class _Row:
    number: int
    """The row's number, from 0, which also counts rows that were dropped."""
    dropped: int
    """How many rows are missing just before it."""
    time_s: float
    """When it was made, in seconds of Unix time."""


@dataclass(frozen=True, eq=False)
class RecordedTick(_Row):
    """A row of an episode's recording."""

    step: int
    """The policy's step in the episode."""
    starved: bool
    """Whether the action was the fallback."""
    reason: str | None
    """Why it starved, or else `None`."""
    error: Error | None
    """The tick's `Error`, or `None`."""
    age_s: float
    """The age of the observation that the action was made from."""
    chunk: RecordedChunk | None
    """The `RecordedChunk` that the action came from, or `None` if starved."""
    _tick: messages.Tick = field(repr=False)

    @property
    def observation(self) -> Any:
        """What you handed to `tick`. This raises `bad_recording` if it could not be stored."""
        return _value(self._tick.observation, f"at tick {self.number}, {self._tick.omitted}")

    @property
    def action(self) -> Any:
        """What `tick` returned, after any blending and interpolation. This may raise likewise."""
        return _value(self._tick.action, f"at tick {self.number}, {self._tick.omitted}")


@dataclass(frozen=True, eq=False)
class RecordedStep(_Row):
    """A row of a session's recording. Each chunk that arrived has one, even if it was dropped."""

    chunk: Chunk
    """The `Chunk`. Its video is stored as the worker compressed it."""
    _input: Payload | None = field(repr=False)

    @property
    def input(self) -> Any:
        """The input as the model got it, with its events and any keys of the inputs that it
        replaced. This raises `bad_recording` if the client did not know it."""
        return _value(self._input, f"the client did not know the input of chunk {self.chunk.index}")


def _value(payload: Payload | None, why_not: str) -> Any:
    if payload is None:
        raise Error("bad_recording", why_not)
    return unpack(payload)


def read_recording(path: str | os.PathLike[str]) -> "Recording":
    """Check a file that the option `record` wrote or still writes, and return its `Recording`."""
    return Recording(checked_path(path))


class Recording:
    """A recorded episode or session, whose `len` counts its rows.

    Iterate over it to get each `RecordedTick` or `RecordedStep`. They are read from the file as
    they are needed.
    """

    kind: str
    """Either `"episode"` or `"session"`."""
    model: str
    """The name under which the server offered the model."""
    version: str
    """The model's fingerprint at the start."""
    label: str
    """The session's label."""
    name: str | None
    """The session's name, or `None`."""
    episode: int | None
    """The loop's own number for the episode, or `None` for a session."""
    rate: float
    """The ticks or items a second."""
    init: Any
    """The `init` that the state began from. It is `None` if the session was restored, or went on
    under its name."""
    seed: int | None
    """The seed that the state began from, or `None` in the same cases."""
    encoding: str
    """The session's `encoding`."""
    quality: int | None
    """The session's `quality`."""
    dropped: int
    """How many rows are missing."""
    complete: bool
    """False if the file was never finished, so that rows may be missing after its last."""

    def __init__(self, path: Path) -> None:
        self._path = path
        entries = _entries(path)
        about, _ = next(entries, (None, 0.0))
        if not isinstance(about, messages.About):
            raise Error("bad_recording", f"{path} ends before its recording begins")
        for name in about.__struct_fields__:
            setattr(self, name, getattr(about, name))
        self.init = about.init and unpack(about.init)
        self._rows = self.dropped = 0
        self.complete = False
        for entry, _ in entries:
            if isinstance(entry, messages.Tick | messages.Step):
                self.dropped, self._rows = entry.number - self._rows, self._rows + 1
            elif isinstance(entry, messages.End):
                self.dropped, self.complete = entry.dropped, True
                if (written := entry.rows - entry.dropped) != self._rows:
                    raise _damaged(path, f"it has {self._rows} of its {written} rows")

    def __len__(self) -> int:
        return self._rows

    def __iter__(self) -> Iterator[Any]:
        return islice(self._read_rows(), self._rows)  # the file may have grown

    def __repr__(self) -> str:
        counts = f"rows={self._rows}, dropped={self.dropped}, complete={self.complete}"
        return f"Recording({str(self._path)!r}, {counts})"

    def _read_rows(self) -> Iterator[RecordedTick | RecordedStep]:
        runs, actions, expected = Runs(), None, 0
        for entry, time_s in _entries(self._path):
            if isinstance(entry, messages.Actions):
                about = (entry.index, entry.step, entry.version, entry.reset)
                actions = RecordedChunk(*about, SimpleNamespace(**entry.timing), unpack(entry.data))
            elif isinstance(entry, messages.Tick | messages.Step):
                place, expected = (entry.number, entry.number - expected, time_s), entry.number + 1
                if isinstance(entry, messages.Step):
                    chunk = Chunk(entry.chunk, entry.reset, runs, entry.version)
                    yield RecordedStep(*place, chunk, entry.input)
                elif entry.chunk in (None, actions and actions.index):
                    yield _tick(place, entry, None if entry.chunk is None else actions)
                else:
                    raise _damaged(self._path, f"the chunk of tick {entry.number} is missing")
        raise _damaged(self._path, "it has become shorter since it was opened")


def _tick(
    place: tuple[int, int, float], tick: messages.Tick, chunk: RecordedChunk | None
) -> RecordedTick:
    error = Error(cast(Code, tick.error[0]), tick.error[1]) if tick.error else None
    return RecordedTick(
        *place, tick.step, tick.starved, tick.reason, error, tick.age_s, chunk, tick
    )


def _entries(path: Path) -> Iterator[tuple[messages.Entry, float]]:
    """Each message with its time. Those of a later release's new channels are passed over."""
    records, version, kinds = require("mcap.records", "record"), None, {}
    if os.path.isdir(path):  # noqa: PTH112, as Path's can raise
        raise Error("bad_recording", f"{path} is a folder: read each of its files by itself")
    with explaining_os_errors("bad_recording", f"read {path}"), path.open("rb") as file:
        for record in _records(file, path):
            if isinstance(record, records.Metadata) and record.name == messages.METADATA_NAME:
                if (version := record.metadata.get("version")) != str(messages.FORMAT_VERSION):
                    text = f"this tempoact reads version {messages.FORMAT_VERSION}"
                    raise Error("bad_recording", f"{path} has version {version!r:.20}; {text}")
            elif isinstance(record, records.Channel):
                kinds[record.id] = _KINDS.get(record.topic)
            elif isinstance(record, records.Message | records.Footer) and version is None:
                raise Error("bad_recording", f"{path} is an MCAP file, but not one of tempoact's")
            elif isinstance(record, records.Message) and (kind := kinds.get(record.channel_id)):
                try:
                    entry = messages.decode(record.data, kind)
                except (ValueError, RecursionError) as error:
                    raise _damaged(path, str(error)) from None
                yield entry, record.log_time / 1e9


def _records(file: BinaryIO, path: Path) -> Iterator[Any]:
    mcap, exceptions = (require(f"mcap.{x}", "record") for x in ("stream_reader", "exceptions"))
    if not _MAGIC.startswith(file.read(len(_MAGIC))):
        raise Error("bad_recording", f"{path} is not an MCAP file")
    size = file.seek(0, os.SEEK_END)
    file.seek(max(1, size - len(_MAGIC)))
    is_finished = file.read(len(_MAGIC)) == _MAGIC
    file.seek(0)
    try:
        yield from mcap.StreamReader(file, validate_crcs=True, record_size_limit=size).records
    except OSError:
        raise
    except Exception as error:  # the library has many for a record that is cut or changed
        is_cut = isinstance(error, exceptions.RecordLengthLimitExceeded) or file.tell() >= size
        # A file system that loses its power may leave zeros in place of the end.
        rest = iter(partial(file.read, 2**20), b"")
        if is_finished or not (is_cut or not any(each.strip(b"\0") for each in rest)):
            raise _damaged(path, describe(error, "bad_recording").message) from None


def _damaged(path: Path, fault: str) -> Error:
    return Error("bad_recording", f"{path} is damaged: {fault}")
