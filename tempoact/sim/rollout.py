"""For chaos runs: what a cluster manager does to workers that are started separately."""

import random
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tempoact.kernels.model import Model
from tempoact.sim.cluster import Cluster
from tempoact.sim.hash_chain import weights_of
from tempoact.sim.worker import Spend

_VERSIONS = 3  # so few that an upgrade often goes back
_GRACES_S = (0.1, 2.0, 5.0)
EXTRA_WORKERS = ("u0", "u1")  # that upgrades start


class _Launch(NamedTuple):
    pool: str
    version: int = 0
    upgrade: bool = False


class Rollout:
    def __init__(
        self, chance: random.Random, cluster: Cluster, make_model: Callable[[str, Spend], Model]
    ) -> None:
        self._chance = chance
        self._cluster = cluster
        self._make_model = make_model
        self._launches: dict[str, _Launch] = {}

    def add(self, worker_id: str, pool: str) -> None:
        self._launches[worker_id] = _Launch(pool)

    def restart_dead(self) -> None:
        cluster = self._cluster
        for name, (pool, version, upgrade) in self._launches.items():
            if name not in cluster.workers or not cluster.workers[name].process.alive:
                make_model = partial(self._make_model, weights_of(pool, version))
                cluster.start_worker(name, 0, pool, make_model, upgrade=upgrade)

    def upgrade(self) -> None:
        """Start a worker of some version. Others of its pool may then leave, and return as that."""
        chance, world = self._chance, self._cluster.world
        extra = chance.choice(EXTRA_WORKERS)
        known = self._launches.get(extra)
        pool = known.pool if known else chance.choice(list(self._cluster.config.pools()))
        launch = _Launch(pool, chance.randrange(_VERSIONS), upgrade=True)
        self._replace(extra, launch)
        for name, each in self._launches.items():
            if name != extra and each.pool == pool and chance.random() < 0.7:
                world.at(world.now + chance.uniform(0.1, 2), partial(self._replace, name, launch))
        self.restart_dead()

    def terminate(self, worker_id: str) -> None:
        if worker_id in self._launches and (worker := self._cluster.workers.get(worker_id)):
            worker.terminate(self._chance.choice(_GRACES_S))

    def _replace(self, worker_id: str, launch: _Launch) -> None:
        self.terminate(worker_id)
        self._launches[worker_id] = launch
