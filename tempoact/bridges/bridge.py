"""A bridge's thread, its event loop and its connection to the hub."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, ExitStack, closing
from typing import Protocol

from tempoact.errors import Error, describe
from tempoact.sdk.connection import Connection
from tempoact.transport.threads import start_thread

_log = logging.getLogger("tempoact.bridges")

_GREETING_TIMEOUT_S = 30.0


class Frontend(Protocol):
    """The side that faces robots or pages. It is bound already, so a bad address fails early."""

    address: str

    def serving(self, hub: Connection) -> AbstractAsyncContextManager[object]: ...

    def close(self) -> None: ...


class Bridge:
    """Closing starts no thread, which Python forbids once its exit closes a forgotten runtime.

    So the hub's connection is closed here and not by `AsyncClient.close`, and a frontend must not
    use asyncio's default executor, which takes a thread to shut down.
    """

    def __init__(self, frontend: Frontend, hub_address: str, timeout_s: float) -> None:
        self.address = frontend.address
        self.check: Callable[[], None] = lambda: None  # raises if the loaded model does not fit
        self._stopped: Future[None] = Future()
        with ExitStack() as cleanup:
            cleanup.enter_context(closing(frontend))
            hub = Connection(hub_address, None, False, _GREETING_TIMEOUT_S)
            hub.greet()
            hub.timeout_s = timeout_s
            cleanup.callback(hub.close)
            thread = start_thread("bridge", asyncio.run, self._serve(frontend, hub))
            cleanup.callback(thread.join)
            cleanup.callback(self._stopped.set_result, None)
            self.close: Callable[[], None] = cleanup.pop_all().close

    async def _serve(self, frontend: Frontend, hub: Connection) -> None:
        async with frontend.serving(hub):
            await asyncio.wrap_future(self._stopped)


def explain(error: Exception) -> str:
    """The text for a robot whose request failed. Whatever happens, it must get an answer."""
    if not isinstance(error, Error):
        _log.error("a bridge failed to answer a request", exc_info=error)
    return str(describe(error, "bad_message"))
