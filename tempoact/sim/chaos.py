"""Seeded runs of the real actors under crashes, partitions, delays, lost messages and upgrades.

python -m tempoact.sim.chaos --runs 2000
python -m tempoact.sim.chaos --seed 1234     # again, exactly as it failed
"""

import argparse
import gc
import logging
import sys
import time
import traceback
from collections import Counter

from tempoact.sim.names.scenario import NamedScenario
from tempoact.sim.scenario import Scenario
from tempoact.sim.vectors.scenario import VectorScenario

_REPORT_EVERY = 500
_KINDS = (Scenario, Scenario, NamedScenario)  # seeds take them in turn
_VECTORS_EVERY = 4  # of the seeds, each of which also has a run with vectors


def main() -> int:
    parser = argparse.ArgumentParser(description="Run seeded simulations with faults.")
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0, help="of the first run")
    options = parser.parse_args()
    logging.disable(logging.WARNING)  # the model's failures are planned
    gc.freeze()  # or the collection after each run would walk every module
    totals, failed, started_s = Counter[str](), [], time.process_time()
    for seed in range(options.seed, options.seed + options.runs):
        try:
            totals += _KINDS[seed % len(_KINDS)](seed).run()
            if seed % _VECTORS_EVERY == 0:
                totals += VectorScenario(seed).run()
        except Exception:
            print(f"seed {seed} failed:\n{traceback.format_exc(limit=-1)}", flush=True)
            failed.append(seed)
        if (seed + 1 - options.seed) % _REPORT_EVERY == 0:
            print(f"seeds {options.seed} to {seed}: {len(failed)} failed", flush=True)
    print(", ".join(f"{name} {count:,}" for name, count in sorted(totals.items())))
    print(f"{(time.process_time() - started_s) / options.runs:.3f} s of CPU for each run")
    print(f"{options.runs - len(failed)} of {options.runs} runs kept every invariant")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
