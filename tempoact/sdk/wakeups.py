"""Waking other threads, and asyncio tasks, from the client's thread."""

import asyncio
import contextlib
import threading
from collections import deque


class Bell:
    """Wakes one thread. An Event runs Python code, which Ctrl-C could leave half done."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lock.acquire()

    def ring(self) -> None:
        """Call this from one thread at a time. If nobody sleeps, it ends the next sleep."""
        if self._lock.locked():
            self._lock.release()

    def sleep(self, most_s: float) -> bool:
        """Return whether it rang."""
        return self._lock.acquire(True, most_s)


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
