"""A robot with two cameras on a slow link, through a drop-out and a server's restart.

The robot and the server are network namespaces, joined by a switch that `tc` slows down. This
takes Linux, root and iproute2.
"""

import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np

from tempoact.bench.namespaces import network
from tempoact.bench.scripting import (
    at_least,
    command_process,
    make_parser,
    print_table,
    print_targets,
    read_line,
    write_json,
)
from tempoact.bench.speed.video_speed import pan
from tempoact.errors import Error
from tempoact.kernels.model import Model
from tempoact.kernels.wrap import wrap
from tempoact.sdk.blocking import connect
from tempoact.sdk.control.controller import Tick
from tempoact.sdk.control.loop import ControlLoop

MOST_RAW_STARVED, TICK_TARGET_US = 0.02, 100

_RATE, _HORIZON, _JOINTS, _CALL_S = 30, 50, 14, 0.1
_PATIENCE_S = 60
_Observation = dict[str, np.ndarray]


def make_model() -> Model:
    def policy(batch: _Observation) -> np.ndarray:
        time.sleep(_CALL_S)
        return np.repeat(batch["joints"][:, None], _HORIZON, axis=1)

    image = np.zeros((480, 640, 3), np.uint8)
    return wrap(policy, _observation(image, image), rate=_RATE)


def _observation(front: np.ndarray, wrist: np.ndarray) -> _Observation:
    return {"front": front, "wrist": wrist, "joints": np.zeros(_JOINTS, "f4")}


class Timed(NamedTuple):
    tick: Tick
    at: float
    cost_s: float


class Site:
    """A server and a robot, with nothing between them but the link."""

    def __init__(self, stack: ExitStack, picture: str | None, lease_s: float) -> None:
        frames = next(pan(picture, 1))
        self.views = [_observation(x[:, :640].copy(), x[::-1, -640:].copy()) for x in frames]
        self._stack, self._lease_s = stack, lease_s
        self._host, robot = stack.enter_context(network(2))
        assert self._host.port and robot.port
        self._ports = (self._host.port, robot.port)
        self.cable = robot.port
        self._address = f"tcp://{self._host.ip}:5870"
        self.start_server()
        with robot:
            self.client = stack.enter_context(connect(self._address, insecure=True))

    def start_server(self) -> None:
        command = f"serve --model {__spec__.name}:make_model --bind {self._address} --insecure"
        command += f" --set isolation=thread --set max_batch=1 --set lease_s={self._lease_s}"
        with self._host:
            self.server = self._stack.enter_context(command_process(*command.split()))
        while not (line := read_line(self.server)).startswith("ready"):
            if not line:
                raise Error("start_failed", "the server did not start")

    def shape(self, mbit: float) -> None:
        for port in self._ports:
            port.shape(mbit)

    def observations(self, seconds: float) -> Iterator[_Observation]:
        """Each comes when its tick is due."""
        started_at = time.monotonic()
        for step in range(round(seconds * _RATE)):
            time.sleep(max(0, started_at + step / _RATE - time.monotonic()))
            yield self.views[step % len(self.views)]

    def ticks(self, loop: ControlLoop, seconds: float) -> Iterator[Timed]:
        for observation in self.observations(seconds):
            at = time.monotonic()
            yield Timed(loop.tick(observation), at, time.monotonic() - at)


@contextmanager
def open_site(picture: str | None = None, lease_s: float = 10.0) -> Iterator[Site]:
    with ExitStack() as stack:
        yield Site(stack, picture, lease_s)


def run_loop(site: Site, mbit: float, encoding: str, seconds: float) -> dict[str, Any]:
    site.shape(mbit)
    with site.client.control(encoding=encoding) as loop:
        loop.prime(site.views[0])
        timed = list(site.ticks(loop, seconds))
    chunks = {each.tick.chunk for each in timed if each.tick.chunk}
    p50_us, p99_us = np.percentile([each.cost_s * 1e6 for each in timed], (50, 99)).tolist()
    return _row("loop", mbit, encoding, [each.tick.age_s for each in timed]) | {
        "upload_ms": round(1000 * float(np.median([each.timing.upload_s for each in chunks]))),
        "tick_p50_us": round(p50_us),
        "tick_p99_us": round(p99_us),
    }


def run_thread(site: Site, mbit: float, seconds: float) -> dict[str, Any]:
    """The baseline: a thread that always has one request in flight."""
    newest, planned = (0, time.monotonic(), site.views[0]), (0, 0.0)

    def ask() -> None:
        nonlocal planned
        step, at, observation = newest
        session.step(observation)
        planned = (step, at)

    def keep_asking() -> None:
        while not done.is_set():
            ask()

    site.shape(mbit)
    done, ages_s = threading.Event(), []
    with site.client.open(priority="high") as session:
        ask()
        (thread := threading.Thread(target=keep_asking)).start()
        for step, observation in enumerate(site.observations(seconds)):
            newest = (step, now := time.monotonic(), observation)
            first_step, observed_at = planned
            ages_s.append(now - observed_at if step < first_step + _HORIZON else math.inf)
        done.set()
        thread.join()
    return _row("thread", mbit, "raw", ages_s)


def _row(client: str, mbit: float, encoding: str, ages_s: list[float]) -> dict[str, Any]:
    fresh_s = list(filter(math.isfinite, ages_s))
    return {
        "client": client,
        "mbit": mbit,
        "encoding": encoding,
        "ticks": len(ages_s),
        "starved": len(ages_s) - len(fresh_s),
        "age_ms": round(1000 * float(np.median(fresh_s))) if fresh_s else None,
    } | dict.fromkeys(("upload_ms", "tick_p50_us", "tick_p99_us"))


def ride_out(site: Site, fault: str, down_s: float) -> dict[str, Any]:
    """The robot only ticks. A restarted server counts as back once it is ready."""
    cut, mend = {
        "drop-out": (site.cable.unplug, site.cable.plug),
        "restart": (site.server.kill, site.start_server),
    }[fault]
    times: list[float] = []

    def disturb() -> None:
        for action, wait_s in ((cut, 1.0), (mend, down_s)):
            time.sleep(wait_s)
            action()
            times.append(time.monotonic())

    site.shape(10)
    timed: list[Timed] = []
    with site.client.control(encoding="jpeg", reopen=True) as loop:
        loop.prime(site.views[0])
        (thread := threading.Thread(target=disturb)).start()
        for each in site.ticks(loop, down_s + _PATIENCE_S):
            timed.append(each)
            if len(times) == 2 and each.at - each.tick.age_s > times[0] + down_s:
                break
        thread.join()
    cut_at, mended_at = times

    def first_s(since: float, condition: Callable[[Tick], bool]) -> float | None:
        return next((x.at - since for x in timed if x.at > since and condition(x.tick)), None)

    return {
        "fault": fault,
        "down_s": mended_at - cut_at,
        "shown_after_s": first_s(cut_at, lambda tick: not tick.connected),
        "back_after_s": None if timed[-1].tick.starved else timed[-1].at - mended_at,
        "reopened": loop.counters.state_losses,
        "tick_max_us": round(1e6 * max(each.cost_s for each in timed)),
    }


def measure(picture: str | None, seconds: float, down_s: float) -> dict[str, Any]:
    with open_site(picture) as site:
        raw, jpeg = run_loop(site, 40, "raw", seconds), run_loop(site, 10, "jpeg", seconds)
        links = [raw, run_thread(site, 40, seconds), jpeg]
        faults = [ride_out(site, "drop-out", down_s), ride_out(site, "restart", 2)]
    met = {
        "raw": raw["starved"] <= MOST_RAW_STARVED * raw["ticks"],
        "jpeg": not jpeg["starved"] and jpeg["tick_p50_us"] < TICK_TARGET_US,
        "shown": all((each["shown_after_s"] or math.inf) <= 1 for each in faults),
        "back": all(each["back_after_s"] is not None for each in faults),
    }
    return {"links": links, "faults": faults, "targets_met": met}


def main(argv: Sequence[str] | None = None) -> None:
    parser = make_parser(__doc__, "out")
    parser.add_argument("--picture", help="a photograph for the cameras to pan over")
    parser.add_argument("--seconds", type=at_least(1.0), default=30, help="the length of each case")
    parser.add_argument("--down", type=at_least(1.0), default=30, help="the drop-out's seconds")
    args = parser.parse_args(argv)
    try:
        report = measure(args.picture, args.seconds, args.down)
    except Error as error:
        parser.exit(1, f"{error}\n")
    write_json(args.out / "link.json", report)
    print_table(report["links"])
    print_table(report["faults"])
    print_targets(report["targets_met"])


if __name__ == "__main__":
    main()
