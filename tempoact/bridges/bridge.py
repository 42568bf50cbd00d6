"""A bridge's thread, its event loop and its connection to the hub."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, ExitStack, closing
from typing import Protocol

from tempoact.errors import Error, describe
from tempoact.sdk.aio import AsyncClient, as_async
from tempoact.sdk.blocking import connect
from tempoact.transport.threads import start_thread

_log = logging.getLogger("tempoact.bridges")


class Frontend(Protocol):
    """The side that faces robots or pages. It is bound already, so a bad address fails early."""

    address: str

    def serving(self, hub: AsyncClient) -> AbstractAsyncContextManager[object]: ...

    def close(self) -> None: ...


class Bridge:
    """Closing starts no thread, which Python forbids once its exit closes a forgotten runtime.

    So a frontend must not use asyncio's default executor, which takes a thread to shut down.
    """

    def __init__(self, frontend: Frontend, hub_address: str, timeout_s: float) -> None:
        self.address = frontend.address
        self.check: Callable[[], None] = lambda: None  # raises if the loaded model does not fit
        self._stopped: Future[None] = Future()
        with ExitStack() as cleanup:
            cleanup.enter_context(closing(frontend))
            hub = cleanup.enter_context(connect(hub_address))
            serving = self._serve(frontend, as_async(hub, timeout_s))
            thread = start_thread("bridge", asyncio.run, serving)
            cleanup.callback(thread.join)
            cleanup.callback(self._stopped.set_result, None)
            self.close: Callable[[], None] = cleanup.pop_all().close

    async def _serve(self, frontend: Frontend, hub: AsyncClient) -> None:
        async with frontend.serving(hub):
            await asyncio.wrap_future(self._stopped)


def explain(error: Exception) -> str:
    """The text for a robot whose request failed. Whatever happens, it must get an answer."""
    if not isinstance(error, Error):
        _log.error("a bridge failed to answer a request", exc_info=error)
    return str(describe(error, "bad_message"))
