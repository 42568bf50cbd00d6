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
from tempoact.bridges.bridge import Bridge, explain
from tempoact.bridges.listener import Listener
from tempoact.bridges.options import Options
from tempoact.bridges.robot_sessions import RobotSessions, checked_id
from tempoact.config import Config
from tempoact.errors import Error
from tempoact.sdk.connection import Connection
from tempoact.transport.wire.payload import check_size
from tempoact.validation import parse_table

_TABLE = "[openpi]"
_SPARE_SOCKETS = 64  # beyond max_connections: for health probes, and for telling robots why not


@dataclass(frozen=True, kw_only=True)
class OpenpiOptions(Options):
    bind: str = "127.0.0.1:8000"
    metadata: dict[Any, Any] = field(default_factory=dict)


def start(options: dict[str, Any], hub_address: str, config: Config) -> Bridge:
    table = parse_table(OpenpiOptions, options, _TABLE)
    return Bridge(_Frontend(table, config), hub_address, table.timeout_s)


class _Frontend:
    _sessions: RobotSessions

    def __init__(self, options: OpenpiOptions, config: Config) -> None:
        self._options = options
        self._config = config
        self._handlers: set[asyncio.Task[Any]] = set()
        try:
            self._metadata = dialects.encode(options.metadata, "openpi")
        except (TypeError, ValueError, OverflowError) as error:
            raise Error("bad_config", f"{_TABLE}: in 'metadata', {error}") from None
        host, port = options.host_and_port("ws", config, _TABLE)
        self._listener = Listener(host, port, options.max_connections + _SPARE_SOCKETS)
        self.address = f"ws://{host}:{self._listener.port}"

    def serving(self, hub: Connection) -> AbstractAsyncContextManager[None]:
        self._sessions = RobotSessions(hub, self._options, self._config)
        return self._listener.serving(
            self._handle_socket,
            process_request=self._handle_http,
            origins=[None],  # or any page in a browser could reach a bridge on loopback
            # Twice the limit, so that most oversized requests get an answer, not a hang-up.
            max_size=2 * self._config.max_message_bytes,
        )

    def close(self) -> None:
        self._listener.close()

    async def _handle_http(self, connection: ServerConnection, request: Request) -> Response | None:
        """Answer the HTTP requests that must not become a WebSocket."""
        if request.path.partition("?")[0] == "/healthz":
            if await self._sessions.can_serve():
                return connection.respond(HTTPStatus.OK, "OK\n")
            return connection.respond(HTTPStatus.SERVICE_UNAVAILABLE, "No worker is ready\n")
        scheme, _, key = "".join(request.headers.get_all("Authorization")).partition(" ")
        if not self._options.admits(key if scheme == "Api-Key" else None):
            return connection.respond(HTTPStatus.UNAUTHORIZED, "Invalid API key\n")
        try:
            _session_id(request)
        except Error as error:
            return connection.respond(HTTPStatus.BAD_REQUEST, f"{error}\n")
        if len(self._handlers) >= self._options.max_connections:
            return connection.respond(HTTPStatus.SERVICE_UNAVAILABLE, "Too many connections\n")
        handler = asyncio.current_task()  # the one that goes on to run `_handle_socket`
        assert handler is not None
        self._handlers.add(handler)
        handler.add_done_callback(self._handlers.discard)
        return None

    async def _handle_socket(self, connection: ServerConnection) -> None:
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
            await self._sessions.reset(connection)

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
            (chunk,) = await self._sessions.step(key, [observation])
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
