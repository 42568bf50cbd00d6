"""The lifecycle CSV, as programs write it and as spreadsheets save it again."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator

from tempoact.bench.traces.events import Trace, TraceBuilder, TraceFault, fold

COLUMNS = ("offset_seconds", "session", "event", "input_enabled")

_COLUMN_BY_LABEL = {fold(column): column for column in COLUMNS} | {
    fold("trace_session_id"): "session",  # its name in the JSON form
    fold("session_id"): "session",
}
_DELIMITERS = ",;\t|"

# Spreadsheets translate booleans into the language of whoever saves the file.
_TRUE = "true t yes y on 1 1.0 1,0 wahr vrai verdadero verdadeiro vero waar sant prawda истина"
_FALSE = "false f no n off 0 0.0 0,0 falsch faux falso onwaar falskt fałsz ложь"
_BLANK = ["", "-", "na", "n/a", "#n/a", "nan", "none", "null", "\\n"]
_FLAGS: dict[str, bool | None] = {
    **dict.fromkeys(_TRUE.split(), True),
    **dict.fromkeys(_FALSE.split(), False),
    **dict.fromkeys(_BLANK, None),
}

# For each decimal mark, a number whose thousands may be set off by the other mark, a space or an
# apostrophe. One such group is enough: `1.837.163` is 1.837163 after a spreadsheet misread it.
_NUMBER_BY_MARK = {
    mark: re.compile(
        rf"[+-]?(?=[{mark}]?\d)"
        rf"([1-9]\d{{0,2}}[{other} '\u2019]\d{{3}}|\d*)"
        rf"([{mark}]\d*)?(e[+-]?\d+)?",
        re.IGNORECASE,
    )
    for mark, other in (".,", ",.")
}


def parse_csv(text: str, name: str) -> Trace:
    delimiter = _find_delimiter(text)
    records = list(_records(text, delimiter))
    mark = _decimal_mark([cells[0] for _, cells in records], delimiter)
    builder = TraceBuilder()
    for row, (offset, session, event, enabled) in records:
        try:
            t_s = parse_number("offset_seconds", offset, mark)
            builder.add_recorded(t_s, session, event, parse_flag(enabled))
        except TraceFault as fault:
            raise fault.at(f"row {row}") from None
    return builder.finish(name)


def parse_flag(cell: str) -> bool | None:
    try:
        return _FLAGS[cell.strip().casefold()]
    except KeyError:
        raise TraceFault(f"input_enabled is {cell!r}; use true or false") from None


def parse_number(field: str, cell: str, decimal_mark: str | None) -> float:
    """Read a number. The decimal mark settles only those that can be read two ways, like 1,234."""
    readings = _readings(cell)
    if not readings:
        raise TraceFault(f"{field} is {cell!r}, which is not a number")
    if decimal_mark in readings:
        return readings[decimal_mark]
    if len(set(readings.values())) > 1:
        low, high = sorted(readings.values())
        raise TraceFault(f"{field} is {cell!r}, which is ambiguous; write {low:g} or {high:g}")
    return next(iter(readings.values()))


def _readings(cell: str) -> dict[str, float]:
    """The cell's value under each decimal mark that makes it a number."""
    cell = unicodedata.normalize("NFKC", cell).strip()  # no-break spaces become plain ones
    return {
        mark: float(re.sub(rf"[^\deE+\-{mark}]", "", cell).replace(",", "."))
        for mark, pattern in _NUMBER_BY_MARK.items()
        if pattern.fullmatch(cell)
    }


def _decimal_mark(cells: list[str], delimiter: str) -> str | None:
    """The column's decimal mark, or None where the file does not settle it."""
    proven = {mark for cell in cells if len(marks := _readings(cell)) == 1 for mark in marks}
    if proven:
        return proven.pop() if len(proven) == 1 else None
    if not any("," in cell for cell in cells):
        return "."
    # Spreadsheets separate with semicolons just where the comma is the decimal mark.
    return "," if delimiter == ";" else None


def _find_delimiter(text: str) -> str:
    """The delimiter under which some line is the header."""
    closest: list[str] = []
    closest_row = 1
    for row, line in enumerate(io.StringIO(text, newline=None), start=1):
        for delimiter in _DELIMITERS:
            found = [column for column in _columns(line.split(delimiter)) if column]
            if set(found) == set(COLUMNS):
                return delimiter
            if len(found) > len(closest):
                closest, closest_row = found, row
    missing = ", ".join(column for column in COLUMNS if column not in closest)
    raise TraceFault(f"row {closest_row}: expected a header with the columns {missing}")


def _columns(cells: list[str]) -> list[str | None]:
    return [_COLUMN_BY_LABEL.get(fold(cell)) for cell in cells]


def _records(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each row's number, and its cells in the order of COLUMNS."""
    rows = _rows(text, delimiter)
    # Whatever comes above the header is a title.
    row, header = next(((n, c) for n, c in rows if set(_columns(c)) >= set(COLUMNS)), (1, []))
    columns = _columns(header)
    for column in COLUMNS:
        if columns.count(column) != 1:
            raise TraceFault(f"row {row}: expected one {column} column in the header")
    places = [columns.index(column) for column in COLUMNS]

    for row, cells in rows:
        # A session may be named `#1`, but then its row also has a time.
        is_comment = cells[0].startswith("#") and not any(map(_readings, cells))
        if is_comment or cells == header:  # joined files repeat the header
            continue
        if any(cells[len(header) :]):
            raise TraceFault(
                f"row {row}: {len(cells)} cells under a header of {len(header)}; "
                f"quote any value that contains {delimiter!r}"
            )
        cells += [""] * (len(header) - len(cells))
        yield row, [cells[place] for place in places]


def _rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, numbered as a spreadsheet shows them."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        for row, raw_cells in enumerate(reader, start=1):
            cells = [cell.strip() for cell in raw_cells]
            if any(cells):
                yield row, cells
    except csv.Error as error:
        raise TraceFault(f"row {reader.line_num}: {error}") from None
