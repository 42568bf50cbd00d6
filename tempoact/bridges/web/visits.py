"""One page's connection, as a player or a watcher: its messages, and the replies."""

import asyncio
import secrets
import time
from typing import Any
from unicodedata import normalize

from msgspec.structs import replace
from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode

from tempoact.bridges.web import pictures, rewinding, tickets, wire, worlds
from tempoact.bridges.web.feed import Feed
from tempoact.bridges.web.players import Player
from tempoact.bridges.web.seating import Parting, Seating
from tempoact.bridges.web.seats import PageInput, Refusal, Seat
from tempoact.bridges.web.watchers import Watcher
from tempoact.errors import Error
from tempoact.kernels.controls import WASD, parse_controls
from tempoact.sdk.paced import PacedClient
from tempoact.transport.wire import h264

_BEAT_S = 1.0  # a script cannot see a WebSocket's pings, and must notice a silent network
_LEAST_SECRET_CHARACTERS = 32
_REQUESTS = (
    *(wire.Open, wire.Restore, wire.Rewind, wire.Return, wire.Resume, wire.Worlds, wire.Delete),
    *(wire.Save, wire.Clip, wire.Revoke, wire.Watch, wire.Probe),
)
_MESSAGES = (wire.Report, wire.Input, wire.Pause, wire.Piece, wire.Got, *_REQUESTS)


class Visit:
    def __init__(
        self, seating: Seating, page: wire.Page, hello: wire.Hello, visitor: tickets.Visitor
    ) -> None:
        self._seating = seating
        self._page = page
        self._hello = hello
        pools = seating.context.pools
        self._models = [normalize("NFC", visitor.model)] if visitor.model else list(pools)
        # Always named, or the hub would open a save in whichever pool had made it.
        self._model = normalize("NFC", visitor.model or hello.model or self._models[0])
        is_known = len(hello.browser) >= _LEAST_SECRET_CHARACTERS
        browser = tickets.digest("browser", hello.browser if is_known else secrets.token_hex())
        player = (visitor.player or browser) + seating.shelf.site
        self._visitor = replace(visitor, model=self._model, player=player)
        transcoder = None if hello.h264 else seating.context.transcoder
        self._feed = Feed(page, seating.context.config.buffer_chunks, transcoder)
        self._player = Player(seating, page, self._feed, hello, self._visitor)
        self._watcher = Watcher(seating, page, self._feed, hello)
        self._may_play = visitor.right == "play" and not hello.watch
        self._request: asyncio.Queue[wire.Request] = asyncio.Queue(1)
        self._is_answering = False

    async def serve(self) -> None:
        parting: Parting = "for now"
        try:
            await self._welcome()
            tasks = self._receive(), self._answer(), self._feed.run(), self._watcher.relay()
            await wire.race(*tasks, self._watcher.check_link(), self._keep_time())
        except ConnectionClosed as closed:
            # Only `close()` sends this. A reload cannot be told from a tab that is closed.
            if closed.rcvd and closed.rcvd.code == CloseCode.NORMAL_CLOSURE:
                parting = "for good"
            raise
        except Error as error:
            if error.code != "forbidden":  # which a fresh ticket cures
                parting = "sent away"
            raise
        finally:
            self._leave(parting)
            self._player.upload.clear()

    async def _welcome(self) -> None:
        context, options = self._seating.context, self._seating.context.options
        if self._hello.watch:
            self._model = await self._watcher.find_model()
            if self._model not in self._models:
                raise Error("forbidden", "the ticket is for another model than this world's")
        # First, so that a player can choose another than one that is loading.
        await self._page.send("models", names=self._models, chosen=self._model)
        async with PacedClient(context.hub) as own:  # so that a flood of visits limits nobody else
            about = self._player.about = await own.describe(model=self._model)
        model_options = context.pools[self._model].model_options
        example = worlds.defaults(about)
        await self._page.send(
            "welcome",
            name=self._visitor.name,
            right=self._visitor.right,
            fields=worlds.offered_fields(about),
            required_fields=worlds.required_fields(about),
            prompt=example["prompt"] if isinstance(example.get("prompt"), str) else "",
            controls=about.get("controls") or parse_controls(WASD),
            takes_events="controls" in about,
            makes_clips=h264.is_available(),
            needs_tickets=bool(options.ticket_secret),
            is_demo=model_options.get("weights") == "builtin:demo-world",
            records=bool(options.record),
            kept_worlds=options.kept_worlds,
            kept_s=self._player.keep_s,
            max_prompt_characters=worlds.MAX_PROMPT_CHARACTERS,
            max_image_side=pictures.MAX_IMAGE_SIDE,
            max_image_bytes=pictures.MAX_IMAGE_BYTES,
            max_save_bytes=options.max_save_bytes,
            piece_bytes=wire.PIECE_BYTES,
            window_bytes=wire.WINDOW_BYTES,
        )

    async def _keep_time(self) -> None:
        while (left_s := self._visitor.expires_at - time.time()) > 0:
            await asyncio.sleep(min(_BEAT_S, left_s))
            await self._page.send("beat")
        raise tickets.expired()

    async def _receive(self) -> None:
        while True:
            message = await self._page.receive(*_MESSAGES)
            seat = self._feed.seat
            match message:
                case wire.Report(number, credit_s):
                    self._feed.take_report(number, credit_s)
                    await self._watcher.report(message)
                case wire.Input() if seat and seat.player is self._feed:
                    self._steer(seat, message)
                case wire.Pause() if seat and seat.player is self._feed:
                    seat.pause()
                case wire.Got():
                    self._page.take_got(message)
                case wire.Piece() | wire.Request() if self._is_answering:
                    raise Error("bad_message", "the last request has not been answered yet")
                case wire.Piece() if not self._may_play:
                    raise Error("forbidden", "a watcher may not upload")
                case wire.Piece(data):
                    self._player.upload.add(data)
                    await self._page.send("got", nbytes=self._player.upload.nbytes)
                case wire.Request():
                    self._is_answering = True
                    self._request.put_nowait(message)

    def _steer(self, seat: Seat, message: wire.Input) -> None:
        """Only a model that declares controls is ready for whatever a page may put in an input."""
        value, about = dict(message.value), self._player.about
        try:
            prompt = value.pop("prompt", None)
            if "controls" not in about and (message.events or value.keys() != {"keys"}):
                raise Error("bad_input", "a model that declares no controls takes only keys")
            if not isinstance(value.get("keys", ""), str):
                raise Error("bad_input", "keys must be text")
            if "prompt" in worlds.offered_fields(about):
                prompt = seat.prompt if prompt is None else worlds.check_prompt(prompt)
                value |= {} if prompt is None else {"prompt": prompt}
            origin = PageInput(message.id, value.get("prompt"), rewinding.is_steering(value))
            seat.send(origin, value, message.events)
        except Error as error:
            self._feed.refuse(Refusal(error, message.id))

    async def _answer(self) -> None:
        while True:
            request = await self._request.get()
            try:
                reply = await self._carry_out(request)
            except Error as error:
                reply = {"code": error.code, "message": error.message}
            if (seat := self._feed.seat) and seat.is_empty:
                self._leave("sent away")
            self._player.upload.clear()
            self._is_answering = False
            await self._page.send("reply", **reply)

    async def _carry_out(self, request: wire.Request) -> dict[str, Any]:
        if isinstance(request, wire.Watch):
            return await self._watcher.join()
        if isinstance(request, wire.Probe):
            is_taken = self._seating.is_taken(self._hello.relay, request.world, request.tab)
            return {"is_taken": is_taken}
        seat = self._feed.seat
        if not self._may_play or (seat and seat.player is not self._feed):
            raise Error("forbidden", "you may watch here, but not play")
        return await self._player.carry_out(request, self._models)

    def _leave(self, parting: Parting) -> None:
        if seat := self._feed.seat:
            self._feed.follow(None)
            self._seating.leave(seat, self._feed, parting)
