"""The store's tables, and the SQL for each request.

A session's line in `tempoact_sessions` is locked before anything of it changes, and its fence says
who may write. That is all the agreement that hubs need. Rows that no longer count are noted in
`tempoact_discarded`, and deleted a few at a time, so that no commit waits for gigabytes.
"""

import math
from collections.abc import Callable, Collection
from contextlib import suppress
from itertools import accumulate
from typing import Annotated, Any, TypeVar

import msgspec

from tempoact.actors.messages import store
from tempoact.actors.messages.cluster import Record
from tempoact.actors.messages.store import Head, Holder, Holding, Listed, Name, Row
from tempoact.errors import Error
from tempoact.store import blobs, size
from tempoact.store.databases import Database

FORMAT_VERSION = 1

_SCHEMA = (
    # Names are bytes, so that both databases take the same ones, and sort them alike.
    """CREATE TABLE tempoact_sessions (
        id {id}, owner {blob} NOT NULL, name {blob} NOT NULL, fence BIGINT NOT NULL,
        holder TEXT NOT NULL, token_hash TEXT NOT NULL, attempt BIGINT NOT NULL,
        used_at DOUBLE PRECISION NOT NULL, last_write BIGINT NOT NULL DEFAULT 0,
        nbytes BIGINT NOT NULL, counted BIGINT NOT NULL DEFAULT 0,
        is_counted SMALLINT NOT NULL DEFAULT 1, head {blob}, UNIQUE (owner, name))""",
    "CREATE INDEX tempoact_names ON tempoact_sessions (name)",
    """CREATE TABLE tempoact_rows (
        session BIGINT NOT NULL, series BIGINT NOT NULL, number BIGINT NOT NULL,
        data {blob} NOT NULL, PRIMARY KEY (session, series, number))""",
    """CREATE TABLE tempoact_discarded (
        session BIGINT NOT NULL, first_series BIGINT NOT NULL, last_series BIGINT NOT NULL,
        PRIMARY KEY (session, first_series, last_series))""",
)
# The last write may be repeated. An earlier one has come late, by a connection that was given up.
_SET_HEADS = """UPDATE tempoact_sessions
    SET head = ?, attempt = ?, nbytes = ?, used_at = ?, last_write = ?, is_counted = 0
    {FROM} WHERE ? - last_write IN (0, 1) AND fence = ? AND id = ?"""
_ADD_ROWS = """INSERT INTO tempoact_rows (data, series, number, session) SELECT ?, ?, ?, ?
    {FROM} WHERE 1 = 1 ON CONFLICT (session, series, number) DO UPDATE SET data = excluded.data"""
_PRUNE_ROWS = """DELETE FROM tempoact_rows
    {USING} WHERE series = ? AND number >= ? AND number < ? AND session = ?"""
_DISCARD = """INSERT INTO tempoact_discarded (first_series, last_series, session) SELECT ?, ?, ?
    {FROM} WHERE 1 = 1 ON CONFLICT DO NOTHING"""
_HOLDING = "SELECT id, fence, holder, token_hash, attempt, head FROM tempoact_sessions"
_BY_NAME = "WHERE owner = ? AND name = ?"
_ALL_SERIES = (0, 2**63 - 1)
_PAGE_ROWS = 1000
_PAGE_BYTES = 2 * 2**20
_SWEPT_SPANS = 8
_UNOPENED_S = 3600.0  # after which a name whose session never opened is given up
_LONGEST_BREAK_S = 60.0  # between requests to expire. A longer one was an outage or a pause

_Line = TypeVar("_Line")
_Fence = Annotated[int, msgspec.Meta(ge=0, lt=2**31 - 1)]  # whose series fit in a column
_Time = Annotated[float, msgspec.Meta(ge=0, le=2**34)]


class Tables:
    def __init__(self, database: Database, clock: Callable[[], float]) -> None:
        self.database = database
        self._run = database.run
        self._clock = clock
        self._watched_from = self._watched_to = -math.inf  # for expiry, on this connection
        self._run(database.before_schema)
        self._run("CREATE TABLE IF NOT EXISTS tempoact_format (version BIGINT NOT NULL)")
        if (found := self._run("SELECT version FROM tempoact_format").fetchone()) is None:
            for sql in (*_SCHEMA, *size.SCHEMA, *database.after_schema):
                self._run(sql.format(id=database.id_column, blob=database.blob))
            self._run("INSERT INTO tempoact_format VALUES (?)", FORMAT_VERSION)
        database.connection.commit()
        if found and found[0] != FORMAT_VERSION:
            text = f"the store has the format {found[0]!r:.20}; this release reads {FORMAT_VERSION}"
            raise Error("unsupported_version", text)

    def serve(self, request: store.Request[Any]) -> Any:
        """Do it, and leave the transaction to the caller."""
        match request:
            case store.Commit():
                return self._write(request.writes)
            case store.Find():
                return self._find(request.name)
            case store.Take():
                return self._take(request)
            case store.Read():
                return self._read(request)
            case store.Abandon():
                self._delete("id = ? AND fence = ? AND head IS NULL", request.id, request.fence)
            case store.List():
                return self._list(request)
            case store.Locate():
                return self._locate(request)
            case store.Delete():
                self._delete("id = ? AND fence = ?", request.id, request.fence)
                return self._holder(request.id) is None
            case store.Expire():
                return self._expire(request)
            case store.Sweep():
                return self._sweep() or size.count_some(self.database, self._clock())
        return None

    def _write(self, writes: list[store.Write]) -> dict[int, Holder | None]:
        now = float(self._clock())
        heads = [
            (head, w.attempt, w.nbytes, now, w.number, w.number, w.fence, w.id)
            for w in writes
            for head in [w.head and blobs.encode(w.head)]
        ]
        rows = {(x.series, x.number, w.id): x for w in writes for x in w.rows if _stays(x, w)}
        held = self.database.change_guarded(
            (_SET_HEADS, heads),
            (_ADD_ROWS, [(blobs.encode(row.record), *key) for key, row in rows.items()]),
            (_PRUNE_ROWS, [(*w.pruned, w.id) for w in writes if w.pruned]),
            (_DISCARD, [(each, each, w.id) for w in writes for each in w.discarded]),
        )
        return {write.id: self._holder(write.id) for write in writes if write.id not in held}

    def _holds(self, session: int, fence: int) -> bool:
        sql = "SELECT 1 FROM tempoact_sessions WHERE id = ? AND fence = ?"
        return bool(self._run(sql, session, fence).fetchone())

    def _holder(self, session: int) -> Holder | None:
        line = self._run(f"{_HOLDING} WHERE id = ?", session).fetchone()
        return Holder(*line[2:5]) if line else None

    def _find(self, name: Name) -> Holding | None:
        self._run(f"UPDATE tempoact_sessions SET fence = fence {_BY_NAME}", *_as_bytes(name))
        if (line := self._run(f"{_HOLDING} {_BY_NAME}", *_as_bytes(name)).fetchone()) is None:
            return None
        session, fence = _checked(line[:2], tuple[int, _Fence])
        holder = _checked(line[2:5], tuple[str, str, int])
        head = None if line[5] is None else blobs.decode(line[5], Head)
        return Holding(session, fence, Holder(*holder), head)

    def _take(self, take: store.Take) -> Holding | None:
        name, holder = _as_bytes(take.name), take.holder
        found = self._find(take.name)
        if take.expects == "new":
            if found and found.head:
                raise Error("bad_input", f"a session is named {take.name.text!r} already")
        elif take.expects != (found and found.stamp) or (found and holder.is_behind(found.holder)):
            return None
        # A store that was removed, or put back from a backup, gives out ids and fences again.
        last_write = int((now := self._clock()) * 1e6)
        columns = "holder, token_hash, attempt, used_at, last_write"
        held = (holder.session, holder.token_hash, holder.attempt, now, last_write)
        if found is None:
            self._check_room(take.most_bytes)
            sql = f"({columns}, owner, name, fence, nbytes) VALUES (?, ?, ?, ?, ?, ?, ?, 0, 0)"
            self._run(f"INSERT INTO tempoact_sessions {sql}", *held, *name)
            found = self._find(take.name)
            assert found is not None
        else:
            found.fence += 1
            sql = f"SET ({columns}, fence) = (?, ?, ?, ?, ?, ?) WHERE id = ?"
            self._run(f"UPDATE tempoact_sessions {sql}", *held, found.fence, found.id)
            if found.head is None:
                earlier_series = (0, store.first_series(found.fence) - 1)
                self.database.change(_DISCARD, [(*earlier_series, found.id)])
        found.last_write = last_write
        return found

    def _check_room(self, most_bytes: int | None) -> None:
        if most_bytes is not None and (nbytes := size.stored_bytes(self.database)) >= most_bytes:
            text = f"the store holds {nbytes} bytes, and store_bytes is {most_bytes}"
            raise Error("at_capacity", f"{text}: delete sessions to make room for new names")

    def _read(self, read: store.Read) -> list[Row] | None:
        lines = []
        if page := self._page(read.id, read.series, read.series, read.start):
            sql = "WHERE session = ? AND series = ? AND number >= ? AND number <= ? ORDER BY number"
            values = (read.id, read.series, read.start, page[1])
            lines = self._run(f"SELECT number, data FROM tempoact_rows {sql}", *values).fetchall()
        if not self._holds(read.id, read.fence):  # only now, since it never comes back
            return None
        return [Row(read.series, number, blobs.decode(data, Record)) for number, data in lines]

    def _page(self, session: int, first: int, last: int, start: int) -> tuple[int, int] | None:
        """The series and number of the last of the rows that are worth one request."""
        where = "session = ? AND (series, number) >= (?, ?) AND series <= ?"
        sql = f"SELECT series, number, length(data) FROM tempoact_rows WHERE {where}"
        sql += f" ORDER BY series, number LIMIT {_PAGE_ROWS}"
        if not (lines := self._run(sql, session, first, start, last).fetchall()):
            return None
        fitting = sum(nbytes <= _PAGE_BYTES for nbytes in accumulate(line[2] for line in lines))
        series, number, _ = lines[max(0, fitting - 1)]
        return series, number

    def _list(self, request: store.List) -> list[Listed]:
        where, values = "head IS NOT NULL AND (owner, name) > (?, ?)", _as_bytes(request.after)
        if request.owner is not None:
            where = "head IS NOT NULL AND owner = ? AND name > ?"
            values = _as_bytes(Name(request.owner, request.after.text))
        sql = f"SELECT owner, name, used_at, nbytes, head FROM tempoact_sessions WHERE {where}"
        lines = self._run(f"{sql} ORDER BY owner, name LIMIT {_PAGE_ROWS}", *values).fetchall()
        return [self._listed(name, *line[2:]) for line in lines if (name := _as_name(*line[:2]))]

    def _listed(self, name: Name, used_at: Any, nbytes: Any, head: Any) -> Listed:
        with suppress(Error):
            used_at, nbytes = _checked((used_at, nbytes), tuple[_Time, int])
            return Listed(name, used_at, self._clock() - used_at, nbytes, blobs.decode(head, Head))
        return Listed(name, 0.0, 0.0, 0, None)

    def _locate(self, request: store.Locate) -> store.Located:
        where, values = "WHERE name = ?", [request.text.encode()]
        if request.owner is not None:
            where, values = _BY_NAME, [request.owner.encode(), *values]
        sql = f"SELECT owner, name, id, fence FROM tempoact_sessions {where} AND head IS NOT NULL"
        lines = self._run(sql, *values).fetchall()
        found = [store.Located(name, *x[2:]) for x in lines if (name := _as_name(*x[:2]))]
        if not found:
            raise Error("unknown_session", f"no session is named {request.text!r}")
        if len(found) > 1:
            raise Error("bad_input", f"{len(found)} owners have {request.text!r}: say whose")
        return found[0]

    def _expire(self, request: store.Expire) -> int:
        now = self._clock()
        if now > self._watched_to + _LONGEST_BREAK_S:
            self._watched_from = now
        self._watched_to = now
        is_settled = now >= self._watched_from + request.grace_s
        old_at = now - request.expiry_s if request.expiry_s and is_settled else -math.inf
        sql = f"SELECT id FROM tempoact_sessions WHERE id > ? ORDER BY id LIMIT {_PAGE_ROWS}"
        ids = [line[0] for line in self._run(sql, request.after_id).fetchall()]
        if ids:
            page, ends = "id >= ? AND id <= ?", (ids[0], ids[-1])
            sql = f"SELECT id, head FROM tempoact_sessions WHERE {page} AND used_at BETWEEN ? AND ?"
            lines = self._run(sql, *ends, old_at - request.grace_s, old_at).fetchall()
            held = {session for session, head in lines if not _is_parked(head)}
            is_old = "used_at < ? OR (head IS NULL AND used_at < ?)"
            self._delete(f"{page} AND ({is_old})", *ends, old_at, now - _UNOPENED_S, spared=held)
        return int(ids[-1]) if len(ids) == _PAGE_ROWS else 0

    def _delete(self, where: str, *values: object, spared: Collection[int] = ()) -> None:
        """In a few statements, however many they are, since all commits wait meanwhile."""
        # Adding 0 makes a number of whatever damage has left.
        sql = f"SELECT counted + 0, id FROM tempoact_sessions WHERE {where} ORDER BY id"
        lines = [line for line in self._run(sql, *values).fetchall() if line[1] not in spared]
        # Each is tested again, as another hub may have just taken it, or counted it.
        sql = f"DELETE FROM tempoact_sessions {{USING}} WHERE {where}"
        sql += " AND counted + 0 = ? AND id = ?"
        gone = self.database.change_sessions(sql, [(*values, *line) for line in lines])
        self.database.change(_DISCARD, [(*_ALL_SERIES, session) for session in gone])
        size.add(self.database, -sum(counted for counted, session in lines if session in gone))

    def _sweep(self) -> bool:
        spans = self._run(f"SELECT * FROM tempoact_discarded LIMIT {_SWEPT_SPANS}").fetchall()
        for session, first, last in spans:
            if page := self._page(session, first, last, 0):
                sql = "WHERE session = ? AND series >= ? AND (series, number) <= (?, ?)"
                self._run(f"DELETE FROM tempoact_rows {sql}", session, first, *page)
            if self._page(session, first, last, 0):
                return True
            sql = "WHERE session = ? AND first_series = ? AND last_series = ?"
            self._run(f"DELETE FROM tempoact_discarded {sql}", session, first, last)
        return len(spans) == _SWEPT_SPANS


def _stays(row: Row, write: store.Write) -> bool:
    series, start, stop = write.pruned or (0, 0, 0)
    return not (row.series == series and start <= row.number < stop)


def _is_parked(head: Any) -> bool:
    with suppress(Error):
        return head is not None and blobs.decode(head, Head).is_parked
    return False


def _as_bytes(name: Name) -> tuple[bytes, bytes]:
    return name.owner.encode(), name.text.encode()


def _as_name(owner: Any, text: Any) -> Name | None:
    """One that is damaged cannot be asked for, and no list could go on after it."""
    with suppress(AttributeError, UnicodeDecodeError):
        return Name(owner.decode(), text.decode())
    return None


def _checked(values: object, kind: type[_Line]) -> _Line:
    """Only heads and rows have checksums."""
    try:
        return msgspec.convert(values, kind)
    except msgspec.ValidationError as error:
        raise store.damage(str(error)) from None
