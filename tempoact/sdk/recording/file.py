"""One MCAP file under way. It grows by whole MCAP chunks, so it can be read however it ends."""

import errno
import fcntl
import os
import stat
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from tempoact.errors import Error, explaining_os_errors, require
from tempoact.sdk.recording import messages
from tempoact.version import __version__

_FLUSH_EVERY_S = 0.25


def checked_path(given: Any) -> Path:
    """Absolute, since the program may change its folder while it records."""
    try:
        is_path = isinstance(text := os.fspath(given), str) and b"\0" not in os.fsencode(text)
    except (TypeError, UnicodeEncodeError):
        is_path = False
    if not (is_path and text):
        raise Error("bad_input", f"a recording needs a path, not {given!r:.80}")
    with explaining_os_errors("bad_recording", f"find {text}"):
        return Path(os.path.expanduser(text)).absolute()  # noqa: PTH111, as Path's can raise


class _Output:
    """It has no buffer, which would keep what has failed, and which a forked child would flush."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._size = 0

    def write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[os.write(self.descriptor, rest) :]
        self._size += len(data)

    def tell(self) -> int:
        return self._size

    def flush(self) -> None:
        pass

    def close(self) -> None:
        descriptor, self.descriptor = self.descriptor, -1  # its number may be given out again
        os.close(descriptor)


class RecordingFile:
    """After any exception, `abandon` it. It then holds `saved_rows` whole rows."""

    def __init__(self, path: Path, *, must_be_new: bool = False) -> None:
        """Raise FileExistsError sooner than write over anything."""
        mcap = require("mcap.writer", "record")
        self.path = path
        self.rows = self.saved_rows = 0
        self._output = _Output(_claim(path, must_be_new))
        # Only `flush` ends an MCAP chunk. LZ4 takes a fraction of Zstandard's time on pictures.
        self._writer = mcap.Writer(self._output, 2**62, mcap.CompressionType.LZ4)
        self._channels: dict[str, int] = {}
        self._saved_bytes = self._unsaved_bytes = 0
        self._flushed_at = time.monotonic()
        self._unix_offset_s = time.time() - self._flushed_at  # setting the clock changes no row
        try:
            self._writer.start(library=f"tempoact {__version__}")
            version = {"version": str(messages.FORMAT_VERSION)}
            self._writer.add_metadata(messages.METADATA_NAME, version)
        except BaseException:
            self.abandon()
            raise

    def add(self, entry: messages.Entry, at: float) -> None:
        """`at` is by the monotonic clock."""
        topic, at_ns = messages.TOPICS[type(entry)], int((at + self._unix_offset_s) * 1e9)
        if topic not in self._channels:
            self._channels[topic] = self._writer.register_channel(topic, "msgpack", 0)
        data = messages.encode(entry)
        self._writer.add_message(self._channels[topic], at_ns, data, at_ns)
        self.rows += isinstance(entry, messages.Tick | messages.Step)
        self._unsaved_bytes += len(data)

    def flush_if_due(self, most_bytes: int) -> None:
        is_due = not self._saved_bytes or time.monotonic() - self._flushed_at >= _FLUSH_EVERY_S
        if self._unsaved_bytes >= (1 if is_due else most_bytes):
            self._flush()

    def finish(self, rows: int) -> None:
        """`rows` includes those that it was never given."""
        self._flush()  # first, as the index may not fit
        if not os.fstat(self._output.descriptor).st_nlink:
            self.saved_rows = 0
            raise OSError(errno.ENOENT, "it was deleted while it was being written")
        self.add(messages.End(rows, rows - self.rows), time.monotonic())
        self._writer.finish()
        self._output.close()

    def abandon(self) -> None:
        """Cut off what is not whole, and remove a file that has nothing else."""
        with suppress(OSError):
            os.ftruncate(self._output.descriptor, self._saved_bytes)
            if not self._saved_bytes:
                self.path.unlink()
        with suppress(OSError):
            self._output.close()

    def _flush(self) -> None:
        self._writer.flush()
        self.saved_rows, self._saved_bytes, self._unsaved_bytes = self.rows, self._output.tell(), 0
        self._flushed_at = time.monotonic()


def _claim(path: Path, must_be_new: bool) -> int:
    flags = os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK  # or opening a pipe would wait for a reader
    descriptor = os.open(path, flags | (os.O_EXCL if must_be_new else 0), 0o666)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # some network file systems have no locks
            if isinstance(error, BlockingIOError):
                raise FileExistsError(errno.EEXIST, "it is being recorded") from None
        found = os.fstat(descriptor)
        if not stat.S_ISREG(found.st_mode):
            raise OSError(errno.EINVAL, "it is not an ordinary file")
        if found.st_size:
            raise FileExistsError(errno.EEXIST, "it exists, and a recording never replaces a file")
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor
