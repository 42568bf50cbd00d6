"""Read a workload: when sessions arrive, send input, idle and leave."""

import codecs
from os import PathLike
from pathlib import Path

from tempoact.bench.traces.csv_format import parse_csv
from tempoact.bench.traces.events import Trace, TraceFault
from tempoact.bench.traces.json_format import parse_json
from tempoact.errors import Error, explaining_os_errors

_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def read_trace(path: str | PathLike[str]) -> Trace:
    """Read a lifecycle CSV or either JSON form. The trace is named after the file."""
    path = Path(path)
    with explaining_os_errors("bad_trace", f"read {path}"):
        data = path.read_bytes()
    try:
        text = _decode(data)
        is_json = path.suffix.lower() == ".json" or text.lstrip().startswith("{")
        trace = parse_json(text, path.stem) if is_json else parse_csv(text, path.stem)
        if not trace.events:
            raise TraceFault("the trace has no sessions")
    except TraceFault as fault:
        raise Error("bad_trace", f"{path}: {fault}") from None
    return trace


def _decode(data: bytes) -> str:
    if data.startswith(_WORKBOOK_SIGNATURES):
        raise TraceFault("this is a workbook or an archive; save the trace as CSV")
    for encoding in _likely_encodings(data):
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            # Some DOS tools still end a file with Ctrl-Z.
            return text.lstrip("\ufeff").rstrip("\x1a")
    raise TraceFault("this is not text in a known encoding; save the trace as UTF-8")


def _likely_encodings(data: bytes) -> tuple[str, ...]:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return ("utf-32",)
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return ("utf-16",)
    if b"\0" in data[:2]:  # UTF-16 without a mark pairs each ASCII letter with a zero
        return ("utf-16-be",) if data[0] == 0 else ("utf-16-le",)
    return ("utf-8", "cp1252")
