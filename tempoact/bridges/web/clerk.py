"""The thread that reads and writes the page's table, so that the bridge's loop never waits."""

import asyncio
import logging
import queue
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from tempoact.errors import Error
from tempoact.store.databases import Location
from tempoact.store.store import in_memory
from tempoact.store.tables import Tables
from tempoact.store.worlds import Worlds
from tempoact.transport.threads import start_thread

Result = TypeVar("Result")

_log = logging.getLogger("tempoact.web")
_LAST_JOBS_TIMEOUT_S = 5.0
_TRIES = 3  # since a connection may have gone stale, or the hub may hold SQLite's lock


class Clerk:
    """Each job is one transaction, and they run in order.

    A visit waits for its job, and a world has one note in the queue at most, which bounds that.
    """

    def __init__(self, location: Location) -> None:
        self._location = location
        self._worlds: Worlds | None = None
        self._is_failing = False
        self._jobs = queue.SimpleQueue[tuple[Callable[[Worlds], Any], bool, Future[Any]] | None]()
        self._thread = start_thread("web-worlds", self._serve)

    def post(self, job: Callable[[Worlds], Result], *, create: bool = False) -> Future[Result]:
        """Without `create`, a store that has yet to be made is read as an empty one."""
        future = Future[Result]()
        self._jobs.put((job, create, future))
        return future

    async def do(self, job: Callable[[Worlds], Result], *, create: bool = False) -> Result:
        return await asyncio.wrap_future(self.post(job, create=create))

    def close(self) -> None:
        self._jobs.put(None)
        self._thread.join(_LAST_JOBS_TIMEOUT_S)

    def _serve(self) -> None:
        while each := self._jobs.get():
            job, create, future = each
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(self._transact(job, create))
                except Error as error:
                    future.set_exception(error)
        self._disconnect()

    def _transact(self, job: Callable[[Worlds], Result], create: bool) -> Result:
        for _ in range(1 if self._is_failing else _TRIES):
            try:
                worlds = self._connect(create)
                result = job(worlds)
                worlds.database.connection.commit()
                worlds.database.check()
            except Exception as failure:
                cause = " ".join(str(failure).split())
                self._disconnect()
            else:
                if worlds is self._worlds:
                    self._is_failing = False
                else:
                    worlds.database.connection.close()
                return result
        if not self._is_failing:
            _log.warning("the page cannot keep worlds at %s: %.1000s", self._location, cause)
        self._is_failing = True
        raise Error("store_failed", "the server cannot reach its kept worlds just now")

    def _connect(self, create: bool) -> Worlds:
        if self._worlds is None:
            if (database := self._location.connect(create=create)) is None:
                return Worlds(in_memory(time.time).database)
            try:
                self._worlds = Worlds(Tables(database, time.time).database)
            except BaseException:
                database.connection.close()
                raise
        return self._worlds

    def _disconnect(self) -> None:
        if self._worlds:
            with suppress(Exception):
                self._worlds.database.connection.close()
        self._worlds = None
