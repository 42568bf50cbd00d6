"""openpi's WebSocket protocol. See docs/bridges.md."""

import asyncio
import time
from collections.abc import Hashable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any
from urllib.parse import parse_qs

from websockets.asyncio.server import ServerConnection
from websockets.exceptions import ConnectionClosed
from websockets.http11 import Request, Response

from tempoact.bridges import dialects
from tempoact.bridges.listener import Listener
from tempoact.bridges.options import Options
from tempoact.bridges.robots import Robots, checked_id
from tempoact.bridges.running import Bridge, explain
from tempoact.config import Config, parse_table
from tempoact.errors import Error
from tempoact.sdk.connection import Connection
from tempoact.transport.wire.payload import check_size

_TABLE = "[openpi]"
_SPARE_SOCKETS = 64  # beyond max_connections: for health probes, and for telling robots why not


@dataclass(frozen=True, kw_only=True)
class OpenpiOptions(Options):
    bind: str = "127.0.0.1:8000"
    metadata: dict[str, Any] = field(default_factory=dict)


def start(options: dict[str, Any], hub_address: str, config: Config) -> Bridge:
    table = parse_table(OpenpiOptions, options, _TABLE)
    table.check(_TABLE)
    return Bridge(_Front(table, config), hub_address, table.timeout_s)


class _Front:
    _robots: Robots

    def __init__(self, options: OpenpiOptions, config: Config) -> None:
        self._options = options
        self._config = config
        self._conversations: set[asyncio.Task[Any]] = set()
        try:
            self._metadata = dialects.encode(options.metadata, "openpi")
        except (TypeError, ValueError, OverflowError) as error:
            raise Error("bad_config", f"{_TABLE}: in 'metadata', {error}") from None
        host, port = options.host_and_port("ws", config, _TABLE)
        self._listener = Listener(host, port, options.max_connections + _SPARE_SOCKETS)
        self.address = f"ws://{host}:{self._listener.port}"

    def serving(self, hub: Connection) -> AbstractAsyncContextManager[None]:
        self._robots = Robots(hub, self._options, self._config)
        return self._listener.serving(
            self._converse,
            process_request=self._screen,
            origins=[None],  # or any page in a browser could reach a bridge on loopback
            # Twice the limit, so that most oversized requests get an answer, not a hang-up.
            max_size=2 * self._config.max_message_bytes,
        )

    def close(self) -> None:
        self._listener.close()

    async def _screen(self, connection: ServerConnection, request: Request) -> Response | None:
        """Answer the HTTP requests that must not become a WebSocket."""
        if request.path.partition("?")[0] == "/healthz":
            if await self._robots.can_serve():
                return connection.respond(HTTPStatus.OK, "OK\n")
            return connection.respond(HTTPStatus.SERVICE_UNAVAILABLE, "No worker is ready\n")
        scheme, _, key = "".join(request.headers.get_all("Authorization")).partition(" ")
        if not self._options.admits(key if scheme == "Api-Key" else None):
            return connection.respond(HTTPStatus.UNAUTHORIZED, "Invalid API key\n")
        try:
            _session_id(request)
        except Error as error:
            return connection.respond(HTTPStatus.BAD_REQUEST, f"{error}\n")
        if len(self._conversations) >= self._options.max_connections:
            return connection.respond(HTTPStatus.SERVICE_UNAVAILABLE, "Too many connections\n")
        conversation = asyncio.current_task()  # the one that goes on to run `_converse`
        assert conversation is not None
        self._conversations.add(conversation)
        conversation.add_done_callback(self._conversations.discard)
        return None

    async def _converse(self, connection: ServerConnection) -> None:
        assert connection.request is not None
        key = _session_id(connection.request) or connection
        timing: dict[str, float] = {}
        try:
            await connection.send(self._metadata)
            while True:
                began_at = time.monotonic()
                await connection.send(await self._answer(key, await connection.recv(), timing))
                timing = {"prev_total_ms": _ms_since(began_at)}
        except ConnectionClosed:
            await self._robots.reset(connection)

    async def _answer(
        self, key: Hashable, request: bytes | str, timing: dict[str, float]
    ) -> bytes | str:
        """Text is an error. The connection outlives it, since the client never reconnects."""
        began_at = time.monotonic()
        try:
            if isinstance(request, str):
                raise Error("bad_message", "a request must be binary, not text")
            check_size(len(request), self._config.max_message_bytes)
            observation, dialect = dialects.decode(dialects.parse(request))
            (chunk,) = await self._robots.step(key, [observation])
            timings = {
                "policy_timing": {"infer_ms": 1000 * chunk.timing.compute_s},
                "server_timing": {"infer_ms": _ms_since(began_at), **timing},
            }
            return dialects.encode(timings | chunk.data, dialect or "openpi")
        except Exception as error:
            return explain(error)


def _session_id(request: Request) -> str | None:
    ids = parse_qs(request.path.partition("?")[2], keep_blank_values=True).get("session_id")
    return checked_id(ids[0]) if ids else None


def _ms_since(began_at: float) -> float:
    return 1000 * (time.monotonic() - began_at)
