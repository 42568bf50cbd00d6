"""From a chunk to a plan, which has one action ready for each tick."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from unicodedata import normalize

import numpy as np

from tempoact.arrays import as_array
from tempoact.errors import Error
from tempoact.kernels.actions import (
    ANY_OUTPUT,
    EXAMPLE,
    Declared,
    Guard,
    ShapeError,
    columns_of,
    parse_actions,
)
from tempoact.sdk.control.columns import merge_columns
from tempoact.sdk.control.mixing import mix
from tempoact.sdk.control.options import Cadence, ControlOptions
from tempoact.sdk.results import Reset, Timing

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class LoopTiming(Timing):
    """With `queue_s` and `compute_s`, these make up the time from an observation to its chunk."""

    upload_s: float
    """The time until the worker had the observation."""
    return_s: float
    """The time from the end of the model's call until the chunk arrived."""


@dataclass(frozen=True, eq=False)
class ActionChunk:
    """A whole chunk, as the model made it. Row `i` of its arrays is for `step + i`."""

    index: int
    """Its number among the loop's chunks, over all its episodes and sessions."""
    episode: int
    """The episode of the observation that it was made from."""
    step: int
    """The step of that observation."""
    version: str
    """The fingerprint of the model that made it."""
    reset: Reset | None
    """How the model's state changed just before it, as for `Chunk.reset`."""
    timing: LoopTiming
    """Its `LoopTiming`."""
    data: dict[str, Any] = field(repr=False)
    """The model's whole output."""


@dataclass(slots=True)
class ActionPlan:
    """The newest chunk, which never changes. Action `i` is for the tick `first_tick + i`."""

    chunk: ActionChunk | None = None
    first_tick: int = 0
    observed_at: float = -math.inf
    expires_at: float = -math.inf
    arrays: Arrays = field(default_factory=dict)  # with a row for each step
    actions: tuple[Any, ...] = ()


class ActionPlanner:
    """A loop has one, so that its actions keep their shape through episodes and sessions."""

    def __init__(self, options: ControlOptions, cadence: Cadence, models: Declared) -> None:
        """`models` has the columns as the model declares them."""
        self._options = options
        self._cadence = cadence
        self._key = options.action_key and normalize("NFC", options.action_key)
        self._mixer = "blend" if options.blend else "servo_rate" * (cadence.steps_per_tick != 1)
        try:
            own = parse_actions(options.actions, options.list_key)
            declared = merge_columns(own, models, self._key)
            self._guard = Guard(declared, options.bounds, options.list_key)
            for name, action in self._numbers_in(options.fallback).items():
                self._guard.expect_like(name, action)
        except ValueError as error:
            raise Error("bad_input", f"control(): {error}") from None
        self.check_fallback(options.fallback)
        if self._mixer and not declared:
            raise self._undeclared("bad_input", "the actions")

    def check_fallback(self, fallback: Any) -> None:
        for name, action in self._numbers_in(fallback).items():
            if fault := self._guard.find_fault(name, action):
                raise Error("bad_input", f"the fallback {fault}")

    def make(
        self, chunk: ActionChunk, old: ActionPlan, observed_at: float, expires_at: float
    ) -> ActionPlan:
        """Raise if the robot may not play the chunk. `old` is the plan to blend with."""
        arrays = by_tick = self._select(chunk.data)
        self._check_axis(arrays, chunk.data)
        self._guard.check(arrays)
        if self._mixer:
            if self._options.blend and old.chunk:
                passed = chunk.step - old.chunk.step
                arrays = {x: self._blend(x, old.arrays[x][passed:], arrays[x]) for x in arrays}
            by_tick = {x: self._interpolate(x, arrays[x], chunk.step) for x in arrays}
            self._guard.check(by_tick)  # the short way round may lead out of bounds
        if self._key is None:
            rows = zip(*by_tick.values(), strict=True)
            actions = tuple(dict(zip(by_tick, row, strict=True)) for row in rows)
        else:
            actions = tuple(*by_tick.values())
        first_tick = self._cadence.first_tick_of(chunk.step)
        return ActionPlan(chunk, first_tick, observed_at, expires_at, arrays, actions)

    def _numbers_in(self, fallback: Any) -> Arrays:
        """By output. Anything else is the robot's own sign that it has no action."""
        by_name = fallback if isinstance(fallback, Mapping) else {self._key: fallback}
        numbers = {}
        for name, each in by_name.items():
            with suppress(ValueError):
                if (array := as_array(each)) is not None and array.dtype.kind in "biuf":
                    numbers[normalize("NFC", str(name or ANY_OUTPUT))] = array
        return numbers

    def _select(self, data: dict[str, Any]) -> Arrays:
        key, horizon = self._key, self._options.horizon
        arrays = {name: each[:horizon] for name, each in data.items() if getattr(each, "ndim", 0)}
        if key is not None and key not in arrays:
            arrays = {normalize("NFC", name): each for name, each in arrays.items()}
        if not arrays or (key is not None and key not in arrays):
            raise Error("model_error", f"action_key is {key!r}, but the arrays are {list(arrays)}")
        return arrays if key is None else {key: arrays[key]}

    def _check_axis(self, arrays: Arrays, data: dict[str, Any]) -> None:
        """The numbers of a lone action must not pass for the steps of a chunk."""
        if any(rows.ndim > 1 for rows in arrays.values()):
            return
        count = next(len(each) for each in data.values() if getattr(each, "ndim", 0))
        if count != (items := self._cadence.chunk_items):
            text = f"the model's actions have the shape [{count}], but its chunk_items is {items}"
            raise ShapeError(
                "model_error", f"{text}: return [1, {count}] for one action, or [{count}, 1]"
            )

    def _blend(self, name: str, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        if not (count := min(len(old), len(new))):
            return new
        mixed = self._mix(name, new[:count], old[:count], np.full(count, self._options.blend))
        return np.concatenate([mixed, new[count:]])

    def _interpolate(self, name: str, rows: np.ndarray, step: int) -> np.ndarray:
        """A row for each tick. The last step's ticks hold."""
        cadence = self._cadence
        ticks = range(cadence.first_tick_of(step), cadence.first_tick_of(step + len(rows)))
        before = np.array([cadence.step_of(tick) - step for tick in ticks]).clip(0, len(rows) - 1)
        after = np.minimum(before + 1, len(rows) - 1)
        shares = (np.array(ticks) * cadence.steps_per_tick - step - before).clip(0, 1)
        between = self._mix(name, rows[before], rows[after], shares * (after > before))
        between.flags.writeable = False
        return between

    def _mix(self, name: str, start: np.ndarray, end: np.ndarray, shares: np.ndarray) -> np.ndarray:
        if not (columns := columns_of(self._guard.declared, name)) and start.dtype.kind == "f":
            raise self._undeclared("model_error", repr(name))
        return mix(columns, start, end, shares)

    def _undeclared(self, code: Any, what: str) -> Error:
        text = f"{self._mixer} mixes actions, so it must know what the columns of {what} are"
        return Error(code, f"{text}: give {EXAMPLE}, to control(), to wrap() or in the model")
