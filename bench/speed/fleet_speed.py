"""How well one device feeds a fleet of robots, on the real clock and beside a REP server."""

import time
import timeit
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pkgutil import resolve_name
from typing import Any, NamedTuple

import numpy as np

from tempoact.bench.planning import least
from tempoact.bench.scripting import at_least, make_parser, print_table, write_json
from tempoact.bench.speed.rep_server import requesting_robots
from tempoact.config import BUILTIN_FOLDER
from tempoact.kernels.model import Model
from tempoact.kernels.profile import read_profile
from tempoact.kernels.wrap import wrap
from tempoact.runtime.serving import serve
from tempoact.sdk.blocking import connect

_HERE = "tempoact.bench.speed.fleet_speed"
_JOINTS = 14
_OBSERVATION = {"positions": np.zeros(_JOINTS, "f4"), "speeds": np.zeros(_JOINTS, "f4")}
_WARM_UP_CHUNKS = 3

Batch = dict[str, np.ndarray]
Robot = Callable[[Batch], bool]  # ticks once, and says whether it starved


class Setting(NamedTuple):
    """A policy, and how its robots behave."""

    factory: str
    options: dict[str, Any]
    rate: float
    chunk_items: int
    max_batch: int
    waits: bool


def make_model(factory: str, options: dict[str, Any], rate: float) -> Model:
    return wrap(resolve_name(factory)(**options), _OBSERVATION, rate=rate)


@contextmanager
def _tempoact_robots(setting: Setting, arms: Sequence[tuple[int, float]]) -> Iterator[list[Robot]]:
    """Each arm is a horizon and a weight, and has a connection of its own."""

    def robot(horizon: int, weight: float) -> Robot:
        client = stack.enter_context(connect(runtime.address))
        when_starved = "wait" if setting.waits else "advance"
        loop = client.control(horizon=horizon, weight=weight, when_starved=when_starved)
        return lambda observation: loop.tick(observation).starved

    with (
        serve(
            model=f"{_HERE}:make_model",
            model_options={key: getattr(setting, key) for key in ("factory", "options", "rate")},
            isolation="process",
            max_batch=setting.max_batch,
            max_sessions=len(arms),
        ) as runtime,
        ExitStack() as stack,
    ):
        yield [robot(*arm) for arm in arms]


@contextmanager
def _rep_robots(setting: Setting, horizons: Sequence[int], early: float) -> Iterator[list[Robot]]:
    factory, options = setting.factory, setting.options
    with requesting_robots(factory, options, horizons, early, waits=setting.waits) as robots:
        yield [robot.starves for robot in robots]


def starved_shares(robots: Sequence[Robot], setting: Setting, seconds: float) -> np.ndarray:
    """The robots start one by one over a chunk's duration, and tick out of phase."""
    warm_up = _WARM_UP_CHUNKS * setting.chunk_items
    starved = np.ones((warm_up + round(seconds * setting.rate), len(robots)), bool)
    started_at = time.monotonic()
    for turn, (tick, number) in enumerate(np.ndindex(starved.shape)):
        due_at = started_at + turn / (len(robots) * setting.rate)
        time.sleep(max(0, due_at - time.monotonic()))
        if tick >= number * setting.chunk_items / len(robots):
            starved[tick, number] = robots[number](_OBSERVATION)
    shares: np.ndarray = starved[warm_up:].mean(axis=0)
    return shares


# Armory's ten arms, which wait while they starve.

_L40S = read_profile(BUILTIN_FOLDER / "l40s-published.json")
_ARMORY = Setting(
    f"{_HERE}:sleeping_policy", {}, _L40S.rate, _L40S.chunk_items, len(_L40S.batch_s), waits=True
)
_FAST, _SLOW = 10, 20  # horizons
_ARMORY_FLEETS = {
    "ten fast": [(_FAST, 1.0)] * 10,
    "one fast": [(_FAST, 1.0)] + [(_SLOW, 1.0)] * 9,
    "one fast of weight 5": [(_FAST, 5.0)] + [(_SLOW, 1.0)] * 9,
}
# The most ticks that the fast arms, and all arms, may starve on.
TARGETS = {"ten fast": (0.36, 0.36), "one fast of weight 5": (0.13, 0.12)}
# A waiting arm that asks late wastes no actions, and one that asks early hides the call.
_REP_EARLY_SHARES = (0.0, 0.1, 0.25, 0.5)


def sleeping_policy() -> Callable[[Batch], np.ndarray]:
    def policy(batch: Batch) -> np.ndarray:
        size = len(batch["positions"])
        time.sleep(_L40S.batch_s[size - 1])
        return np.zeros((size, _L40S.chunk_items, _JOINTS), "f4")

    return policy


def run_armory_fleet(name: str, seconds: float) -> dict[str, Any]:
    """The REP servers only sleep, so they run at the same time, and the best of them counts."""
    arms = _ARMORY_FLEETS[name]
    horizons = [horizon for horizon, _ in arms]
    with _tempoact_robots(_ARMORY, arms) as robots:
        ours = starved_shares(robots, _ARMORY, seconds)
    with ExitStack() as stack:
        fleets = [stack.enter_context(_rep_robots(_ARMORY, horizons, x)) for x in _REP_EARLY_SHARES]
        robots = [robot for same_arm in zip(*fleets, strict=True) for robot in same_arm]
        others = starved_shares(robots, _ARMORY, seconds).reshape(len(arms), -1).T
    rep, is_fast = min(others, key=np.mean), np.equal(horizons, _FAST)
    fast, whole = float(ours[is_fast].mean()), float(ours.mean())
    target = TARGETS.get(name)
    return {
        "fleet": name,
        "fast_starved": fast,
        "all_starved": whole,
        "rep_fast_starved": float(rep[is_fast].mean()),
        "rep_all_starved": float(rep.mean()),
        "target_met": target and fast <= target[0] and whole <= target[1],
    }


# The largest fleet that is on time, with a policy that batches well.

_MOST_ROBOTS = 64
_HORIZON = 32
_LONE_CALL_S = 0.04
_LATE_SHARE = 0.01  # of a robot's ticks, that may starve


class Denoiser:
    """A small network, run many times over as in a diffusion policy.

    As on a GPU, launching its operations costs more than a row of the batch does.
    """

    def __init__(self, passes: int) -> None:
        random = np.random.default_rng(0)
        shapes = (2 * _JOINTS, 32), (32, 32), (32, _HORIZON * _JOINTS)
        self._weights = [random.normal(0, 0.1, shape).astype("f4") for shape in shapes]
        self._passes = passes

    def __call__(self, batch: Batch) -> np.ndarray:
        encoder, layer, decoder = self._weights
        hidden = context = np.hstack([batch["positions"], batch["speeds"]]) @ encoder + 1
        for _ in range(self._passes):
            hidden = np.maximum(hidden @ layer + context, 0)
        actions: np.ndarray = hidden @ decoder
        return actions.reshape(-1, _HORIZON, _JOINTS)

    def call_s(self, batch_size: int) -> float:
        batch = {key: np.stack([each] * batch_size) for key, each in _OBSERVATION.items()}
        return min(timeit.repeat(lambda: self(batch), number=1, repeat=5))


def find_largest_fleets(seconds: float) -> dict[str, Any]:
    """An overloaded REP server fails everyone, so each server is judged by its own best fleet."""
    passes = 1000
    for _ in range(2):  # the first guess comes from calls too short to time well
        passes = round(passes * _LONE_CALL_S / Denoiser(passes).call_s(1))
    setting = Setting(f"{_HERE}:Denoiser", {"passes": passes}, 50, _HORIZON, 16, waits=False)

    def is_late(fleet: Any) -> bool:
        with fleet as robots:
            return bool(starved_shares(robots, setting, seconds).max() > _LATE_SHARE)

    def overloads_ours(count: int) -> bool:
        return is_late(_tempoact_robots(setting, [(_HORIZON, 1.0)] * count))

    def overloads_rep(count: int) -> bool:
        return all(is_late(_rep_robots(setting, [_HORIZON] * count, x)) for x in (0.25, 0.5))

    row: dict[str, Any] = {
        f"call_{size}_ms": 1000 * Denoiser(passes).call_s(size) for size in (1, setting.max_batch)
    }
    return row | {"robots": _largest(overloads_ours, 8), "rep_robots": _largest(overloads_rep, 1)}


def _largest(overloads: Callable[[int], bool], stride: int) -> int:
    """Rounded down to a multiple of `stride`, which shortens the search."""
    too_many = least(lambda strides: overloads(strides * stride), _MOST_ROBOTS // stride)
    return (too_many - 1) * stride if too_many else _MOST_ROBOTS


def main(argv: Sequence[str] | None = None) -> None:
    parser = make_parser(__doc__, "out")
    parser.add_argument("--seconds", type=at_least(1.0), default=20, help="for each Armory fleet")
    parser.add_argument("--only", choices=("armory", "largest"))
    args = parser.parse_args(argv)
    report = {}
    if args.only != "largest":
        report["armory"] = [run_armory_fleet(name, args.seconds) for name in _ARMORY_FLEETS]
    if args.only != "armory":
        report["largest"] = [find_largest_fleets(args.seconds / 8)]
    write_json(args.out / "fleet.json", report)
    for rows in report.values():
        print_table(rows)


if __name__ == "__main__":
    main()
