"""A control loop's options, and the numbers that follow from them once the model is known."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from tempoact.actors.messages import client
from tempoact.errors import Error
from tempoact.sdk import operations
from tempoact.sdk.arguments import plain, whole

MAX_HISTORY = 64
_MAX_TICKS_PER_STEP = 1000
_DEFAULT_MAX_AGE_CHUNKS = 1.5
_ROUNDING = 1e-9  # so that a tick that falls on a step belongs to it


@dataclass(frozen=True, kw_only=True)
class ControlOptions:
    """docs/robots.md explains each."""

    model: str | None = None
    label: str = ""
    seed: int = 0
    priority: client.Priority = "high"
    rate: float | None = None
    servo_rate: float | None = None
    horizon: int | None = None
    weight: float = 1.0
    when_starved: Literal["advance", "wait"] = "advance"
    prefetch: int | None = None
    blend: float = 0.0
    fallback: Any = None
    max_age: float | None = None
    action_key: str | None = "actions"
    history: int | Mapping[str, int] | None = None
    allow_nonfinite: Collection[str] = ()
    encoding: Literal["raw", "jpeg"] = "raw"
    reopen: bool = False
    on_chunk: Callable[[Any], object] | None = None

    def __post_init__(self) -> None:
        def accept(
            name: str, convert: Callable[[Any], Any], is_valid: Callable[[Any], bool], wanted: str
        ) -> None:
            given = getattr(self, name)
            if given is None and getattr(ControlOptions, name) is None:
                return
            if not is_valid(value := convert(given)):
                raise Error("bad_input", f"{name} must be {wanted}, not {given!r:.60}")
            object.__setattr__(self, name, value)

        def choose(name: str, *choices: object) -> None:
            wanted = " or ".join(map(repr, choices))
            accept(name, plain, lambda x: isinstance(x, str | bool) and x in choices, wanted)

        accept("servo_rate", plain, _is_positive, "a positive number of ticks a second")
        accept("horizon", whole, _is_count, "a number of actions, 1 or more")
        accept("weight", plain, _is_positive, "a positive number")
        accept("prefetch", whole, lambda x: _is_count(x, 0), "a number of actions, 0 or more")
        accept("blend", plain, _is_share, "at least 0 and less than 1")
        accept("max_age", plain, _is_positive, "a positive number of seconds")
        accept("fallback", lambda x: x, _is_fallback, 'an action, a function or "hold"')
        accept("action_key", plain, _is_key, "the name of an output, or None")
        accept("history", _as_history, _is_history, f"1 to {MAX_HISTORY} steps, or a dict of those")
        accept("allow_nonfinite", _as_names, _is_names, "a list of the observation's keys")
        accept("on_chunk", lambda x: x, callable, "a function")
        choose("when_starved", "advance", "wait")
        choose("encoding", "raw", "jpeg")
        choose("reopen", False, True)

    @property
    def waits(self) -> bool:
        return self.when_starved == "wait"

    @property
    def history_steps(self) -> int:
        """How many steps' observations one input draws on."""
        if isinstance(self.history, Mapping):
            return max(self.history.values())
        return self.history or 1


def control_spec(init: Any, options: ControlOptions) -> client.Open:
    return operations.new_spec(
        init,
        model=options.model,
        label=options.label,
        seed=options.seed,
        priority=options.priority,
        rate=options.rate,
        reopen=options.reopen,
        control=client.Control(options.horizon, options.weight, options.waits),
    )


class Cadence:
    """A step is one row of a chunk. A tick is the same, unless the servo is faster."""

    def __init__(self, options: ControlOptions, assigned: client.Assigned) -> None:
        rate, items = assigned.rate, assigned.chunk_items
        self.tick_rate = float(options.servo_rate or rate)
        if not rate <= self.tick_rate <= _MAX_TICKS_PER_STEP * rate:
            text = f"1 to {_MAX_TICKS_PER_STEP} times the policy's rate of {rate:g}"
            raise Error("bad_input", f"servo_rate must be {text}, not {self.tick_rate:g}")
        if (options.horizon or 0) > items:
            raise Error("bad_input", f"horizon is {options.horizon}, but a chunk has {items} rows")
        horizon = options.horizon or items
        self.step_s = 1 / rate
        self.tick_s = 1 / self.tick_rate
        self.steps_per_tick = rate / self.tick_rate
        self.horizon_s = horizon / rate
        self.prefetch = math.ceil(horizon / 4) if options.prefetch is None else options.prefetch
        self.prefetch_s = self.prefetch / rate
        self.max_age_s = options.max_age or _DEFAULT_MAX_AGE_CHUNKS * items / rate

    def step_of(self, tick: int) -> int:
        return int(tick * self.steps_per_tick + _ROUNDING)

    def first_tick_of(self, step: int) -> int:
        return math.ceil((step - _ROUNDING) / self.steps_per_tick)


def _is_count(value: Any, least: int = 1) -> bool:
    return type(value) is int and value >= least


def _is_positive(value: Any) -> bool:
    return isinstance(value, int | float) and value > 0


def _is_share(value: Any) -> bool:
    return isinstance(value, int | float) and 0 <= value < 1


def _is_fallback(value: Any) -> bool:
    return not isinstance(value, str) or value == "hold"


def _is_key(value: Any) -> bool:
    return isinstance(value, str | None)


def _as_history(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: whole(each) for key, each in value.items()}
    return whole(value)


def _is_history(value: Any) -> bool:
    counts = list(value.values()) if isinstance(value, dict) else [value]
    return bool(counts) and all(_is_count(each) and each <= MAX_HISTORY for each in counts)


def _as_names(value: Any) -> Any:
    if isinstance(value, str):
        return (value,)
    return tuple(value) if isinstance(value, Collection) else value


def _is_names(value: Any) -> bool:
    return isinstance(value, tuple) and all(isinstance(each, str) for each in value)
