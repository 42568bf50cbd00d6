"""What handoffs, snapshots, crashes and SIGTERM cost the streams, with small and real sizes.

All are measured where a viewer would see them: in the frames that a client plays.
"""

import argparse
import sys
from collections.abc import Sequence
from typing import Any

from tempoact.bench.scripting import Outcome, at_least, make_parser, print_table, run_parts
from tempoact.bench.speed.full_size_recovery import (
    STREAMS,
    measure_rebuilds,
    measure_sigterms,
    measure_snapshots,
)
from tempoact.bench.speed.full_size_world import STATE_BYTES
from tempoact.bench.speed.leaving import measure_leaving

RECOVERY_TARGET_S = 2.0
FROZEN_SHARE_TARGET = 0.005
REBUILD_TARGET_S = 1.5
RESTART_TARGET_S = 1.5
BYSTANDER_TARGET_S = 0.25
HUB_TARGET_MEGABYTES = 500
SIGTERM_TARGET_S = 0.25


def run_demo(args: argparse.Namespace) -> Outcome:
    # Only the demo's parts need torch.
    from tempoact.bench.speed.demo_recovery import SESSIONS, measure_handoffs, measure_recoveries

    print(f"Handoffs of a {args.megabytes} MB state, beside {SESSIONS} demo streams:", flush=True)
    handoffs = measure_handoffs(args.megabytes * 2**20, args.handoffs)
    print_table(handoffs)
    print(f"\nSIGKILL of a worker with {SESSIONS} demo streams:", flush=True)
    recoveries = measure_recoveries(args.crashes)
    print_table(recoveries)
    slowest_s = max(row["streaming_again_s"] for row in recoveries)
    figures = {"state_bytes": args.megabytes * 2**20, "handoffs": handoffs}
    return figures | {"recoveries": recoveries}, {
        "no other session is late": not any(row["others_late"] for row in handoffs),
        f"streaming again within {RECOVERY_TARGET_S:g} s": slowest_s <= RECOVERY_TARGET_S,
    }


def run_demo_hub(args: argparse.Namespace) -> Outcome:
    from tempoact.bench.speed.demo_recovery import SESSIONS, measure_hub_restarts

    print(f"SIGKILL of the hub with {SESSIONS} demo streams:", flush=True)
    print_table(rows := measure_hub_restarts(args.crashes))
    is_met = all(x["adopted"] == SESSIONS and x["worst_freeze_s"] <= RESTART_TARGET_S for x in rows)
    return {"hub_restarts": rows}, {
        f"a new hub has all streams within {RESTART_TARGET_S:g} s": is_met
    }


def run_snapshots(args: argparse.Namespace) -> Outcome:
    print(f"{STREAMS} streams of {args.stand_in_megabytes} MB, with snapshots:", flush=True)
    stand_in = _stand_in(args)
    row = measure_snapshots(**stand_in, duration_s=args.seconds)
    print_table([row])
    return {"stand_in": stand_in, "snapshots": row}, {
        f"frozen for at most {FROZEN_SHARE_TARGET:.1%}": row["frozen_share"] <= FROZEN_SHARE_TARGET,
        "all streams have snapshots": row["streams_with_snapshots"] == STREAMS,
    }


def run_records(args: argparse.Namespace) -> Outcome:
    print(f"SIGKILL among {STREAMS} streams of {args.stand_in_megabytes} MB, with records:")
    sys.stdout.flush()
    stand_in = _stand_in(args)
    rows = measure_rebuilds(**stand_in, kills=args.kills)
    print_table(rows)
    slowest_s = max(max(row["streaming_again_s"]) for row in rows)
    bystander_s = max(row["bystander_freeze_s"] for row in rows)
    hub_megabytes = rows[-1]["hub_peak_bytes"] / 1e6
    return {"stand_in": stand_in, "rebuilds": rows}, {
        f"rebuilt within {REBUILD_TARGET_S:g} s": slowest_s <= REBUILD_TARGET_S,
        f"no other freezes for over {BYSTANDER_TARGET_S:g} s": bystander_s <= BYSTANDER_TARGET_S,
        f"the hub stays under {HUB_TARGET_MEGABYTES} MB": hub_megabytes < HUB_TARGET_MEGABYTES,
    }


def run_demo_sigterm(args: argparse.Namespace) -> Outcome:
    print("SIGTERM of a joined worker with streams of the demo:", flush=True)
    rows = measure_leaving(8, args.sigterms, {"keys": "W"}, warm_up_chunks=0, config="demo")
    return _judge_sigterms("demo", rows)


def run_records_sigterm(args: argparse.Namespace) -> Outcome:
    print(f"SIGTERM with streams of {args.stand_in_megabytes} MB, with records:", flush=True)
    rows = measure_sigterms(**_stand_in(args), rounds=args.sigterms, records=True)
    return _judge_sigterms("records", rows)


def run_snapshots_sigterm(args: argparse.Namespace) -> Outcome:
    """It has no target: this is the slow path, for a state with neither records nor tensors."""
    print(f"SIGTERM with a stream of {args.stand_in_megabytes} MB, through the hub:", flush=True)
    rows = measure_sigterms(**_stand_in(args), rounds=args.sigterms, records=False)
    return _judge_sigterms("snapshots", rows)[0], {}


def _judge_sigterms(name: str, rows: list[dict[str, Any]]) -> Outcome:
    print_table(rows)
    is_met = all(
        row["worst_freeze_s"] < SIGTERM_TARGET_S and not (row["exit_status"] or row["recoveries"])
        for row in rows
    )
    target = f"SIGTERM freezes no stream for {SIGTERM_TARGET_S:g} s ({name})"
    return {f"{name}_sigterms": rows}, {target: is_met}


def _stand_in(args: argparse.Namespace) -> dict[str, int]:
    return {"state_bytes": args.stand_in_megabytes * 10**6, "speedup": args.speedup}


_PARTS = {
    "demo": run_demo,
    "demo-hub": run_demo_hub,
    "snapshots": run_snapshots,
    "records": run_records,
    "demo-sigterm": run_demo_sigterm,
    "records-sigterm": run_records_sigterm,
    "snapshots-sigterm": run_snapshots_sigterm,
}


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser, count = make_parser(__doc__, "out"), at_least(1)
    parser.add_argument("--parts", nargs="+", choices=list(_PARTS), default=list(_PARTS))
    parser.add_argument("--sigterms", type=count, default=3, help="in each part that sends them")
    demo = parser.add_argument_group("the demo")
    demo.add_argument("--megabytes", type=count, default=256, help="of the state that is moved")
    demo.add_argument("--handoffs", type=count, default=8, help="over each path")
    demo.add_argument("--crashes", type=count, default=3)
    big = parser.add_argument_group("the stand-in, whose targets are meant for these defaults")
    big.add_argument("--stand-in-megabytes", type=count, default=STATE_BYTES // 10**6)
    big.add_argument("--seconds", type=count, default=120, help="of streaming with snapshots")
    big.add_argument("--kills", type=count, default=5, help="with records")
    big.add_argument("--speedup", type=count, default=1, help="divides a chunk's time and size")
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    return run_parts(_PARTS, _parse(argv), "recovery.json")


if __name__ == "__main__":
    sys.exit(main())
