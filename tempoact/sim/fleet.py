"""A fleet of robots under the virtual clock. Each runs the SDK's own control loop."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta

from tempoact.config import Config
from tempoact.errors import Error
from tempoact.kernels.collector import without_collector
from tempoact.kernels.model import Form, Tree
from tempoact.kernels.profile import Profile
from tempoact.sdk.actor import ClientActor
from tempoact.sdk.control.controller import Controller, open_controller
from tempoact.sdk.control.options import ControlOptions, control_spec, parse_options
from tempoact.sim.cluster import Cluster, invoke
from tempoact.sim.stand_in import StandIn
from tempoact.sim.world import World
from tempoact.validation import NonNegativeInt, PositiveFloat, PositiveInt

_WARM_UP_CHUNKS = 4
_WARM_UP_TICKS = 4  # a robot opens its session, and asks for its first chunk, tick by tick
_MEASURED_CHUNKS = 40


@dataclass(frozen=True, kw_only=True)
class Robots:
    """Some robots that are alike. All fields but the first are options of `client.control`."""

    count: PositiveInt | None = None
    horizon: PositiveInt | None = None
    weight: PositiveFloat = 1.0
    when_starved: Literal["advance", "wait"] = "advance"
    prefetch: NonNegativeInt | None = None
    rate: Annotated[float, Meta(ge=0.001)] | None = None  # the warm-up lasts for some ticks

    @property
    def options(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if key != "count"}


class PolicyStandIn(StandIn):
    recovery = "reopen"

    def step(
        self, states: list[Tree], inputs: list[Tree], form: Form | None = None
    ) -> Sequence[tuple[Tree, dict[str, Any]]]:
        actions = np.zeros((form.items if form else self.chunk_items, 1), np.float32)
        return [(state, {"actions": actions}) for state, _ in super().step(states, inputs, form)]


class Robot:
    """It has a connection of its own, and counts as starved for as long as it has no session."""

    def __init__(self, cluster: Cluster, options: ControlOptions, start_at: float) -> None:
        self.ticks = self.starved = 0
        self._actor = ClientActor()
        self._process = cluster.add_client(self._actor)
        self._world = cluster.world
        self._period_s = 1 / (options.speed * cluster.profile.rate)
        self._opening = open_controller(self._actor, control_spec(None, options), options)
        self._controller: Controller | None = None
        self._world.at(start_at, self._tick)

    def _tick(self) -> None:
        now = self._world.now
        self._world.at(now + self._period_s, self._tick)
        self.ticks += 1
        self.starved += not self._controller or self._controller.tick({}, now).starved
        if not self._controller and self._actor.limits:
            invoke(self._process, self._open)

    def _open(self) -> None:
        try:
            next(self._opening)
        except StopIteration as opened:
            self._controller = opened.value
        except Error as error:
            if error.code != "at_capacity":
                raise


def simulate_fleet(
    config: Config,
    profile: Profile,
    fleet: Sequence[Robots],
    duration_s: float | None = None,
    seed: int = 0,
) -> list[list[float]]:
    """Return the share of ticks on which each robot of each group starved, after a warm-up."""
    world, chunk_s = World(seed), profile.chunk_items / profile.rate
    cluster = Cluster(world, config, profile, partial(PolicyStandIn, profile, world.random))
    world.run_until(cluster.is_ready, within_s=10)

    def start(group: Robots) -> Robot:
        start_at = world.now + world.random.uniform(0, chunk_s)
        speed = (group.rate or profile.rate) / profile.rate
        options = parse_options(group.options | {"rate": None, "speed": speed})
        return Robot(cluster, options, start_at)

    groups = [[start(group) for _ in range(group.count or 0)] for group in fleet]
    robots = [robot for group in groups for robot in group]
    slowest_tick_s = max(1 / (group.rate or profile.rate) for group in fleet)
    warm_up_s = max(_WARM_UP_CHUNKS * chunk_s, chunk_s + _WARM_UP_TICKS * slowest_tick_s)
    with without_collector():
        world.run(world.now + warm_up_s + len(robots) * profile.open_s)
        for robot in robots:
            robot.ticks = robot.starved = 0
        world.run(world.now + (duration_s or _MEASURED_CHUNKS * chunk_s))
    if not all(robot.ticks for robot in robots):
        raise Error("bad_config", "the run is too short for every robot to tick")
    return [[robot.starved / robot.ticks for robot in group] for group in groups]
