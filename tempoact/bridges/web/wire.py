"""What a page may say, and the socket that checks it.

Both sides send JSON objects with a "type". A binary message from the bridge is the length of its
JSON as four big-endian bytes, that JSON, and then its parts end to end: a chunk's frames, or a
piece of a file. A binary message from a page is a piece of the file that its next request uses.
Each piece is answered by a "got", and only a few are on their way at a time. So a slow file holds
up neither the stream nor the pings that show that the page is there.
"""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Coroutine, Sequence
from typing import Annotated, Any, TypeVar, cast

import msgspec
from msgspec import Meta, Struct, field
from websockets.asyncio.server import ServerConnection
from websockets.exceptions import ConnectionClosed

from tempoact.errors import Error
from tempoact.validation import PositiveFloat, parse_table

PIECE_BYTES = 32 * 2**10
WINDOW_BYTES = 4 * PIECE_BYTES  # of a file, that may be on their way
MAX_MESSAGE_BYTES = 16 * 2**10  # of any other message
_MESSAGES_PER_S = 100

Expected = TypeVar("Expected")
Result = TypeVar("Result")
WorldId = Annotated[str, Meta(pattern=r"\A[0-9a-f]{16}\Z")]
WatchId = Annotated[str, Meta(max_length=128)]


class Hello(Struct, frozen=True):
    token: str = ""
    ticket: str = ""
    model: str | None = None
    watch: WatchId = ""
    relay: str = ""  # the secret by which another bridge watches
    browser: str = ""  # the secret that worlds belong to where there is no ticket
    is_brief: bool = False  # that secret will go with the page
    tab: str = ""  # it outlasts a reload
    slot: str = ""  # tells the players of one page apart
    h264: bool = False  # the browser can decode it


# From a player or a watcher. A request is answered by one "reply", before the next is sent.


class Request(Struct, frozen=True):
    pass


class Begin(Request, frozen=True, kw_only=True):
    """A page that names the new world can ask again if it has lost the reply."""

    world: WorldId = field(default_factory=lambda: secrets.token_hex(8))


class Open(Begin, frozen=True):
    """An uploaded file is the world's first picture."""

    seed: int
    prompt: str | None = None


class Restore(Begin, frozen=True):
    """The uploaded file is a save."""


class Rewind(Begin, frozen=True):
    seconds: PositiveFloat


class Return(Request, frozen=True):
    """To the tab's world or else the player's latest, unless another tab is playing that."""

    world: WorldId | None = None


class Resume(Request, frozen=True):
    """Go to this world, even if another tab is playing it."""

    world: WorldId


class Worlds(Request, frozen=True):
    pass


class Delete(Request, frozen=True):
    world: WorldId


class Revoke(Request, frozen=True):
    pass


class Watch(Request, frozen=True):
    """Join the world at the hello's link, if it is being played."""


class Probe(Request, frozen=True):
    """From another bridge: whether a tab other than this one is playing the world here."""

    world: WorldId
    tab: str


class Save(Request, frozen=True):
    pass


class Clip(Request, frozen=True):
    pass


class Piece(Struct, frozen=True):
    data: bytes


class Got(Struct, frozen=True):
    nbytes: int  # of the file that is coming, so far


class Input(Struct, frozen=True):
    id: int  # chunks name the input that they applied
    value: dict[str, Any]
    events: list[Any] = []


class Pause(Struct, frozen=True):
    pass


class Report(Struct, frozen=True):
    number: int
    credit_s: float  # how long the page's buffer would play, as that chunk arrived


class Page:
    """One browser tab. If it sends too fast it is read more slowly, which TCP passes on to it."""

    def __init__(self, socket: ServerConnection, send_timeout_s: float) -> None:
        self._socket = socket
        self._send_timeout_s = send_timeout_s
        self._next_read_at = 0.0
        self._got_bytes = 0
        self._has_got = asyncio.Event()

    @property
    def own_address(self) -> tuple[str, int]:
        """The host and port by which the page, or its proxy, has reached this bridge."""
        host, port, *_ = self._socket.local_address
        return host, port

    async def receive(self, *kinds: type[Expected]) -> Expected:
        now = time.monotonic()
        self._next_read_at = max(self._next_read_at, now - 1) + 1 / _MESSAGES_PER_S
        await asyncio.sleep(self._next_read_at - now)
        data = await self._socket.recv()
        if isinstance(data, bytes) and Piece in kinds:
            return cast(Expected, Piece(data))
        if len(data) > MAX_MESSAGE_BYTES:
            text = f"a message has {len(data)} bytes; the limit is {MAX_MESSAGE_BYTES}"
            raise Error("too_large", text)
        return _parse(data, {kind.__name__.lower(): kind for kind in kinds if kind is not Piece})

    async def send(self, kind: str, **fields: Any) -> None:
        await self._write(msgspec.json.encode({"type": kind, **fields}), text=True)

    async def send_error(self, kind: str, error: Error) -> None:
        """Never raises: whoever reads from the page will notice if it has gone."""
        with contextlib.suppress(ConnectionClosed):
            await self.send(kind, code=error.code, message=error.message)

    async def send_parts(self, kind: str, parts: Sequence[bytes], **fields: Any) -> None:
        header = msgspec.json.encode({"type": kind, "sizes": list(map(len, parts)), **fields})
        await self._write(b"".join([len(header).to_bytes(4, "big"), header, *parts]), text=False)

    async def send_file(self, file: bytes) -> None:
        self._got_bytes = 0
        for start in range(0, len(file), PIECE_BYTES):
            while start - self._got_bytes >= WINDOW_BYTES:
                self._has_got.clear()
                await self._has_got.wait()
            await self.send_parts("piece", [file[start : start + PIECE_BYTES]], total=len(file))

    def take_got(self, got: Got) -> None:
        self._got_bytes = got.nbytes
        self._has_got.set()

    async def pass_on(self, data: str | bytes) -> None:
        """Another bridge's message."""
        await self._write(data, text=isinstance(data, str))

    def hang_up(self) -> None:
        self._socket.transport.abort()

    async def _write(self, data: str | bytes, *, text: bool) -> None:
        """Pings cannot find a page that has stopped reading: they wait behind its backlog."""
        deadline = asyncio.get_running_loop().call_later(self._send_timeout_s, self.hang_up)
        try:
            await self._socket.send(data, text=text)
        finally:
            deadline.cancel()


async def race(*coroutines: Coroutine[Any, Any, Result]) -> Result:
    """Run them until one returns or raises, and stop the rest."""
    tasks = [asyncio.create_task(each) for each in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task in done).result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def _parse(text: str | bytes, kinds: dict[str, type[Expected]]) -> Expected:
    try:
        fields = msgspec.json.decode(text)
    except (ValueError, RecursionError) as error:
        raise Error("bad_message", f"malformed message: {error}") from None
    name = fields.get("type") if isinstance(fields, dict) else None
    if not isinstance(name, str) or name not in kinds:
        raise Error("bad_message", f"expected an object whose type is {' or '.join(kinds)}")
    return parse_table(kinds[name], fields, "malformed message", "bad_message", ignore_unknown=True)
