"""What a name costs calls and streams, and how soon a parked or a displaced session plays again."""

import argparse
import signal
import sys
from collections.abc import Sequence

from tempoact.bench.cluster import STORES
from tempoact.bench.scripting import Outcome, at_least, make_parser, print_table, run_parts
from tempoact.bench.speed.full_size_world import STATE_BYTES
from tempoact.bench.speed.store.calls import MANY, measure_calls
from tempoact.bench.speed.store.failover import measure_failovers
from tempoact.bench.speed.store.parked import FEW, measure_parked
from tempoact.bench.speed.store.streams import measure_streams

ADDED_TARGET_MS = {"sqlite": 1, "postgres": 2}
SHARE_TARGET = 0.7
OPEN_TARGET_S = 0.3
FAILOVER_TARGET_S = 3.0
FLAT_GROWTH = 0.05  # of what was written meanwhile
SAME_MEMORY, SAME_START = 1.05, 1.25  # times the figure with few sessions

# A journal fills in 46 s. PostgreSQL reuses space only after autovacuum, which comes each minute.
_STREAMING_S = {"sqlite": 75, "postgres": 195}


def run_calls(args: argparse.Namespace) -> Outcome:
    rows, targets = [], {}
    for kind in args.stores:
        one, many = measure_calls(kind, args.turns)
        rows += [one, many]
        added_ms, most_ms = one["named_ms"] - one["unnamed_ms"], ADDED_TARGET_MS[kind]
        share = many["named_per_s"] / many["unnamed_per_s"]
        print(f"{kind}: a name adds {added_ms:.2f} ms, and {MANY} sessions keep {share:.0%}")
        targets[f"a name adds at most {most_ms} ms ({kind})"] = added_ms <= most_ms
        targets[f"{MANY} sessions keep {SHARE_TARGET:.0%} ({kind})"] = share >= SHARE_TARGET
    print_table(rows)
    return {"calls": rows}, targets


def run_streams(args: argparse.Namespace) -> Outcome:
    rows, targets = [], {}
    for kind in args.stores:
        rows.append(row := measure_streams(kind, args.streams, args.seconds or _STREAMING_S[kind]))
        targets[f"none of {args.streams} streams stalls ({kind})"] = not row["named_stalled"]
        targets[f"the store's size stays flat ({kind})"] = row["last_growth"] <= FLAT_GROWTH
    print_table(rows)
    return {"streams": rows}, targets


def run_parked(args: argparse.Namespace) -> Outcome:
    rows, targets = [], {}
    for kind in args.stores:
        few, many = measure_parked(kind, args.parked, args.worlds)
        rows += [few, many]
        worst_s = max(few["worst_s"], many["worst_s"])
        memory, start = (many[name] / few[name] for name in ("hub_mb", "hub_start_s"))
        targets[f"a first frame within {OPEN_TARGET_S:g} s ({kind})"] = worst_s <= OPEN_TARGET_S
        targets[f"the hub's memory does not grow ({kind})"] = memory <= SAME_MEMORY
        targets[f"the hub's start-up time does not grow ({kind})"] = start <= SAME_START
    print_table(rows)
    return {"parked": rows}, targets


def run_failover(args: argparse.Namespace) -> Outcome:
    """It needs PostgreSQL. The target is for a worker that outlives its hub."""
    rows = measure_failovers(args.stand_in_megabytes * 10**6, args.speedup, args.kills)
    print_table(rows)
    slowest_s = max(max(row["playing_again_s"]) for row in rows if not row["worker_killed"])
    target = f"playing at the other hub within {FAILOVER_TARGET_S:g} s"
    return {"failovers": rows}, {target: slowest_s <= FAILOVER_TARGET_S}


_PARTS = {
    "calls": run_calls,
    "streams": run_streams,
    "parked": run_parked,
    "failover": run_failover,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser, count = make_parser(__doc__, "out"), at_least(1)
    parser.add_argument("--parts", nargs="+", choices=list(_PARTS), default=list(_PARTS))
    parser.add_argument("--stores", nargs="+", choices=STORES, default=STORES)
    sizes = parser.add_argument_group("sizes; the targets are meant for the defaults")
    sizes.add_argument("--turns", type=count, default=8, help="of named and of unnamed calls")
    sizes.add_argument("--streams", type=count, default=100)
    sizes.add_argument("--seconds", type=count, help=f"of streaming; default: {_STREAMING_S}")
    sizes.add_argument("--parked", type=at_least(FEW), default=100_000)
    sizes.add_argument("--worlds", type=count, default=10, help="that are opened")
    sizes.add_argument("--kills", type=count, default=3, help="of a hub alone")
    sizes.add_argument("--stand-in-megabytes", type=count, default=STATE_BYTES // 10**6)
    sizes.add_argument("--speedup", type=count, default=1, help="divides a chunk's time and size")
    return run_parts(_PARTS, parser.parse_args(argv), "store.json")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # or its processes would stay
    sys.exit(main())
