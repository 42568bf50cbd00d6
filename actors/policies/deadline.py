"""Earliest deadline first, just in time, in batches that shrink until they are safe.

Under overload nobody starves: a late session's next deadline lies a whole chunk after its last
chunk, so late sessions take turns. They then run in full batches, which make the most chunks.
"""

import math
from collections.abc import Sequence

from tempoact.actors.messages.local import Offer
from tempoact.actors.policies.costs import Costs
from tempoact.actors.policies.policy import Plan, can_share

_HARMLESS_SHARE = 0.01  # of a chunk's duration: a delay that the reserve absorbs
_NEGLIGIBLE = 3  # harmless delays: a batch this short is not worth the search for a shorter one
_LEAST_WINDOW = 0.02  # of a chunk: nobody notices it, and any batch spares the runtime work


def batch_by_deadline(
    now: float,
    queue: Sequence[Offer],
    released: Sequence[Offer],
    all_costs: Costs,
    *,
    full_batches: bool,
) -> Plan:
    """Choose from `released`, the offers that may run now."""
    eager = next((offer for offer in released if offer.eager), None)
    if eager and (batch := _cut_in(now, eager, released, all_costs)):
        return Plan(batch)

    head = released[0]
    costs = all_costs.forms[head.form]
    if sum(head.chunk_s / offer.chunk_s for offer in queue) > costs.capacity(head.chunk_s):
        return Plan([offer for offer in released if can_share(head, offer)][: costs.max_batch])
    window, lead_s = _allowances(queue, costs, full_batches=full_batches)
    window_s = window * head.chunk_s
    start_at, pressed = _latest_start(released, all_costs)
    joins_by = max(head.deadline + window_s, pressed.deadline)
    peers = [
        offer
        for offer in released
        if (offer.eager or offer.deadline <= joins_by) and can_share(head, offer)
    ][: costs.max_batch]
    start_at = min(start_at, head.deadline - costs.safe_s(len(peers)), peers[-1].deadline - lead_s)
    if now < start_at and not eager:
        return Plan(wake_at=start_at)
    # A timer is never punctual, which must not cost the batch that it was set for.
    wanted = sum(offer.deadline <= head.deadline + window_s for offer in peers)
    return Plan(_shrink(now - harmless_s(released), peers, released, all_costs, wanted))


def harmless_s(queue: Sequence[Offer]) -> float:
    """A delay that none of them notices. One session's slow rate must not make it long."""
    return _HARMLESS_SHARE * min(offer.chunk_s for offer in queue)


def _allowances(queue: Sequence[Offer], costs: Costs, *, full_batches: bool) -> tuple[float, float]:
    """By what share of a chunk a peer may run early in order to join a batch, and how long before
    the last of its deadlines a batch starts at least."""
    if full_batches:
        # Time for a batch with a newcomer in it, and for the gap to that newcomer's deadline,
        # which is a quarter of a chunk on average.
        return 1, costs.safe_s(min(len(queue) + 1, costs.max_batch)) + queue[0].chunk_s / 4
    # Running early ignores newer input, so a peer does so only as far as batching pays.
    # On a shared device, keep half a step in hand for the newcomer that may cut in.
    lead_s = 1.5 * costs.safe_s(1) if len(queue) > 1 else 0.0
    return max(costs.saving() / 2, _LEAST_WINDOW), lead_s


def _cut_in(now: float, eager: Offer, queue: Sequence[Offer], costs: Costs) -> Sequence[Offer]:
    """The largest batch around an eager offer that makes nothing more urgent late."""
    urgent = [offer for offer in queue if offer.deadline < eager.deadline]
    batch = [offer for offer in queue if offer.eager and can_share(eager, offer)][: costs.max_batch]
    if not urgent:
        return _shrink(now, batch, queue, costs, len(batch))
    spare_s = max(_latest_start(urgent, costs)[0] - now, harmless_s(queue))
    return costs.fit(batch, spare_s)


def _latest_start(queue: Sequence[Offer], costs: Costs) -> tuple[float, Offer]:
    """The last moment at which the whole queue can still be on time, and the offer that sets it.

    The first n offers can run one by one, each before its own deadline, or in batches before the
    first one's.
    """
    head, own = queue[0], costs.forms[queue[0].form]
    step_s, count, other_forms_s = own.safe_s(1), 0, 0.0
    start_at, pressed = head.deadline - step_s, head
    for offer in queue:
        if offer.form == head.form:
            count += 1
        else:
            other_forms_s += costs.forms[offer.form].safe_s(1)
        one_by_one_at = offer.deadline - count * step_s - other_forms_s
        if one_by_one_at < start_at:
            at = max(one_by_one_at, head.deadline - own.batched_s(count) - other_forms_s)
            if at < start_at:
                start_at, pressed = at, offer
    return start_at, pressed


def _shrink(
    now: float, peers: list[Offer], queue: Sequence[Offer], costs: Costs, wanted: int
) -> list[Offer]:
    """The largest safe batch of at most `wanted`, or a larger one, or else the least late."""
    if len(peers) == 1 or costs.call_s(peers) <= _NEGLIGIBLE * harmless_s(queue):
        return peers
    lateness_s = {}
    for size in (*range(wanted, 0, -1), *range(len(peers), wanted, -1)):
        lateness_s[size] = _lateness_s(now, peers[:size], queue, costs)
        if lateness_s[size] <= 0:
            return peers[:size]
    return peers[: min(lateness_s, key=lateness_s.__getitem__)]


def _lateness_s(now: float, batch: list[Offer], queue: Sequence[Offer], costs: Costs) -> float:
    """The worst lateness in the queue if `batch` runs first."""
    done_at = now + costs.call_s(batch)
    chosen = set(map(id, batch))
    rest = [offer for offer in queue if id(offer) not in chosen]
    due_at = min(batch[0].deadline, _latest_start(rest, costs)[0] if rest else math.inf)
    return done_at - due_at
