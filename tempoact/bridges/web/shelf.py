"""Which worlds are kept, and for how long.

To the hub, all of them belong to the server's user. So only their names keep players apart, and a
page never gives more of a name than the world's id.
"""

import asyncio
import math
import secrets
import threading
import time
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import asynccontextmanager, suppress
from functools import cache, partial

from msgspec.structs import replace

from tempoact.bridges.web import pictures
from tempoact.bridges.web.clerk import Clerk
from tempoact.bridges.web.context import Context
from tempoact.bridges.web.tickets import DIGEST_CHARACTERS, digest
from tempoact.errors import Error
from tempoact.store import size
from tempoact.store.databases import Location
from tempoact.store.worlds import Kept, World, Worlds
from tempoact.transport.wire.video import Video

_SHARES = 16  # one player has one of them, of the bytes of all worlds
_LEAST_WORLDS = 2  # that a player has whatever their size: the one in play, and one to go back to
_MOST_WORLDS = 100_000  # of all players, since their sizes are added up for each new one
_GUEST_ROOM = 0.5  # of those two limits, since one guest can take any number of players' shares
_REWIND_ROOM = 0.25  # more, or a tap would turn a kept world into one that is not
_SWEEP_EVERY_S = 600.0


class Shelf:
    def __init__(self, context: Context) -> None:
        config, options = context.config, context.options
        self.most_worlds = options.kept_worlds
        self.keep_s = min(options.kept_s, config.store_expiry_s or math.inf)
        # It ends each player's name. All of a user's servers share the default store, and two sites
        # may each have a player "1". A store that was chosen is one site's, whatever its secret is.
        secret = options.ticket_secret if config.store is None else None
        self.site = digest("site", secret) if secret else ""
        self._store_bytes = config.store_bytes or math.inf
        self._most_bytes = min(options.kept_bytes, self._store_bytes / 2)  # programs need room too
        self._is_full = False  # when the last world began
        self._hub = context.hub
        self._clerk = Clerk(Location(config.store))
        self._notes: dict[str, tuple[World, Sequence[Video]]] = {}  # that wait to be written
        self._noting = threading.Lock()
        self._trimming = asyncio.Lock()

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        sweeping = asyncio.create_task(self._sweep())
        try:
            yield
        finally:
            sweeping.cancel()
            self._clerk.close()

    async def of_player(self, player: str) -> list[Kept]:
        """The latest first."""
        return await self._read(lambda worlds: worlds.of_player(player, time.time()))

    async def at_link(self, watch_id: str) -> Kept | None:
        """Of the worlds that share a link, one that is being played, or else the latest."""
        is_possible = watch_id.isascii() and watch_id.isalnum()
        found = await self._read(lambda x: x.at_link(watch_id, time.time())) if is_possible else []
        found = [kept for kept in found if kept.world.player[DIGEST_CHARACTERS:] == self.site]
        return min(found, key=lambda kept: kept.world.relay is None, default=None)

    async def add(
        self, world: World, before: World | None, *, is_rewind: bool, is_guest: bool
    ) -> bool:
        """Return whether it can be kept. No other player's world makes room for it."""
        room = (_GUEST_ROOM if is_guest else 1) + _REWIND_ROOM * is_rewind

        def add(worlds: Worlds) -> bool:
            count, nbytes = worlds.total()
            fullness = max(count / _MOST_WORLDS, nbytes / self._most_bytes)
            self._is_full = fullness >= 1
            if fullness >= room or size.stored_bytes(worlds.database) >= self._store_bytes:
                return False
            for kept in worlds.of_player(world.player, time.time()):
                if kept.world.id == world.id:
                    return False
                if before and kept.world.id == before.id:  # its link may have been revoked
                    world.watch_id = kept.world.watch_id
            worlds.add(world)
            return True

        with suppress(Error):
            return bool(self.most_worlds) and await self._clerk.do(add, create=True)
        return False

    def note(self, world: World, run: Sequence[Video] = ()) -> None:
        """Write it soon. The last frame of `run` becomes its picture."""
        with self._noting:
            earlier, earlier_run = self._notes.get(world.name, (None, ()))
            self._notes[world.name] = replace(world, past=list(world.past)), run or earlier_run
        if earlier is None:
            take = cache(partial(self._take_note, world.name))  # a job that fails runs again
            written = self._clerk.post(lambda worlds: _write_note(worlds, *take()))
            written.add_done_callback(lambda _: take())  # or it may never have run

    async def trim(
        self, player: str, spared: Callable[[], Collection[str]], *, has_rewound: bool
    ) -> None:
        """Delete what a player has too many of: first spare worlds, and then the oldest."""
        owes_one = has_rewound and self._is_full  # for the room that the rewind has taken
        async with self._trimming:
            with suppress(Error):  # the next world tries again
                kept = await self.of_player(player)
                for each in sorted(kept, key=lambda x: (not x.world.is_spare, x.world.played_at)):
                    must_go = (owes_one and each.world.is_spare) or self._are_too_many(kept)
                    if must_go and each.world.name not in spared():
                        await self.delete(each.world.name)
                        kept.remove(each)
                        owes_one = False

    async def delete(self, name: str) -> None:
        """The session first, since nothing would find one whose line had gone."""
        try:
            await self._hub.delete(name, owner="")
        except Error as error:
            if error.code != "unknown_session":
                raise
        await self._clerk.do(lambda worlds: worlds.remove(name))

    async def relink(self, old_watch_id: str, watch_id: str) -> None:
        if self.most_worlds:
            await self._clerk.do(lambda worlds: worlds.relink(old_watch_id, watch_id))

    def _are_too_many(self, kept: list[Kept]) -> bool:
        are_large = sum(each.nbytes for each in kept) > self._most_bytes / _SHARES
        return len(kept) > min(self.most_worlds, _LEAST_WORLDS if are_large else math.inf)

    async def _read(self, job: Callable[[Worlds], list[Kept]]) -> list[Kept]:
        return await self._clerk.do(job) if self.most_worlds else []

    def _take_note(self, name: str) -> tuple[World, Sequence[Video]]:
        with self._noting:
            return self._notes.pop(name)

    async def _sweep(self) -> None:
        while True:
            with suppress(Error):
                while names := await self._clerk.do(lambda worlds: worlds.expired(time.time())):
                    for name in names:
                        await self.delete(name)
                    await asyncio.sleep(1)
            await asyncio.sleep(min(_SWEEP_EVERY_S, max(1, self.keep_s / 2)))


def new_watch_id() -> str:
    return secrets.token_hex(12)


def _write_note(worlds: Worlds, world: World, run: Sequence[Video]) -> None:
    picture = b""
    with suppress(Error, ValueError):
        picture = pictures.make_thumbnail(run) if run else b""
    worlds.update(world, picture)
