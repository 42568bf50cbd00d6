"""What the hub lets others see: warnings, and the dispatch log."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any

from tempoact.actors.messages.local import Called, WorkerExited
from tempoact.config import Config
from tempoact.errors import Error
from tempoact.logs import DISPATCH_LOG, LogWriter, Row
from tempoact.transport.codec import Message

_log = logging.getLogger("tempoact.hub")
_MOST_UNWRITTEN_REPORTS = 4096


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
        }
        for call in called.calls
    ]


class Observer:
    def __init__(self, config: Config) -> None:
        self._dispatch_log = _DispatchLog(config) if config.dispatch_log else None

    def start(self, read_status: Callable[[], dict[str, Any]]) -> dict[str, str]:
        """Return the addresses, by name, of what it serves. Any thread may call `read_status`."""
        return {}

    def see(self, message: Message) -> None:
        """Runs on the hub's loop, for every chunk among others: it must be quick."""
        if isinstance(message, Called) and self._dispatch_log:
            self._dispatch_log.add(message)
        elif isinstance(message, WorkerExited):
            _log.warning("worker %s failed: %r", message.worker, message.cause)

    def close(self) -> None:
        if self._dispatch_log:
            self._dispatch_log.close()


class _DispatchLog:
    """Written by a thread of its own, so that a slow disk stalls no session."""

    def __init__(self, config: Config) -> None:
        assert config.dispatch_log is not None
        path = Path(config.dispatch_log)
        self._started_at = time.monotonic()
        try:
            if path.is_file():  # an earlier server's log
                older = (path.with_name(f"{path.name}.{number}") for number in count(1))
                path.rename(next(each for each in older if not each.exists()))
            self._writer = LogWriter(
                path,
                DISPATCH_LOG,
                policy=config.policy,
                started_unix_s=time.time(),
                started_monotonic_s=self._started_at,
            )
        except OSError as error:
            raise Error("bad_config", f"cannot write the dispatch log {path}: {error}") from None
        self._reports: queue.Queue[Called | None] = queue.Queue(_MOST_UNWRITTEN_REPORTS)
        self._thread = threading.Thread(target=self._write, name="tempoact-log", daemon=True)
        self._thread.start()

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
                for row in dispatch_rows(called, self._started_at):
                    self._writer.write(row)
                self._writer.flush()
            except OSError as error:
                _log.warning("the dispatch log misses %d calls: %s", len(called.calls), error)
        self._writer.close()
