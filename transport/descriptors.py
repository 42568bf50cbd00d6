"""File descriptors, which are checked beforehand: ZeroMQ aborts the process for want of some."""

import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import TypeVar

from tempoact.errors import explaining_descriptors

_Made = TypeVar("_Made")

# A context takes 5 and a connected socket 2. The rest is for a loop, and for other threads.
_NEEDED = 16
_lock = threading.RLock()  # or two threads could count on the same spare ones


def with_spare(purpose: str, make: Callable[[], _Made]) -> _Made:
    """Call `make` if there are descriptors for a new context and socket, or else raise Error."""
    with _lock, explaining_descriptors(purpose):
        with ExitStack() as probes:
            for _ in range(_NEEDED):
                probes.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        return make()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()  # a thread that held it is not in the child


os.register_at_fork(after_in_child=_renew_lock)
