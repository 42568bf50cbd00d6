"""A recording's thread, and the queue that keeps the disk away from ticks and from the link."""

import asyncio
import atexit
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from tempoact.errors import Error, describe
from tempoact.sdk.recording.file import RecordingFile
from tempoact.transport.threads import start_thread

MAX_WAITING_BYTES = 256 * 2**20
OVERHEAD_BYTES = 1024  # of a waiting row, beside its values
_FLUSH_BYTES = 2**20
_HURRIED_FLUSH_BYTES = 8 * 2**20
_BEHIND_S = 0.1
_CLOSE_TIMEOUT_S = 120.0
_CLOSE_POLL_S = 0.005

Job = Callable[[], object]

_log = logging.getLogger("tempoact.client")
_unsettled: dict["Writer", object] = {}  # each with its client


class _Waiting(NamedTuple):
    job: Job
    nbytes: int
    is_row: bool
    since: float


class Writer:
    """One thread adds rows, without a lock or a system call, so the writer's thread polls."""

    def __init__(self, path: Path, poll_s: float) -> None:
        self.path = path
        self._poll_s = poll_s
        self._jobs: deque[_Waiting] = deque()
        self._thread: threading.Thread | None = None
        self._finishing = threading.Event()
        self._untold: Error | None = None  # the last trouble, until the user has been told of it
        # Of the thread that adds.
        self._added_bytes = self._refused_rows = 0
        self._is_refusing = False
        # Of the writer's thread.
        self._done_bytes = self._lost_rows = 0
        self._file: RecordingFile | None = None

    @property
    def dropped(self) -> int:
        """How many rows are not in a file, and never will be."""
        return self._refused_rows + self._lost_rows

    def finish(self) -> None:
        """Write what has been added, and end the file. This does not wait."""
        self._finishing.set()

    def close(self) -> None:
        """Wait for that too, and raise if something is missing that the user has not heard of."""
        close_all([self])

    async def close_async(self) -> None:
        await close_all_async([self])

    def _is_writing(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def _settle(self) -> str | None:
        _unsettled.pop(self, None)
        trouble, self._untold = self._untold, None
        if self._is_writing():
            return (
                f"{self.path} is unfinished after {_CLOSE_TIMEOUT_S:g} s, as its disk is too slow"
            )
        return f"{trouble.message}; {self.dropped} rows are not recorded" if trouble else None

    def _start(self, client: object) -> None:
        _unsettled[self] = client
        self._thread = start_thread("recording", self._run)

    def _has_room(self) -> bool:
        """For one more row, which is counted as dropped if there is none."""
        was_refusing = self._is_refusing
        self._is_refusing = self._added_bytes - self._done_bytes >= MAX_WAITING_BYTES
        if self._is_refusing:
            self._refused_rows += 1
            if not was_refusing:
                self._untold = Error("bad_recording", f"the disk of {self.path} is too slow")
        return not self._is_refusing

    def _post(self, job: Job, nbytes: int = 0, *, is_row: bool = False) -> None:
        self._added_bytes += nbytes + OVERHEAD_BYTES
        self._jobs.append(_Waiting(job, nbytes + OVERHEAD_BYTES, is_row, time.monotonic()))

    # On the writer's thread.

    def _end(self) -> None:
        raise NotImplementedError

    def _finish_file(self, rows: int) -> None:
        if self._file:
            self._file.finish(rows)
            self._file = None

    def _run(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._finishing.wait(self._poll_s)
            while self._jobs:
                self._do_next()
                self._attempt(self._flush_if_due)
                if not self._is_behind():
                    time.sleep(0)  # gives the GIL to a tick that waits for it
            self._attempt(self._flush_if_due)
        self._attempt(self._end)
        if not self._untold:
            _unsettled.pop(self, None)

    def _do_next(self) -> None:
        job, nbytes, is_row, _ = self._jobs.popleft()
        self._attempt(job)
        self._lost_rows += is_row and self._file is None
        self._done_bytes += nbytes

    def _is_behind(self) -> bool:
        """As beside a loop that spins, from which it takes 5 ms to get the GIL back."""
        return bool(self._jobs) and time.monotonic() - self._jobs[0].since > _BEHIND_S

    def _flush_if_due(self) -> None:
        if self._file:
            self._file.flush_if_due(_HURRIED_FLUSH_BYTES if self._is_behind() else _FLUSH_BYTES)

    def _attempt(self, job: Job) -> None:
        try:
            job()
        except Exception as failure:
            file, self._file = self._file, None
            if file:
                file.abandon()
                self._lost_rows += file.rows - file.saved_rows
            cause = getattr(failure, "strerror", "") or describe(failure, "bad_recording").message
            text = f"cannot write {file.path if file else self.path}: {cause}"
            self._untold = Error("bad_recording", text)
            _log.warning("%s", text)


def writers_of(client: object) -> list[Writer]:
    """Those that are still writing, or have a loss to tell of."""
    return [writer for writer, its_client in list(_unsettled.items()) if its_client is client]


def close_all(writers: list[Writer]) -> None:
    for wait_s in _closing(writers):
        time.sleep(wait_s)


async def close_all_async(writers: list[Writer]) -> None:
    for wait_s in _closing(writers):
        await asyncio.sleep(wait_s)


def _closing(writers: list[Writer]) -> Iterator[float]:
    for writer in writers:
        writer.finish()
    deadline = time.monotonic() + _CLOSE_TIMEOUT_S
    while any(writer._is_writing() for writer in writers) and time.monotonic() < deadline:
        yield _CLOSE_POLL_S
    if failures := list(filter(None, (writer._settle() for writer in writers))):
        raise Error("bad_recording", "; ".join(failures))


@atexit.register
def _close_at_exit() -> None:
    try:
        close_all(list(_unsettled))
    except Error as error:
        _log.warning("%s", error)


os.register_at_fork(after_in_child=_unsettled.clear)
