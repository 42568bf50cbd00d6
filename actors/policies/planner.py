"""The built-in policies' plan: first the form, then the time and the size, and then the members."""

import math
from collections.abc import Sequence

from tempoact.actors.messages.local import Offer
from tempoact.actors.policies.costs import Costs
from tempoact.actors.policies.deadline import batch_by_deadline, harmless_s
from tempoact.actors.policies.forms import choose_form, in_form
from tempoact.actors.policies.policy import Plan
from tempoact.actors.policies.robots import choose_robots


def plan(
    now: float, queue: Sequence[Offer], others: Sequence[Offer], costs: Costs, *, full_batches: bool
) -> Plan:
    """With `full_batches` it saves the device's time, and otherwise it keeps inputs fresh."""
    if len(queue) == 1 and queue[0].eager and not queue[0].adaptive:
        return Plan(queue)
    released = [offer for offer in queue if offer.earliest <= now]
    next_release = min((each.earliest for each in queue if each.earliest > now), default=math.inf)
    if not released:
        return Plan(wake_at=next_release)
    setup = next((offer for offer in released if offer.work != "step"), None)
    if setup and costs.open_s <= harmless_s(queue):
        return Plan([setup])

    batch: Sequence[Offer] = ()
    start_by = math.inf
    if any(offer.adaptive for offer in queue):
        form, batch, start_by = choose_form(now, queue, others, costs, full_batches=full_batches)
        queue, released = in_form(queue, form, costs), in_form(released, form, costs)
    if now < start_by:
        # Streams that can all fall back on a quicker form need no time in hand for a newcomer.
        if not full_batches and all(offer.adaptive and not offer.eager for offer in released):
            return Plan(wake_at=min(start_by, next_release))
        batch, start_at = batch_by_deadline(now, queue, released, costs, full_batches=full_batches)
        if not batch:
            return Plan(wake_at=min(start_at, start_by, next_release))
    return Plan(choose_robots(now, batch, released, costs))
