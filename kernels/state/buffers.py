"""Host memory for large snapshots, made ready in advance and used again.

A copy into pages that were never touched takes several times as long, and its session waits.
"""

import mmap
import threading
import time
import weakref
from collections import deque
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from tempoact.errors import Error
from tempoact.kernels.device.backends import available_host_bytes
from tempoact.kernels.state.leaves import map_pages

SPARE_LIFETIME_S = 60.0

_ADVICE_BYTES = 32 * 2**20  # madvise holds the GIL


@dataclass
class _Spare:
    pages: mmap.mmap
    since: float


class BufferPool:
    """A buffer comes back when the last view of it is gone, so none is written while it is read."""

    def __init__(self) -> None:
        # A buffer may come back on a loop's thread, which must neither wait nor unmap gigabytes.
        self._returned: deque[mmap.mmap] = deque()
        self._spare: _Spare | None = None
        self._lock = threading.Lock()

    def take(self, nbytes: int) -> np.ndarray:
        """Return at least `nbytes`, with room for a state that has grown a little."""
        with self._lock:
            self._keep_newest()
            pages, self._spare = self._spare.pages if self._spare else None, None
        if pages is None or not nbytes <= len(pages) <= 2 * nbytes:
            del pages
            if nbytes > (free_bytes := available_host_bytes()):
                text = f"a copy of the state takes {nbytes} bytes, but the host has {free_bytes}"
                raise Error("at_capacity", text)
            pages = map_pages(nbytes + nbytes // 8)  # what is never touched costs nothing
        buffer = np.frombuffer(pages, np.uint8)
        weakref.finalize(buffer, _give_back, weakref.ref(self._returned), pages)
        return buffer

    def prepare(self, nbytes: int) -> np.ndarray:
        """Take a buffer, and fault its pages in."""
        buffer = self.take(nbytes)
        np.copyto(buffer[: nbytes : mmap.PAGESIZE], np.uint8(0))
        return buffer

    def tidy(self) -> None:
        """Call now and then, to free all but one spare, and that too once it has long been idle."""
        with self._lock:
            if self._keep_newest() and self._spare:
                _offer_to_kernel(self._spare.pages)
            if self._spare and time.monotonic() >= self._spare.since + SPARE_LIFETIME_S:
                self._spare = None

    def _keep_newest(self) -> bool:
        any_returned = bool(self._returned)
        while self._returned:
            self._spare = _Spare(self._returned.popleft(), time.monotonic())
        return any_returned


def _give_back(returned: "weakref.ref[deque[mmap.mmap]]", pages: mmap.mmap) -> None:
    if (queue := returned()) is not None:  # the hub's snapshots may outlive a worker
        queue.append(pages)


def _offer_to_kernel(pages: mmap.mmap) -> None:
    """It counts them as free, and takes them if memory runs short before they are next written."""
    with suppress(AttributeError, OSError):
        for start in range(0, len(pages), _ADVICE_BYTES):
            pages.madvise(mmap.MADV_FREE, start, _ADVICE_BYTES)
