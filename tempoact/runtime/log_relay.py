"""Carries log records from a server's processes to one thread of the process that started them.

Each record is one datagram, so any number of processes share a socket, and none ever waits for a
slow reader. What was sent is delivered even if its sender is killed a moment later.
"""

import json
import logging
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from tempoact.transport.threads import start_thread

FIELDS = ("event", "session", "label", "worker", "model", "version", "reason")  # a record's extras

_ROOT = logging.getLogger("tempoact")
_COPIED = ("name", "levelno", "levelname", "created", "msecs", "process", "threadName", *FIELDS)
_PLACE = ("pathname", "filename", "module", "funcName", "lineno")
_BUFFER_BYTES = 4 * 2**20  # or as much as the system allows
_MOST_CHARACTERS = 8192  # of a message, and of a traceback
_RECORD_BYTES = 2**18
_FLUSH_TIMEOUT_S = 2.0  # nobody may be reading the program's output

Deliver = Callable[[logging.LogRecord], object]


class _Sender(logging.Handler):
    def __init__(self, end: socket.socket, source: str | None) -> None:
        super().__init__()
        self.end = end
        self._source = source
        self._missed = 0

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.end.send(self._encode(record), socket.MSG_DONTWAIT)
            self._missed = 0
        except OSError:  # the reader is behind, or gone
            self._missed += 1
        except Exception:
            self.handleError(record)

    def _encode(self, record: logging.LogRecord) -> bytes:
        fields = {key: vars(record)[key] for key in _COPIED + _PLACE if key in vars(record)}
        trace = record.exc_info and logging.Formatter().formatException(record.exc_info)
        fields["msg"] = record.getMessage()[:_MOST_CHARACTERS]
        fields["exc_text"] = trace and trace[-_MOST_CHARACTERS:]
        fields["processName"] = self._source or record.processName
        return json.dumps([self._missed, fields]).encode()


@contextmanager
def relay(deliver: Deliver) -> Iterator[socket.socket]:
    """Yield the socket to which records are sent."""
    reader, writer = socket.socketpair(type=socket.SOCK_DGRAM)
    writer.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
    reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER_BYTES)
    # Whatever default timeout the program has set. With one, even MSG_DONTWAIT would wait.
    reader.settimeout(None)
    writer.settimeout(None)
    thread, pid = start_thread("logs", _read, reader, deliver), os.getpid()
    try:
        with writer:
            yield writer
    finally:
        if os.getpid() == pid:  # a forked child shares the socket, and would end its parent's log
            reader.shutdown(socket.SHUT_RD)
            thread.join(_FLUSH_TIMEOUT_S)


@contextmanager
def sending(end: socket.socket, source: str | None, level: int | str) -> Iterator[None]:
    """Send all of tempoact's records, in a process that is ours. A model's own are left alone."""
    sender, before = _Sender(end, source), (_ROOT.level, _ROOT.propagate)
    _ROOT.addHandler(sender)
    _ROOT.setLevel(level)
    _ROOT.propagate = False
    try:
        yield
    finally:
        _ROOT.removeHandler(sender)
        _ROOT.setLevel(before[0])
        _ROOT.propagate = before[1]


@contextmanager
def for_children() -> Iterator[dict[str, Any]]:
    """Yield where and what a child should send: as this process does, or else to its loggers."""
    if sender := next((each for each in _ROOT.handlers if isinstance(each, _Sender)), None):
        yield {"log_fd": sender.end.fileno(), "log_level": _ROOT.level}
    else:
        # The program may ask for more later, but debug records are too many to send in case.
        level = min(logging.INFO, _ROOT.getEffectiveLevel()) or logging.DEBUG
        with relay(_pass_to_logger) as end:
            yield {"log_fd": end.fileno(), "log_level": level}


def _pass_to_logger(record: logging.LogRecord) -> None:
    if (logger := logging.getLogger(record.name)).isEnabledFor(record.levelno):
        logger.handle(record)


def _read(reader: socket.socket, deliver: Deliver) -> None:
    with reader:
        while data := reader.recv(_RECORD_BYTES):
            missed, fields = json.loads(data)
            with suppress(Exception):  # a closed output, or a program's filter, costs one record
                if missed:
                    deliver(_warning_of(missed, fields["processName"]))
                deliver(logging.makeLogRecord(fields))


def _warning_of(missed: int, source: str) -> logging.LogRecord:
    text = "the log is behind, and misses %d records"
    record = _ROOT.makeRecord(_ROOT.name, logging.WARNING, __file__, 0, text, (missed,), None)
    record.processName = source
    return record
