"""Soak a server in each isolation. Fail on a wrong chunk, or if a process keeps growing."""

import signal
import sys
import time
from contextlib import ExitStack
from typing import Any

from tempoact.bench.checks.soak.rounds import Soak
from tempoact.bench.checks.soak.usage import growth, start_and_end
from tempoact.bench.checks.soak.users import SoakFailure
from tempoact.bench.scripting import make_parser, write_json
from tempoact.errors import Error

_ISOLATIONS = ("process", "thread")
_LEAST_ROUNDS = 2


def soak(model: str, isolation: str, seconds: float, seed: int) -> dict[str, Any]:
    started_at = time.monotonic()
    with ExitStack() as cleanup:
        run = Soak(cleanup, model, isolation, seed)
        while run.counts["rounds"] < _LEAST_ROUNDS or time.monotonic() < started_at + seconds:
            run.run_round()
        counters = run.counters()
    print(f"{isolation}:", ", ".join(f"{count} {name}" for name, count in run.counts.items()))
    failures = []
    for name, samples in run.samples.items():
        start, end = start_and_end(samples)
        changes = zip(start._fields, start, end, strict=True)
        print(f"  {name}:", ", ".join("{} {} to {}".format(*each) for each in changes), flush=True)
        failures += [f"the {name}'s {each}" for each in growth(start, end)]
    return {
        "seconds": time.monotonic() - started_at,
        **run.counts,
        "counters": counters,
        "samples": {name: [each._asdict() for each in some] for name, some in run.samples.items()},
        "failures": failures,
    }


def main() -> int:
    parser = make_parser(__doc__, "out")
    parser.add_argument("--seconds", type=float, default=600, help="shared by the isolations")
    parser.add_argument("--isolation", choices=_ISOLATIONS, help="default: each in turn")
    parser.add_argument(
        "--model", default="tempoact.bench.checks.soak.model:Chain", help="or a subclass"
    )
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # or a stopped viewer would stay
    options.out.mkdir(parents=True, exist_ok=True)
    isolations = [options.isolation] if options.isolation else _ISOLATIONS
    results = {}
    for isolation in isolations:
        try:
            seconds = options.seconds / len(isolations)
            results[isolation] = soak(options.model, isolation, seconds, options.seed)
        except (Error, SoakFailure) as error:
            results[isolation] = {"failures": [str(error)]}
        for failure in results[isolation]["failures"]:
            print(f"FAILED in {isolation} isolation: {failure}", file=sys.stderr)
    write_json(options.out / "soak.json", results)
    return any(each["failures"] for each in results.values())


if __name__ == "__main__":
    sys.exit(main())
