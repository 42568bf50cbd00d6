"""Which robots to serve: those whose chunks buy the most actions for the device's time.

A chunk replaces what its robot has left, so it is worth only the difference. A larger batch costs
less for each chunk, but it has to take robots that have more left, and it keeps all of them waiting
for longer. Under overload, the best batch is therefore often not the largest.
"""

from collections.abc import Sequence

import numpy as np

from tempoact.actors.messages.local import Need, Offer
from tempoact.actors.policies.costs import Costs
from tempoact.actors.policies.policy import can_share


def choose_robots(
    now: float, batch: Sequence[Offer], released: Sequence[Offer], costs: Costs
) -> Sequence[Offer]:
    """This batch is to run now. If it is for a robot, choose its members anew."""
    head, costs = batch[0], costs.forms[batch[0].form]
    robots = [offer for offer in released if offer.need and can_share(head, offer)]
    if not (head.need and len(robots) > 1 and costs.expected_s(1)):
        return batch
    calls_s = [costs.expected_s(size + 1) for size in range(min(len(robots), costs.max_batch))]
    chosen = best_batch(now, [offer.need for offer in robots if offer.need], calls_s)
    return [robots[index] for index in chosen]


def best_batch(now: float, needs: Sequence[Need], calls_s: Sequence[float]) -> list[int]:
    """Return indices into `needs`, given the time of a call for each batch size up to their number.

    A batch scores the seconds of actions that it adds, less the seconds that anyone starves while
    it runs, for each second of the device. Weights multiply the starving, and set the order of
    admission to the batch. Ties go to the earlier need.
    """
    horizon_s, weight, waits, observed_at, left_s, starved_at = np.array(needs, float).T
    call_s = np.array(calls_s)
    done_at = now + call_s[:, None]  # from here on, a row is a batch size and a column a robot
    # A robot that does not wait also loses the actions whose ticks have passed.
    spent_s = np.where(waits, left_s, np.maximum(left_s, done_at - observed_at))
    added = np.maximum(horizon_s - spent_s, 0)
    # Actions count alike, or calls would be cut short only to refill a heavy robot more often.
    starved = weight / weight.min() * np.maximum(done_at - np.maximum(now, observed_at + left_s), 0)
    # Time spent starving moves a robot forward, so that even one that gains little gets its turn.
    order = np.argsort(-weight * (added[0] + np.maximum(now - starved_at, 0)), kind="stable")
    score = (added[:, order].cumsum(axis=1).diagonal() - starved.sum(axis=1)) / call_s
    return [int(index) for index in order[: score.argmax() + 1]]
