"""What a control loop's tick costs, and how many robots one server keeps on time."""

import contextlib
import os
import resource
import signal
import threading
import time
import timeit
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import msgpack
import numpy as np
import zmq

from tempoact.bench.scripting import make_parser, print_table, python_process, read_line, write_json
from tempoact.kernels.model import Model
from tempoact.kernels.wrap import wrap
from tempoact.runtime.serving import serve
from tempoact.sdk.blocking import Client, connect

TICK_TARGET_US = 100
FLEET_TARGET_RATIO = 3

_JOINTS = 14
_OBSERVATION = {"positions": np.zeros(_JOINTS, "f4"), "speeds": np.zeros(_JOINTS, "f4")}
_HERE = "tempoact.bench.speed.control_speed"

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

_ROBOTS = 32
_FLEET_RATE = 50
_HORIZON = 32
_LONE_CALL_S = 0.04
_WARM_UP_S = 1.5
_ON_TIME_SHARE = 0.99  # of a robot's ticks, that must get a fresh action

Robot = Callable[[], bool]  # ticks once, and says whether it got a fresh action


# The cost of a tick.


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
    model = f"{_HERE}:make_idle_model"
    count = round(seconds * max(rate, 150))  # a slow loop needs longer to show its p99
    cost_s, delay_s, waits = np.zeros(count), np.zeros(count), 0
    with (
        serve(model=model, model_options=options, isolation=isolation, max_batch=1) as runtime,
        connect(runtime.address) as client,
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


# A fleet.


class Denoiser:
    """A small network, run many times over as in a diffusion policy.

    As on a GPU, launching its operations costs more than a row of the batch does.
    """

    def __init__(self, passes: int) -> None:
        random = np.random.default_rng(0)
        shapes = (2 * _JOINTS, 32), (32, 32), (32, _HORIZON * _JOINTS)
        self._weights = [random.normal(0, 0.1, shape).astype("f4") for shape in shapes]
        self._passes = passes

    def __call__(self, batch: dict[str, np.ndarray]) -> np.ndarray:
        encoder, layer, decoder = self._weights
        hidden = context = np.hstack([batch["positions"], batch["speeds"]]) @ encoder + 1
        for _ in range(self._passes):
            hidden = np.maximum(hidden @ layer + context, 0)
        actions: np.ndarray = hidden @ decoder
        return actions.reshape(-1, _HORIZON, _JOINTS)

    def call_s(self, batch_size: int) -> float:
        batch = {key: np.stack([each] * batch_size) for key, each in _OBSERVATION.items()}
        return min(timeit.repeat(lambda: self(batch), number=1, repeat=5))


def make_fleet_model(passes: int) -> Model:
    return wrap(Denoiser(passes), _OBSERVATION, rate=_FLEET_RATE)


def serve_one_at_a_time(passes: int) -> None:
    """The baseline's server. It says where it listens, and then answers until it is killed."""
    policy = Denoiser(passes)
    with zmq.Context() as context, context.socket(zmq.REP) as socket:
        print(f"tcp://127.0.0.1:{socket.bind_to_random_port('tcp://127.0.0.1')}", flush=True)
        while True:
            request = msgpack.unpackb(socket.recv())
            batch = {key: np.frombuffer(each, "f4")[None] for key, each in request.items()}
            socket.send(policy(batch).tobytes())


class _RequestingRobot:
    """The baseline's robot. It never waits either, and asks again at `prefetch` actions left."""

    def __init__(self, socket: "zmq.Socket[bytes]", prefetch: int) -> None:
        self._socket = socket
        self._prefetch = prefetch
        self._step = self._covered_until = 0
        self._asked_at: int | None = None

    def __call__(self) -> bool:
        if self._asked_at is not None and self._socket.poll(0):
            self._socket.recv()
            self._covered_until, self._asked_at = self._asked_at + _HORIZON, None
        if self._asked_at is None and self._covered_until - self._step <= self._prefetch:
            request = {key: each.tobytes() for key, each in _OBSERVATION.items()}
            self._socket.send(msgpack.packb(request))
            self._asked_at = self._step
        self._step += 1
        return self._step <= self._covered_until


@contextlib.contextmanager
def _baseline_robots(passes: int, count: int, prefetch: int) -> Iterator[list[Robot]]:
    script = f"from {_HERE} import serve_one_at_a_time; serve_one_at_a_time({passes})"
    with contextlib.ExitStack() as stack:
        address = read_line(stack.enter_context(python_process("-c", script)))
        context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        stack.callback(context.destroy, linger=0)
        sockets = [context.socket(zmq.REQ) for _ in range(count)]
        for socket in sockets:
            socket.connect(address)
        yield [_RequestingRobot(socket, prefetch) for socket in sockets]


@contextlib.contextmanager
def _tempoact_robots(passes: int, count: int) -> Iterator[list[Robot]]:
    def robot(client: Client) -> Robot:
        loop = client.control()
        return lambda: not loop.tick(_OBSERVATION).starved

    model, options = f"{_HERE}:make_fleet_model", {"passes": passes}
    with (
        serve(model=model, model_options=options, isolation="process", max_batch=count) as runtime,
        contextlib.ExitStack() as stack,
    ):
        yield [robot(stack.enter_context(connect(runtime.address))) for _ in range(count)]


def count_on_time(fleet: contextlib.AbstractContextManager[list[Robot]], seconds: float) -> int:
    """The robots start one by one over a chunk's duration, and tick out of phase."""
    steps = round((_WARM_UP_S + seconds) * _FLEET_RATE)
    with fleet as robots:
        fresh = np.zeros((steps, len(robots)), bool)
        started_at = time.monotonic()
        for turn, (step, number) in enumerate(np.ndindex(fresh.shape)):
            due_at = started_at + turn / (len(robots) * _FLEET_RATE)
            time.sleep(max(0, due_at - time.monotonic()))
            if step >= number * _HORIZON / len(robots):
                fresh[step, number] = robots[number]()
    return int((fresh[round(_WARM_UP_S * _FLEET_RATE) :].mean(axis=0) >= _ON_TIME_SHARE).sum())


def _best_of_baseline(passes: int, count: int, seconds: float) -> int:
    """Asking early rides out a queue, and asking late makes fewer calls, so it may do either."""
    best = 0
    for prefetch in (_HORIZON // 2, _HORIZON // 4):
        if best < count:
            best = max(best, count_on_time(_baseline_robots(passes, count, prefetch), seconds))
    return best


def compare_fleets(seconds: float) -> dict[str, Any]:
    """An overloaded REP server fails everyone, so also find the largest fleet that it can serve."""
    passes = 1000
    for _ in range(2):  # the first guess comes from calls too short to time well
        passes = round(passes * _LONE_CALL_S / Denoiser(passes).call_s(1))
    policy = Denoiser(passes)
    call_ms = {str(size): round(1000 * policy.call_s(size), 1) for size in (1, _ROBOTS)}
    ours = count_on_time(_tempoact_robots(passes, _ROBOTS), seconds)
    by_size: dict[int, int] = {}
    fits, too_many, size = 0, _ROBOTS + 1, _ROBOTS
    while size > fits:
        by_size[size] = _best_of_baseline(passes, size, seconds)
        fits, too_many = (size, too_many) if by_size[size] == size else (fits, size)
        size = (fits + too_many) // 2
    return {
        "robots": _ROBOTS,
        "call_ms_by_batch_size": call_ms,
        "tempoact_on_time": ours,
        "rep_on_time": by_size[_ROBOTS],
        "rep_on_time_at_best": max(by_size.values()),
        "rep_on_time_by_fleet_size": {str(size): by_size[size] for size in sorted(by_size)},
    }


def measure(seconds: float) -> dict[str, Any]:
    ticks = [time_ticks(*case, seconds) for case in _TICK_CASES]
    fleet = compare_fleets(seconds)
    isolated = [row for row in ticks if row["isolation"] == "process"]
    quick = all(row["p99_us"] <= TICK_TARGET_US and not row["waits"] for row in isolated)
    needed = FLEET_TARGET_RATIO * max(1, fleet["rep_on_time"])
    met = {"tick": quick, "fleet": fleet["tempoact_on_time"] >= needed}
    return {"ticks": ticks, "fleet": fleet, "targets_met": met}


def describe(report: dict[str, Any]) -> str:
    fleet = report["fleet"]
    verdicts = {key: "met" if met else "MISSED" for key, met in report["targets_met"].items()}
    return "\n".join(
        [
            f"With processes, p99 within {TICK_TARGET_US} us and no waits: {verdicts['tick']}",
            "",
            f"The policy's call in ms, by batch size: {fleet['call_ms_by_batch_size']}",
            f"Robots on time, of {fleet['robots']}: tempoact {fleet['tempoact_on_time']}, "
            f"REP {fleet['rep_on_time']} ({fleet['rep_on_time_at_best']} at its best fleet size)",
            f"At least {FLEET_TARGET_RATIO} times as many: {verdicts['fleet']}",
        ]
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = make_parser(__doc__, "out")
    parser.add_argument("--seconds", type=float, default=3, help="the length of each case")
    args = parser.parse_args(argv)
    if not args.seconds >= 0.1:
        parser.error("--seconds must be at least 0.1")
    args.out.mkdir(parents=True, exist_ok=True)
    report = measure(args.seconds)
    write_json(args.out / "control.json", report)
    print_table(report["ticks"])
    print(describe(report))


if __name__ == "__main__":
    main()
