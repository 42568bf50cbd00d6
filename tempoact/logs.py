"""Versioned JSON Lines logs: a header row that names the format, then one row per event."""

from os import PathLike
from typing import Any
from unicodedata import normalize

import msgspec
import numpy as np

from tempoact.errors import Error, explaining_os_errors
from tempoact.files import read_text
from tempoact.validation import explain

CLIENT_LOG = "tempoact.client"
DISPATCH_LOG = "tempoact.dispatch"
VERSION = 1

Row = dict[str, Any]

# A data frame writes counts as floats, and an accent in a name has two encodings.
_COUNTS = {"dropped_chunks", "input", "items", "seed", "workers"}
_COUNTS_AND_NAMES = _COUNTS | {"session", "sessions", "worker"}
_ENCODER = msgspec.json.Encoder(enc_hook=np.generic.item)


# The fields that readers compute with. A row may carry any others.
class _ClientRow(msgspec.Struct):
    t: float
    session: str
    event: str
    input: int | None = None
    dropped_chunks: int | None = None

    def __post_init__(self) -> None:
        if self.event == "input" and self.input is None:
            raise ValueError("'input' is missing")


class _DispatchRow(msgspec.Struct):
    worker: str
    start: float
    end: float
    sessions: list[str]
    mode: str
    outcome: str
    items: list[int] | None = None
    reduced: bool | None = None

    def __post_init__(self) -> None:
        if self.end < self.start:
            raise ValueError("the call ends before it starts")


_ROWS: dict[str, type] = {CLIENT_LOG: _ClientRow, DISPATCH_LOG: _DispatchRow}


def encode_log(format_name: str, rows: list[Row], **header: Any) -> bytes:
    return encode_rows([{"format": format_name, "version": VERSION, **header}, *rows])


def encode_rows(rows: list[Row]) -> bytes:
    """To append to a log."""
    return _ENCODER.encode_lines(rows)


def read_log(path: str | PathLike[str], format_name: str) -> tuple[Row, list[Row]]:
    """Return a log's header and rows. A last line that is still being written is left out."""
    with explaining_os_errors("bad_log", f"read {path}"):
        # It may end within a character. Such an escape is not JSON, so only that line is lost.
        lines = read_text(path, errors="backslashreplace").split("\n")

    rows: list[Row] = []
    for number, line in enumerate(lines, start=1):
        try:
            row = msgspec.json.decode(line)
        except (msgspec.DecodeError, RecursionError):
            unfinished = bool(rows) and number == len(lines)
            if unfinished or not line.strip():
                continue
            raise Error("bad_log", f"{path}, line {number}: not valid JSON") from None
        if isinstance(row, dict):
            row |= {key: _canonical(row[key]) for key in row.keys() & _COUNTS_AND_NAMES}
            fault = _row_fault(row, format_name) if rows else _header_fault(row, format_name)
        else:
            fault = "expected a JSON object"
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


def _row_fault(row: Row, format_name: str) -> str | None:
    try:
        msgspec.convert(row, _ROWS[format_name])
    except msgspec.ValidationError as error:
        return explain(error, _ROWS[format_name], row)
    return None


def _header_fault(header: Row, format_name: str) -> str | None:
    if "format" not in header:
        return f"expected the header of a {format_name} log"
    if header["format"] != format_name:
        return f"expected a {format_name} log, found {header['format']!r}"
    if header.get("version") != VERSION:
        return f"this release reads version {VERSION}, not {header.get('version')!r}"
    return None
