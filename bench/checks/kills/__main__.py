"""Kill clients, workers, hubs and PostgreSQL at random. Fail if a named session loses anything."""

import signal
import sys
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from tempoact.bench.checks.kills.model import Chain
from tempoact.bench.checks.kills.oracle import Violation
from tempoact.bench.checks.kills.rounds import playing
from tempoact.bench.cluster import STORES, new_store
from tempoact.bench.scripting import at_least, make_parser, name_of, write_json


def check(kind: str, model: str, sessions: int, kills: int, seed: int) -> dict[str, Any]:
    started_at, failure = time.monotonic(), None
    with new_store(kind) as store, playing(*store, model, sessions, seed) as run:
        try:
            run.kill_at_random(kills)
        except Violation as violation:
            failure = f"{violation} (after {run.kills.total()} kills, with --seed {seed})"
    counts = sum((each.counts for each in run.oracles), Counter[str]())
    seconds = round(time.monotonic() - started_at)
    return {"kills": dict(run.kills), **counts, "seconds": seconds, "failure": failure}


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser(__doc__, "out")
    parser.add_argument("--stores", nargs="+", choices=STORES, default=STORES)
    parser.add_argument("--sessions", type=at_least(2), default=50)
    parser.add_argument("--kills", type=at_least(1), default=100, help="on each store")
    parser.add_argument("--model", default=name_of(Chain), help="or RecordedChain, beside it")
    parser.add_argument("--seed", type=int, default=0, help="of the victims, times and calls")
    args = parser.parse_args(argv)
    results = {}
    for kind in args.stores:
        results[kind] = result = check(kind, args.model, args.sessions, args.kills, args.seed)
        print(f"{kind}:", ", ".join(f"{k} {v}" for k, v in result.items() if v), flush=True)
    write_json(args.out / "kills.json", results)
    return int(any(each["failure"] for each in results.values()))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # or its processes would stay
    sys.exit(main())
