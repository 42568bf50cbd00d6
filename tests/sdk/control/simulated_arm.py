"""A robot with the SDK's own control loop, on a slow uplink under the virtual clock."""

from dataclasses import replace
from functools import partial

import numpy as np

import tempoact
from tempoact.actors.messages import client
from tempoact.config import BUILTIN_FOLDER, Config
from tempoact.kernels.profile import read_profile
from tempoact.sdk.actor import ClientActor
from tempoact.sdk.control.controller import open_controller
from tempoact.sdk.control.observations import freeze
from tempoact.sdk.control.options import ControlOptions, control_spec
from tempoact.sim.cluster import Cluster, invoke
from tempoact.sim.world import World

RATE, HORIZON, CALL_S = 30, 50, 0.1
CAMERAS = {name: np.zeros((480, 640, 3), np.uint8) for name in ("front", "wrist")}
PROFILE = replace(
    read_profile(BUILTIN_FOLDER / "h100-published.json"),
    rate=RATE,
    chunk_items=HORIZON,
    batch_s=[CALL_S],
    open_s=0.0,
    handoff_s=0.01,
    state_bytes=1,
)


class Policy(tempoact.Model):
    """An action is [its episode, its step, the time of its observation]."""

    chunk_items = HORIZON
    recovery = "reopen"

    def __init__(self, spend, calls, name="first", rate=RATE, width=3, call_s=CALL_S):
        self.rate = rate
        self._spend, self._calls, self._name = spend, calls, name
        self._width, self._call_s = width, call_s

    def fingerprint(self):
        return self._name

    def state_bytes(self):
        return 1

    def open(self, init, seed):
        return {}

    def step(self, states, inputs):
        self._spend(max(each.get("call_s", self._call_s) for each in inputs))
        self._calls += inputs
        return [({}, {"actions": self._plan(each)}) for each in inputs]

    def _plan(self, seen):
        actions = np.zeros((HORIZON, self._width))
        actions[:, 0], actions[:, 2] = seen["control"]["episode"], np.max(seen["at"])
        actions[:, 1] = seen["control"]["step"] + np.arange(HORIZON)
        return actions


class SlowWorld(World):
    """A client's packets queue behind each other, as in a radio's buffer."""

    def __init__(self, seed, mbit):
        super().__init__(seed)
        self.mbit = mbit
        self.free_at = 0.0
        self.uploads = []  # of observations: when each was sent, began to travel, and had left

    def transmit(self, source, route, packet):
        if not source.name.startswith(b"client"):
            return super().transmit(source, route, packet)
        is_observation = isinstance(packet.message, client.Input) and packet.message.observed
        nbytes, starts_at = 0, max(self.now, self.free_at)
        if is_observation:
            nbytes = packet.message.value.nbytes
        self.free_at = starts_at + 8 * nbytes / (self.mbit * 1e6)
        if is_observation:
            self.uploads.append((self.now, starts_at, self.free_at))
        return self.at(self.free_at, partial(super().transmit, source, route, packet))


class Arm:
    def __init__(self, seed=0, mbit=1000, sensors=None, policy=None, workers=1, **options):
        self.world = SlowWorld(seed, mbit)
        self.calls, self.policy = [], policy or {}
        config = Config(model="", max_batch=1, workers=workers)
        self.cluster = Cluster(self.world, config, PROFILE, self.make_policy)
        if not workers:
            self.cluster.start_worker("joined")
        self.actor = ClientActor()
        self.process = self.cluster.add_client(self.actor)
        self.sensors = sensors or {}
        self.world.run(1)
        chosen, node = ControlOptions(**options), self.process.node
        spec = control_spec(None, chosen)
        opening = open_controller(self.actor, spec, chosen, lambda: node.silent_s, self)
        self.loop = self._finish(opening)

    def wait(self, send, is_answered, until):
        self.invoke(send)
        while self.world.now < until and not is_answered():
            self.world.run(min(until, self.world.now + 0.002))
        return self.world.now

    def ring(self):
        pass

    def make_policy(self, spend, **changes):
        return Policy(spend, self.calls, **self.policy | changes)

    def invoke(self, action):
        invoke(self.process, action)
        self.world.run(self.world.now)

    def tick(self):
        world = self.world
        tick = self.loop.tick({"at": world.now, **self.sensors}, world.now)
        world.run(world.now + self.loop.cadence.tick_s)
        return tick

    def prime(self):
        self._finish(self.loop.prime(freeze({"at": self.world.now, **self.sensors})))

    def run(self, duration_s):
        return [self.tick() for _ in range(round(duration_s * self.loop.cadence.tick_rate))]

    def run_until_fed(self):
        """Return the seconds until a tick has an action."""
        started_at = self.world.now
        while self.tick().starved:
            assert self.world.now < started_at + 60, "it never came back"
        return self.world.now - started_at

    def _finish(self, operation):
        results = []

        def advance():
            try:
                next(operation)
            except StopIteration as stop:
                results.append(stop.value)

        assert self.world.run_until(lambda: results or self.invoke(advance), within_s=5)
        return results[0]
