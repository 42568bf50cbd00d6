"""What a control loop's thread and the client's I/O thread share, without a lock.

Each attribute has one writer, a plan is replaced whole, and a deque's ends are atomic.
"""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tempoact.errors import Error
from tempoact.sdk.control.options import Cadence, ControlOptions
from tempoact.sdk.control.plan import ActionPlan

_WAITING_OBSERVATIONS = 64  # beyond these the oldest, which would not be sent, goes unchecked

Recent = tuple[tuple[int, Any], ...]  # steps with their frozen observations, the newest last


@dataclass(slots=True)
class Counters:
    """What `ControlLoop.counters` has counted."""

    ticks: int = 0
    """The ticks that were made."""
    late: int = 0
    """The ticks that used prefetched actions because a chunk was overdue, or with `wait_s` an
    earlier chunk's. This rises before ticks starve."""
    starved: int = 0
    """The ticks that got the fallback."""
    skipped: int = 0
    """The actions whose steps had passed when they arrived. A few for each chunk are normal."""
    chunks: int = 0
    """The chunks that were received."""
    state_losses: int = 0
    """The times that the session reopened, went back to an earlier state, or was rebuilt."""
    stale: int = 0
    """The observations that took so long to arrive that the server did not run them."""
    unrecorded: int = 0
    """The ticks that `record` had to drop."""


@dataclass(slots=True)
class Episode:
    """A reset replaces this object, so a chunk in flight lands where no tick looks."""

    number: int
    next_tick: int = 0
    plan: ActionPlan = field(default_factory=ActionPlan)
    recent: Recent = ()
    cleared_at: float = -math.inf  # when its latch was last opened
    first_step: int | None = None  # that had an observation


class Moment(NamedTuple):
    """When an observation was made."""

    episode: Episode
    step: int
    at: float


class ActionBuffer:
    """It holds one plan, and no queue of actions."""

    def __init__(self, options: ControlOptions, cadence: Cadence, most_errors: int) -> None:
        self.options = options
        self.cadence = cadence
        self.counters = Counters()
        self.episode = Episode(0)
        self._older_steps = options.history_steps - 1
        # From the ticks to the I/O thread.
        self.observed: deque[tuple[Episode, float, Recent]] = deque(maxlen=_WAITING_OBSERVATIONS)
        self.passed_over_at = -math.inf  # when a tick last left its observation uncopied
        self.awaited_at = -math.inf  # with `wait_s`, when this step's observation was made
        # And back. A tick copies its observation from this time on, if the plan is this short.
        self.copy_at = -math.inf
        self.copy_below_s = math.inf
        self.connected = True
        self.errors: deque[Error] = deque(maxlen=most_errors)  # one for each tick
        self.answered_at = -math.inf  # of the newest observation that got a chunk or an error

    def observe(self, episode: Episode, step: int, now: float, frozen: Any) -> None:
        recent: Recent = ((step, frozen),)
        if self._older_steps:
            if episode.first_step is None:
                episode.first_step = step
            oldest = step - self._older_steps
            older = [each for each in episode.recent if oldest <= each[0] < step]
            recent = episode.recent = (*older, *recent)
        self.observed.append((episode, now, recent))

    def is_answered(self) -> bool:
        """Whether a tick with `wait_s` has no more to wait for."""
        return self.answered_at >= self.awaited_at or not self.connected

    def left_s(self, now: float) -> float:
        """How long the plan will last."""
        episode = self.episode
        plan = episode.plan
        ticks = plan.first_tick + len(plan.actions) - episode.next_tick
        return max(0.0, min(ticks * self.cadence.tick_s, plan.expires_at - now))
