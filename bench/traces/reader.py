"""Read a workload: when sessions arrive, send input, idle and leave."""

from os import PathLike
from pathlib import Path

from tempoact.bench.traces.csv_format import parse_csv
from tempoact.bench.traces.events import Trace, TraceFault
from tempoact.bench.traces.json_format import parse_json
from tempoact.errors import Error, explaining_os_errors
from tempoact.files import read_text


def read_trace(path: str | PathLike[str]) -> Trace:
    """Read a lifecycle CSV or either JSON form. The trace is named after the file."""
    path = Path(path)
    try:
        with explaining_os_errors("bad_trace", f"read {path}"):
            text = _read(path)
        is_json = path.suffix.lower() == ".json" or text.lstrip().startswith("{")
        trace = parse_json(text, path.stem) if is_json else parse_csv(text, path.stem)
        if not trace.events:
            raise TraceFault("the trace has no sessions")
    except TraceFault as fault:
        raise Error("bad_trace", f"{path}: {fault}") from None
    return trace


def _read(path: Path) -> str:
    try:
        text = read_text(path)
    except UnicodeDecodeError as error:  # Excel saves "CSV" in Windows' code page
        text = error.object.decode("cp1252", errors="replace")
    if "\0" in text or text.startswith("PK\x03\x04"):
        raise TraceFault("this is not text, but perhaps a workbook; save the trace as CSV")
    return text.lstrip("\ufeff").rstrip("\x1a")  # some DOS tools still end a file with Ctrl-Z
