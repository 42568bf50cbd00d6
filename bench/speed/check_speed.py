"""What the checks add to the demo's start, and to each step of a model that does no work."""

import statistics
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from functools import partial

from tempoact.actors.messages import local
from tempoact.actors.worker.verifier import Verifier
from tempoact.bench.scripting import Outcome, make_parser, name_of, print_table, run_parts, served
from tempoact.bench.speed.free_models import FreeVideo
from tempoact.checks.trials import try_model
from tempoact.config import load_config
from tempoact.kernels.device.backends import Device
from tempoact.kernels.footprint import Footprint
from tempoact.runtime.importing import build_model
from tempoact.runtime.loading import bring_up
from tempoact.transport.wire.payload import pack

_STARTS = 5
_CALLS = {"small": 1000, "video": 30}


def measure_start(_: Namespace) -> Outcome:
    config, device = load_config("demo", {}), Device()
    model = build_model(config)
    ready = bring_up(model, device, config, None).ready
    sizes = {"slots": ready.slots, "max_batch": config.max_batch}
    trials = partial(try_model, model, device, ready.model.about, thorough=False, **sizes)
    row = {
        "trials_s": _median_s(trials, _STARTS),
        "trials_cpu_s": _median_s(trials, _STARTS, time.process_time),
    }
    print_table([row])
    return {"start": row}, {"the trials add at most 1 s to the demo's start": row["trials_s"] <= 1}


def measure_steps(_: Namespace) -> Outcome:
    model, device = FreeVideo(), Device()
    info = bring_up(
        model, device, load_config(None, {"model": name_of(FreeVideo)}), None
    ).ready.model
    verifier, state = Verifier(model, info, device, Footprint(model)), model.open(None, 0)

    def evidence_s(want: str) -> float:
        task = local.Task("a", "a", pack({"want": want}))
        output = pack(model.step([state], [{"want": want}])[0][1])

        def take_evidence() -> None:
            verifier.expect(task.address, state)
            verifier.seal(verifier.observe(task, 0, state, output), output)

        return _median_s(take_evidence, _CALLS[want])

    with served(model=FreeVideo) as (_runtime, client):
        step_s = _median_s(partial(client.open().step, {"want": "small"}), _CALLS["small"])
    row = {"step_ms": 1000 * step_s} | {f"{x}_ms": 1000 * evidence_s(x) for x in _CALLS}
    print_table([row])
    return {"steps": row}, {
        "the evidence adds at most 3% to a step": row["small_ms"] <= 0.03 * row["step_ms"],
        "it adds at most 2 ms to an output of 14 MB": row["video_ms"] <= 2,
    }


def _median_s(
    call: Callable[[], object], times: int, clock: Callable[[], float] = time.perf_counter
) -> float:
    times_s = []
    for _ in range(times):
        started_at = clock()
        call()
        times_s.append(clock() - started_at)
    return statistics.median(times_s)


def main() -> int:
    parts = {"start": measure_start, "steps": measure_steps}
    parser = make_parser(__doc__, "out")
    parser.set_defaults(parts=list(parts))
    return run_parts(parts, parser.parse_args(), "checks.json")


if __name__ == "__main__":
    sys.exit(main())
