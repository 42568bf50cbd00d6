"""One page's connection, as a player or a watcher: what it may ask for, and the answers."""

import asyncio
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import IO, Any, TypeVar
from unicodedata import normalize

from msgspec.structs import replace
from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode

from tempoact.bridges.web import pictures, tickets, wire, worlds
from tempoact.bridges.web.access import Options
from tempoact.bridges.web.context import Context
from tempoact.bridges.web.feed import Feed
from tempoact.bridges.web.seats import PageInput, Refusal, Seat, Seats
from tempoact.errors import Error
from tempoact.kernels.controls import WASD
from tempoact.sdk.paced import PacedClient
from tempoact.transport.wire import h264

Result = TypeVar("Result")

_BEAT_S = 1.0  # a script cannot see a WebSocket's pings, and must notice a silent network
_REQUESTS = (wire.Open, wire.Restore, wire.Resume, wire.Watch, wire.Rewind, wire.Save, wire.Clip)
_MESSAGES = (wire.Report, wire.Input, wire.Pause, wire.Piece, *_REQUESTS)


@dataclass(frozen=True)
class Lobby:
    """What all visits share. Each executor has one task for each connection at most."""

    context: Context
    options: Options
    seats: Seats
    file_worker: Executor
    transcoder: Executor


class Visit:
    def __init__(
        self, lobby: Lobby, page: wire.Page, hello: wire.Hello, visitor: tickets.Visitor
    ) -> None:
        self._lobby = lobby
        self._page = page
        # Always named, or the hub would open a save in whichever pool had made it.
        model = visitor.model or hello.model or next(iter(lobby.context.pools))
        self._model = normalize("NFC", model)
        self._ticket_model = normalize("NFC", visitor.model)
        self._visitor = replace(visitor, model=self._model)
        self._decodes_h264 = hello.h264
        self._about: dict[str, Any] = {}
        transcoder = None if hello.h264 else lobby.transcoder
        self._feed = Feed(page, lobby.context.config.buffer_chunks, transcoder)
        self._request: asyncio.Queue[wire.Request] = asyncio.Queue(1)
        self._is_answering = False
        self._upload: IO[bytes] | None = None

    async def serve(self) -> None:
        may_return = True
        try:
            await self._welcome()
            await wire.race(self._receive(), self._answer(), self._feed.run(), self._keep_time())
        except ConnectionClosed as closed:
            # Only `close()` sends this. A reload cannot be told from a tab that is closed.
            may_return = not (closed.rcvd and closed.rcvd.code == CloseCode.NORMAL_CLOSURE)
            raise
        except Error as error:
            may_return = error.code == "forbidden"  # with a fresh ticket
            raise
        finally:
            self._drop_upload()
            self._leave(may_return=may_return)

    async def _welcome(self) -> None:
        context = self._lobby.context
        async with PacedClient(context.hub) as own:  # so that a flood of visits limits nobody else
            about = self._about = await own.describe(model=self._model)
        model_options = context.pools[self._model].model_options
        example = worlds.defaults(about)
        await self._page.send(
            "welcome",
            name=self._visitor.name,
            right=self._visitor.right,
            fields=worlds.offered_fields(about),
            required_fields=worlds.required_fields(about),
            prompt=example["prompt"] if isinstance(example.get("prompt"), str) else "",
            controls=about.get("controls") or WASD.to_plain(),
            takes_events="controls" in about,
            makes_clips=h264.is_available(),
            needs_tickets=bool(self._lobby.options.ticket_secret),
            is_demo=model_options.get("weights") == "builtin:demo-world",
            lease_s=context.config.lease_s,
            max_prompt_characters=worlds.MAX_PROMPT_CHARACTERS,
            max_image_side=pictures.MAX_IMAGE_SIDE,
            max_image_bytes=pictures.MAX_IMAGE_BYTES,
            max_save_bytes=self._lobby.options.max_save_bytes,
            piece_bytes=wire.PIECE_BYTES,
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
                case wire.Input() if seat and seat.player is self._feed:
                    self._steer(seat, message)
                case wire.Pause() if seat and seat.player is self._feed:
                    seat.pause()
                case wire.Piece() | wire.Request() if self._is_answering:
                    raise Error("bad_message", "the last request has not been answered yet")
                case wire.Piece(data):
                    self._add_to_upload(data)
                case wire.Request():
                    self._is_answering = True
                    self._request.put_nowait(message)

    def _steer(self, seat: Seat, message: wire.Input) -> None:
        """Only a model that declares controls is ready for whatever a page may put in an input."""
        value = dict(message.value)
        try:
            prompt = value.pop("prompt", None)
            if "controls" not in self._about and (message.events or value.keys() != {"keys"}):
                raise Error("bad_input", "a model that declares no controls takes only keys")
            if not isinstance(value.get("keys", ""), str):
                raise Error("bad_input", "keys must be text")
            if "prompt" in worlds.offered_fields(self._about):
                prompt = seat.prompt if prompt is None else worlds.check_prompt(prompt)
                value |= {} if prompt is None else {"prompt": prompt}
            origin = PageInput(message.id, value.get("prompt"))
            seat.send(origin, value, message.events)
        except Error as error:
            self._feed.refuse(Refusal(error, message.id))

    def _add_to_upload(self, data: bytes) -> None:
        if self._visitor.right != "play":
            raise Error("forbidden", "a watcher may not upload")
        # On disk, or many slow uploads would together take much memory.
        upload = self._upload = self._upload or tempfile.SpooledTemporaryFile(wire.PIECE_BYTES)  # noqa: SIM115
        limit_bytes = max(self._lobby.options.max_save_bytes, pictures.MAX_IMAGE_BYTES)
        if upload.tell() + len(data) > limit_bytes:
            raise Error("too_large", f"a file may have {limit_bytes} bytes at most")
        upload.write(data)

    def _drop_upload(self) -> None:
        if self._upload:
            self._upload.close()
        self._upload = None

    async def _answer(self) -> None:
        while True:
            request, refusal = await self._request.get(), {}
            try:
                await self._carry_out(request)
            except Error as error:
                refusal = {"code": error.code, "message": error.message}
            if (seat := self._feed.seat) and seat.is_empty:
                self._leave(may_return=False)
            self._drop_upload()
            self._is_answering = False
            await self._page.send("reply", **refusal)

    async def _carry_out(self, request: wire.Request) -> None:
        lobby, feed = self._lobby, self._feed
        match request:
            case wire.Watch() | wire.Resume() if feed.seat:
                raise Error("bad_input", "this page already has a world")
            case wire.Watch(watch_id):
                feed.follow(lobby.seats.join(watch_id, feed, self._ticket_model))
            case _ if self._visitor.right != "play" or (feed.seat and feed.seat.player is not feed):
                raise Error("forbidden", "you may watch here, but not play")
            case wire.Resume(key):
                feed.follow(seat := lobby.seats.take_back(key, self._visitor, feed))
                await seat.resume(key, self._options())
            case wire.Open(seed, prompt):
                init = await self._work(worlds.make_init, self._about, prompt, self._upload)
                await self._own_seat().open(self._options(init=init, seed=seed), prompt)
            case wire.Restore():
                await self._restore()
            case _ if feed.seat is None:
                raise Error("bad_input", "no world is open")
            case wire.Rewind(seconds):
                await feed.seat.rewind(seconds, self._options())
            case wire.Save():
                saved, limit_bytes = await feed.seat.save(), lobby.options.max_save_bytes
                await self._page.send_file(await self._work(worlds.write_save, saved, limit_bytes))
            case wire.Clip():
                videos, rate = feed.seat.recording.videos, feed.seat.rate
                await self._page.send_file(await self._work(pictures.make_clip, videos, rate))

    async def _restore(self) -> None:
        limit_bytes = self._lobby.options.max_save_bytes
        if self._upload and self._upload.tell() > limit_bytes:
            raise Error("too_large", f"a save may have {limit_bytes} bytes at most")
        saved = await self._work(worlds.read_save, self._about, self._upload)
        # No prompt, because the world's own may have changed since it was opened.
        await self._own_seat().open(self._options(), None, saved)

    def _own_seat(self) -> Seat:
        seat = self._feed.seat or self._lobby.seats.create(self._visitor, self._feed)
        if seat is not self._feed.seat:
            self._feed.follow(seat)
        return seat

    def _leave(self, *, may_return: bool) -> None:
        if seat := self._feed.seat:
            self._feed.follow(None)
            self._lobby.seats.leave(seat, self._feed, may_return=may_return)

    def _options(self, **more: Any) -> dict[str, Any]:
        options = self._lobby.options
        best = options.encoding or ("h264" if h264.is_available() else "jpeg")
        return more | {
            "delivery": "lossless",
            "encoding": best if self._decodes_h264 else "jpeg",
            "quality": options.quality,
            "adaptive": True,
            "model": self._model,
            "label": self._visitor.name,
        }

    async def _work(self, function: Callable[..., Result], *arguments: Any) -> Result:
        return await asyncio.wrap_future(self._lobby.file_worker.submit(function, *arguments))
