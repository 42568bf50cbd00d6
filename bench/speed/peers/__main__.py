"""tempoact beside Mosec, LitServe and a server of openpi's protocol, on a free model.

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
_OURS, _UNJOURNALED = "tempoact, processes", "tempoact, no-journal"
_TARGETS = [  # the least ratio of two figures
    (f"{CLIENTS} sessions' calls, over Mosec's", (_OURS, "many"), ("Mosec", "many"), 0.5),
    ("a vector's row steps, over Mosec's calls", (_OURS, "vector"), ("Mosec", "many"), 2),
    ("Mosec's time for images, over ours", ("Mosec", "images"), (_OURS, "images"), 4),
    ("the same with no journal", ("Mosec", "images"), (_UNJOURNALED, "images"), 4),
]


def _start_all(stack: ExitStack, args: argparse.Namespace) -> list[tuple[str, contenders.TakeTurn]]:
    folder, python = (
        Path(stack.enter_context(tempfile.TemporaryDirectory())),
        args.python.absolute(),
    )
    if args.peers and not python.exists():
        raise Error("bad_input", f"there is no {args.python}: `make bench-peers` installs it")
    servers = [(f"tempoact, {way}", contenders.ours(way)) for way in args.ways]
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


def judge(figures: Figures) -> dict[str, bool]:
    """Each target whose figures were measured."""
    targets = {}
    for text, over, under, least in _TARGETS:
        a, b = (figures.get(name, {}).get(load) for name, load in (over, under))
        if a and b:
            targets[f"{text}, is {a / b:.2f}, of at least {least:g}"] = a / b >= least
    return targets


def compare(args: argparse.Namespace) -> Outcome:
    figures = measure(args)
    print_table(
        [
            {"server": name} | {_LOADS[x]: _round(of_server.get(x)) for x in args.loads}
            for name, of_server in figures.items()
        ]
    )
    return {"servers": figures}, judge(figures)


def _round(figure: float | None) -> float | None:
    return round(figure) if figure and figure > 100 else figure


def main(arguments: Sequence[str] | None = None) -> int:
    parser = make_parser(__doc__, "out")
    add = parser.add_argument
    add("--python", type=Path, default=Path(".venv-peers/bin/python"), help="the peers' Python")
    add("--peers", nargs="*", choices=_BATCHES, default=list(_BATCHES))
    add("--ways", nargs="+", choices=_WAYS, default=_WAYS)
    add("--loads", nargs="+", choices=_LOADS, default=list(_LOADS))
    add("--turns", type=at_least(1), default=7, help="of each server under each load")
    add("--seconds", type=at_least(0.001), default=0.2, help="of a turn")
    parser.set_defaults(parts=["peers"])
    return run_parts({"peers": compare}, parser.parse_args(arguments), "peers.json")


if __name__ == "__main__":
    sys.exit(main())
