"""openpi's WebSocket protocol. See docs/reference/bridges.md."""

import re
import time
from collections.abc import Hashable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any
from unicodedata import normalize
from urllib.parse import parse_qs

import msgpack
from websockets.asyncio.server import ServerConnection
from websockets.exceptions import ConnectionClosed
from websockets.http11 import Request, Response
from websockets.protocol import State

from tempoact.bridges import dialects, origins
from tempoact.bridges.bridge import Bridge, explain
from tempoact.bridges.listener import Listener
from tempoact.bridges.options import Options, parse_options
from tempoact.bridges.robot import with_reset
from tempoact.bridges.robot_sessions import RobotSessions, checked_id, most_robots
from tempoact.bridges.tasks import Tasks
from tempoact.config import Config
from tempoact.errors import Error
from tempoact.sdk.aio import AsyncClient
from tempoact.transport.address import as_ip
from tempoact.transport.wire.payload import check_size

_TABLE = "[openpi]"
_SPARE_SOCKETS = 64  # beyond max_connections: for health probes, and for telling robots why not
_HEADER_VALUE = re.compile(r"[\t -~\xa0-\xff]*[!-~\xa0-\xff]")  # Latin-1, and no space at its end
_RESET_REPLY: bytes = msgpack.packb({"status": "reset successful"})  # text would mean an error


@dataclass(frozen=True, kw_only=True)
class OpenpiOptions(Options):
    """The table `[openpi]` starts the bridge for openpi's clients."""

    bind: str = "127.0.0.1:8000"
    """Where openpi's clients connect."""
    metadata: dict[Any, Any] = field(default_factory=dict)
    """The table that is sent to each new connection."""
    hosts: list[str] = field(default_factory=list)
    """The host names that a client may give as its origin."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.token and not _HEADER_VALUE.fullmatch(normalize("NFC", self.token)):
            text = "must be one line of Latin-1 text, with no space at its end"
            raise ValueError(f"'token' goes in an HTTP header, so it {text}")
        origins.check_host_names(self.hosts)


def start(options: dict[str, Any], hub_address: str, config: Config) -> Bridge:
    table = parse_options(OpenpiOptions, options, config, _TABLE)
    return Bridge(_Frontend(table, config), hub_address, table.timeout_s)


class _Frontend:
    _sessions: RobotSessions

    def __init__(self, options: OpenpiOptions, config: Config) -> None:
        self._options = options
        self._config = config
        self._handlers = Tasks()
        try:
            self._metadata = dialects.encode(options.metadata, "openpi")
            msgpack.unpackb(self._metadata)  # as the client will, which takes only text for a key
        except (TypeError, ValueError, OverflowError) as error:
            raise Error("bad_config", f"{_TABLE}: in 'metadata', {error}") from None
        host, port = options.host_and_port("ws", config, _TABLE)
        self._listener = Listener(host, port, options.max_connections + _SPARE_SOCKETS)
        self._host_names = {name.lower() for name in ("localhost", host, *options.hosts)}
        self.address = f"ws://{host}:{self._listener.port}"

    def serving(self, hub: AsyncClient) -> AbstractAsyncContextManager[None]:
        self._sessions = RobotSessions(hub, self._options, most_robots(self._options, self._config))
        return self._listener.serving(
            self._handle_socket,
            process_request=self._handle_http,
            # Some clients answer a ping only while they wait for a reply.
            ping_timeout=self._options.expire_s + self._options.timeout_s,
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
        if not self._options.admits(_api_key(request)):
            return connection.respond(HTTPStatus.UNAUTHORIZED, "Invalid API key\n")
        try:
            if "Origin" in request.headers:  # a page always sends one, and so do some clients
                authority, origin = _header(request, "Host"), _header(request, "Origin")
                origins.check_request(authority, origin, self._is_own, _TABLE)
            _session_id(request)
        except Error as error:
            status = HTTPStatus.FORBIDDEN if error.code == "forbidden" else HTTPStatus.BAD_REQUEST
            return connection.respond(status, f"{error}\n")
        if len(self._handlers) >= self._options.max_connections:
            return connection.respond(HTTPStatus.SERVICE_UNAVAILABLE, "Too many connections\n")
        self._handlers.add_current()  # the one that goes on to run `_handle_socket`
        return None

    def _is_own(self, host: str) -> bool:
        """A page can point its own name at this address, but it can send no API key."""
        return bool(self._options.token or as_ip(host) or host in self._host_names)

    async def _handle_socket(self, connection: ServerConnection) -> None:
        assert connection.request is not None
        key = _session_id(connection.request) or connection
        timing: dict[str, float] = {}
        try:
            await connection.send(self._metadata)
            while True:
                began_at = time.monotonic()
                await connection.send(
                    await self._answer(key, connection, await connection.recv(), timing)
                )
                timing = {"prev_total_ms": _ms_since(began_at)}
        except ConnectionClosed:
            await self._sessions.forget(connection)

    async def _answer(
        self,
        key: Hashable,
        connection: ServerConnection,
        request: bytes | str,
        timing: dict[str, float],
    ) -> bytes | str:
        """Text is an error. The connection outlives it, since the client never reconnects."""
        began_at = time.monotonic()
        try:
            if isinstance(request, str):
                raise Error("bad_message", "a request must be binary, not text")
            check_size(len(request), self._config.max_message_bytes)
            observation, dialect = dialects.decode(dialects.parse(request))
            if isinstance(endpoint := observation.get("endpoint"), str) and endpoint == "reset":
                await self._sessions.reset(key)
                return _RESET_REPLY
            (chunk,) = await self._sessions.step(
                key, [observation], connection.id, lambda: connection.state is State.OPEN, "actions"
            )
            timings = {
                "policy_timing": {"infer_ms": 1000 * chunk.timing.compute_s},
                "server_timing": {"infer_ms": _ms_since(began_at), **timing},
            }
            return dialects.encode(timings | with_reset(chunk), dialect or "openpi")
        except Exception as error:
            return explain(error)


def _header(request: Request, name: str) -> str:
    return ",".join(request.headers.get_all(name))


def _api_key(request: Request) -> str | None:
    """Clients write it as UTF-8 or as Latin-1, depending on their version of `websockets`."""
    scheme, _, key = _header(request, "Authorization").partition(" ")
    if scheme != "Api-Key":
        return None
    raw = key.encode("latin-1", "surrogateescape")
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return raw.decode("latin-1")


def _session_id(request: Request) -> str | None:
    ids = parse_qs(request.path.partition("?")[2], keep_blank_values=True).get("session_id")
    return checked_id(ids[0]) if ids else None


def _ms_since(began_at: float) -> float:
    return 1000 * (time.monotonic() - began_at)
