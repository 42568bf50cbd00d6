"""What a control loop's thread and the client's I/O thread share, without a lock.

Each attribute has one writer, a plan is replaced whole, and a deque's ends are atomic.
"""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from unicodedata import normalize

import numpy as np

from tempoact.actors.messages.client import Priority
from tempoact.errors import Error
from tempoact.sdk.arguments import plain, whole
from tempoact.sdk.playback import Playback
from tempoact.sdk.remote import RemoteSession
from tempoact.sdk.results import Chunk

_WAITING_OBSERVATIONS = 64  # beyond these the oldest, which would not be sent, goes unchecked
_REMEMBERED_OBSERVATIONS = 4096  # a chunk that answers an older one is dropped
_REMEMBERED_DELAYS = 8
_DEFAULT_MAX_AGE_CHUNKS = 1.5


@dataclass(frozen=True, kw_only=True)
class ControlOptions:
    """docs/robots.md explains each."""

    seed: int = 0
    rate: float | None = None
    priority: Priority = "high"
    prefetch: int | None = None
    blend: float = 0.0
    fallback: Any = None
    max_age: float | None = None
    action_key: str | None = "actions"

    def __post_init__(self) -> None:
        for name, convert in (("prefetch", whole), ("blend", plain), ("max_age", plain)):
            object.__setattr__(self, name, convert(getattr(self, name)))
        number = int | float
        if not (self.prefetch is None or (type(self.prefetch) is int and self.prefetch >= 0)):
            self._refuse("prefetch", "a number of actions, 0 or more")
        if not (isinstance(self.blend, number) and 0 <= self.blend < 1):
            self._refuse("blend", "at least 0 and less than 1")
        if not (self.max_age is None or (isinstance(self.max_age, number) and self.max_age > 0)):
            self._refuse("max_age", "a positive number of seconds")
        if isinstance(self.fallback, str) and self.fallback != "hold":
            self._refuse("fallback", 'an action, a function or "hold"')
        if not isinstance(self.action_key, str | None):
            self._refuse("action_key", "the name of an output, or None")

    def _refuse(self, name: str, wanted: str) -> None:
        raise Error("bad_input", f"{name} must be {wanted}, not {getattr(self, name)!r:.60}")


@dataclass(slots=True)
class Counters:
    ticks: int = 0
    late: int = 0  # ticks that drew on the prefetched actions, because a chunk was overdue
    starved: int = 0  # ticks that got the fallback
    skipped: int = 0  # actions whose ticks had passed when they arrived
    chunks: int = 0
    state_losses: int = 0  # recoveries that took the model's state back in time


@dataclass(frozen=True, slots=True)
class Plan:
    """The newest chunk. Action `i` is for step `first_step + i`."""

    first_step: int = 0
    observed_at: float = -math.inf
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    actions: tuple[Any, ...] = ()


@dataclass(slots=True)
class Episode:
    """A reset replaces this object, so a chunk in flight lands where no tick looks."""

    number: int
    next_step: int = 0
    plan: Plan = field(default_factory=Plan)


class Moment(NamedTuple):
    """When an observation was made."""

    episode: Episode
    step: int
    at: float


class ActionBuffer(Playback):
    """A control loop's playback. It holds one plan, and no queue."""

    def __init__(self, remote: RemoteSession, options: ControlOptions) -> None:
        assert remote.assigned is not None
        rate, chunk_items = remote.assigned.rate, remote.assigned.chunk_items
        super().__init__(rate, "latest", remote.playback.room)
        self.chunk_s = chunk_items / rate
        quarter = math.ceil(chunk_items / 4)
        self.prefetch = quarter if options.prefetch is None else options.prefetch
        self.max_age_s = options.max_age or _DEFAULT_MAX_AGE_CHUNKS * self.chunk_s
        self.counters = Counters()
        self.episode = Episode(0)
        # A Moment's fields and the frozen observation, from the ticks to the I/O thread.
        self.observed: deque[tuple[Episode, int, float, Any]] = deque(maxlen=_WAITING_OBSERVATIONS)
        self._options = options
        self._errors = remote.errors
        self._moments: dict[int, Moment] = {}
        self._delays_s = deque([self.period_s], maxlen=_REMEMBERED_DELAYS)

    @property
    def delay_s(self) -> float:
        """From an observation to its chunk: the upper quartile of the recent ones."""
        return min(sorted(self._delays_s)[len(self._delays_s) * 3 // 4], self.chunk_s)

    def left_s(self, now: float) -> float:
        """How long the plan will last."""
        episode = self.episode
        plan = episode.plan
        steps = plan.first_step + len(plan.actions) - episode.next_step
        return max(0.0, min(steps * self.period_s, plan.observed_at + self.max_age_s - now))

    def credit_s(self, now: float) -> float:
        return max(0.0, self.left_s(now) - self.prefetch * self.period_s)

    def expect(self, input_id: int, moment: Moment) -> None:
        self._moments[input_id] = moment
        if len(self._moments) > _REMEMBERED_OBSERVATIONS:
            del self._moments[next(iter(self._moments))]

    def add(self, chunk: Chunk, now: float) -> None:
        moment = self._moments.get(chunk.input_id)
        self._moments = {key: each for key, each in self._moments.items() if key > chunk.input_id}
        if moment:
            self._delays_s.append(now - moment.at)
            try:
                self._adopt(self._read_actions(chunk), moment, now)
            except Error as error:
                self._errors.append(error)
        passed = moment.episode.next_step - moment.step if moment else chunk.items
        self.counters.skipped += min(chunk.items, passed)
        self.counters.state_losses += chunk.reset is not None
        self.counters.chunks += 1

    def _adopt(self, arrays: dict[str, np.ndarray], moment: Moment, now: float) -> None:
        episode, key = moment.episode, self._options.action_key
        if self._options.blend and now <= episode.plan.observed_at + self.max_age_s:
            arrays = {name: self._blend(name, new, moment) for name, new in arrays.items()}
        for name, array in arrays.items():
            if not np.isfinite(array).all():
                raise Error("model_error", f"the model's {name!r} has a NaN or infinite value")
        rows = zip(*arrays.values(), strict=True)
        actions = (dict(zip(arrays, row, strict=True)) if key is None else row[0] for row in rows)
        episode.plan = Plan(moment.step, moment.at, arrays, tuple(actions))

    def _read_actions(self, chunk: Chunk) -> dict[str, np.ndarray]:
        if not chunk.items:
            raise Error("model_error", "the model's chunk has no actions")
        key = self._options.action_key
        arrays = {name: each for name, each in chunk.data.items() if getattr(each, "ndim", 0)}
        if key is not None and key not in arrays:
            key = {normalize("NFC", name): name for name in arrays}.get(normalize("NFC", key), key)
        if not arrays or (key is not None and key not in arrays):
            raise Error("model_error", f"action_key is {key!r}, but the arrays are {list(arrays)}")
        return arrays if key is None else {key: arrays[key]}

    def _blend(self, name: str, new: np.ndarray, moment: Moment) -> np.ndarray:
        plan, weight = moment.episode.plan, self._options.blend
        old = plan.arrays.get(name)
        if old is None or old.shape[1:] != new.shape[1:] or new.dtype.kind != "f":
            return new  # a discrete action has no average
        old = old[moment.step - plan.first_step :][: len(new)]
        mixed = new.copy()
        mixed[: len(old)] = weight * old + (1 - weight) * new[: len(old)]
        mixed.flags.writeable = False
        return mixed
