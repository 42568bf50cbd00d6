"""tempoact beside Mosec, LitServe, openpi's server and an earlier release, on a free model.

All servers are up at once and take short turns, so that changes in the machine's speed affect them
equally. A figure is the median of its turns, and a peer's is that of its best setting.
"""

import argparse
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tempoact.bench.scripting import Outcome, at_least, make_parser, print_table, run_parts
from tempoact.bench.speed.peers import contenders
from tempoact.bench.speed.peers.ours import CLIENTS, MAX_BATCH, ROWS
from tempoact.errors import Error

Figures = dict[str, dict[str, float]]  # by server, and then by load

_LOADS = {
    "small": "small call, ms",
    "images": "1.8 MB of images, ms",
    "many": f"{CLIENTS} clients, calls/s",
    "vector": f"vector of {ROWS}, rows/s",
}
_TIMES = ("small", "images")  # of which less is better
_BATCHES = {"Mosec": (1, MAX_BATCH), "LitServe": (1, MAX_BATCH), "openpi": (1,)}
_WAYS = ("threads", "processes", "TCP", "no-journal")
_TRANSFORMER_WIDTH = 128


def _start_all(stack: ExitStack, args: argparse.Namespace) -> list[tuple[str, contenders.TakeTurn]]:
    folder, python = (
        Path(stack.enter_context(tempfile.TemporaryDirectory())),
        args.python.absolute(),
    )
    if (args.peers or args.release) and not python.exists():
        raise Error("bad_input", f"there is no {args.python}: `make bench-peers` installs it")
    servers = [(f"tempoact, {way}", contenders.ours(way, None)) for way in args.ways]
    if args.release:
        path = contenders.unpack_release(args.release, folder, python)
        servers += [(f"release, {way}", contenders.ours(way, path)) for way in args.ways]
    for name in args.peers:
        servers += [(name, contenders.peer(name, x, python, folder)) for x in _BATCHES[name]]
    return [(name, stack.enter_context(server)) for name, server in servers]


def measure(args: argparse.Namespace) -> Figures:
    figures: Figures = defaultdict(dict)
    with ExitStack() as stack:
        servers = _start_all(stack, args)
        for load in args.loads:
            rounds = [[turn(load, args.seconds) for _, turn in servers] for _ in range(args.turns)]
            for (name, _), turns in zip(servers, zip(*rounds, strict=True), strict=True):
                if None not in turns:
                    figure, best = statistics.median(turns), min if load in _TIMES else max
                    figures[name][load] = best(figure, figures[name].get(load, figure))
    return figures


def judge(figures: Figures) -> list[dict[str, Any]]:
    """Each target whose figures were measured, with the same ratio for the release."""

    def add(text: str, over: tuple[str, str], under: tuple[str, str], limit: float) -> None:
        if (now := ratio(over, under, "tempoact")) is not None:
            is_most = under[0].startswith("release")
            row = {"ratio": text, "release": ratio(over, under, "release"), "now": now}
            row["target"] = f"at {'most' if is_most else 'least'} {limit:g}"
            rows.append(row | {"met": now <= limit if is_most else now >= limit})

    def ratio(over: tuple[str, str], under: tuple[str, str], code: str) -> float | None:
        a, b = (figures.get(name.format(code), {}).get(load) for name, load in (over, under))
        return a / b if a and b else None

    rows: list[dict[str, Any]] = []
    for way, most in (("threads", 0.5), ("processes", 0.6)):
        text = f"a small call's time with {way}, over the release's"
        add(text, (f"{{}}, {way}", "small"), (f"release, {way}", "small"), most)
    own = "{}, processes"
    add(f"{CLIENTS} sessions' calls, over Mosec's", (own, "many"), ("Mosec", "many"), 0.5)
    add("a vector's row steps, over Mosec's calls", (own, "vector"), ("Mosec", "many"), 2)
    add("Mosec's time for images, over ours", ("Mosec", "images"), (own, "images"), 4)
    add("the same with no journal", ("Mosec", "images"), ("{}, no-journal", "images"), 4)
    return rows


def _judge_transformer(seconds: float) -> dict[str, Any]:
    from tempoact.bench.speed import vector_speed  # only this needs torch

    vector_speed.keep_freed_memory()
    share = vector_speed.measure_transformer(_TRANSFORMER_WIDTH, "process", ROWS, seconds)["share"]
    text, least = "a transformer's steps in a vector, over direct ones", vector_speed.LEAST_SHARE
    row = {"ratio": text, "release": None, "now": share}
    return row | {"target": f"at least {least:g}", "met": share >= least}


def compare(args: argparse.Namespace) -> Outcome:
    figures = measure(args)
    print_table(
        [
            {"server": name} | {_LOADS[x]: _round(of_server.get(x)) for x in args.loads}
            for name, of_server in figures.items()
        ]
    )
    rows = judge(figures)
    if args.transformer_seconds:
        rows.append(_judge_transformer(args.transformer_seconds))
    targets = {row["ratio"]: row.pop("met") for row in rows}
    print()
    print_table(rows)
    return {"release": args.release, "servers": figures, "ratios": rows}, targets


def _round(figure: float | None) -> float | None:
    return round(figure) if figure and figure > 100 else figure


def main(arguments: Sequence[str] | None = None) -> int:
    parser = make_parser(__doc__, "out")
    add = parser.add_argument
    add("--release", default="", metavar="REF", help="a commit to run beside this code")
    add("--python", type=Path, default=Path(".venv-peers/bin/python"), help="the peers' Python")
    add("--peers", nargs="*", choices=_BATCHES, default=list(_BATCHES))
    add("--ways", nargs="+", choices=_WAYS, default=_WAYS)
    add("--loads", nargs="+", choices=_LOADS, default=list(_LOADS))
    add("--turns", type=at_least(1), default=7, help="of each server under each load")
    add("--seconds", type=at_least(0.001), default=0.2, help="of a turn")
    add("--transformer-seconds", type=at_least(0.0), default=6.0, help="0 leaves it out")
    parser.set_defaults(parts=["peers"])
    return run_parts({"peers": compare}, parser.parse_args(arguments), "peers.json")


if __name__ == "__main__":
    sys.exit(main())
