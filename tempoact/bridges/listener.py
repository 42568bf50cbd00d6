"""A WebSocket port whose connections are bounded from their first byte."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

from websockets.asyncio.server import ServerConnection, serve

from tempoact.bridges.tasks import Tasks
from tempoact.errors import Error
from tempoact.transport.address import family_of

_log = logging.getLogger("tempoact.bridges")
# Browsers open spare connections and drop them unused, and the library logs each with a traceback.
_library_log = logging.getLogger("tempoact.bridges.sockets")
_library_log.setLevel(logging.CRITICAL)


class Listener:
    def __init__(self, host: str, port: int, max_sockets: int) -> None:
        """An IPv6 host comes in brackets. A connection beyond `max_sockets` is closed."""
        try:
            self._socket = socket.create_server((host.strip("[]"), port), family=family_of(host))
        except OSError as error:
            raise Error("start_failed", f"cannot listen on {host}:{port}: {error}") from None
        # Accepted sockets inherit this. asyncio sets it only on sockets of its own making.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.port: int = self._socket.getsockname()[1]
        self._max_sockets = max_sockets
        self._transports: set[asyncio.Transport] = set()
        self._handlers = Tasks()

    @asynccontextmanager
    async def serving(
        self, handle: Callable[[ServerConnection], Awaitable[None]], **options: Any
    ) -> AsyncIterator[None]:
        """`options` are those of `websockets`. Leaving waits neither for a model nor for a peer."""

        async def tracked(connection: ServerConnection) -> None:
            self._handlers.add_current()
            try:
                await handle(connection)
            except Exception:
                _log.exception("a bridge's connection failed")
                raise

        async with serve(
            tracked,
            sock=self._socket,
            create_connection=self._counted_connection(),
            compression=None,  # frames do not shrink, and a small message must stay small
            max_queue=1,
            server_header=None,
            logger=_library_log,
            **options,
        ):
            yield
            self._max_sockets = 0  # for any that is being accepted just now
            for transport in list(self._transports):
                transport.abort()
            for task in self._handlers:
                task.cancel()

    def close(self) -> None:
        self._socket.close()

    def _counted_connection(self) -> type[ServerConnection]:
        listener = self

        class Counted(ServerConnection):
            def connection_made(self, transport: asyncio.BaseTransport) -> None:
                super().connection_made(transport)
                if len(listener._transports) < listener._max_sockets:
                    listener._transports.add(self.transport)
                else:
                    self.transport.abort()

            def connection_lost(self, exc: Exception | None) -> None:
                listener._transports.discard(self.transport)
                super().connection_lost(exc)

        return Counted
