"""The bridge's thread and its port, which serves both the files and the WebSockets."""

import asyncio
import contextlib
import logging
import socket
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from http import HTTPStatus
from pathlib import Path
from threading import Thread
from typing import Any

from websockets.asyncio.server import ServerConnection, serve
from websockets.exceptions import ConnectionClosed
from websockets.http11 import Request, Response

from tempoact.bridges.web import wire
from tempoact.bridges.web.access import Access
from tempoact.bridges.web.backstage import Backstage
from tempoact.bridges.web.console import Console
from tempoact.bridges.web.players import Players
from tempoact.config import Config
from tempoact.errors import Error
from tempoact.sdk.aio import AsyncClient
from tempoact.sdk.connection import Connection

_STATIC = Path(__file__).parent / "static"
_VIEWS = {"/": "/player.html", "/server": "/server.html"}
_PLAY, _WATCH = "/play", "/watch"
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src data:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
_GREETING_TIMEOUT_S = 10.0
_FAREWELL_TIMEOUT_S = 1.0
_HUB_PATIENCE_S = 30.0  # beyond what the hub itself allows a migration

_log = logging.getLogger("tempoact.web")
# Browsers open spare connections and drop them unused, and the library logs each with a traceback.
_socket_log = logging.getLogger("tempoact.web.sockets")
_socket_log.setLevel(logging.CRITICAL)


def start(options: dict[str, Any], hub_address: str, config: Config) -> "Bridge":
    return Bridge(Access(options, hub_has_keys=config.keys is not None), hub_address, config)


class Bridge:
    def __init__(self, access: Access, hub_address: str, config: Config) -> None:
        self._access = access
        self._config = config
        self._files = {
            f"/{path.name}": (_TYPES[path.suffix], path.read_text("utf-8"))
            for path in _STATIC.iterdir()
            if path.suffix in _TYPES
        }
        self._transports: set[asyncio.Transport] = set()
        self._stopping: Future[None] = Future()
        with contextlib.ExitStack() as cleanup:
            listener = cleanup.enter_context(_listen(access.host, access.port))
            host = {"0.0.0.0": "127.0.0.1", "[::]": "[::1]"}.get(access.host, access.host)
            self.address = f"http://{host}:{listener.getsockname()[1]}/"
            # Both end on the closing thread. asyncio would start a thread for that, which Python
            # forbids by the time that its exit closes a forgotten runtime.
            decoder = cleanup.enter_context(ThreadPoolExecutor(1, "tempoact-web-uploads"))
            hub = Connection(hub_address, None, False, config.transfer_timeout_s + _HUB_PATIENCE_S)
            hub.greet()
            cleanup.callback(hub.close)
            backstage = Backstage(AsyncClient(hub), config)
            serving = self._serve(listener, Players(backstage, decoder), Console(backstage))
            thread = Thread(target=asyncio.run, args=[serving], name="tempoact-web", daemon=True)
            thread.start()
            cleanup.callback(thread.join)
            cleanup.callback(self._stopping.set_result, None)
            self._cleanup = cleanup.pop_all()

    def close(self) -> None:
        self._cleanup.close()

    async def _serve(self, listener: socket.socket, players: Players, console: Console) -> None:
        server = await serve(
            partial(self._attend, players, console),
            sock=listener,
            create_connection=_counted(self._transports, self._access.options.max_connections),
            process_request=self._answer,
            server_header=None,
            compression=None,  # JPEG does not shrink, and a small message must stay small
            open_timeout=_GREETING_TIMEOUT_S,
            ping_interval=self._config.lease_s / 2,
            ping_timeout=self._config.lease_s,
            close_timeout=_FAREWELL_TIMEOUT_S,
            max_size=wire.MAX_UPLOAD_BYTES,
            max_queue=1,
            logger=_socket_log,
        )
        await asyncio.wrap_future(self._stopping)
        server.close()
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(server.wait_closed(), _FAREWELL_TIMEOUT_S)
        for transport in list(self._transports):
            transport.abort()

    def _answer(self, connection: ServerConnection, request: Request) -> Response | None:
        """Return a file or a refusal, or None to go on to a WebSocket."""
        hosts, origins = request.headers.get_all("Host"), request.headers.get_all("Origin")
        try:
            self._access.check_request(",".join(hosts), ",".join(origins) if origins else None)
        except Error as error:
            return _respond(connection, HTTPStatus.FORBIDDEN, "text/plain", f"{error}\n")
        if request.path in (_PLAY, _WATCH):
            return None
        path = request.path.partition("?")[0]
        if file := self._files.get(_VIEWS.get(path, path)):
            return _respond(connection, HTTPStatus.OK, *file)
        return _respond(connection, HTTPStatus.NOT_FOUND, "text/plain", "no such page\n")

    async def _attend(self, players: Players, console: Console, socket: ServerConnection) -> None:
        """Every page that is not the one to leave is told why it ends."""
        assert socket.request is not None
        page = wire.Page(socket, self._config.lease_s)
        try:
            hello = await asyncio.wait_for(page.receive(wire.Hello), _GREETING_TIMEOUT_S)
            operator = self._access.admit(hello.token)
            if socket.request.path == _PLAY:
                await players.serve(page)
            else:
                await console.serve(page, operator=operator)
        except ConnectionClosed:
            pass
        except asyncio.TimeoutError:
            await page.send_error("ended", Error("timeout", "the page did not say hello"))
        except Error as error:
            await page.send_error("ended", error)
        except Exception:
            _log.exception("a page's connection failed")
            raise


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET
    try:
        listener = socket.create_server((host.strip("[]"), port), family=family)
    except OSError as error:
        raise Error("start_failed", f"[web]: cannot listen on {host}:{port}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # accepted sockets inherit it
    return listener


def _counted(transports: set[asyncio.Transport], limit: int) -> type[ServerConnection]:
    """Connections count from their first byte on. One too many is hung up on."""

    class CountedConnection(ServerConnection):
        def connection_made(self, transport: asyncio.BaseTransport) -> None:
            super().connection_made(transport)
            if len(transports) < limit:
                transports.add(self.transport)
            else:
                transport.close()

        def connection_lost(self, exc: Exception | None) -> None:
            transports.discard(self.transport)
            super().connection_lost(exc)

    return CountedConnection


def _respond(connection: ServerConnection, status: HTTPStatus, kind: str, text: str) -> Response:
    response = connection.respond(status, text)
    del response.headers["Content-Type"]
    response.headers.update({"Content-Type": f"{kind}; charset=utf-8", **_HEADERS})
    return response
