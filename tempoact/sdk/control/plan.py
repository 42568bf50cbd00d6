"""From a chunk to a plan, which has one action ready for each tick."""

import math
from dataclasses import dataclass, field
from typing import Any
from unicodedata import normalize

import numpy as np

from tempoact.arrays import find_nonfinite
from tempoact.errors import Error
from tempoact.sdk.control.options import Cadence, ControlOptions
from tempoact.sdk.results import Reset, Timing

Arrays = dict[str, np.ndarray]
Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class LoopTiming(Timing):
    """With `queue_s` and `compute_s`, these make up the time from an observation to its chunk."""

    upload_s: float
    return_s: float


@dataclass(frozen=True, eq=False)
class ActionChunk:
    """A whole chunk, as the model made it. Row `i` of its arrays is for `step + i`."""

    index: int  # counts the loop's chunks, over all its episodes and sessions
    episode: int
    step: int  # of the observation that it was made from
    version: str
    reset: Reset | None
    timing: LoopTiming
    data: dict[str, Any] = field(repr=False)


@dataclass(frozen=True, slots=True)
class ActionPlan:
    """The newest chunk. Action `i` is for the tick `first_tick + i`."""

    chunk: ActionChunk | None = None
    first_tick: int = 0
    observed_at: float = -math.inf
    expires_at: float = -math.inf
    arrays: Arrays = field(default_factory=dict)  # with a row for each step
    actions: tuple[Any, ...] = ()

    @property
    def shapes(self) -> Shapes:
        return {name: each.shape[1:] for name, each in self.arrays.items()}


class ActionPlanner:
    def __init__(self, options: ControlOptions, cadence: Cadence) -> None:
        self._options = options
        self._cadence = cadence

    def make(
        self, chunk: ActionChunk, old: ActionPlan, observed_at: float, expires_at: float
    ) -> ActionPlan:
        """Raise if the chunk has no usable actions. `old` is the plan to blend with."""
        arrays = self._select(chunk.data)
        if self._options.blend and old.chunk:
            passed = chunk.step - old.chunk.step
            arrays = {
                name: self._blend(old.arrays[name][passed:], new) if name in old.arrays else new
                for name, new in arrays.items()
            }
        if fault := find_nonfinite(arrays, "the model's output"):
            raise Error("model_error", fault)
        rows = zip(*(self._interpolate(each, chunk.step) for each in arrays.values()), strict=True)
        named = self._options.action_key is None
        actions = tuple(dict(zip(arrays, row, strict=True)) if named else row[0] for row in rows)
        first_tick = self._cadence.first_tick_of(chunk.step)
        return ActionPlan(chunk, first_tick, observed_at, expires_at, arrays, actions)

    def _select(self, data: dict[str, Any]) -> Arrays:
        key, horizon = self._options.action_key, self._options.horizon
        arrays = {name: each[:horizon] for name, each in data.items() if getattr(each, "ndim", 0)}
        if not all(map(len, arrays.values())):
            raise Error("model_error", "the model's chunk has no actions")
        if key is not None and key not in arrays:
            key = {normalize("NFC", name): name for name in arrays}.get(normalize("NFC", key), key)
        if not arrays or (key is not None and key not in arrays):
            raise Error("model_error", f"action_key is {key!r}, but the arrays are {list(arrays)}")
        return arrays if key is None else {key: arrays[key]}

    def _blend(self, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        if old.shape[1:] != new.shape[1:] or new.dtype.kind != "f":
            return new  # a discrete action has no average
        old, weight, mixed = old[: len(new)], self._options.blend, new.copy()
        mixed[: len(old)] = weight * old + (1 - weight) * new[: len(old)]
        mixed.flags.writeable = False
        return mixed

    def _interpolate(self, rows: np.ndarray, step: int) -> np.ndarray:
        """A row for each tick. The last step's ticks, and those of a discrete action, hold."""
        cadence = self._cadence
        if cadence.steps_per_tick == 1:
            return rows
        ticks = range(cadence.first_tick_of(step), cadence.first_tick_of(step + len(rows)))
        before = np.array([cadence.step_of(tick) - step for tick in ticks]).clip(0, len(rows) - 1)
        between: np.ndarray = rows[before]
        if rows.dtype.kind == "f":
            share = (np.array(ticks) * cadence.steps_per_tick - step - before).clip(0, 1)
            change = rows[np.minimum(before + 1, len(rows) - 1)].astype(float) - between
            between = (between + (change.T * share).T).astype(rows.dtype)
        between.flags.writeable = False
        return between
