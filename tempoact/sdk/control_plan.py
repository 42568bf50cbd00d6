"""What a control loop's thread and the client's I/O thread share, without a lock.

Each attribute has one writer, and what it refers to never changes once it is there.
"""

import math
from collections import deque
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tempoact.actors.messages.client import Priority
from tempoact.errors import Error
from tempoact.sdk.playback import Playback
from tempoact.sdk.results import Chunk
from tempoact.transport.payload import MAX_DEPTH

_REMEMBERED_OBSERVATIONS = 4096  # a chunk that answers an older one is dropped
_REMEMBERED_DELAYS = 8
_DEFAULT_MAX_AGE_CHUNKS = 1.5
_SHORT_ARRAY_ITEMS = 64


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
        number = int | float | np.integer | np.floating
        if not (self.prefetch is None or (_is_count(self.prefetch) and self.prefetch >= 0)):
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


@dataclass
class Counters:
    ticks: int = 0
    late: int = 0  # ticks that drew on the prefetched actions, because a chunk was overdue
    starved: int = 0  # ticks that got the fallback
    skipped: int = 0  # actions whose ticks had passed when they arrived
    chunks: int = 0
    state_losses: int = 0  # recoveries that took the model's state back in time


class Plan(NamedTuple):
    """The newest chunk. Action `i` is for step `first_step + i`."""

    first_step: int = 0
    observed_at: float = -math.inf
    arrays: dict[str, np.ndarray] = {}  # noqa: RUF012
    actions: tuple[Any, ...] = ()


@dataclass(slots=True)
class Episode:
    """A reset replaces this object, so a chunk in flight lands where no tick looks."""

    number: int
    next_step: int = 0
    plan: Plan = Plan()  # noqa: RUF009


class Moment(NamedTuple):
    """When an observation was made."""

    episode: Episode
    step: int
    at: float


class ActionBuffer(Playback):
    """Takes the place of a session's playback buffer. It holds one plan, and no queue."""

    def __init__(
        self, rate: float, chunk_items: int, options: ControlOptions, errors: deque[Error]
    ) -> None:
        super().__init__(rate, "latest", buffer_chunks=1)
        self.period_s = 1 / rate
        self.chunk_s = chunk_items / rate
        self.prefetch = math.ceil(chunk_items / 4) if options.prefetch is None else options.prefetch
        self.max_age_s = options.max_age or _DEFAULT_MAX_AGE_CHUNKS * self.chunk_s
        self.counters = Counters()
        self.episode = Episode(0)
        self.newest: tuple[Moment, dict[str, Any]] | None = None
        self._options = options
        self._errors = errors
        self._moments: dict[int, Moment] = {}
        self._delays_s = deque([self.period_s], maxlen=_REMEMBERED_DELAYS)

    @property
    def delay_s(self) -> float:
        """From an observation to its chunk, at the worst of late."""
        return min(max(self._delays_s), self.chunk_s)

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
        self.counters.chunks += 1
        self.counters.state_losses += chunk.reset is not None
        moment = self._moments.get(chunk.input_id)
        self._moments = {key: each for key, each in self._moments.items() if key > chunk.input_id}
        if moment is None:
            self.counters.skipped += chunk.items
            return
        self._delays_s.append(now - moment.at)
        try:
            arrays = self._read_actions(chunk)
        except Error as error:
            self._errors.append(error)
            return
        episode, key = moment.episode, self._options.action_key
        if self._options.blend and now <= episode.plan.observed_at + self.max_age_s:
            arrays = {name: self._blend(name, new, moment) for name, new in arrays.items()}
        rows = zip(*arrays.values(), strict=True)
        actions = (dict(zip(arrays, row, strict=True)) if key is None else row[0] for row in rows)
        episode.plan = Plan(moment.step, moment.at, arrays, tuple(actions))
        self.counters.skipped += min(chunk.items, episode.next_step - moment.step)

    def _read_actions(self, chunk: Chunk) -> dict[str, np.ndarray]:
        key = self._options.action_key
        arrays = {name: each for name, each in chunk.data.items() if getattr(each, "ndim", 0)}
        if key is not None and key not in arrays:
            raise Error("model_error", f"action_key is {key!r}, but the arrays are {list(arrays)}")
        arrays = arrays if key is None else {key: arrays[key]}
        for name, array in arrays.items():
            if not np.isfinite(array).all():
                raise Error("model_error", f"the model's {name!r} has a NaN or infinite value")
        return arrays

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


def finite_copy(value: Any, path: tuple[Any, ...] = ()) -> Any:
    """Take an observation out of its owner's hands. Packing it can wait for the I/O thread."""
    if isinstance(value, np.ndarray):
        finite = value.dtype.kind not in "fc" or _is_finite(value)
        value = value.copy()
    elif isinstance(value, dict | list | tuple):
        if len(path) >= MAX_DEPTH:
            raise Error("too_large", f"the observation nests deeper than {MAX_DEPTH} levels")
        if isinstance(value, dict):
            return {key: finite_copy(each, (*path, key)) for key, each in value.items()}
        return [finite_copy(each, (*path, index)) for index, each in enumerate(value)]
    elif isinstance(value, float | np.floating):
        finite = math.isfinite(value)
    elif hasattr(value, "detach"):  # a torch tensor
        tensor = value.float() if str(value.dtype) == "torch.bfloat16" else value
        return finite_copy(tensor.numpy(force=True), path)
    else:
        return bytes(value) if isinstance(value, bytearray) else value
    if not finite:
        name = "observation" + "".join(f"[{step!r}]" for step in path)
        raise Error("bad_input", f"{name} has a NaN or infinite value")
    return value


def _is_finite(array: np.ndarray) -> bool:
    if array.size <= _SHORT_ARRAY_ITEMS and array.dtype.kind == "f":
        # A tick finds the caches cold, and then NumPy's machinery costs more than this does.
        return all(map(math.isfinite, array.ravel().tolist()))
    return bool(np.isfinite(array).all())


def _is_count(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)
