"""A file on its way in from a page."""

import logging
import tempfile
from contextlib import suppress
from typing import IO

from tempoact.bridges.web.phrases import megabytes
from tempoact.errors import Error

_log = logging.getLogger("tempoact.web")
_IN_MEMORY_BYTES = 256 * 2**10  # or many slow uploads would together take much memory


class Upload:
    def __init__(self, limit_bytes: int) -> None:
        self.nbytes = 0
        self._limit_bytes = limit_bytes
        self._file: IO[bytes] | None = None
        self._has_failed = False

    @property
    def file(self) -> IO[bytes] | None:
        if self._has_failed:
            raise Error("store_failed", "the server has no room for the file just now")
        return self._file

    def add(self, data: bytes) -> None:
        """A full disk fails only the request that follows."""
        self.nbytes += len(data)
        if self.nbytes > self._limit_bytes:
            raise Error("too_large", f"a file may have {megabytes(self._limit_bytes)} at most")
        if self._has_failed:
            return
        try:
            self._file = self._file or tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            _log.warning("an upload could not be written: %s", error)
            self._has_failed = True
            self._close()

    def clear(self) -> None:
        self.nbytes, self._has_failed = 0, False
        self._close()

    def _close(self) -> None:
        if self._file:
            with suppress(OSError):  # it tries once more to write
                self._file.close()
        self._file = None
