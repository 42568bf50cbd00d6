"""The file with one row for each model call."""

import logging
import queue
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

from tempoact.actors.messages.local import Called
from tempoact.errors import Error
from tempoact.logs import DISPATCH_LOG, Row, encode_log, encode_rows
from tempoact.transport.threads import start_thread

_log = logging.getLogger("tempoact.hub")
_MOST_UNWRITTEN_REPORTS = 4096
_BUFFER_BYTES = 2**16  # what a failed write leaves here is tried again with the next


def dispatch_rows(called: Called, started_at: float) -> list[Row]:
    return [
        {
            "worker": called.worker,
            "start": round(call.start - started_at, 6),
            "end": round(call.end - started_at, 6),
            "sessions": call.sessions,
            "items": call.items,
            "mode": call.mode,
            "outcome": call.outcome,
            **({"reduced": True} if call.reduced else {}),
        }
        for call in called.calls
    ]


class DispatchLog:
    """Written by a thread of its own, so that a slow disk stalls no session."""

    def __init__(self, path: Path, policy: str) -> None:
        self._started_at = time.monotonic()
        started = {"started_unix_s": time.time(), "started_monotonic_s": self._started_at}
        try:
            if path.is_file():  # an earlier server's log
                older = (path.with_name(f"{path.name}.{number}") for number in count(1))
                path.rename(next(each for each in older if not each.exists()))
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("wb", buffering=_BUFFER_BYTES)
            self._file.write(encode_log(DISPATCH_LOG, [], policy=policy, **started))
            self._file.flush()  # the log is valid from the start, even if no call is ever made
        except OSError as error:
            raise Error("bad_config", f"'dispatch_log': cannot write {path}: {error}") from None
        self._reports: queue.Queue[Called | None] = queue.Queue(_MOST_UNWRITTEN_REPORTS)
        self._thread = start_thread("log", self._write)

    def add(self, called: Called) -> None:
        try:
            self._reports.put_nowait(called)
        except queue.Full:
            _log.warning("the dispatch log is behind, and misses %d calls", len(called.calls))

    def close(self) -> None:
        self._reports.put(None)
        self._thread.join()

    def _write(self) -> None:
        while called := self._reports.get():
            try:
                self._file.write(encode_rows(dispatch_rows(called, self._started_at)))
                self._file.flush()
            except OSError as error:
                _log.warning("the dispatch log misses %d calls: %s", len(called.calls), error)
        with suppress(OSError):  # only rows that have been reported missing are left to write
            self._file.close()
