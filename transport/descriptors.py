"""File descriptors, which are checked beforehand: ZeroMQ aborts the process for want of some."""

import errno
import os
import resource
import threading
from collections.abc import Callable
from itertools import islice
from typing import TypeVar

from tempoact.errors import explaining_descriptors

_Made = TypeVar("_Made")

# A context takes 5 and a connected socket 2. The rest is for a loop, and for other threads.
_NEEDED = 16
_lock = threading.RLock()  # or two threads could count on the same spare ones


def with_spare(purpose: str, make: Callable[[], _Made]) -> _Made:
    """Call `make` if there are descriptors for a new context and socket, or else raise Error."""
    with _lock, explaining_descriptors(purpose):
        if not have_spare():
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        return make()


def have_spare() -> bool:
    """Look from the top, where the free numbers are. To open some would starve other threads."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    free = filter(_is_free, reversed(range(min(limit, 2**31))))
    return len(list(islice(free, _NEEDED))) == _NEEDED


def _is_free(descriptor: int) -> bool:
    try:
        os.get_inheritable(descriptor)
    except OSError:
        return True
    return False


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()  # a thread that held it is not in the child


os.register_at_fork(after_in_child=_renew_lock)
