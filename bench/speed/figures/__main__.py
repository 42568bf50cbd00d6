"""Measures the figures of docs/benchmarks.md, and writes its tables: `make figures`.

The parts run one after another, and each table is written as soon as it is known. A part that fails
leaves its table as it was. A benchmark's missed target is no failure here, as the figure is true.
"""

import json
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from tempoact.bench.scripting import make_parser
from tempoact.bench.speed.figures.page import describe_machine, with_table
from tempoact.bench.speed.figures.parts import PARTS, Report
from tempoact.files import write_file

# An interrupt lets a benchmark that hangs stop its servers.
_WITHIN_LIMIT = ["timeout", "--foreground", "--signal=INT", "--kill-after=30", "900"]


def measure(commands: Sequence[str], folder: Path) -> Report:
    """The reports of these benchmarks, as one. It has nothing of an earlier run."""
    if folder.exists():
        shutil.rmtree(folder)
    for command in commands:
        arguments = [*f"tempoact.bench.speed.{command}".split(), "--out", str(folder)]
        subprocess.run([*_WITHIN_LIMIT, sys.executable, "-P", "-m", *arguments])
    reports = [json.loads(path.read_bytes()) for path in folder.glob("*.json")]
    return {key: value for report in reports for key, value in report.items()}


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser(__doc__, "out")
    parser.add_argument("parts", nargs="*", help=f"default: {' '.join(PARTS)}")
    parser.add_argument("--page", type=Path, default=Path("docs/benchmarks.md"))
    args = parser.parse_args(argv)
    if unknown := [name for name in args.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}, only {', '.join(PARTS)}")
    if not args.page.is_file():
        parser.error(f"there is no {args.page}: run this in the repository's root")
    failed = []
    for name in args.parts or PARTS:
        print(f"== {name}", flush=True)
        started_at = time.monotonic()
        report = measure(PARTS[name].commands, args.out / "figures" / name)
        try:
            rows = PARTS[name].tabulate(report)
        except KeyError as missing:
            failed.append(name)
            outcome = f"FAILED, as its benchmarks gave no {missing}"
        else:
            page = with_table(args.page.read_text("utf-8"), name, rows, describe_machine())
            write_file(args.page, page.encode(), "bad_log")
            outcome = "written"
        print(f"== {name}, after {time.monotonic() - started_at:.0f} s: {outcome}\n", flush=True)
    if failed:
        print(
            f'Some tables are as they were. To try again: make figures PARTS="{" ".join(failed)}"'
        )
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
