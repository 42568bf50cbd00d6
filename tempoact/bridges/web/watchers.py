"""A watcher's way to a world: at this bridge, through the bridge that has it, or not just now."""

import asyncio
import base64
from contextlib import suppress
from typing import Any

import msgspec
from websockets.asyncio.client import ClientConnection
from websockets.exceptions import WebSocketException

from tempoact.bridges.web import relays, wire
from tempoact.bridges.web.feed import Feed
from tempoact.bridges.web.seating import Seating
from tempoact.bridges.web.seats import Seat
from tempoact.errors import Error
from tempoact.store.worlds import Kept, World

_CHECK_EVERY_S = 10.0


class Watcher:
    def __init__(self, seating: Seating, page: wire.Page, feed: Feed, hello: wire.Hello) -> None:
        self._seating, self._page, self._feed, self._hello = seating, page, feed, hello
        self._relay: ClientConnection | None = None
        self._has_relay = asyncio.Event()

    async def find_model(self) -> str:
        kept, seat = await self._find()
        world = seat.world if seat else kept and kept.world
        assert world
        return world.model

    async def join(self) -> dict[str, Any]:
        """Return the fields of the reply."""
        if self._feed.seat or self._relay:
            raise Error("bad_input", "this page is watching already")
        kept, seat = await self._find()
        if seat:
            self._seating.join(seat, self._feed)
            self._feed.follow(seat)
            return {}
        assert kept is not None
        if kept.world.relay and not self._hello.relay:
            with suppress(*relays.FAULTS):  # that bridge may have been killed
                await asyncio.wait_for(self._dial(kept.world), relays.TIMEOUT_S)
                return {}
        return {"is_away": True, "picture": base64.b64encode(kept.picture).decode()}

    async def relay(self) -> None:
        """Pass on all that the other bridge says, once there is one."""
        try:
            await self._has_relay.wait()
            assert self._relay is not None
            with suppress(WebSocketException):
                async for data in self._relay:
                    await self._page.pass_on(data)
            raise Error("disconnected", "the player's server has gone")
        finally:
            if self._relay:
                self._relay.transport.abort()

    async def report(self, report: wire.Report) -> None:
        if self._relay:
            with suppress(WebSocketException):
                await relays.send(self._relay, "report", **msgspec.structs.asdict(report))

    async def check_link(self) -> None:
        """Another bridge may revoke it."""
        while True:
            await asyncio.sleep(_CHECK_EVERY_S)
            if self._hello.watch and self._feed.seat and self._feed.seat.has_world:
                await self._find()

    async def _find(self) -> tuple[Kept | None, Seat | None]:
        """One of them at least. Only a seat knows of a world that is not kept."""
        link = self._hello.watch
        try:
            kept = await self._seating.shelf.at_link(link)
        except Error:
            if seat := self._seating.at_link(link):
                return None, seat
            raise Error("disconnected", "the server cannot reach its kept worlds") from None
        seat = self._seating.at_link(link)
        if (kept or not seat.is_kept) if seat else (kept and not kept.world.is_closed):
            return kept, seat
        raise Error("unknown_session", "nobody is playing at this link, or it has been revoked")

    async def _dial(self, world: World) -> None:
        relay = await relays.dial(world, h264=self._hello.h264)
        try:
            await relays.send(relay, "watch")
            await self._expect_reply(relay)
        except BaseException:
            relay.transport.abort()
            raise
        self._relay = relay
        self._has_relay.set()

    async def _expect_reply(self, relay: ClientConnection) -> None:
        while True:
            data = await relay.recv()
            message = msgspec.json.decode(data) if isinstance(data, str) else {"type": "chunk"}
            if message["type"] in ("world", "chunk"):
                await self._page.pass_on(data)
            elif message.get("code") == "at_capacity":
                raise Error("at_capacity", message["message"])
            elif "code" in message or "is_away" in message:
                raise ConnectionRefusedError
            elif message["type"] == "reply":
                return
