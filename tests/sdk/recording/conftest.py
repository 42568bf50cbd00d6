import errno
import threading

import pytest
from support import PATIENCE_S

from tempoact.sdk.recording import file, writer


class Disk:
    """Stands between every recording and its file."""

    def __init__(self, write):
        self.is_quick = threading.Event()
        self.is_quick.set()
        self.is_full = False
        self._write = write

    def write(self, output, data):
        assert self.is_quick.wait(PATIENCE_S)
        if self.is_full and data:
            self._write(output, data[: len(data) // 2])
            raise OSError(errno.ENOSPC, "No space left on device")
        self._write(output, data)


@pytest.fixture
def disk(monkeypatch, without_warnings):
    disk = Disk(file._Output.write)
    monkeypatch.setattr(file._Output, "write", lambda output, data: disk.write(output, data))
    monkeypatch.setattr(writer, "MAX_WAITING_BYTES", 20_000)
    yield disk
    disk.is_quick.set()
