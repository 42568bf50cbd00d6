"""The web page's table. A world is a named session, and a line here with what the page adds."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from msgspec import Struct

from tempoact.errors import Error
from tempoact.store import blobs
from tempoact.store.databases import Database

_SCHEMA = (
    """CREATE TABLE tempoact_worlds (
        name {blob} PRIMARY KEY, player TEXT NOT NULL, watch_id TEXT NOT NULL,
        played_at DOUBLE PRECISION NOT NULL, keep_s DOUBLE PRECISION NOT NULL,
        note {blob} NOT NULL, picture {blob} NOT NULL)""",
    "CREATE INDEX tempoact_players ON tempoact_worlds (player)",
    "CREATE INDEX tempoact_links ON tempoact_worlds (watch_id)",
)
# The bridge's sessions belong to the server's user, whose owner is empty.
_JOINED = """FROM tempoact_worlds AS w
    LEFT JOIN tempoact_sessions AS s ON s.owner = ? AND s.name = w.name"""
_BYTES = "COALESCE(s.nbytes, 0) + length(w.note) + length(w.picture)"
_UNOPENED_S = 3600.0  # after which a line without a session is given up
_PAGE_WORLDS = 1000


class Moment(NamedTuple):
    chunk_index: int
    items: int
    is_steered: bool


class World(Struct):
    """This is a stored format."""

    player: str  # a hash of whom it belongs to
    id: str
    model: str
    watch_id: str
    keep_s: float  # after it was last held
    played_at: float = 0.0  # Unix time
    slot: str = ""  # which of a page's players had it last
    prompt: str | None = None  # never one that a chunk has yet to apply: it may be refused
    past: list[Moment] = []  # as far as a rewind reaches
    is_spare: bool = True  # it was never steered, or was left by a rewind
    is_extra: bool = False  # it was begun because the player's world was in another tab
    is_closed: bool = False  # no page returns to it unasked
    relay: tuple[str, int, str] | None = None  # while it is played: host, port and a secret

    @property
    def name(self) -> str:
        return name_of(self.player, self.id)


class Kept(NamedTuple):
    world: World
    picture: bytes  # a JPEG file, unless it has shown nothing yet
    nbytes: int
    expires_at: float


def name_of(player: str, world_id: str) -> str:
    return f"web/{player}/{world_id}"


class Worlds:
    """It leaves each transaction to its caller. The sessions' tables must exist."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self._run = database.run
        self._run(database.before_schema)
        if not self._run(database.find_table, "tempoact_worlds").fetchone():
            for sql in _SCHEMA:
                self._run(sql.format(blob=database.blob))
        database.connection.commit()

    def add(self, world: World) -> None:
        self.remove(world.name)
        key = (world.name.encode(), world.player, world.watch_id)
        values = (world.played_at, world.keep_s, bytes(blobs.encode(world)), b"")
        self._run("INSERT INTO tempoact_worlds VALUES (?, ?, ?, ?, ?, ?, ?)", *key, *values)

    def update(self, world: World, picture: bytes) -> None:
        """Not its link, which another bridge may have revoked. An empty picture is no change."""
        note = bytes(blobs.encode(world))
        changes = {"played_at": world.played_at, "keep_s": world.keep_s, "note": note}
        changes |= {"picture": picture} if picture else {}
        sql = f"UPDATE tempoact_worlds SET {' = ?, '.join(changes)} = ? WHERE name = ?"
        self._run(sql, *changes.values(), world.name.encode())

    def relink(self, old_watch_id: str, watch_id: str) -> None:
        sql = "UPDATE tempoact_worlds SET watch_id = ? WHERE watch_id = ?"
        self._run(sql, watch_id, old_watch_id)

    def remove(self, name: str) -> None:
        self._run("DELETE FROM tempoact_worlds WHERE name = ?", name.encode())

    def of_player(self, player: str, now: float) -> list[Kept]:
        return self._select("player", player, now)

    def at_link(self, watch_id: str, now: float) -> list[Kept]:
        return self._select("watch_id", watch_id, now)

    def total(self) -> tuple[int, int]:
        """How many worlds there are, and their bytes."""
        sql = f"SELECT COUNT(*), COALESCE(SUM({_BYTES}), 0) {_JOINED}"
        count, nbytes = self._run(sql, b"").fetchone()
        return count, int(nbytes)

    def expired(self, now: float) -> Sequence[str]:
        """The names of the next few."""
        where = "s.used_at + w.keep_s < ? OR (s.id IS NULL AND w.played_at < ?)"
        sql = f"SELECT w.name {_JOINED} WHERE {where} LIMIT {_PAGE_WORLDS}"
        lines = self._run(sql, b"", now, now - _UNOPENED_S).fetchall()
        return [line[0].decode(errors="replace") for line in lines]

    def _select(self, column: str, value: str, now: float) -> list[Kept]:
        """The latest first. A damaged one is left out, and expires."""
        sql = f"SELECT w.note, w.watch_id, w.picture, {_BYTES}, s.used_at + w.keep_s {_JOINED}"
        sql += f" WHERE w.{column} = ? AND s.head IS NOT NULL AND s.used_at + w.keep_s >= ?"
        lines = self._run(f"{sql} ORDER BY w.played_at DESC", b"", value, now).fetchall()
        found = []
        for note, watch_id, *rest in lines:
            with suppress(Error):
                world = blobs.decode(note, World)
                world.watch_id = watch_id
                found.append(Kept(world, *rest))
        return found
