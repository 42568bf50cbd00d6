"""A player's requests: beginning worlds, going back to them, and listing and deleting them."""

import base64
import secrets
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from tempoact.bridges.web import pictures, relays, wire, worlds
from tempoact.bridges.web.feed import Feed
from tempoact.bridges.web.phrases import PLACE_TAKEN, megabytes, plainly
from tempoact.bridges.web.seating import Seating
from tempoact.bridges.web.seats import GONE, Entrance, Seat
from tempoact.bridges.web.shelf import new_watch_id
from tempoact.bridges.web.tickets import Visitor, digest
from tempoact.bridges.web.uploads import Upload
from tempoact.errors import Error
from tempoact.store.worlds import Kept, World, name_of
from tempoact.transport.wire import h264

_BRIEF_KEEP_S = 86_400.0  # for a page that could not find its worlds again after a reload


class Player:
    def __init__(
        self, seating: Seating, page: wire.Page, feed: Feed, hello: wire.Hello, visitor: Visitor
    ) -> None:
        """`visitor` has the model that it is here for."""
        self._context, self._shelf, self._seating = seating.context, seating.shelf, seating
        options = self._context.options
        self.about: dict[str, Any] = {}  # the model
        self.upload = Upload(max(options.max_save_bytes, pictures.MAX_IMAGE_BYTES))
        is_brief = hello.is_brief and not visitor.name
        self.keep_s = min(self._shelf.keep_s, _BRIEF_KEEP_S) if is_brief else self._shelf.keep_s
        self._page, self._feed, self._visitor = page, feed, visitor
        self._tab, self._slot = hello.tab or secrets.token_hex(), digest("slot", hello.slot)
        self._is_second_tab = False
        best = options.encoding or ("h264" if h264.is_available() else "jpeg")
        self._options = {
            "delivery": "lossless",
            "encoding": best if hello.h264 else "jpeg",
            "quality": options.quality,
            "adaptive": True,
            "model": visitor.model,
            "label": visitor.name,
        }

    async def carry_out(self, request: wire.Request, models: list[str]) -> dict[str, Any]:
        """Return the fields of the reply. `models` are those that the visitor may use."""
        context, seat = self._context, self._feed.seat
        match request:
            case wire.Return(world_id):
                outcome = await self._return(world_id)
                self._is_second_tab = outcome == "elsewhere"
                return {"outcome": outcome}
            case wire.Resume(world_id):
                await self._sit_down()
                if not self._has(world_id):
                    await self._resume(await self._find(world_id, models), insists=True)
            case wire.Begin():
                return await self._begin(request)
            case wire.Worlds():
                kept = await self._list()
                return {"worlds": [_describe(each) for each in kept if each.world.model in models]}
            case wire.Delete(world_id):
                await self._delete(await self._find(world_id, models))
            case _ if seat is None:
                raise Error("bad_input", "no world is open")
            case wire.Revoke():
                await self._list()
                await self._seating.revoke(seat.watch_id)
                return {"watch": seat.watch_id}
            case wire.Save():
                saved, most_bytes = await seat.save(), context.options.max_save_bytes
                await self._page.send_file(await context.work(worlds.write_save, saved, most_bytes))
            case wire.Clip():
                clip = await context.work(pictures.make_clip, seat.recording.videos, seat.rate)
                await self._page.send_file(clip)
        return {}

    async def _list(self) -> list[Kept]:
        """It also tells the seat if another bridge has revoked its link."""
        if seat := self._feed.seat:
            seat.note()
        kept = await self._shelf.of_player(self._visitor.player)
        for world, *_ in kept:
            if seat and seat.holds(world.name) and seat.watch_id != world.watch_id:
                seat.relink(world.watch_id)
        return kept

    async def _return(self, world_id: str | None) -> str:
        await self._sit_down()
        if (seat := self._feed.seat) and seat.has_world:
            return "entered"
        if world_id:
            holder = self._seating.holding(name_of(self._visitor.player, world_id))
            if holder and holder.player:
                return "elsewhere"
            world = await self._find(world_id, [self._visitor.model])
        elif (latest := await self._find_latest()) and not latest.is_closed:
            world = latest
        else:
            return "none"
        is_here = self._seating.holding(world.name)
        if not is_here and await relays.is_in_another_tab(world, self._tab):
            return "elsewhere"
        if (holder := self._seating.holding(world.name)) and holder.player:
            return "elsewhere"
        await self._resume(world)
        return "entered"

    async def _resume(self, world: World, *, insists: bool = False) -> None:
        if world.model != self._visitor.model:
            raise Error("bad_input", f"that world is of the model {world.model}")
        seat, holder = self._feed.seat, self._seating.holding(world.name)
        if holder and not (seat and seat.has_world):  # with its place, and its very state
            if seat:
                self._seating.leave(seat, self._feed, "for now")
            self._take(holder)
        else:
            copy = replace(holder.world if holder and holder.world else world)
            copy.is_spare &= not insists  # the player has chosen it
            await self._enter(Entrance(copy), insists=insists)

    async def _begin(self, request: wire.Begin) -> dict[str, Any]:
        await self._sit_down()
        if self._has(request.world):  # the page has lost the reply, and asks again
            return {}
        world = None
        with suppress(Error):
            world = await self._find(request.world, [self._visitor.model])
        if world:
            await self._resume(world)
            return {}
        seat, visitor, work = self._feed.seat, self._visitor, self._context.work
        watch_id = (seat and seat.watch_id) or new_watch_id()
        world = World(visitor.player, request.world, visitor.model, watch_id, self.keep_s)
        match request:
            case wire.Open(seed=seed, prompt=prompt):
                init = await work(worlds.make_init, self.about, prompt, self.upload.file)
                world.prompt = prompt if "prompt" in worlds.offered_fields(self.about) else None
                world.is_extra = self._is_second_tab and not (seat and seat.world)
                await self._enter(Entrance(world, {"init": init, "seed": seed}))
            case wire.Restore():
                await self._restore(world)
            case wire.Rewind(seconds=seconds) if seat:
                self._claim(world, seat)
                return {"is_at_limit": await seat.rewind(seconds, world)}
            case _:
                raise Error("bad_input", "no world is open")
        return {}

    async def _restore(self, world: World) -> None:
        """It gets no prompt, because the world's own may have changed since it was opened."""
        if self.upload.nbytes > (limit_bytes := self._context.options.max_save_bytes):
            raise Error("too_large", f"a save may have {megabytes(limit_bytes)} at most")
        saved = await self._context.work(worlds.read_save, self.about, self.upload.file)
        try:
            await self._enter(Entrance(world, {}, saved))
        except Error as error:
            if error.code in ("bad_input", "model_error"):
                raise plainly(Error("bad_snapshot", error.message)) from None
            raise

    async def _delete(self, world: World) -> None:
        try:
            await self._shelf.delete(world.name)
        except Error as error:
            raise plainly(error) from None

    async def _enter(self, entrance: Entrance, *, insists: bool = False) -> None:
        if (seat := self._feed.seat) is None:
            self._feed.follow(seat := self._seating.create(self._visitor, self._tab, self._feed))
        self._claim(entrance.world, seat, insists=insists)
        await seat.enter(entrance)

    def _claim(self, world: World, seat: Seat, *, insists: bool = False) -> None:
        if seat.player is not self._feed:
            raise Error("closed", PLACE_TAKEN)
        self._seating.make_room(self._visitor, seat, world.name, insists=insists)
        seat.options = self._options
        world.relay = (*self._page.own_address, seat.relay_secret)
        world.slot, world.keep_s, world.is_closed = self._slot, self.keep_s, False

    async def _sit_down(self) -> None:
        """In the tab's own seat, if it has one, once that has the world that was asked for last."""
        if not self._feed.seat and (seat := self._seating.of_tab(self._visitor, self._tab)):
            self._take(seat)
            await seat.settle()

    def _take(self, seat: Seat) -> None:
        self._seating.take(seat, self._tab, self._feed)
        self._feed.follow(seat)

    def _has(self, world_id: str) -> bool:
        seat = self._feed.seat
        return bool(seat and seat.holds(name_of(self._visitor.player, world_id)))

    async def _find(self, world_id: str, models: list[str]) -> World:
        """Only among the player's own. One that is not kept is found while it has a seat."""
        player = self._visitor.player
        if (holder := self._seating.holding(name_of(player, world_id))) and holder.world:
            found = [holder.world]
        else:
            found = [kept.world for kept in await self._shelf.of_player(player)]
        for world in found:
            if world.id == world_id and world.model in models:
                return world
        raise Error("unknown_session", GONE)

    async def _find_latest(self) -> World | None:
        """If the store is away, the player can still begin a world."""
        with suppress(Error):
            for world, *_ in await self._shelf.of_player(self._visitor.player):
                is_wanted = not (world.is_extra and world.is_spare)
                if is_wanted and (world.model, world.slot) == (self._visitor.model, self._slot):
                    return world
        return None


def _describe(kept: Kept) -> dict[str, Any]:
    world = kept.world
    return {
        "id": world.id,
        "model": world.model,
        "prompt": world.prompt,
        "played_at": world.played_at,
        "expires_at": kept.expires_at,
        "picture": base64.b64encode(kept.picture).decode(),
    }
