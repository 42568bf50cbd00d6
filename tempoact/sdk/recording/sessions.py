"""Records a session: a row for each chunk that arrives, with the input that made it."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from tempoact.actors.messages import client
from tempoact.errors import Error, explaining_os_errors
from tempoact.sdk.recording import messages
from tempoact.sdk.recording.file import RecordingFile, checked_path
from tempoact.sdk.recording.inputs import Applied, SentInputs
from tempoact.sdk.recording.writer import Writer
from tempoact.sdk.results import Reset

if TYPE_CHECKING:
    from tempoact.sdk.remote import RemoteSession

_POLL_S = 0.1


class SessionWriter(Writer):
    _remote: "RemoteSession"

    def __init__(self, path: Any) -> None:
        """Make the file. `attach` or `discard` must follow."""
        super().__init__(checked_path(path), _POLL_S)
        if os.fspath(path).endswith(os.sep):
            raise Error("bad_input", f"a session is recorded in one file, and {path} is a folder")
        with explaining_os_errors("bad_recording", f"record in {self.path}"):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._file = RecordingFile(self.path)
        self.inputs = SentInputs()
        self._chunks = 0
        self._has_begun = False
        self._needs_key = True

    def discard(self) -> None:
        """Remove the file, if no session was attached. Otherwise that session's end ends it."""
        if self._file and not self._thread:
            self._file.abandon()
            self._file = None

    # In the client actor's turn.

    def attach(self, owner: object, remote: "RemoteSession") -> None:
        """Before the session's first input. `owner` is the actor, whose closing waits for this."""
        self._remote, remote.recording = remote, self
        self._start(owner)
        self._begin()
        if remote.closed:
            self.finish()

    def add(self, chunk: client.Chunk, reset: Reset | None, version: str) -> None:
        self._begin()
        number, self._chunks = self._chunks, self._chunks + 1
        applied = self.inputs.take(chunk)
        if not self._has_room():
            self._needs_key = True
        elif chunk.delta and self._needs_key:  # nobody could decode it
            self._refused_rows += 1
            self._remote.request_key_frame()
        else:
            self._needs_key = False
            row = messages.Step(number, None, chunk, reset, version)
            nbytes = chunk.data.nbytes + (applied.nbytes if applied else 0)
            self._post(partial(self._write, row, applied, time.monotonic()), nbytes, is_row=True)

    def _begin(self) -> None:
        spec, assigned = self._remote.spec, self._remote.assigned
        if self._has_begun or assigned is None:
            return
        self._has_begun = True
        is_new = not (spec.is_copy or self._remote.is_resumed)
        init, seed = (spec.init, spec.seed) if is_new else (None, None)
        about = messages.About(
            "session", assigned.model, assigned.version, spec.label, assigned.rate, init, seed
        )
        about.name, about.encoding, about.quality = spec.name, spec.encoding, spec.quality
        self._post(partial(self._write, about, None, time.monotonic()))

    # On the writer's thread.

    def _write(self, entry: messages.Entry, applied: Applied | None, at: float) -> None:
        if self._file:
            if applied and isinstance(entry, messages.Step):
                entry.input = applied.join()
            self._file.add(entry, at)

    def _end(self) -> None:
        if self._file and not self._has_begun:
            self._file.abandon()
            self._file = None
        self._finish_file(self._chunks)


@contextmanager
def recording_to(path: Any) -> Iterator[SessionWriter | None]:
    """Around an opening, so that a bad path opens no session, and a refusal leaves no file."""
    writer = None if path is None else SessionWriter(path)
    try:
        yield writer
    finally:
        if writer:
            writer.discard()
