"""A robot bridge's thread, its event loop and its connection to the hub."""

import asyncio
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, ExitStack, closing
from typing import Protocol

from tempoact.bridges.options import Options
from tempoact.bridges.robots import Robots
from tempoact.config import Config
from tempoact.errors import Error, describe
from tempoact.sdk.aio import AsyncClient
from tempoact.sdk.connection import Connection

_log = logging.getLogger("tempoact.bridges")

_GREETING_TIMEOUT_S = 30.0


class Front(Protocol):
    """The side that faces the robots. It is bound already, so that a bad address fails early."""

    address: str

    def serving(self, robots: Robots) -> AbstractAsyncContextManager[object]: ...

    def close(self) -> None: ...


class Bridge:
    def __init__(self, front: Front, options: Options, hub_address: str, config: Config) -> None:
        self.address = front.address
        self._stopped: Future[None] = Future()
        with ExitStack() as cleanup:
            cleanup.enter_context(closing(front))
            # Opened and closed on the caller's thread: AsyncClient.close starts a thread of its
            # own, which is no longer possible when the interpreter's exit closes the runtime.
            connection = Connection(hub_address, None, False, _GREETING_TIMEOUT_S)
            connection.greet()
            connection.timeout_s = options.timeout_s
            cleanup.callback(connection.close)
            serve = self._serve(front, Robots(AsyncClient(connection), options, config))
            thread = threading.Thread(
                target=asyncio.run, args=[serve], name="tempoact-bridge", daemon=True
            )
            thread.start()
            cleanup.callback(thread.join)
            cleanup.callback(self._stopped.set_result, None)
            self.close: Callable[[], None] = cleanup.pop_all().close

    async def _serve(self, front: Front, robots: Robots) -> None:
        expiry = asyncio.create_task(robots.expire_forever())
        async with front.serving(robots):
            await asyncio.wrap_future(self._stopped)
        expiry.cancel()


def explain(error: Exception) -> str:
    """The text for a robot whose request failed. Whatever happens, it must get an answer."""
    if not isinstance(error, Error):
        _log.error("a bridge failed to answer a request", exc_info=error)
    return str(describe(error, "bad_message"))
