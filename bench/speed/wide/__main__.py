"""Each feature through each interface that users call, with small inputs and large ones.

The models do no work, and the servers have processes. It has no targets: its table shows where the
next gap lies. The report also has CPU times, which other work on the machine hardly moves.
"""

import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tempoact.bench.scripting import at_least, make_parser, print_table, write_json
from tempoact.bench.speed.wide import calls, commands, page, sdk

_PARTS = {
    "steps": calls.measure,
    "states": sdk.states,
    "vectors": sdk.vectors,
    "page": page.measure,
    "status": commands.status,
    "start-up": commands.start_up,
    "simulation": commands.simulation,
}


def _print_part(rows: list[dict[str, Any]], key: str) -> None:
    """With a column for each interface."""
    lines: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
    for row in rows:
        ms = float(f"{1000 * row[key]:.3g}")
        lines[row["feature"], row["input"]][row["interface"]] = round(ms) if ms >= 100 else ms
    interfaces = dict.fromkeys(row["interface"] for row in rows)
    print_table(
        [
            {"ms": feature, "input": size} | {name: line.get(name) for name in interfaces}
            for (feature, size), line in lines.items()
        ]
    )
    print(flush=True)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = make_parser(__doc__, "out")
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=list(_PARTS))
    parser.add_argument("--seconds", type=at_least(0.0), default=0.3, help="for each case")
    parser.add_argument("--cpu", action="store_true", help="print CPU time, and not the median")
    args, report = parser.parse_args(arguments), []
    for part in args.parts:
        with tempfile.TemporaryDirectory() as folder:
            rows = [
                {"feature": feature, "input": size, "interface": name} | timing._asdict()
                for feature, size, name, timing in _PARTS[part](args.seconds, Path(folder))
            ]
        _print_part(rows, "cpu_s" if args.cpu else "median_s")
        report += rows
        write_json(args.out / "wide.json", report)
    return 0


if __name__ == "__main__":
    sys.exit(main())
