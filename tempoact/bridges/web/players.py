"""The player's view: one session for each page, which outlives a dropped socket for a while."""

import asyncio
import secrets
from collections import deque
from concurrent.futures import Executor
from typing import Any

from websockets.exceptions import ConnectionClosed

from tempoact.bridges.web import pictures, wire
from tempoact.bridges.web.context import Context
from tempoact.bridges.web.relay import Attachment, RelayedSession
from tempoact.bridges.web.wire import Page
from tempoact.errors import Error
from tempoact.sdk.results import Chunk

MAX_PROMPT_CHARACTERS = 2000
_REMEMBERED_INPUTS = 1024  # a chunk that applied an older one names no input


class Player:
    """A session, and the page that is playing it."""

    def __init__(self, session: RelayedSession, *, takes_prompt: bool) -> None:
        self.session = session
        self.ticket = secrets.token_urlsafe(16)
        self.screen = pictures.Screen("browser")
        self.page: Page | None = None
        self._takes_prompt = takes_prompt
        self._page_ids: deque[tuple[int | None, int]] = deque(maxlen=_REMEMBERED_INPUTS)

    async def play(self, page: Page) -> None:
        if self.page:  # the browser may notice a dead socket before we do
            self.page.hang_up()
        self.page = page
        self.session.start_over()
        await wire.race(self._receive_inputs(page), self._send_events(page))

    async def _receive_inputs(self, page: Page) -> None:
        while True:
            match await page.receive(wire.Input, wire.Pause, wire.Report):
                case wire.Input(page_id, keys, prompt):
                    value = {"keys": keys}
                    if self._takes_prompt and prompt is not None:
                        value["prompt"] = _check_prompt(prompt)
                    self._page_ids.append((self.session.send(value), page_id))
                case wire.Pause():
                    self.session.pause()
                case wire.Report(index, credit_s):
                    self.session.report(index, credit_s)

    async def _send_events(self, page: Page) -> None:
        told: Attachment | None = None  # the last attachment that this page was sent
        while True:
            match await self.session.next_event(told):
                case Chunk() as chunk:
                    await self._send_chunk(page, chunk)
                case Error() as refusal:
                    await page.send_error("refused", refusal)
                case Attachment(None, queued, _) as told:
                    await page.send("queued" if queued else "opening")
                case Attachment(assigned, _, True) as told if assigned:
                    await page.send(
                        "assigned",
                        session=assigned.session,
                        ticket=self.ticket,
                        worker=assigned.worker,
                        epoch=assigned.epoch,
                        cause="rebuilt" if assigned.rebuilt else assigned.cause,
                        rate=assigned.rate,
                    )
                case Attachment() as told:
                    await page.send("detached")

    async def _send_chunk(self, page: Page, chunk: Chunk) -> None:
        files = pictures.jpeg_files(chunk)
        self.screen.play(files, self.session.rate)
        await page.send_chunk(
            files,
            index=chunk.index,
            input=dict(self._page_ids).get(chunk.input_id, 0),
            compute_s=chunk.timing.compute_s,
            batch_size=chunk.timing.batch_size,
        )


class Players:
    def __init__(self, context: Context, decoder: Executor) -> None:
        self._context = context
        self._players: dict[str, Player] = {}  # by ticket; the hub's admission bounds their number
        self._decoder = decoder  # uploads wait their turn here, one for each connection at most

    async def serve(self, page: Page) -> None:
        about = await self._context.hub.describe()
        example = about["example_init"] if isinstance(about["example_init"], dict) else {}
        prompt = example.get("prompt")
        await page.send(
            "welcome",
            fields=about["init_fields"],
            prompt=prompt if isinstance(prompt, str) else "",
            max_prompt_characters=MAX_PROMPT_CHARACTERS,
            max_image_side=pictures.MAX_IMAGE_SIDE,
        )
        player = await self._find_or_open(await page.receive(wire.Open), about)
        grace_s = 0.0
        try:
            await player.play(page)
        except ConnectionClosed as closed:
            # A tab that is closed says so. One whose network failed may be back.
            if closed.rcvd is None and player.session.rate:
                grace_s = self._context.config.lease_s
            raise
        finally:
            if player.page is page:
                player.session.pause()
                asyncio.get_running_loop().call_later(grace_s, self._release, player, page)

    async def _find_or_open(self, request: wire.Open, about: dict[str, Any]) -> Player:
        if player := self._players.get(request.ticket):
            return player
        init = await self._make_init(request, about)
        session = RelayedSession(self._context.connection, init, request.seed)
        player = Player(session, takes_prompt="prompt" in about["init_fields"])
        self._players[player.ticket] = player
        self._context.screens[session.id] = player.screen
        return player

    def _release(self, player: Player, page: Page) -> None:
        if player.page is page:
            del self._players[player.ticket], self._context.screens[player.session.id]
            player.session.close()

    async def _make_init(self, request: wire.Open, about: dict[str, Any]) -> Any:
        given: dict[str, Any] = {}
        if request.prompt is not None and "prompt" in about["init_fields"]:
            given["prompt"] = _check_prompt(request.prompt)
        if request.image is not None and "image" in about["init_fields"]:
            decoding = self._decoder.submit(pictures.decode_upload, request.image)
            given["image"] = await asyncio.wrap_future(decoding)
        return (about["example_init"] or {}) | given if given else about["example_init"]


def _check_prompt(prompt: str) -> str:
    if len(prompt) > MAX_PROMPT_CHARACTERS:
        raise Error("too_large", f"a prompt may have {MAX_PROMPT_CHARACTERS} characters at most")
    return prompt
