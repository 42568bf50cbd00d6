"""The interface that the policies and the benchmark's baselines share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal, NamedTuple

from tempoact.actors.messages.local import Offer
from tempoact.actors.policies.costs import Costs

Activity = Literal["idle", "resuming", "playing"]


class Plan(NamedTuple):
    """A batch to run now, or else the time at which to look again."""

    batch: Sequence[Offer] = ()
    wake_at: float = math.inf


class Load(NamedTuple):
    """A worker as a policy sees it. Demand and capacity count sessions at the model's rate."""

    worker: str
    sessions: int
    idle: int
    demand: float
    capacity: float
    step_share: float  # of a chunk's duration, that a batch of one takes
    has_room: bool
    handoff_share: float = 0.0  # of a chunk's duration, that a handoff of such a state takes


class Migration(NamedTuple):
    """Move one session, which is active or else idle."""

    source: Load
    target: Load
    active: bool


class Handoff(NamedTuple):
    """A move that the policy has proposed, with what it would cost the session chosen for it."""

    source: Load
    target: Load
    activity: Activity
    hold_s: float  # in which it makes no chunk, as measured for such a state on that path
    chunk_s: float
    lost_s: float  # of play, by all of the source's streams, since its overload began


class Policy(ABC):
    rebalance_every_s = 0.0
    """The least time between two calls of `rebalance`. Its moves may wait this long for a turn."""

    @abstractmethod
    def plan(
        self, now: float, queue: Sequence[Offer], others: Sequence[Offer], costs: Costs
    ) -> Plan:
        """Choose from a non-empty queue of one priority, sorted by deadline.

        The batch may have copies of adaptive offers in another form. `others` cannot run now, but
        need their share of the device.
        """

    @abstractmethod
    def place(self, loads: Sequence[Load]) -> Load | None:
        """Choose a worker for a session that has none, from those with room."""

    def place_on_resume(self, source: Load, others: Sequence[Load]) -> Load | None:
        """Choose a better worker for a session that resumes; `source` does not count it yet."""
        return None

    def rebalance(self, loads: Sequence[Load]) -> list[Migration]:
        """Name the workers that should each give a session to another."""
        return []

    def pays(self, handoff: Handoff) -> bool:
        """Whether a move that `place_on_resume` or `rebalance` proposed is worth its cost."""
        return True


def can_share(head: Offer, other: Offer) -> bool:
    """Whether two offers may run in one batch."""
    return other is head or (
        head.work == other.work
        and head.work in ("step", "redo")
        and head.batch_key == other.batch_key
        and head.form == other.form
        and not (head.on_probation or other.on_probation)
    )
