"""Versioned JSON Lines logs: a header row that names the format, then one row per event."""

from codecs import BOM_UTF8
from os import PathLike
from pathlib import Path
from typing import Any
from unicodedata import normalize

import orjson

from tempoact.errors import Error

CLIENT_LOG = "tempoact.client"
DISPATCH_LOG = "tempoact.dispatch"
VERSION = 1

Row = dict[str, Any]

_NUMBER, _TEXT, _LIST, _ABSENT = (float, int), (str,), (list,), (type(None),)
# The fields that readers compute with. A row may carry any others.
_FIELD_TYPES: dict[str, dict[str, tuple[type, ...]]] = {
    CLIENT_LOG: {
        "t": _NUMBER,
        "session": _TEXT,
        "event": _TEXT,
        "input": (int, *_ABSENT),
        "dropped_chunks": (int, *_ABSENT),
    },
    DISPATCH_LOG: {
        "worker": _TEXT,
        "start": _NUMBER,
        "end": _NUMBER,
        "sessions": _LIST,
        "items": _LIST + _ABSENT,
        "mode": _TEXT,
        "outcome": _TEXT,
    },
}
_ITEM_TYPES: dict[str, dict[str, type]] = {
    CLIENT_LOG: {},
    DISPATCH_LOG: {"sessions": str, "items": int},
}
# A data frame writes counts as floats, and an accent in a name has two encodings.
_COUNTS = {"dropped_chunks", "input", "items", "seed", "workers"}
_COUNTS_AND_NAMES = _COUNTS | {"session", "sessions", "worker"}
_LINE = orjson.OPT_APPEND_NEWLINE | orjson.OPT_SERIALIZE_NUMPY
_BUFFER_BYTES = 1 << 16


class LogWriter:
    """Writes one log, replacing any file at its path. Buffered, and for one thread at a time."""

    def __init__(self, path: str | PathLike[str], format_name: str, **header: Any) -> None:
        path = Path(path)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("wb", buffering=_BUFFER_BYTES)
        except OSError as error:
            raise Error("bad_log", f"cannot write {path}: {error.strerror}") from error
        self.write({"format": format_name, "version": VERSION, **header})
        self.flush()  # the log is valid from the start, even if its server never makes a call

    def write(self, row: Row) -> None:
        self._file.write(orjson.dumps(row, option=_LINE))

    def flush(self) -> None:
        self._file.flush()

    def close(self) -> None:
        self._file.close()

    def __enter__(self) -> "LogWriter":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def read_log(path: str | PathLike[str], format_name: str) -> tuple[Row, list[Row]]:
    """Return a log's header and rows. A last line that is still being written is left out."""
    try:
        lines = Path(path).read_bytes().removeprefix(BOM_UTF8).split(b"\n")
    except OSError as error:
        raise Error("bad_log", f"cannot read {path}: {error.strerror}") from error

    rows: list[Row] = []
    for number, line in enumerate(lines, start=1):
        try:
            row = orjson.loads(line)
        except orjson.JSONDecodeError:
            unfinished = bool(rows) and number == len(lines)
            if unfinished or not line.strip():
                continue
            raise Error("bad_log", f"{path}, line {number}: not valid JSON") from None
        if isinstance(row, dict):
            row |= {key: _canonical(row[key]) for key in row.keys() & _COUNTS_AND_NAMES}
        fault = _row_fault(row, format_name) if rows else _header_fault(row, format_name)
        if fault:
            raise Error("bad_log", f"{path}, line {number}: {fault}")
        rows.append(row)
    if not rows:
        raise Error("bad_log", f"{path}, line 1: the file is empty")
    return rows[0], rows[1:]


def _canonical(value: Any) -> Any:
    if type(value) is list:
        return [item if type(item) is list else _canonical(item) for item in value]
    if type(value) is float and value.is_integer():
        return int(value)
    return normalize("NFC", value) if type(value) is str else value


def _header_fault(header: object, format_name: str) -> str | None:
    if not isinstance(header, dict) or "format" not in header:
        return f"expected the header of a {format_name} log"
    if header["format"] != format_name:
        return f"expected a {format_name} log, found {header['format']!r}"
    if header.get("version") != VERSION:
        return f"this release reads version {VERSION}, not {header.get('version')!r}"
    return None


def _row_fault(row: object, format_name: str) -> str | None:
    if not isinstance(row, dict):
        return "expected a JSON object"
    for field, types in _FIELD_TYPES[format_name].items():
        if type(row.get(field)) not in types:
            return (
                f"{field!r} cannot be {row[field]!r}" if field in row else f"{field!r} is missing"
            )
    for field, item_type in _ITEM_TYPES[format_name].items():
        if any(type(item) is not item_type for item in row.get(field) or ()):
            return f"{field!r} cannot be {row[field]!r}"
    if format_name == DISPATCH_LOG and row["end"] < row["start"]:
        return "the call ends before it starts"
    if format_name == CLIENT_LOG and row["event"] == "input" and row.get("input") is None:
        return "'input' is missing"
    return None
