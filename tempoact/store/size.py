"""The size of all stored sessions, without reading them all, and with no work for a commit.

`tempoact_size` has the sum of the sessions' `counted` bytes. A write only clears its session's
`is_counted`, since hubs would wait for each other if each changed the sum.
"""

from tempoact.store.databases import Database

SCHEMA = (
    "CREATE TABLE tempoact_size (nbytes BIGINT NOT NULL)",
    "INSERT INTO tempoact_size VALUES (0)",
    "CREATE INDEX tempoact_uncounted ON tempoact_sessions (id) WHERE is_counted = 0",
)
_UNCOUNTED = "FROM tempoact_sessions WHERE is_counted = 0"
_AT_REST_S = 10.0  # one that is in use would only need counting again
_PAGE_SESSIONS = 100


def stored_bytes(database: Database) -> int:
    sql = f"SELECT nbytes + (SELECT COALESCE(SUM(nbytes - counted), 0) {_UNCOUNTED})"
    return int(database.run(f"{sql} FROM tempoact_size").fetchone()[0])


def count_some(database: Database, now: float) -> bool:
    """Return whether there may be more."""
    sql = f"SELECT nbytes - counted, id {_UNCOUNTED} AND used_at < ? ORDER BY id"
    lines = database.run(f"{sql} LIMIT {_PAGE_SESSIONS}", now - _AT_REST_S).fetchall()
    sql = "UPDATE tempoact_sessions SET counted = nbytes, is_counted = 1 {FROM}"
    sql += " WHERE nbytes - counted = ? AND id = ?"  # unless another hub has come between
    counted = database.change_sessions(sql, lines)
    add(database, sum(nbytes for nbytes, session in lines if session in counted))
    return len(lines) == _PAGE_SESSIONS


def add(database: Database, nbytes: int) -> None:
    """Only after the sessions' lines have changed, or two hubs could deadlock."""
    if nbytes:
        database.run("UPDATE tempoact_size SET nbytes = nbytes + ?", nbytes)
