"""Records a control loop: a row for each tick, and a file for each episode."""

import re
import tempfile
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec.structs import replace

from tempoact.actors.messages import client
from tempoact.errors import Error, describe, explaining_os_errors, require
from tempoact.sdk.control.observations import freeze
from tempoact.sdk.recording import messages
from tempoact.sdk.recording.file import RecordingFile, checked_path
from tempoact.sdk.recording.writer import Writer
from tempoact.transport.wire.payload import Payload, pack

if TYPE_CHECKING:
    from tempoact.sdk.control.controller import Tick
    from tempoact.sdk.control.plan import ActionChunk

_POLL_S = 0.01  # so that a tick's copy of its cameras is freed in time for the next to reuse it
_FILE_NAME = re.compile(r"episode-([0-9]{6,})\.mcap")


class EpisodeWriter(Writer):
    _about: messages.About

    def __init__(self, folder: Any) -> None:
        """Make the folder, or raise if it cannot take files. It holds nothing until `start`."""
        super().__init__(checked_path(folder), _POLL_S)
        require("mcap.writer", "record")
        if self.path.suffix == ".mcap":
            text = "a loop writes one file for each episode, so record must name a folder"
            raise Error("bad_input", f"{text}, and not {self.path}")
        with explaining_os_errors("bad_recording", f"record in {self.path}"):
            self.path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.path).close()
        # Of the ticks.
        self._episode = self._ticks = 0
        self._has_rows = False
        self._added_chunk: ActionChunk | None = None
        # Of the writer's thread.
        self._next_file_number = 0
        self._has_omitted = False
        self._omission: Error | None = None  # for a tick to tell. No row is lost by it

    def start(
        self, owner: object, spec: client.Open, assigned: client.Assigned, tick_rate: float
    ) -> None:
        """`owner` is the client's actor, whose closing waits for this."""
        self._about = messages.About(
            "episode", assigned.model, assigned.version, spec.label, tick_rate, spec.init, spec.seed
        )
        self._start(owner)

    def add(self, tick: "Tick", now: float, observation: Any, frozen: Any) -> None:
        """Take a tick that is about to be returned, and give it any error of the recording's.

        `frozen` saves a second copy of the observation. This never raises, and never waits.
        """
        number, self._ticks = self._ticks, self._ticks + 1
        if self._has_room():
            if not self._has_rows:
                self._has_rows = True
                self._post(partial(self._begin_file, self._episode, tick.version, now))
            if (chunk := tick.chunk) and chunk is not self._added_chunk:
                self._added_chunk, data = chunk, dict(chunk.data)  # whose arrays are read-only
                self._post(partial(self._write_actions, chunk, data, now), _size(data))
            error = tick.error and (tick.error.code, tick.error.message)
            about = (tick.step, tick.starved, tick.reason, error, tick.age_s, chunk and chunk.index)
            values = [_freeze(observation) if frozen is None else frozen, _freeze(tick.action)]
            job = partial(self._write_tick, number, values, about, now)
            self._post(job, _size(values), is_row=True)
        if tick.error is None:
            if self._untold:
                tick.error, self._untold = self._untold, None
            elif self._omission:
                tick.error, self._omission = self._omission, None

    def skip(self) -> None:
        """Count a tick that raised, and so returned nothing, as a missing row."""
        self._ticks += 1
        self._refused_rows += 1

    def begin_episode(self, number: int) -> None:
        """End the file. Call it between two ticks."""
        if self._has_rows:
            self._post(partial(self._finish_file, self._ticks))
        self._episode, self._ticks, self._has_rows, self._added_chunk = number, 0, False, None

    # On the writer's thread.

    def _end(self) -> None:
        self._finish_file(self._ticks)

    def _begin_file(self, episode: int, version: str | None, at: float) -> None:
        """Other loops may write to the same folder, and earlier runs may have."""
        self.path.mkdir(parents=True, exist_ok=True)
        if not self._next_file_number:
            found = filter(None, (_FILE_NAME.fullmatch(each.name) for each in self.path.iterdir()))
            self._next_file_number = max((int(each[1]) + 1 for each in found), default=0)
        for number in count(self._next_file_number):
            with suppress(FileExistsError):
                path = self.path / f"episode-{number:06}.mcap"
                self._file = RecordingFile(path, must_be_new=True)
                self._next_file_number, self._has_omitted = number + 1, False
                self._about.version = version or self._about.version
                self._file.add(replace(self._about, episode=episode), at)
                return

    def _write_actions(self, chunk: "ActionChunk", data: Any, at: float) -> None:
        if self._file:
            about = (chunk.index, chunk.step, chunk.version, chunk.reset, asdict(chunk.timing))
            self._file.add(messages.Actions(*about, pack(data)), at)

    def _write_tick(self, number: int, values: list[Any], about: Any, at: float) -> None:
        if not self._file:
            return
        row, omitted = messages.Tick(number, None, None, *about), []
        for name, frozen in zip(("observation", "action"), values, strict=True):
            try:
                setattr(row, name, _pack(frozen))
            except (Error, ValueError, RecursionError) as failure:
                cause = describe(failure, "bad_input").message
                omitted.append(f"the {name} is not recorded: {cause}")
        row.omitted = "; ".join(omitted)
        if row.omitted and not self._has_omitted:  # once for each episode
            self._has_omitted = True
            self._omission = Error("bad_recording", f"at tick {number}, {row.omitted}")
        self._file.add(row, at)


def _freeze(value: Any) -> Any:
    try:
        return freeze(value)
    except Exception as failure:
        return describe(failure, "bad_input")


def _size(value: Any) -> int:
    """Of the memory that a waiting value holds, roughly."""
    if isinstance(value, tuple):
        return len(value[0])
    if isinstance(value, dict | list):
        return 64 * len(value) + sum(map(_size, value.values() if type(value) is dict else value))
    if isinstance(value, bytes | str):
        return len(value)
    return value.nbytes if isinstance(value, np.ndarray) else 0


def _pack(frozen: Any) -> Payload:
    if isinstance(frozen, Error):
        raise frozen
    return pack(_unfreeze(frozen))


def _unfreeze(frozen: Any) -> Any:
    if isinstance(frozen, dict):
        return {key: _unfreeze(each) for key, each in frozen.items()}
    if isinstance(frozen, list):
        return list(map(_unfreeze, frozen))
    if isinstance(frozen, tuple):
        data, dtype, shape = frozen
        return np.frombuffer(data, dtype).reshape(shape)
    return frozen
