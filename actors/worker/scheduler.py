"""What the device runs next, of all the offers: by priority, and with rebuilds in the gaps."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from tempoact.actors.messages.local import Offer
from tempoact.actors.policies.costs import Costs
from tempoact.actors.policies.deadline import harmless_s
from tempoact.actors.policies.policy import Plan, Policy, can_share
from tempoact.actors.worker.deadline_queue import DeadlineQueue

_LOOKAHEAD = 64  # offers that a policy sees, so that planning costs the same at any load
_OVERHEAD_S = 0.0003  # about what the runtime itself spends on a chunk


class Scheduler:
    def __init__(self, policy: Policy, costs: Costs, chunk_s: float) -> None:
        self._policy = policy
        self._costs = costs
        self._chunk_s = chunk_s
        self._by_rank = [DeadlineQueue(), DeadlineQueue(), DeadlineQueue()]
        self._rebuilds = DeadlineQueue()
        self._queue_of: dict[str, DeadlineQueue] = {}
        self._returning: dict[str, Offer] = {}  # the last batch's streams, until they offer again
        self._rebuilt_last = False

    def __len__(self) -> int:
        return len(self._queue_of)

    def add(self, offer: Offer) -> bool:
        """Replace its session's last offer. Return whether that may change the plan."""
        address = offer.task.address
        old = self.remove(address)
        queue = self._rebuilds if offer.is_rebuild else self._by_rank[offer.rank]
        self._queue_of[address] = queue
        in_sight = queue.add(address, offer) < _LOOKAHEAD
        return offer.eager or (in_sight and (old is None or old.deadline != offer.deadline))

    def remove(self, address: str) -> Offer | None:
        self._returning.pop(address, None)
        queue = self._queue_of.pop(address, None)
        return None if queue is None else queue.remove(address)

    def start(self, batch: Sequence[Offer]) -> None:
        for offer in batch:
            self.remove(offer.task.address)
        self._returning = {offer.task.address: offer for offer in batch if offer.adaptive}
        self._rebuilt_last = batch[0].is_rebuild

    def plan(self, now: float) -> Plan:
        """Rebuilds go before the other work where that is harmless.

        Work that nobody is playing takes turns with them. A rebuild that finds no gap for a whole
        chunk goes on by one call, so that it ends even on an overloaded worker.
        """
        batch, wake_at = plan = self._plan_by_rank(now)
        if not self._rebuilds:
            return plan
        offers = self._rebuilds.front(2 * self._costs.max_batch)
        head, has_turn = offers[0], bool(batch and batch[0].eager and not self._rebuilt_last)
        spare_s = self._costs.call_s(batch) if has_turn else 0.0 if batch else wake_at - now
        peers = [offer for offer in offers if can_share(head, offer)][: self._costs.max_batch]
        fitting = self._costs.fit(peers, spare_s)
        if fitting or has_turn or (now >= head.deadline and not self._rebuilt_last):
            return Plan(fitting or [head])
        return plan if batch or now >= head.deadline else Plan(wake_at=min(wake_at, head.deadline))

    def _plan_by_rank(self, now: float) -> Plan:
        """A lower priority runs only while no higher one is due, and then in the time left.

        Work that fits no gap runs once it is overdue, and so delays the others by one call.
        """
        costs, wake_at = self._costs, math.inf
        higher: list[Offer] = []
        for rank, level in enumerate(self._by_rank):
            if not level:
                continue
            queue = level.front(max(_LOOKAHEAD, 2 * costs.max_batch))
            spare_s = wake_at - now
            if higher:
                queue, spare_s = self._before(wake_at, higher, queue), spare_s + harmless_s(higher)
            others = higher + [offer for offer in self._returning.values() if offer.rank <= rank]
            # The offers out of sight may all be due at once, so plan that much ahead.
            ahead_s = min((len(level) - len(queue)) * _OVERHEAD_S, self._chunk_s / 4)
            batch, level_wake_at = self._policy.plan(now + ahead_s, queue, others, costs)
            if fitting := costs.fit(batch, spare_s):
                return Plan(fitting)
            if batch and now > batch[0].deadline:
                return Plan(batch[:1])
            wake_at, higher = min(wake_at, level_wake_at - ahead_s), higher + queue
        return Plan(wake_at=max(wake_at, math.nextafter(now, math.inf)))  # despite any rounding

    def _before(self, start_at: float, higher: list[Offer], queue: list[Offer]) -> list[Offer]:
        """Those that could not wait for a higher priority's next batch are due when that starts."""
        sizes = (min(len(offers), self._costs.max_batch) for offers in (higher, queue))
        done_at = start_at + sum(map(self._costs.safe_s, sizes))
        return [
            replace(offer, deadline=start_at) if start_at < offer.deadline < done_at else offer
            for offer in queue
        ]
