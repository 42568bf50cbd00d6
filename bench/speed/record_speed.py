"""What `record=` adds to a tick of a robot with two cameras."""

import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tempoact.bench.scripting import (
    at_least,
    make_parser,
    name_of,
    print_table,
    print_targets,
    served,
    write_json,
)
from tempoact.kernels.model import Model
from tempoact.kernels.wrap import wrap
from tempoact.sdk.blocking import Client
from tempoact.sdk.recording.reading import read_recording

MOST_ADDED_US = 500

_RATE = 30
_JOINTS = 14
_CHUNK_STEPS = 50
_MODEL_S = 0.1


def observe(seed: int) -> dict[str, np.ndarray]:
    """The pictures are noise, which nothing can compress."""
    front, wrist = np.random.default_rng(seed).integers(0, 256, (2, 480, 640, 3), np.uint8)
    return {"joints": np.zeros(_JOINTS, "f4"), "front": front, "wrist": wrist}


def make_model() -> Model:
    def policy(batch: dict[str, np.ndarray]) -> np.ndarray:
        time.sleep(_MODEL_S)
        return np.zeros((len(batch["joints"]), _CHUNK_STEPS, _JOINTS), "f4")

    return wrap(policy, observe(0), rate=_RATE)


def time_ticks(client: Client, folder: Path | None, seconds: float) -> dict[str, Any]:
    views, count = [observe(seed) for seed in range(8)], round(seconds * _RATE)
    cost_s, delay_s = np.zeros(count), np.zeros(count)
    with client.control(record=folder) as loop:
        loop.prime(views[0])
        started_at, started_cpu_s = time.perf_counter(), time.process_time()
        for step in range(count):
            due_at = max(started_at + step / _RATE, time.perf_counter())
            time.sleep(max(0, due_at - time.perf_counter()))
            woke_at = time.perf_counter()
            loop.tick(views[step % len(views)])
            cost_s[step], delay_s[step] = time.perf_counter() - woke_at, woke_at - due_at
    cores = (time.process_time() - started_cpu_s) / (time.perf_counter() - started_at)
    paths = list(folder.iterdir()) if folder else []
    p50_us, p99_us = np.percentile(cost_s * 1e6, (50, 99)).tolist()
    return {
        "records": folder is not None,
        "ticks": count,
        "rows": sum(len(read_recording(path)) for path in paths),
        "starved": loop.counters.starved,
        "p50_us": round(p50_us),
        "p99_us": round(p99_us),
        "wake_p99_us": round(float(np.percentile(delay_s * 1e6, 99))),
        "cores": round(cores, 3),
        "mb_per_s": round(sum(path.stat().st_size for path in paths) / seconds / 1e6, 1),
    }


def measure(disk: Path, seconds: float, runs: int) -> dict[str, Any]:
    """The two kinds of run take turns, so that a change in the machine's load meets both."""
    plain, recorded = [], []
    with served(model=name_of(make_model), max_batch=1) as (_, client):
        for _run in range(runs):
            plain.append(time_ticks(client, None, seconds))
            with tempfile.TemporaryDirectory(dir=disk) as folder:
                recorded.append(time_ticks(client, Path(folder), seconds))
    before_us, after_us = (np.median([x["p50_us"] for x in each]) for each in (plain, recorded))
    added_us = round(float(after_us - before_us))
    is_whole = all(each["rows"] == each["ticks"] and not each["starved"] for each in recorded)
    met = {"tick": added_us <= MOST_ADDED_US, "whole": is_whole}
    return {"runs": plain + recorded, "added_us": added_us, "targets_met": met}


def main(argv: Sequence[str] | None = None) -> None:
    parser = make_parser(__doc__, "out")
    parser.add_argument("--seconds", type=at_least(0.1), default=10, help="the length of each run")
    parser.add_argument("--runs", type=at_least(1), default=3, help="with and without recording")
    args = parser.parse_args(argv)
    args.out.mkdir(parents=True, exist_ok=True)
    report = measure(args.out, args.seconds, args.runs)
    write_json(args.out / "record.json", report)
    print_table(report["runs"])
    met, added = report["targets_met"], f"Recording adds {report['added_us']} us to the median"
    targets = {f"{added}, of at most {MOST_ADDED_US}": met["tick"]}
    print_targets(targets | {"No tick starves, and none is dropped": met["whole"]})


if __name__ == "__main__":
    main()
