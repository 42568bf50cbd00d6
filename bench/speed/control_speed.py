"""What a control loop's tick costs, and how a 500 Hz loop fares that waits for each action."""

import os
import resource
import signal
import threading
import time
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import psutil

from tempoact.bench.scripting import (
    at_least,
    cpu_s,
    make_parser,
    print_table,
    print_targets,
    served,
    write_json,
)
from tempoact.kernels.model import Model
from tempoact.kernels.wrap import wrap

TICK_TARGET_US = 100
MISSED_TARGET, CORES_TARGET = 0.01, 0.5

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

_FAST_RATE, _WAIT_S = 500, 0.002
_CAMERA_RATE, _CAMERA = 10, np.zeros((96, 96, 3), np.uint8)
FastCase = Literal["session.step", "wait_s", "wait_s and a camera"]
_FAST_CASES: list[FastCase] = ["session.step", "wait_s", "wait_s and a camera"]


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


def make_reflex() -> Model:
    first, second = np.random.default_rng(0).normal(size=(2, _JOINTS, 256)).astype("f4")

    def policy(batch: dict[str, np.ndarray]) -> Any:
        return np.tanh(np.tanh((batch["positions"] - batch["speeds"]) @ first) @ second.T)[:, None]

    return wrap(policy, _OBSERVATION, rate=_FAST_RATE, bounds=(-1, 1))


def make_camera_policy() -> Model:
    def policy(pictures: np.ndarray) -> np.ndarray:
        time.sleep(0.05)
        return np.zeros((len(pictures), 10, _JOINTS), "f4")

    return wrap(policy, _CAMERA, rate=_CAMERA_RATE, actions="angle")


def time_fast_loop(case: FastCase, seconds: float) -> dict[str, Any]:
    """The last case has the loops of examples/arm.py. The cores include the robot's process."""
    makers = {"reflex": "make_reflex", "camera": "make_camera_policy"}
    pools = {name: {"model": f"{__spec__.name}:{x}", "max_batch": 1} for name, x in makers.items()}
    count, camera = round(seconds * _FAST_RATE), None
    cost_s, missed = np.zeros(count), 0
    with served(models=pools) as (_, client):
        if case == "wait_s and a camera":
            camera = client.control(model="camera", servo_rate=_FAST_RATE)
            camera.prime(_CAMERA)
        session = client.open(model="reflex", priority="high")
        loop = client.control(model="reflex", wait_s=_WAIT_S)
        pids = [os.getpid(), *(each.pid for each in psutil.Process().children(recursive=True))]
        before_s, started_at = sum(map(cpu_s, pids)), time.perf_counter()
        due_at = started_at
        for step in range(count):
            if camera:
                camera.tick(_CAMERA)
            asked_at = time.perf_counter()
            if case == "session.step":
                session.step(_OBSERVATION)
                missed += time.perf_counter() - asked_at > _WAIT_S
            else:
                missed += loop.tick(_OBSERVATION).starved
            cost_s[step] = (now := time.perf_counter()) - asked_at
            due_at = max(due_at + 1 / _FAST_RATE, now)
            time.sleep(due_at - now)
        elapsed_s = time.perf_counter() - started_at
        cores = (sum(map(cpu_s, pids)) - before_s) / elapsed_s
    p50_ms, p99_ms = np.percentile(cost_s * 1e3, (50, 99)).round(3).tolist()
    return {
        "case": case,
        "ticks": count,
        "rate": round(count / elapsed_s, 1),
        "missed": missed,
        "p50_ms": p50_ms,
        "p99_ms": p99_ms,
        "cores": round(cores, 3),
    }


def _sleeps_so_far() -> int:
    """Tells a tick that waited from one that the kernel preempted. Only Linux counts by thread."""
    return resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)).ru_nvcsw


def measure(seconds: float) -> dict[str, Any]:
    fast = [time_fast_loop(case, 3 * seconds) for case in _FAST_CASES]
    waiting = [row for row in fast if row["case"] != "session.step"]
    ticks = [time_ticks(*case, seconds) for case in _TICK_CASES]
    isolated = [row for row in ticks if row["isolation"] == "process"]
    quick = all(row["p99_us"] <= TICK_TARGET_US and not row["waits"] for row in isolated)
    met = {
        "tick": quick,
        "missed": all(row["missed"] <= MISSED_TARGET * row["ticks"] for row in waiting),
        "cores": all(row["cores"] <= CORES_TARGET for row in waiting),
    }
    return {"ticks": ticks, "fast": fast, "targets_met": met}


def main(argv: Sequence[str] | None = None) -> None:
    parser = make_parser(__doc__, "out")
    parser.add_argument("--seconds", type=at_least(0.1), default=3, help="the length of each case")
    args = parser.parse_args(argv)
    report = measure(args.seconds)
    write_json(args.out / "control.json", report)
    print_table(report["ticks"])
    print_table(report["fast"])
    targets = {
        "tick": f"With processes, p99 within {TICK_TARGET_US} us and no waits",
        "missed": f"At {_FAST_RATE} Hz, at most {MISSED_TARGET:.0%} of ticks missed",
        "cores": f"At {_FAST_RATE} Hz, at most {CORES_TARGET} cores in all",
    }
    print_targets({text: report["targets_met"][name] for name, text in targets.items()})


if __name__ == "__main__":
    main()
