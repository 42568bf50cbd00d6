"""What a control loop's tick costs."""

import os
import resource
import signal
import threading
import time
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from tempoact.bench.scripting import (
    at_least,
    make_parser,
    print_table,
    print_targets,
    served,
    write_json,
)
from tempoact.kernels.model import Model
from tempoact.kernels.wrap import wrap

TICK_TARGET_US = 100

_JOINTS = 14
_OBSERVATION = {"positions": np.zeros(_JOINTS, "f4"), "speeds": np.zeros(_JOINTS, "f4")}

_TICK_CHUNK_S = 0.4
Trouble = Literal["none", "slow model", "killed worker"]
_TICK_CASES: list[tuple[str, int, Trouble]] = [
    ("process", 50, "none"),
    ("process", 1000, "none"),
    ("process", 1000, "slow model"),
    ("process", 1000, "killed worker"),
    ("thread", 50, "none"),
    ("thread", 1000, "none"),
    ("thread", 1000, "slow model"),
]


def make_idle_model(rate: int, busy_s: float) -> Model:
    actions = np.zeros((round(rate * _TICK_CHUNK_S), _JOINTS), "f4")

    def policy(batch: dict[str, np.ndarray]) -> np.ndarray:
        until = time.monotonic() + busy_s
        while time.monotonic() < until:  # plain Python, which is the worst case for the GIL
            pass
        return np.stack([actions] * len(batch["positions"]))

    return wrap(policy, _OBSERVATION, rate=rate)


def time_ticks(isolation: str, rate: int, trouble: Trouble, seconds: float) -> dict[str, Any]:
    options = {"rate": rate, "busy_s": 1.25 * _TICK_CHUNK_S * (trouble == "slow model")}
    model = f"{__spec__.name}:make_idle_model"
    count = round(seconds * max(rate, 150))  # a slow loop needs longer to show its p99
    cost_s, delay_s, waits = np.zeros(count), np.zeros(count), 0
    with (
        served(model=model, model_options=options, isolation=isolation, max_batch=1) as (_, client),
        client.control() as loop,
    ):
        loop.prime(_OBSERVATION)
        if trouble == "killed worker":
            pid = client.status()["workers"][0]["pid"]
            threading.Timer(seconds / 4, os.kill, (pid, signal.SIGKILL)).start()
        started_at = time.perf_counter()
        for step in range(count):
            due_at = max(started_at + step / rate, time.perf_counter())
            time.sleep(max(0, due_at - time.perf_counter()))
            sleeps = _sleeps_so_far()
            woke_at = time.perf_counter()
            loop.tick(_OBSERVATION)
            cost_s[step], delay_s[step] = time.perf_counter() - woke_at, woke_at - due_at
            waits += _sleeps_so_far() - sleeps
    p50_us, p99_us, max_us = np.percentile(cost_s * 1e6, (50, 99, 100)).round(1).tolist()
    return {
        "isolation": isolation,
        "rate": rate,
        "trouble": trouble,
        "ticks": count,
        "starved": loop.counters.starved,
        "waits": waits,
        "p50_us": p50_us,
        "p99_us": p99_us,
        "max_us": max_us,
        "wake_p99_us": round(float(np.percentile(delay_s * 1e6, 99))),
    }


def _sleeps_so_far() -> int:
    """Tells a tick that waited from one that the kernel preempted. Only Linux counts by thread."""
    return resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)).ru_nvcsw


def measure(seconds: float) -> dict[str, Any]:
    ticks = [time_ticks(*case, seconds) for case in _TICK_CASES]
    isolated = [row for row in ticks if row["isolation"] == "process"]
    quick = all(row["p99_us"] <= TICK_TARGET_US and not row["waits"] for row in isolated)
    return {"ticks": ticks, "targets_met": {"tick": quick}}


def main(argv: Sequence[str] | None = None) -> None:
    parser = make_parser(__doc__, "out")
    parser.add_argument("--seconds", type=at_least(0.1), default=3, help="the length of each case")
    args = parser.parse_args(argv)
    report = measure(args.seconds)
    write_json(args.out / "control.json", report)
    print_table(report["ticks"])
    target = f"With processes, p99 within {TICK_TARGET_US} us and no waits"
    print_targets({target: report["targets_met"]["tick"]})


if __name__ == "__main__":
    main()
