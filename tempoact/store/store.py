"""The store as the hub sees it: each request is one transaction, and gets one answer."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tempoact.actors.messages.store import Answer, Ask, Request, Take
from tempoact.errors import Error
from tempoact.store.databases import Location, SQLite
from tempoact.store.tables import Tables


class Store:
    """Use it from one thread. It connects when it is asked, and again after any failure."""

    def __init__(self, location: Location) -> None:
        self._location = location
        self._tables: Tables | None = None

    def answer(self, ask: Ask) -> Answer:
        try:
            return answer_from(self._connect(ask.request), ask)
        except Exception as failure:
            self.close()
            if isinstance(failure, Error):
                return Answer(ask.number, None, *failure.args)
            cause = " ".join(str(failure).split())
            text = f"the store at {self._location} failed: {cause:.1000}"
            return Answer(ask.number, None, "store_failed", text)

    def close(self) -> None:
        if self._tables:
            with suppress(Exception):
                self._tables.database.connection.close()
        self._tables = None

    def _connect(self, request: Request[Any]) -> Tables:
        if self._tables is None:
            if (database := self._location.connect(create=isinstance(request, Take))) is None:
                return in_memory(time.time)  # it is empty, so there is no need to make it
            try:
                self._tables = Tables(database, time.time)
            except BaseException:
                database.connection.close()
                raise
        return self._tables


def in_memory(clock: Callable[[], float]) -> Tables:
    return Tables(SQLite(None), clock)


def answer_from(tables: Tables, ask: Ask) -> Answer:
    """A failure of the database is raised."""
    try:
        result = tables.serve(ask.request)
    except Error as refusal:
        tables.database.connection.rollback()
        return Answer(ask.number, None, *refusal.args)
    tables.database.connection.commit()
    tables.database.check()
    return Answer(ask.number, result)
