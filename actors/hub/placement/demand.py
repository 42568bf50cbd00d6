"""How many workers a pool needs, for whoever starts and stops them."""

import math

from tempoact.actors.hub.core.loads import Loads
from tempoact.actors.hub.core.registry import Registry
from tempoact.actors.hub.placement.admission import Admission

# The gap between these two is the hysteresis.
_GROW_ABOVE = 0.85
_SHRINK_BELOW = 0.5
_STILL_WAITING_S = 5.0  # a client that finds no worker asks again well within this


class Demand:
    def __init__(self, registry: Registry, loads: Loads, admission: Admission) -> None:
        self._hub = registry
        self._loads = loads
        self._admission = admission
        self._turned_away_at = -math.inf

    def note_turned_away(self) -> None:
        self._turned_away_at = self._hub.out.now

    def workers(self) -> float:
        """How many of its average workers the pool's sessions would fill, in compute or slots."""
        hub, loads, admission = self._hub, self._loads, self._admission
        waiting = sum(map(admission.unplaced, hub.versions))
        waiting += 0 if admission.is_full else admission.queued
        if not (ready := [worker for worker in hub.workers.values() if worker.ready]):
            return float(waiting > 0 or hub.out.now < self._turned_away_at + _STILL_WAITING_S)
        demand = waiting + sum(loads.of(worker).demand for worker in ready)
        states = waiting + sum(map(loads.used_slots, ready))
        compute_share = demand / (sum(worker.capacity for worker in ready) or 1)
        return len(ready) * max(compute_share, states / sum(map(loads.slots, ready)))

    def trend(self) -> int:
        """1 if it needs another worker, -1 if it could spare one, and otherwise 0."""
        hub, admission = self._hub, self._admission
        if not hub.versions or not (hub.settings.max_workers or hub.settings.min_workers):
            return 0
        version = hub.current
        loads = self._loads.in_service(version)
        nbytes = max(map(self._loads.mean_bytes, hub.workers.values()), default=0)
        free_slots = self._loads.all_free_slots(version, nbytes)
        demand = sum(load.demand for load in loads)
        capacity = sum(load.capacity for load in loads)
        crowded = free_slots <= 0 or admission.has_waiters
        if demand > _GROW_ABOVE * capacity or (
            crowded and (admission.unplaced(version) or not admission.is_full)
        ):
            return 1
        if crowded:
            return 0
        fewer_capacity = capacity - max(load.capacity for load in loads)
        # A slot must stay free, or the worker would be wanted back at once.
        fewer_slots = free_slots - max(map(self._loads.slots, hub.in_service(version)))
        return -(demand <= _SHRINK_BELOW * fewer_capacity and fewer_slots > 0)
