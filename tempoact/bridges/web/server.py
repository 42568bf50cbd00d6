"""The bridge's port, which serves both the files and the WebSockets."""

import asyncio
import logging
import zlib
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs

from websockets.asyncio.server import ServerConnection
from websockets.exceptions import ConnectionClosed
from websockets.http11 import Request, Response

from tempoact.bridges.bridge import Bridge
from tempoact.bridges.listener import Listener
from tempoact.bridges.web import wire
from tempoact.bridges.web.access import Access
from tempoact.bridges.web.console import Console
from tempoact.bridges.web.context import Context
from tempoact.bridges.web.recorder import Recorder
from tempoact.bridges.web.seating import Seating
from tempoact.bridges.web.tickets import Visitor
from tempoact.bridges.web.visits import Visit
from tempoact.config import Config
from tempoact.errors import Error
from tempoact.sdk.aio import AsyncClient
from tempoact.store.databases import Location
from tempoact.transport.users import is_own_user

_log = logging.getLogger("tempoact.web")
_STATIC = Path(__file__).parent / "static"
_VIEWS = {"/": "/player.html", "/server": "/server.html"}
_PLAY, _CONSOLE, _PING = "/play", "/watch", "/ping"
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".ts": "application/typescript",
}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src data:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'; frame-ancestors "
)
_HEADERS = {
    "Access-Control-Allow-Origin": "*",  # the files are public, and a refusal should be readable
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
_GREETING_TIMEOUT_S = 10.0
_CLOSE_TIMEOUT_S = 1.0
_HUB_MARGIN_S = 30.0  # beyond what the hub itself allows a migration
_USUAL_PORTS = range(20_000, 30_000)  # below those that the system hands out


def start(options: dict[str, Any], hub_address: str, config: Config) -> Bridge:
    frontend = _Frontend(Access(options, hub_has_keys=config.keys is not None), config)
    return Bridge(frontend, hub_address, config.transfer_timeout_s + _HUB_MARGIN_S)


class _Frontend:
    def __init__(self, access: Access, config: Config) -> None:
        self._access = access
        self._config = config
        self._files = {
            f"/{path.relative_to(_STATIC)}": (_TYPES[path.suffix], path.read_text("utf-8"))
            for path in _STATIC.rglob("*")
            if path.suffix in _TYPES
        }
        self._has_warned = False
        self._file_worker = ThreadPoolExecutor(1, "tempoact-web-files")
        folder, most_bytes = access.options.record, access.options.record_bytes
        self._recorder = Recorder(folder, most_bytes, self._file_worker) if folder else None
        self._listener = _listen(access, config)
        self._transcoder = ThreadPoolExecutor(1, "tempoact-web-transcoder")
        host = {"0.0.0.0": "127.0.0.1", "[::]": "[::1]"}.get(access.host, access.host)
        self.address = f"http://{host}:{self._listener.port}/"

    @asynccontextmanager
    async def serving(self, hub: AsyncClient) -> AsyncIterator[None]:
        options = self._access.options
        context = Context(hub, self._config, options, self._file_worker, self._transcoder)
        seating = Seating(context, self._recorder)
        listening = self._listener.serving(
            partial(self._handle_socket, seating, Console(context)),
            process_request=self._handle_http,
            open_timeout=_GREETING_TIMEOUT_S,
            ping_interval=self._config.lease_s / 2,
            ping_timeout=self._config.lease_s,
            close_timeout=_CLOSE_TIMEOUT_S,
            max_size=wire.PIECE_BYTES,
        )
        async with seating.shelf.serving(), listening:
            yield

    def close(self) -> None:
        self._file_worker.shutdown()
        self._transcoder.shutdown()
        self._listener.close()

    def _handle_http(self, connection: ServerConnection, request: Request) -> Response | None:
        """Return a file or a refusal, or None to go on to a WebSocket."""
        path, _, query = request.path.partition("?")
        hosts, origins = request.headers.get_all("Host"), request.headers.get_all("Origin")
        if path == _PING:  # a page sends its own server no Origin, except with a WebSocket
            origins = origins or parse_qs(query).get("origin", [])
        # Any site may import the client, which can then tell its author why it may not connect.
        origin = ",".join(origins) if origins and path in (_PLAY, _CONSOLE, _PING) else None
        try:
            self._access.check_request(",".join(hosts), origin, for_sites=path != _CONSOLE)
        except Error as error:
            return _respond(connection, HTTPStatus.FORBIDDEN, "text/plain", f"{error.message}\n")
        if path in (_PLAY, _CONSOLE):
            if not (request.headers.get_all("Upgrade") or self._has_warned):
                self._has_warned = True
                _log.warning("%s was asked for without Upgrade: a proxy must pass that on", path)
            return None
        if path == _PING:
            return _respond(connection, HTTPStatus.OK, "text/plain", "ok\n")
        if path == "/server/":  # its links are relative
            response = _respond(connection, HTTPStatus.FOUND, "text/plain", "see /server\n")
            response.headers["Location"] = "../server"
            return response
        if file := self._files.get(name := _VIEWS.get(path, path)):
            framers = self._access.origins if name == _VIEWS["/"] else []
            return _respond(connection, HTTPStatus.OK, *file, framers=" ".join(framers))
        return _respond(connection, HTTPStatus.NOT_FOUND, "text/plain", "no such page\n")

    async def _handle_socket(
        self, seating: Seating, console: Console, socket: ServerConnection
    ) -> None:
        """A page is told why its connection ends, unless it has closed the connection itself."""
        assert socket.request is not None
        page = wire.Page(socket, self._config.lease_s)
        descriptor = socket.transport.get_extra_info("socket").fileno()  # -1 once it has closed
        is_own = descriptor >= 0 and is_own_user(descriptor)
        try:
            hello = await asyncio.wait_for(page.receive(wire.Hello), _GREETING_TIMEOUT_S)
            if socket.request.path.startswith(_PLAY):
                await Visit(seating, page, hello, self._identify(seating, hello, is_own)).serve()
            else:
                operator = self._access.admit(hello.token, is_own_user=is_own)
                await console.serve(page, operator=operator)
        except ConnectionClosed:
            pass
        except asyncio.TimeoutError:
            await page.send_error("ended", Error("timeout", "the page did not say hello"))
        except Error as error:
            await page.send_error("ended", error)

    def _identify(self, seating: Seating, hello: wire.Hello, is_own: bool) -> Visitor:
        if hello.relay and seating.is_relay(hello.watch, hello.relay):
            return Visitor(right="watch")
        watches = bool(hello.watch)
        return self._access.identify(hello.token, hello.ticket, watches=watches, is_own_user=is_own)


def _listen(access: Access, config: Config) -> Listener:
    """A browser knows its worlds by the page's port, so a server tries for the same one again."""
    listen = partial(Listener, access.host, max_sockets=access.options.max_connections)
    if not access.port:
        identity = ascii([str(Location(config.store)), config.model, *config.models])
        with suppress(Error):
            return listen(_USUAL_PORTS[zlib.crc32(identity.encode()) % len(_USUAL_PORTS)])
    return listen(access.port)


def _respond(
    connection: ServerConnection, status: HTTPStatus, kind: str, text: str, framers: str = ""
) -> Response:
    response = connection.respond(status, text)
    del response.headers["Content-Type"]
    response.headers.update({"Content-Type": f"{kind}; charset=utf-8", **_HEADERS})
    response.headers["Content-Security-Policy"] = _POLICY + (framers or "'none'")
    return response
