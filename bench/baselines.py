"""The schedulers that ours are compared with, behind the same interface."""

import math
from collections.abc import Sequence

from tempoact.actors.messages.local import Offer
from tempoact.actors.policies.costs import Costs
from tempoact.actors.policies.policy import Load, Migration, Plan, Policy, can_share

_MOST_CREDIT_CHUNKS = 3  # 36 frames of 12


def _eligible_at(offer: Offer) -> float:
    return offer.playback.dry_at - _MOST_CREDIT_CHUNKS * offer.chunk_s


def _least_open(loads: Sequence[Load], limit: float = math.inf) -> Load | None:
    roomy = (load for load in loads if load.has_room and load.sessions < limit)
    return min(roomy, key=lambda load: load.sessions, default=None)


class Fifo(Policy):
    """One at a time, in the order in which sessions became eligible."""

    def __init__(self) -> None:
        self._seen_at: dict[str, float] = {}

    def plan(
        self, now: float, queue: Sequence[Offer], others: Sequence[Offer], costs: Costs
    ) -> Plan:
        seen_at = self._seen_at = {
            offer.task.address: self._seen_at.get(offer.task.address, now) for offer in queue
        }
        head = min(queue, key=lambda offer: max(_eligible_at(offer), seen_at[offer.task.address]))
        if _eligible_at(head) > now:
            return Plan(wake_at=_eligible_at(head))
        del seen_at[head.task.address]
        return Plan([head])

    def place(self, loads: Sequence[Load]) -> Load | None:
        return _least_open(loads)


class Reference(Policy):
    """TeleFuser's published settings, without its periodic rebalancer."""

    _SESSIONS_PER_WORKER = 4
    _RESERVE_CHUNKS = 4 / 12
    _GUARD_S = 0.05
    _SAFETY = 1.05
    _MAX_BATCH = 3
    _MATURE_CHUNKS = 6

    def plan(
        self, now: float, queue: Sequence[Offer], others: Sequence[Offer], costs: Costs
    ) -> Plan:
        if chore := next((offer for offer in queue if offer.work != "step"), None):
            return Plan([chore])
        eligible = sorted(
            (offer for offer in queue if _eligible_at(offer) <= now),
            key=lambda each: each.playback.dry_at,
        )
        next_at = min((at for at in map(_eligible_at, queue) if at > now), default=math.inf)
        if not eligible:
            return Plan(wake_at=next_at)
        head = eligible[0]
        deadline = (
            max(now, head.playback.dry_at - self._RESERVE_CHUNKS * head.chunk_s) - self._GUARD_S
        )
        batch = [offer for offer in eligible if self._may_join(head, offer)]
        batch = batch[: min(self._MAX_BATCH, costs.max_batch)]
        if len(batch) > 1:
            in_time = now + self._SAFETY * costs.expected_s(len(batch)) <= deadline
            return Plan(batch if in_time else [head])
        wait_until = deadline - self._SAFETY * costs.expected_s(2)
        if head.index and now < wait_until:
            return Plan(wake_at=min(wait_until, next_at))
        return Plan([head])

    def place(self, loads: Sequence[Load]) -> Load | None:
        return _least_open(loads, self._SESSIONS_PER_WORKER)

    def _may_join(self, head: Offer, other: Offer) -> bool:
        alike = head.index == other.index or min(head.index, other.index) >= self._MATURE_CHUNKS
        return alike and can_share(head, other)


class Rebalanced(Reference):
    """With a generous version of that rebalancer: its moves stop no device, and may make a fifth
    session on a worker."""

    rebalance_every_s = 5.0
    _MOST_MOVES = 3

    def rebalance(self, loads: Sequence[Load]) -> list[Migration]:
        active = {load: load.sessions - load.idle for load in loads}
        roomy = [load for load in loads if load.has_room]
        migrations: list[Migration] = []
        while roomy and len(migrations) < self._MOST_MOVES:
            source, target = max(loads, key=active.__getitem__), min(roomy, key=active.__getitem__)
            if active[source] - active[target] < 2:
                break
            active[source] -= 1
            active[target] += 1
            migrations.append(Migration(source, target, active=True))
        return migrations


# A policy's name on the command line, and its value for the config key `policy`.
POLICIES = {
    "fifo": f"{__name__}:Fifo",
    "reference": f"{__name__}:Reference",
    "rebalanced": f"{__name__}:Rebalanced",
    "latency": "latency",
    "throughput": "throughput",
}
