"""Waking asyncio tasks from the client's thread."""

import asyncio
import contextlib
from collections import deque


class Waker:
    """All that wake together cost their event loop one system call."""

    def __init__(self, event_loop: asyncio.AbstractEventLoop) -> None:
        self.event_loop = event_loop
        self._due = deque[asyncio.Future[bool]]()

    def wake(self, sleeper: asyncio.Future[bool]) -> None:
        """Call this from one thread at a time."""
        self._due.append(sleeper)
        if len(self._due) == 1:
            with contextlib.suppress(RuntimeError):  # the event loop has closed
                self.event_loop.call_soon_threadsafe(self.wake_all)

    def wake_all(self) -> None:
        """Call this before each sleep too, since a signal's handler may have cut the last short."""
        while self._due:
            end_sleep(self._due.popleft(), True)


def end_sleep(sleeper: asyncio.Future[bool], is_woken: bool) -> None:
    if not sleeper.done():
        sleeper.set_result(is_woken)
