"""Tables for a terminal."""

import sys
from typing import Any


def print_table(rows: list[dict[str, Any]], most_width: int = sys.maxsize) -> None:
    """A cell that is wider than that shifts only its own row."""
    if rows:
        lines = [list(rows[0]), *([_show(cell) for cell in row.values()] for row in rows)]
        widths = [min(most_width, max(map(len, column))) for column in zip(*lines, strict=True)]
        for line in lines:
            print("  ".join(map(str.ljust, line, widths)).rstrip())


def _show(cell: Any) -> str:
    if isinstance(cell, list):
        return ", ".join(map(_show, cell))
    text = "-" if cell is None else str(round(cell, 3) if isinstance(cell, float) else cell)
    return text if text.isprintable() else ascii(text)
