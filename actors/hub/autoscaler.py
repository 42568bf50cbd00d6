"""How many workers a pool needs, and whether the hub should start or stop one of its own."""

import math

from tempoact.actors.hub.admission import Admission
from tempoact.actors.hub.loads import Loads
from tempoact.actors.hub.registry import Registry

# The gap between these two is the hysteresis.
_GROW_ABOVE = 0.85
_SHRINK_BELOW = 0.5
_STILL_WAITING_S = 5.0  # a client that finds no worker asks again well within this


class Autoscaler:
    def __init__(self, registry: Registry, loads: Loads, admission: Admission) -> None:
        self._hub = registry
        self._settings = registry.settings
        self._loads = loads
        self._admission = admission
        self._trend = 0
        self._trend_since = 0.0
        self._turned_away_at = -math.inf

    def note_turned_away(self) -> None:
        self._turned_away_at = self._hub.out.now

    def demand_workers(self) -> float:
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

    def change_due(self) -> int:
        """+1 or -1 once that change has been wanted for long enough, and otherwise 0."""
        settings, now = self._settings, self._hub.out.now
        if settings.max_workers is None and settings.min_workers is None:
            return 0
        if (trend := self._wanted_change()) != self._trend:
            self._trend, self._trend_since = trend, now
        wait_s = settings.scale_up_after_s if trend > 0 else settings.scale_down_after_s
        if now - self._trend_since < wait_s:
            return 0
        self._trend_since = now  # in case a retiring worker's sessions cannot be moved
        return trend

    def _wanted_change(self) -> int:
        settings, admission = self._settings, self._admission
        own = [worker for worker in self._hub.workers.values() if worker.incarnation]
        if not self._hub.versions or any(worker.retiring or not worker.ready for worker in own):
            return 0  # wait for the last change to take effect
        version = self._hub.current
        if any(worker.version is not version for worker in own):
            return 0  # the hub can start only the version that has been replaced
        loads = self._loads.in_service(version)
        nbytes = max(map(self._loads.mean_bytes, self._hub.workers.values()), default=0)
        free_slots = self._loads.all_free_slots(version, nbytes)
        demand = sum(load.demand for load in loads)
        capacity = sum(load.capacity for load in loads)
        crowded = free_slots <= 0 or admission.has_waiters
        if demand > _GROW_ABOVE * capacity or (
            crowded and (admission.unplaced(version) or not admission.is_full)
        ):
            return len(own) < (settings.max_workers or settings.workers)
        serving = [worker for worker in own if worker.in_service]
        if crowded or len(serving) <= (settings.min_workers or settings.workers):
            return 0
        fewer_capacity = capacity - max(load.capacity for load in loads)
        # A slot must stay free, or the worker would be wanted back at once.
        fewer_slots = free_slots - max(self._loads.slots(worker) for worker in serving)
        return -(demand <= _SHRINK_BELOW * fewer_capacity and fewer_slots > 0)
