"""The two policies: `latency` spreads active sessions, and `throughput` packs them."""

import math
from abc import abstractmethod
from collections.abc import Sequence

from tempoact.actors.messages.local import Offer
from tempoact.actors.policies.costs import Costs
from tempoact.actors.policies.deadline import plan_by_deadline
from tempoact.actors.policies.policy import Load, Plan, Policy

# A neighbour that takes less of a chunk's duration than this is not worth a handoff.
_NOTICEABLE_SHARE = 0.1


class _ByDemand(Policy):
    """Placement that follows active demand, by a score for each worker."""

    @abstractmethod
    def _score(self, load: Load, demand: float) -> float:
        """How bad a place this worker is for one more session, beside `demand` others."""

    def place(self, loads: Sequence[Load]) -> Load | None:
        return min(
            (load for load in loads if load.has_room),
            key=lambda load: (self._score(load, load.demand), load.sessions),
            default=None,
        )

    def rehome(self, home: Load, others: Sequence[Load]) -> Load | None:
        return self._better(home, home.demand, others)

    def rebalance(self, loads: Sequence[Load]) -> list[tuple[Load, Load]]:
        moves = []
        unpaired = sorted(loads, key=lambda load: self._score(load, load.demand - 1))
        while unpaired:
            home = unpaired.pop()
            if home.demand >= 1:
                target = self._better(home, home.demand - 1, unpaired)
                if target is None:
                    break
                unpaired.remove(target)
                moves.append((home, target))
        return moves

    def _better(self, home: Load, demand: float, others: Sequence[Load]) -> Load | None:
        best = self.place(others)
        if best is None:
            return None
        gain = self._score(home, demand) - self._score(best, best.demand)
        return best if gain > _NOTICEABLE_SHARE else None


class Latency(_ByDemand):
    def plan(self, now: float, queue: Sequence[Offer], costs: Costs, open_s: float) -> Plan:
        # Running early ignores newer input, so a peer does so only as far as batching pays.
        return plan_by_deadline(now, queue, costs, open_s, window=costs.saving() / 2)

    def _score(self, load: Load, demand: float) -> float:
        """The share of the device that others take."""
        return demand / load.capacity


class Throughput(_ByDemand):
    def plan(self, now: float, queue: Sequence[Offer], costs: Costs, open_s: float) -> Plan:
        # Of any two streams, one is due within half a chunk after the other.
        return plan_by_deadline(now, queue, costs, open_s, window=0.5)

    def _score(self, load: Load, demand: float) -> float:
        """Best is beside others, then alone, and worst is beyond the device's capacity."""
        if demand + 1 > max(1, math.floor(load.capacity)):
            return 1 + demand / load.capacity
        return 0.0 if demand > 0 else min(1.0, load.step_share)


BUILTIN: dict[str, type[Policy]] = {"latency": Latency, "throughput": Throughput}
