"""Earliest deadline first, just in time, in batches that shrink until they are safe.

Under overload nobody starves: a late session's next deadline lies a whole chunk after its last
chunk, so late sessions take turns. They then run in full batches, which make the most chunks.
"""

import math
from collections.abc import Sequence

from tempoact.actors.messages.local import Offer
from tempoact.actors.policies.costs import Costs
from tempoact.actors.policies.policy import Plan, can_share

HARMLESS_SHARE = 0.01  # of a chunk's duration: a delay that the reserve absorbs
_NEGLIGIBLE_SHARE = 0.03  # a batch this short is not worth the search for a shorter one


def plan_by_deadline(
    now: float,
    queue: Sequence[Offer],
    costs: Costs,
    open_s: float,
    *,
    window: float,
    lead_s: float = 0.0,
) -> Plan:
    """A peer may run early by `window` chunks in order to join a batch, and a batch starts at
    least `lead_s` before the last of its deadlines."""
    if len(queue) == 1 and queue[0].eager:
        return Plan(queue)
    released = [offer for offer in queue if offer.earliest <= now]
    next_release = min(
        (offer.earliest for offer in queue if offer.earliest > now), default=math.inf
    )
    if not released:
        return Plan(wake_at=next_release)
    eager = next((offer for offer in released if offer.eager), None)
    setup = next((offer for offer in released if offer.work != "step"), None)
    if setup and open_s <= HARMLESS_SHARE * setup.chunk_s:
        return Plan([setup])
    if eager and (batch := _cut_in(now, eager, released, costs, open_s)):
        return Plan(batch)

    head = released[0]
    if sum(head.chunk_s / offer.chunk_s for offer in queue) > costs.capacity(head.chunk_s):
        return Plan([offer for offer in released if can_share(head, offer)][: costs.max_batch])
    start_at, pressed = _latest_start(released, costs)
    joins_by = max(head.deadline + window * head.chunk_s, pressed.deadline)
    peers = [
        offer
        for offer in released
        if (offer.eager or offer.deadline <= joins_by) and can_share(head, offer)
    ][: costs.max_batch]
    start_at = min(start_at, head.deadline - costs.safe_s(len(peers)), peers[-1].deadline - lead_s)
    if now < start_at and not eager:
        return Plan(wake_at=min(start_at, next_release))
    # A timer is never punctual, which must not cost the batch that it was set for.
    wanted = sum(offer.deadline <= head.deadline + window * head.chunk_s for offer in peers)
    return Plan(_shrink(now - HARMLESS_SHARE * head.chunk_s, peers, released, costs, wanted))


def _cut_in(
    now: float, eager: Offer, queue: Sequence[Offer], costs: Costs, open_s: float
) -> list[Offer]:
    """The largest batch around an eager offer that makes nothing more urgent late."""
    urgent = [offer for offer in queue if offer.deadline < eager.deadline]
    batch = [offer for offer in queue if offer.eager and can_share(eager, offer)][: costs.max_batch]
    if not urgent:
        return _shrink(now, batch, queue, costs, len(batch))
    spare_s = max(_latest_start(urgent, costs)[0] - now, HARMLESS_SHARE * eager.chunk_s)
    while batch and (costs.safe_s(len(batch)) if eager.work == "step" else open_s) > spare_s:
        batch.pop()
    return batch


def _latest_start(queue: Sequence[Offer], costs: Costs) -> tuple[float, Offer]:
    """The last moment at which the whole queue can still be on time, and the offer that sets it.

    The first n offers can run one by one, each before its own deadline, or in batches before the
    first one's.
    """
    step_s, head = costs.safe_s(1), queue[0]
    start_at, pressed = head.deadline - step_s, head
    for count, offer in enumerate(queue, start=1):
        one_by_one_at = offer.deadline - count * step_s
        if one_by_one_at < start_at:
            at = max(one_by_one_at, head.deadline - costs.batched_s(count))
            if at < start_at:
                start_at, pressed = at, offer
    return start_at, pressed


def _shrink(
    now: float, peers: list[Offer], queue: Sequence[Offer], costs: Costs, wanted: int
) -> list[Offer]:
    """The largest safe batch of at most `wanted`, or a larger one, or else the least late."""
    if len(peers) == 1 or costs.safe_s(len(peers)) <= _NEGLIGIBLE_SHARE * peers[0].chunk_s:
        return peers
    lateness_s = {}
    for size in (*range(wanted, 0, -1), *range(len(peers), wanted, -1)):
        lateness_s[size] = _lateness_s(now, peers[:size], queue, costs)
        if lateness_s[size] <= 0:
            return peers[:size]
    return peers[: min(lateness_s, key=lateness_s.__getitem__)]


def _lateness_s(now: float, batch: list[Offer], queue: Sequence[Offer], costs: Costs) -> float:
    """The worst lateness in the queue if `batch` runs first."""
    done_at = now + costs.safe_s(len(batch))
    chosen = set(map(id, batch))
    rest = [offer for offer in queue if id(offer) not in chosen]
    due_at = min(batch[0].deadline, _latest_start(rest, costs)[0] if rest else math.inf)
    return done_at - due_at
