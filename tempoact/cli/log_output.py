"""The log of `tempoact serve` and `tempoact worker`, on the standard error stream."""

import argparse
import json
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timezone

from tempoact.cli.arguments import Options
from tempoact.runtime import log_relay

_STDERR_FD = 2  # and not sys.stderr, whose lock a blocked write would keep at the program's exit


def add_arguments(parser: argparse.ArgumentParser) -> None:
    levels = ("debug", "info", "warning", "error")
    parser.add_argument(
        "--log-level",
        type=str.lower,
        choices=levels,
        default="info",
        help="the lowest level that is logged (default: %(default)s)",
    )
    parser.add_argument(
        "--log-format",
        type=str.lower,
        choices=_FORMATS,
        default="text",
        help="the form of the log's lines (default: %(default)s)",
    )


@contextmanager
def writing(options: Options, source: str) -> Iterator[None]:
    def write(record: logging.LogRecord) -> None:
        data = f"{_FORMATS[options.log_format](record)}\n".encode()
        while data:
            data = data[os.write(_STDERR_FD, data) :]

    with log_relay.relay(write) as end, log_relay.sending(end, source, options.log_level.upper()):
        yield


def print_failure(options: Options, text: str) -> None:
    """A command's last words. They are in JSON too, if its log is."""
    if getattr(options, "log_format", None) == "json":
        fields = {"name": "tempoact", "levelname": "ERROR", "processName": "command", "msg": text}
        print(as_json(logging.makeLogRecord(fields)), file=sys.stderr)
    else:
        print(f"tempoact: {text}", file=sys.stderr)


def as_text(record: logging.LogRecord) -> str:
    """Only a record's first line is not indented, so no text in one can pass for another."""
    first = f"{_time(record)} {record.levelname:<7} {record.processName}: {record.getMessage()}"
    trace = record.exc_text.splitlines() if record.exc_text else []
    return "\n    ".join(map(_printable, [first, *trace]))


def as_json(record: logging.LogRecord) -> str:
    row = {
        "time": _time(record),
        "level": record.levelname.lower(),
        "logger": record.name,
        "source": record.processName,
        "message": record.getMessage(),
        **{key: vars(record)[key] for key in log_relay.FIELDS if key in vars(record)},
        **({"traceback": record.exc_text} if record.exc_text else {}),
    }
    return json.dumps(row)  # in ASCII, which no terminal acts on


_FORMATS = {"text": as_text, "json": as_json}


def _time(record: logging.LogRecord) -> str:
    at = datetime.fromtimestamp(record.created, timezone.utc)
    return at.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _printable(line: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in line)
