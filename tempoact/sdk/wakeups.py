"""Waking asyncio tasks from the client's thread."""

import asyncio
import contextlib
from collections import deque


class Waker:
    """All that wake together cost their event loop one system call."""

    def __init__(self, event_loop: asyncio.AbstractEventLoop) -> None:
        self.event_loop = event_loop
        self._due = deque[asyncio.Future[None]]()

    def wake(self, sleeper: asyncio.Future[None]) -> None:
        """Call this from one thread at a time."""
        self._due.append(sleeper)
        if len(self._due) == 1:
            with contextlib.suppress(RuntimeError):  # the event loop has closed
                self.event_loop.call_soon_threadsafe(self._wake_all)

    def _wake_all(self) -> None:
        while self._due:
            if not (sleeper := self._due.popleft()).done():
                sleeper.set_result(None)
