"""`record` in [web]: a file for each stay in a world, until the folder is full."""

import asyncio
import logging
import secrets
import time
from concurrent.futures import Executor
from contextlib import suppress
from pathlib import Path

from tempoact.bridges.tasks import Tasks
from tempoact.errors import Error, explaining_os_errors, require
from tempoact.sdk.paced import PacedSession
from tempoact.sdk.recording.sessions import SessionWriter

_log = logging.getLogger("tempoact.web")
_MEASURE_EVERY_S = 1.0


class Recorder:
    """A recording that fails is logged, and its world goes on."""

    def __init__(self, folder: str, most_bytes: int, worker: Executor) -> None:
        require("mcap.writer", "record")
        self._folder = Path(folder).expanduser()
        with explaining_os_errors("bad_config", f"make the folder {folder}, for 'record' in [web]"):
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
        self._most_bytes = most_bytes
        self._worker = worker
        self._nbytes = self._measure()
        self._tasks = Tasks()

    def record(self, session: PacedSession, world_id: str) -> None:
        """Call it before the session's first input."""
        self._tasks.spawn(self._follow(session, self._begin(session, world_id)))

    def _begin(self, session: PacedSession, world_id: str) -> SessionWriter | None:
        if self._nbytes >= self._most_bytes:
            return None
        name = f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{world_id}-{secrets.token_hex(4)}"
        try:
            writer = SessionWriter(self._folder / f"{name}.mcap")
        except Error as error:
            _log.warning("a world is not recorded: %s", error)
            return None
        session.record(writer)
        return writer

    async def _follow(self, session: PacedSession, writer: SessionWriter | None) -> None:
        if writer:
            counted_bytes = 0
            while not session.attachment.closed and self._nbytes < self._most_bytes:
                await asyncio.sleep(_MEASURE_EVERY_S)
                with suppress(OSError):  # it has been taken away
                    nbytes = writer.path.stat().st_size
                    self._nbytes, counted_bytes = self._nbytes + nbytes - counted_bytes, nbytes
            session.stop_recording()
            writer.finish()  # its client waits for it when that closes
        if self._nbytes >= self._most_bytes:  # but files may have been taken away
            self._nbytes = await asyncio.wrap_future(self._worker.submit(self._measure))

    def _measure(self) -> int:
        nbytes = 0
        for path in self._folder.glob("*.mcap*"):
            with suppress(OSError):
                nbytes += path.stat().st_size
        if nbytes >= self._most_bytes:
            _log.warning("worlds are not recorded, since %s has its record_bytes", self._folder)
        return nbytes
