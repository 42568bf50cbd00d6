"""The two policies: `latency` spreads active sessions, and `throughput` packs them."""

import math
from collections.abc import Callable, Sequence

from tempoact.actors.messages.local import Offer
from tempoact.actors.policies.costs import Costs
from tempoact.actors.policies.planner import plan
from tempoact.actors.policies.policy import Handoff, Load, Migration, Plan, Policy

# A neighbour that takes less of a chunk's duration than this is not worth a handoff.
_NOTICEABLE_SHARE = 0.1

# Nothing tells whether an idle session will be active some seconds from now, so it counts half.
_RESUMING_SHARE = 0.5

# How bad a place a worker is for one more session, beside this much other demand.
Score = Callable[[Load, float], float]


class Latency(Policy):
    _FULL_BATCHES = False

    def plan(
        self, now: float, queue: Sequence[Offer], others: Sequence[Offer], costs: Costs
    ) -> Plan:
        return plan(now, queue, others, costs, full_batches=self._FULL_BATCHES)

    def place(self, loads: Sequence[Load]) -> Load | None:
        return min((load for load in loads if load.has_room), key=_outlook, default=None)

    def place_on_resume(self, source: Load, others: Sequence[Load]) -> Load | None:
        return _better(source, source.demand, others, _utilisation)

    def rebalance(self, loads: Sequence[Load]) -> list[Migration]:
        return _move_active(loads, _utilisation)

    def pays(self, handoff: Handoff) -> bool:
        source, target, activity, hold_s, chunk_s, lost_s = handoff
        makes_room = _is_full(source, source.demand) and not _is_full(target, target.demand)
        if activity == "resuming" and not makes_room:
            # It has no credit, so it waits either for the handoff or for its neighbours' chunks.
            relief = _utilisation(source, source.demand) - _utilisation(target, target.demand)
            return hold_s <= relief * chunk_s
        # A stream soon earns one chunk of credit, an idle session seldom resumes within a chunk,
        # and on a full device a first chunk would take that long too.
        if hold_s <= chunk_s:
            return True
        # Nobody knows how long an overload will last. To wait until it has cost as much as the
        # move would is at worst twice as bad as the better choice.
        helps = activity == "playing" and target.demand < target.capacity
        return helps and hold_s - chunk_s <= lost_s


class Throughput(Latency):
    """A stream starts where its first chunk comes soonest, and is then moved beside others."""

    _FULL_BATCHES = True

    def place_on_resume(self, source: Load, others: Sequence[Load]) -> Load | None:
        return super().place_on_resume(source, others) if _is_full(source, source.demand) else None

    def rebalance(self, loads: Sequence[Load]) -> list[Migration]:
        migrations = _move_active(loads, _packing_cost)
        # An idle session on a full device would have to move as it resumes, so it goes now.
        busy = {
            load.worker for migration in migrations for load in (migration.source, migration.target)
        }
        rest = [load for load in loads if load.worker not in busy]
        vacant = [load for load in rest if not load.demand]
        for source in rest:
            if source.idle and _is_full(source, source.demand) and (target := self.place(vacant)):
                vacant.remove(target)
                migrations.append(Migration(source, target, active=False))
        return migrations


BUILTIN: dict[str, type[Policy]] = {"latency": Latency, "throughput": Throughput}


def _utilisation(load: Load, demand: float) -> float:
    """The share of the device that others take."""
    return demand / load.capacity


def _outlook(load: Load) -> tuple[bool, float, float]:
    """A new session goes where it fits now, and then where it is least likely to need a move."""
    # An idle session can be moved away as it resumes, as far as handoffs are cheap.
    expected = load.demand + _RESUMING_SHARE * load.idle * min(1.0, load.handoff_share)
    return _is_full(load, load.demand), _utilisation(load, expected), load.sessions


def _packing_cost(load: Load, demand: float) -> float:
    """Best is beside others, then alone, and worst is beyond the device's capacity."""
    if _is_full(load, demand):
        return 1 + demand / load.capacity
    return 0.0 if demand > 0 else min(1.0, load.step_share)


def _is_full(load: Load, demand: float) -> bool:
    return demand + 1 > max(1, math.floor(load.capacity))


def _best(loads: Sequence[Load], score: Score) -> Load | None:
    return min(
        (load for load in loads if load.has_room),
        key=lambda load: (score(load, load.demand), load.sessions),
        default=None,
    )


def _better(source: Load, demand: float, others: Sequence[Load], score: Score) -> Load | None:
    best = _best(others, score)
    worth_it = best and score(source, demand) - score(best, best.demand) > _NOTICEABLE_SHARE
    return best if worth_it else None


def _move_active(loads: Sequence[Load], score: Score) -> list[Migration]:
    """Pair the worst places with the best, for as long as a session would gain."""
    migrations = []
    unpaired = list(loads)
    sources = [load for load in loads if load.demand >= 1]
    for source in sorted(sources, key=lambda load: -score(load, load.demand - 1)):
        if source in unpaired:
            unpaired.remove(source)
            target = _better(source, source.demand - 1, unpaired, score)
            if target is None:
                break
            unpaired.remove(target)
            migrations.append(Migration(source, target, active=True))
    return migrations
