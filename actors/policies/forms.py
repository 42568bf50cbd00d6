"""Choosing the form of adaptive streams' chunks, by playing the next calls through.

The goal is the shortest form at full effort that the device can sustain for all its streams, or
else the most efficient one. Deadlines then decide when it runs. If it would let a stream freeze,
another form runs at once, and earns the credit that the goal needs. Only that may have less effort.
"""

import math
from bisect import insort
from collections import Counter
from collections.abc import Sequence
from functools import partial
from operator import attrgetter
from typing import NamedTuple

from msgspec.structs import replace

from tempoact.actors.messages.local import Offer
from tempoact.actors.policies.costs import Costs
from tempoact.actors.policies.policy import can_share

_ROUNDS = 2  # each stream's next chunk, and the one that this must leave time for
_OVERLOAD_CHUNKS = 8  # how long an overload is taken to last


class _Pace(NamedTuple):
    """A way to serve all streams: batches of at most `size`, the adaptive ones in `form`."""

    form: int
    size: int
    load: float  # the share of the device that it takes


class _Outlook(NamedTuple):
    """What a pace leads to, if its first batch starts now."""

    frozen_s: float
    start_at: float  # the last moment at which it meets every deadline
    batch: list[Offer]
    pace: _Pace


class Choice(NamedTuple):
    form: int
    batch: Sequence[Offer]
    start_by: float  # from this moment on, that batch must run


def in_form(queue: Sequence[Offer], form: int, costs: Costs) -> list[Offer]:
    length = costs.forms[form].length
    return [
        replace(offer, form=form, chunk_s=length * offer.chunk_s) if offer.adaptive else offer
        for offer in queue
    ]


def choose_form(
    now: float, queue: Sequence[Offer], others: Sequence[Offer], costs: Costs, *, full_batches: bool
) -> Choice:
    released = [offer for offer in queue if offer.earliest <= now]
    streams = [*queue, *others]
    eager = [offer for offer in released if offer.eager][:1]
    leaders = eager if released[0].eager else [*eager, released[0]]

    def foresee(pace: _Pace) -> _Outlook:
        """An eager offer goes first, unless that is worse for the others."""
        outlooks = map(partial(_play_through, now, queue, costs, pace), leaders)
        return min(outlooks, key=lambda each: (each.frozen_s, max(0.0, now - each.start_at)))

    if not any(offer.wants_credit for offer in released):
        goals = _goals(streams, costs)
        best = min(
            map(foresee, goals),
            key=lambda each: (each.frozen_s, each.pace.load if full_batches else -each.start_at),
        )
        if not best.frozen_s:
            return Choice(best.pace.form, best.batch, best.start_at if best.pace.load <= 1 else now)

    def harm(outlook: _Outlook) -> tuple[float, int, float]:
        form, _, load = outlook.pace
        if costs.forms[form].effort == costs.effort:  # which gets the benefit of the doubt
            load /= costs.margin
        unserved = (1 - 1 / max(1, load)) * len(streams)
        lost_s = unserved * _OVERLOAD_CHUNKS * released[0].chunk_s
        return outlook.frozen_s + lost_s, -costs.forms[form].effort, load

    paces = [pace for form in range(len(costs.forms)) for pace in _paces(streams, costs, form)]
    best = min(map(foresee, paces), key=harm)
    return Choice(best.pace.form, best.batch, now)


def _goals(queue: Sequence[Offer], costs: Costs) -> list[_Pace]:
    best = [at for at, form in enumerate(costs.forms) if form.effort == costs.effort]
    for form in sorted(best, key=lambda at: costs.forms[at].length):
        paces = _paces(queue, costs, form)
        if sustainable := [pace for pace in paces if pace.load <= 1]:
            return sustainable
    return paces


def _paces(queue: Sequence[Offer], costs: Costs, form: int) -> list[_Pace]:
    """Sizes double, which keeps their number small."""
    length = costs.forms[form].length
    kinds = Counter(
        (form, length * offer.chunk_s, offer.batch_key)
        if offer.adaptive or offer.adapts_later
        else (offer.form, _period_s(offer), offer.batch_key)
        for offer in queue
        if offer.work == "step"
    )

    def load(size: int) -> float:
        return sum(
            costs.forms[at].batched_s(count, size) / period_s
            for (at, period_s, _), count in kinds.items()
        )

    most = min(costs.max_batch, len(queue))
    sizes = sorted({min(2**power, most) for power in range(most.bit_length() + 1)})
    return [_Pace(form, size, load(size)) for size in sizes]


def _play_through(
    now: float, queue: Sequence[Offer], costs: Costs, pace: _Pace, leader: Offer
) -> _Outlook:
    """Run the leader's batch, and then the earliest deadline again and again, without a pause.

    In an overload, streams that have had more effort than the leader give theirs up first.
    """
    spare_form = costs.cheapest_like(pace.form) if pace.load > 1 else pace.form
    waiting = [
        replace(offer, form=pace.form) if offer.adaptive else offer
        for offer in (leader, *(each for each in queue if each is not leader))
    ]
    first: list[Offer] = []
    spent_s, frozen_s, start_at, left = 0.0, 0.0, math.inf, _ROUNDS * len(waiting)
    while waiting and left > 0:
        head = waiting[0]
        batch = _take_batch(waiting, pace.size, costs, math.inf if first else now)
        spared = head.adaptive and head.lost_effort < leader.lost_effort
        form = costs.forms[spare_form if spared else head.form]
        spent_s += form.safe_s(len(batch)) if head.work == "step" else costs.open_s
        first, left, done_at = first or batch, left - len(batch), now + spent_s
        for offer in batch:
            start_at = min(start_at, offer.deadline - spent_s)
            frozen_s += max(0.0, done_at - max(now, offer.deadline, offer.playback.dry_at))
            if offer.work == "step":
                following = _following(offer, done_at, pace.form, form.length)
                insort(waiting, following, key=attrgetter("deadline"))
    return _Outlook(frozen_s, start_at, first, pace)


def _take_batch(waiting: list[Offer], size: int, costs: Costs, now: float) -> list[Offer]:
    """A peer with a whole chunk more credit stays out, or it would keep that lag for ever."""
    head = waiting[0]
    joins_by = head.deadline + costs.forms[head.form].length * head.chunk_s
    positions = [0]
    for at, offer in enumerate(waiting):
        if len(positions) == size:
            break
        is_due = offer.eager or offer.deadline < joins_by
        if at and is_due and offer.earliest <= now and can_share(head, offer):
            positions.append(at)
    return [waiting.pop(at) for at in reversed(positions)][::-1]


def _period_s(offer: Offer) -> float:
    """A robot may play only a part of each chunk."""
    return min(offer.need.horizon_s, offer.chunk_s) if offer.need else offer.chunk_s


def _following(offer: Offer, done_at: float, form: int, length: float) -> Offer:
    """What the session will offer after this chunk."""
    playback = offer.playback.after(
        done_at, offer.chunk_s * length if offer.adaptive else _period_s(offer)
    )
    adaptive = offer.adaptive or offer.adapts_later
    form = form if adaptive else offer.form
    return replace(
        offer,
        deadline=playback.deadline,
        playback=playback,
        eager=False,
        adaptive=adaptive,
        form=form,
    )
