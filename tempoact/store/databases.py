"""All that differs between SQLite and PostgreSQL."""

import os
import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from tempoact.errors import require

POSTGRES_SCHEMES = ("postgresql://", "postgres://")

_FILE = "sessions.sqlite"
_LOCK_WAIT_S = 1.0  # then the hub asks again, and has a cause to report
_WAL_BYTES = 64 * 2**20
_POSTGRES_DEFAULTS = {"connect_timeout": 5, "tcp_user_timeout": 5000, "keepalives_idle": 5}
# A hub that is paused in a transaction must not keep its names from the others.
_POSTGRES_SETTINGS = """
    SET idle_in_transaction_session_timeout = '2s'; SET statement_timeout = '10s';
    SET lock_timeout = '3s'; SET default_transaction_isolation = 'read committed';
    SELECT set_config('synchronous_commit', 'on', false)
        WHERE current_setting('synchronous_commit') = 'off'
"""


class Database(ABC):
    """A connection, which begins a transaction by itself. SQL has ? for its parameters."""

    id_column: str  # whose values are never used again
    blob: str
    before_schema: str  # so that two hubs do not both create it
    after_schema: Sequence[str] = ()
    connection: Any

    @abstractmethod
    def run(self, sql: str, *values: object) -> Any:
        """Return a cursor."""

    @abstractmethod
    def run_many(self, sql: str, rows: Sequence[Sequence[object]]) -> int:
        """Return how many rows it changed."""

    def check(self) -> None:  # noqa: B027
        """Raise if what was just committed is not where the next connection would look."""


class SQLite(Database):
    id_column = "INTEGER PRIMARY KEY AUTOINCREMENT"
    blob = "BLOB"
    before_schema = "BEGIN IMMEDIATE"

    def __init__(self, file: Path | None) -> None:
        """With no file it is in memory."""
        self._file = file
        self.connection = sqlite3.connect(
            file or ":memory:", _LOCK_WAIT_S, isolation_level="IMMEDIATE"
        )
        self.connection.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;"
            f"PRAGMA journal_size_limit = {_WAL_BYTES}; PRAGMA secure_delete = FAST"
        )
        self._inode = file and file.stat().st_ino

    def run(self, sql: str, *values: object) -> Any:
        return self.connection.execute(sql, values)

    def run_many(self, sql: str, rows: Sequence[Sequence[object]]) -> int:
        return int(self.connection.executemany(sql, rows).rowcount)

    def check(self) -> None:
        if self._file and self._file.stat().st_ino != self._inode:
            raise OSError("its file has been replaced")


class PostgreSQL(Database):
    id_column = "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY"
    blob = "BYTEA"
    before_schema = "SELECT pg_advisory_xact_lock(hashtext('tempoact'))"
    after_schema = ("ALTER TABLE tempoact_rows ALTER data SET STORAGE EXTERNAL",)  # uncompressed

    def __init__(self, address: str) -> None:
        psycopg = require("psycopg", "postgres")
        given = psycopg.conninfo.conninfo_to_dict(address)
        self.connection = psycopg.connect(**_POSTGRES_DEFAULTS | given)
        self.connection.execute(_POSTGRES_SETTINGS)
        self.connection.commit()
        self._cursor = self.connection.cursor(binary=True)

    def run(self, sql: str, *values: object) -> Any:
        return self._cursor.execute(sql.replace("?", "%s"), values)

    def run_many(self, sql: str, rows: Sequence[Sequence[object]]) -> int:
        self._cursor.executemany(sql.replace("?", "%s"), rows)
        return int(self._cursor.rowcount)


class Location:
    """The config's `store`. As text, it has no password."""

    def __init__(self, store: str | None) -> None:
        self._address = store if store and store.startswith(POSTGRES_SCHEMES) else None
        default = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "tempoact")
        # Unlike pathlib's, this leaves a user without a home to fail when a name is opened.
        self._folder = Path(os.path.expanduser(store or default)).absolute()  # noqa: PTH111
        if self._address:
            require("psycopg", "postgres")

    def connect(self, *, create: bool) -> Database | None:
        if self._address:
            return PostgreSQL(self._address)
        if not (file := self._folder / _FILE).exists():
            if not create:
                return None
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            file.touch(0o600)
        return SQLite(file)

    def without_password(self, text: str) -> str:
        if self._address:
            text = text.replace(self._address, str(self))
            user = self._address.partition("://")[2].rpartition("@")[0]
            in_query = parse_qs(urlsplit("?" + self._address.rpartition("?")[2]).query)
            for password in filter(None, (user.partition(":")[2], *in_query.get("password", ()))):
                text = text.replace(password, "***").replace(unquote(password), "***")
        return text

    def __str__(self) -> str:
        if not self._address:
            return str(self._folder)
        return "postgresql://" + self._address.partition("://")[2].rpartition("@")[2].split("?")[0]
