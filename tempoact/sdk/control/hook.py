"""Calls `on_chunk` on a thread of its own, so that a slow disk holds up no tick and no link."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from tempoact.errors import Error, describe
from tempoact.sdk.control.plan import ActionChunk

_MAX_WAITING_BYTES = 64 * 2**20
_OVERHEAD_BYTES = 4096  # of a chunk, beside its arrays


class Hook:
    def __init__(self, on_chunk: Callable[[ActionChunk], object], errors: deque[Error]) -> None:
        self._on_chunk = on_chunk
        self._errors = errors
        self._thread = ThreadPoolExecutor(1, "tempoact-hook")
        self._added_bytes = self._done_bytes = 0  # each has one writer

    def add(self, chunk: ActionChunk) -> None:
        if self._added_bytes - self._done_bytes >= _MAX_WAITING_BYTES:
            text = f"on_chunk is too far behind, and is not given chunk {chunk.index}"
            self._errors.append(Error("busy", text))
            return
        nbytes = _OVERHEAD_BYTES + sum(getattr(each, "nbytes", 0) for each in chunk.data.values())
        self._added_bytes += nbytes
        with suppress(RuntimeError):  # the loop has been closed, or Python is exiting
            self._thread.submit(self._call, chunk, nbytes)

    def finish(self, *, wait: bool) -> None:
        """The hook still gets the chunks that have been added."""
        self._thread.shutdown(wait)

    def _call(self, chunk: ActionChunk, nbytes: int) -> None:
        try:
            self._on_chunk(chunk)
        except Exception as failure:
            error = describe(failure, "bad_input")
            text = f"on_chunk failed on chunk {chunk.index}: {error.message}"
            self._errors.append(Error(error.code, text))
        finally:
            self._done_bytes += nbytes
