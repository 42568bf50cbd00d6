"""What a page may say, and the socket that checks it.

Both sides send JSON objects with a "type". Only a chunk is binary: the length of its JSON as four
big-endian bytes, that JSON, and then its frames' JPEG files end to end.
"""

import asyncio
import contextlib
import time
from collections.abc import Coroutine, Sequence
from typing import Any, TypeVar

import orjson
from msgspec import Struct
from websockets.asyncio.server import ServerConnection
from websockets.exceptions import ConnectionClosed

from tempoact.errors import Error
from tempoact.validation import parse_table

MAX_UPLOAD_BYTES = 4 * 2**20  # an Open, with its picture
MAX_MESSAGE_BYTES = 16 * 2**10  # any other
_MESSAGES_PER_S = 100

Expected = TypeVar("Expected")
Result = TypeVar("Result")


class Hello(Struct, frozen=True):
    token: str = ""


# From a player.


class Open(Struct, frozen=True):
    seed: int
    prompt: str | None = None
    image: str | None = None  # a picture's file, in base 64
    ticket: str = ""  # take this session back instead, if it is still there


class Input(Struct, frozen=True):
    id: int  # chunks name the input that they applied
    keys: str
    prompt: str | None = None


class Pause(Struct, frozen=True):
    pass


class Report(Struct, frozen=True):
    index: int
    credit_s: float  # how long the page's buffer would play, as that chunk arrived


# From an operator.


class Simulate(Struct, frozen=True):
    change: int  # add this many simulated players, or remove them if negative


class Migrate(Struct, frozen=True):
    session: str
    worker: str


class Drain(Struct, frozen=True):
    worker: str
    undo: bool = False


class Page:
    """One browser tab. If it sends too fast it is read more slowly, which TCP passes on to it."""

    def __init__(self, socket: ServerConnection, send_timeout_s: float) -> None:
        self._socket = socket
        self._send_timeout_s = send_timeout_s
        self._next_read_at = 0.0

    async def receive(self, *kinds: type[Expected]) -> Expected:
        now = time.monotonic()
        self._next_read_at = max(self._next_read_at, now - 1) + 1 / _MESSAGES_PER_S
        await asyncio.sleep(self._next_read_at - now)
        text = await self._socket.recv(decode=False)
        limit_bytes = MAX_UPLOAD_BYTES if kinds == (Open,) else MAX_MESSAGE_BYTES
        if len(text) > limit_bytes:
            raise Error("too_large", f"a message has {len(text)} bytes; the limit is {limit_bytes}")
        return _parse(text, {kind.__name__.lower(): kind for kind in kinds})

    async def send(self, kind: str, **fields: Any) -> None:
        await self._write(orjson.dumps({"type": kind, **fields}), text=True)

    async def send_error(self, kind: str, error: Error) -> None:
        """Never raises: whoever reads from the page will notice if it has gone."""
        with contextlib.suppress(ConnectionClosed):
            await self.send(kind, code=error.code, message=error.message)

    async def send_chunk(self, files: Sequence[bytes], **fields: Any) -> None:
        header = orjson.dumps({"type": "chunk", "sizes": list(map(len, files)), **fields})
        await self._write(b"".join([len(header).to_bytes(4, "big"), header, *files]), text=False)

    def hang_up(self) -> None:
        self._socket.transport.abort()

    async def _write(self, data: bytes, *, text: bool) -> None:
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


def _parse(text: bytes, kinds: dict[str, type[Expected]]) -> Expected:
    try:
        fields = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        raise Error("bad_message", f"malformed message: {error}") from None
    name = fields.get("type") if isinstance(fields, dict) else None
    if not isinstance(name, str) or name not in kinds:
        raise Error("bad_message", f"expected an object whose type is {' or '.join(kinds)}")
    return parse_table(kinds[name], fields, "malformed message", "bad_message", ignore_unknown=True)
