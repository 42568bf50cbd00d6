"""All that differs between SQLite and PostgreSQL."""

import os
import re
import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from operator import length_hint
from pathlib import Path
from typing import Any

from tempoact.errors import Error, require

POSTGRES_SCHEMES = ("postgresql://", "postgres://")

_FILE = "sessions.sqlite"
_UNAMBIGUOUS = r"\w+://([^@/]*@)?[^@?]*(\?.*)?"
_LOCK_WAIT_S = 1.0  # then the hub asks again, and has a cause to report
_WAL_BYTES = 64 * 2**20
_STATEMENT_BYTES = 2 * 2**20  # PostgreSQL spills larger arrays to disk, and refuses a gigabyte
_ARRAYS: dict[type, str] = {int: "?::bigint[]", float: "?::float8[]"}
_POSTGRES_DEFAULTS = {"connect_timeout": 5, "tcp_user_timeout": 5000, "keepalives_idle": 5}
# A hub that is paused in a transaction must not keep its names from the others. A plan that
# was made while a table was empty would read all of it for each commit.
_POSTGRES_SETTINGS = """
    SET idle_in_transaction_session_timeout = '2s'; SET statement_timeout = '10s';
    SET lock_timeout = '3s'; SET default_transaction_isolation = 'read committed';
    SET plan_cache_mode = force_custom_plan;
    SELECT set_config('synchronous_commit', 'on', false)
        WHERE current_setting('synchronous_commit') = 'off'
"""
# Rows are large and short-lived. A throttled vacuum falls behind, and truncating locks the table.
_POSTGRES_ROWS = """
    ALTER TABLE tempoact_rows ALTER data SET STORAGE EXTERNAL,
        SET (autovacuum_vacuum_cost_delay = 0, vacuum_truncate = false)
"""

Rows = Sequence[tuple[Any, ...]]
Change = tuple[str, Rows]


class Database(ABC):
    """A connection, which begins a transaction by itself. SQL has ? for its parameters.

    A change is SQL, and rows of its parameters. The last of each row is a session's id. The SQL has
    {FROM} or {USING} where a table of those rows would be joined, and then a WHERE.
    """

    id_column: str  # whose values are never used again
    blob: str
    before_schema: str  # so that two hubs do not both create it
    after_schema: Sequence[str] = ()
    find_table: str  # gives a line if the table of this name exists
    connection: Any

    @abstractmethod
    def run(self, sql: str, *values: object) -> Any:
        """Return a cursor."""

    @abstractmethod
    def change(self, sql: str, rows: Rows) -> None: ...

    @abstractmethod
    def change_sessions(self, sql: str, rows: Rows) -> set[int]:
        """A change to `tempoact_sessions`. Return the ids of the lines that it has met."""

    def change_guarded(self, guard: Change, *changes: Change) -> set[int]:
        """Only the sessions that the guard updates get the other changes. Return their ids.

        This must come first in its transaction, and may commit it. No two changes may meet.
        """
        ids = self.change_sessions(*guard)
        for sql, rows in changes:
            if rows := [row for row in rows if row[-1] in ids]:
                self.change(sql, rows)
        return ids

    def check(self) -> None:  # noqa: B027
        """Raise if what was just committed is not where the next connection would look."""


class SQLite(Database):
    id_column = "INTEGER PRIMARY KEY AUTOINCREMENT"
    blob = "BLOB"
    before_schema = "BEGIN IMMEDIATE"
    find_table = "SELECT 1 FROM sqlite_master WHERE name = ?"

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

    def change(self, sql: str, rows: Rows) -> None:
        self.connection.executemany(_for_one(sql), rows)

    def change_sessions(self, sql: str, rows: Rows) -> set[int]:
        return {row[-1] for row in rows if self.connection.execute(_for_one(sql), row).rowcount}

    def check(self) -> None:
        if self._file and self._file.stat().st_ino != self._inode:
            raise OSError("its file has been replaced")


class PostgreSQL(Database):
    id_column = "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY"
    blob = "BYTEA"
    before_schema = "SELECT pg_advisory_xact_lock(hashtext('tempoact'))"
    after_schema = (_POSTGRES_ROWS,)
    find_table = "SELECT 1 WHERE to_regclass(?::text) IS NOT NULL"

    def __init__(self, keywords: dict[str, str]) -> None:
        self.connection = require("psycopg", "postgres").connect(**_POSTGRES_DEFAULTS | keywords)
        self.connection.execute(_POSTGRES_SETTINGS)
        self.connection.commit()
        self._cursor = self.connection.cursor(binary=True)

    def run(self, sql: str, *values: object) -> Any:
        return self._cursor.execute(sql.replace("?", "%b"), values)

    def change(self, sql: str, rows: Rows) -> None:
        """Not as a pipeline, in which a hub that is paused would never be timed out."""
        for part in _parts(rows):
            self.run(_for_all(sql, part), *_columns(part))

    def change_guarded(self, guard: Change, *changes: Change) -> set[int]:
        """Unless it is large, all is one statement that commits itself, in one round trip."""
        nbytes = sum(length_hint(row[0]) for _, rows in changes for row in rows)
        if not guard[1] or nbytes > _STATEMENT_BYTES:
            return super().change_guarded(guard, *changes)
        steps, columns = [f"guard AS ({_for_all(*guard)} RETURNING id)"], _columns(guard[1])
        for sql, rows in changes:
            if rows:
                passes = f"WHERE (_{len(rows[0])} IN (TABLE guard)) IS TRUE AND"  # by a hash
                steps.append(f"_{len(steps)} AS ({_for_all(sql, rows).replace('WHERE', passes)})")
                columns += _columns(rows)
        self.connection.autocommit = True
        lines = self.run(f"WITH {', '.join(steps)} TABLE guard", *columns).fetchall()
        self.connection.autocommit = False
        return {line[0] for line in lines}

    def change_sessions(self, sql: str, rows: Rows) -> set[int]:
        lines = rows and self.run(f"{_for_all(sql, rows)} RETURNING id", *_columns(rows)).fetchall()
        return {line[0] for line in lines}


class Location:
    """The config's `store`. As text, it has no password."""

    def __init__(self, store: str | None) -> None:
        default = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "tempoact")
        self._keywords = _parse(store) if store and store.startswith(POSTGRES_SCHEMES) else None
        # Unlike pathlib's, this leaves a user without a home to fail when a name is opened.
        folder = os.path.expanduser(store or default)  # noqa: PTH111
        self._folder = None if folder.startswith("~") else Path(folder).absolute()

    def connect(self, *, create: bool) -> Database | None:
        if self._keywords is not None:
            return PostgreSQL(self._keywords)
        if not (self._folder and (self._folder / _FILE).exists()):
            if not create:
                return None
            if not self._folder:
                raise Error("bad_config", "there is no home folder to keep names in: set 'store'")
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            (self._folder / _FILE).touch(0o600)
        return SQLite(self._folder / _FILE)

    def __str__(self) -> str:
        if self._keywords is None:
            return str(self._folder)
        host, port, name = (self._keywords.get(key, "") for key in ("host", "port", "dbname"))
        return f"postgresql://{host}{port and ':'}{port}/{name}"


def _parse(address: str) -> dict[str, str]:
    """libpq's errors quote an address that it cannot read, but never what it takes as password."""
    psycopg = require("psycopg", "postgres")
    with suppress(psycopg.Error, UnicodeError):
        keywords: dict[str, str] = psycopg.conninfo.conninfo_to_dict(address)
        # It would take some of a password with a bare @ or / for the host, the port or the user.
        if re.fullmatch(_UNAMBIGUOUS, address) and "password=" not in keywords.get("user", ""):
            return keywords
    text = "'store' must be an address like postgresql://user:password@host:port/database"
    raise Error("bad_config", f"{text}; in a password, write @ / % & as %40 %2F %25 %26")


@cache
def _for_one(sql: str) -> str:
    return sql.format(FROM="", USING="")


def _for_all(sql: str, rows: Rows) -> str:
    """Its parameters become arrays, whose items it calls _1, _2 and so on."""
    names = [f"_{number + 1}" for number in range(len(rows[0]))]
    arrays = (_ARRAYS.get(type(value), "?::bytea[]") for value in rows[0])
    table = f"unnest({', '.join(arrays)}) AS given({', '.join(names)})"
    return sql.replace("?", "{}").format(*names, FROM=f"FROM {table}", USING=f"USING {table}")


def _columns(rows: Rows) -> list[list[Any]]:
    return list(map(list, zip(*rows, strict=True)))


def _parts(rows: Rows) -> Iterator[Rows]:
    """Only a row's first value may be large."""
    start = nbytes = 0
    for end, row in enumerate(rows, 1):
        nbytes += length_hint(row[0])
        if nbytes >= _STATEMENT_BYTES or end == len(rows):
            yield rows[start:end]
            start, nbytes = end, 0
