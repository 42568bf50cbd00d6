"""A control loop's options, and the numbers that follow from them once the model is known."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from msgspec import Meta

from tempoact.actors.messages import client
from tempoact.errors import Error
from tempoact.kernels.actions import Guard
from tempoact.sdk.arguments import new_spec, whole
from tempoact.validation import NonNegativeInt, PositiveFloat, PositiveInt, parse_table

_MAX_TICKS_PER_STEP = 1000
_DEFAULT_MAX_AGE_CHUNKS = 1.5
_ROUNDING = 1e-9  # so that a tick that falls on a step belongs to it
_AGELESS_S = 1e12  # stands in for infinity, which no table takes
_SAME_RATE = 1e-6
_UNCHECKED = ("actions", "bounds", "fallback", "on_chunk", "record")  # by their annotations

_Steps = Annotated[int, Meta(ge=1, le=64)]


@dataclass(frozen=True, kw_only=True)
class ControlOptions:
    """The keywords of `Client.control`. See docs/robots.md."""

    model: str | None = None
    """Which of the server's models to open. The default is the first."""
    label: str = ""
    """Text by which the status and the log show the session."""
    seed: int = 0
    """The seed that the model's `open` gets."""
    priority: client.Priority = "high"
    """The session's priority, as for `Client.open`."""
    actions: Any = None
    """The kinds of an action's columns, as for `Model.actions`. The default is the model's.
    `servo_rate` and `blend` need them."""
    bounds: Any = None
    """The limits `(low, high)` of an action. Each is one number, or one for each column. A chunk
    that passes them is refused whole. For several outputs, give a dict by name."""
    rate: float | None = None
    """The rate that you expect of the model. The loop does not open on a model with another."""
    speed: Annotated[float, Meta(ge=1e-6, le=1e3)] = 1.0
    """How many times as fast as the model's rate to play its steps. This changes how fast the robot
    moves."""
    servo_rate: PositiveFloat | None = None
    """Ticks a second, if the servo is faster than the policy. Actions are then interpolated, and
    the robot's speed stays the same."""
    wait_s: Annotated[float, Meta(gt=0, le=3600)] | None = None
    """How long each tick waits for the action made from its own observation. By default, a tick
    never waits. A policy that makes one action at a time needs this."""
    horizon: PositiveInt | None = None
    """How many of a chunk's actions to play. The default is all. A short horizon reacts sooner, and
    needs more calls."""
    weight: PositiveFloat = 1.0
    """What this robot's starved ticks count for beside those of others, from 0.01 to 100."""
    when_starved: Literal["advance", "wait"] = "advance"
    """With `"wait"`, the step stands still while the robot has no action, so its next chunk loses
    no rows. That suits an arm that stops, but not a plant that moves on."""
    prefetch: NonNegativeInt | None = None
    """How many actions should be left when the next chunk arrives. The default is a quarter of the
    horizon. A larger value covers longer delays, and costs more calls."""
    blend: Annotated[float, Meta(ge=0, lt=1)] = 0.0
    """The weight of the old chunk where two overlap. With 0, the new one replaces it."""
    fallback: Any = None
    """What a tick returns when it has no fresh action. This is a value, a function of the
    observation, or `"hold"` for the episode's last fresh action, which is `None` before the first.
    """
    latch: bool = False
    """Whether to go on returning the fallback after a starved tick, until you call `clear`."""
    max_age: PositiveFloat | None = None
    """The seconds after its observation at which an action is too old, even if its step has not
    passed. The default is the duration of 1.5 chunks, plus `wait_s`."""
    action_key: str | None = "actions"
    """The output whose row is the action. With `None`, the action is a dict with a row of every
    array."""
    history: _Steps | Annotated[dict[str, _Steps], Meta(min_length=1)] | None = None
    """How many steps of each key to send, stacked with the newest last. A dict such
    as `{"joints": 4}` stacks only those keys."""
    allow_nonfinite: Sequence[str] = ()
    """The keys that may hold NaN and infinity, with all below them. Each is a key at any depth,
    such as `"depth"`, or a path from the top, such as `"wrist.depth"`."""
    encoding: Literal["raw", "jpeg"] = "raw"
    """With `"jpeg"`, camera images are compressed at quality 90. Both ends then need the `jpeg`
    extra."""
    reopen: bool = False
    """Whether the loop opens a new session by itself after losing its own, and moves to a new
    version of the model. The model's state then starts afresh."""
    on_chunk: Any = None
    """A function that gets every `ActionChunk`. It runs on a thread of its own, and may fall 64 MiB
    behind."""
    record: Any = None
    """A folder that gets a recording of each episode. See docs/robots.md#record-episodes."""

    @property
    def waits(self) -> bool:
        return self.when_starved == "wait"

    @property
    def list_key(self) -> str:
        """The output that `actions` and `bounds` are of, unless they are dicts."""
        return self.action_key or "actions"

    @property
    def history_steps(self) -> int:
        """How many steps' observations one input draws on."""
        if isinstance(self.history, Mapping):
            return max(self.history.values())
        return self.history or 1


def parse_options(given: Mapping[str, Any]) -> ControlOptions:
    if "name" in given:
        text = "a control loop cannot have a name, since it is never stored; use 'label'"
        raise Error("bad_input", f"control(): {text}")
    own = {name: given[name] for name in _UNCHECKED if name in given}
    table = {name: _plain(each) for name, each in given.items() if name not in own}
    if isinstance(table.get("allow_nonfinite"), str):
        table["allow_nonfinite"] = [table["allow_nonfinite"]]
    if table.get("max_age") == math.inf:
        table["max_age"] = _AGELESS_S
    options = replace(parse_table(ControlOptions, table, "control()", "bad_input"), **own)
    if isinstance(options.fallback, str) and options.fallback != "hold":
        raise Error("bad_input", "control(): 'fallback' must be an action, a function or 'hold'")
    if not (options.on_chunk is None or callable(options.on_chunk)):
        raise Error("bad_input", "control(): 'on_chunk' must be a function")
    try:
        Guard(options.actions, options.bounds, options.list_key)
    except ValueError as error:
        raise Error("bad_input", f"control(): {error}") from None
    return options


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: whole(each) for key, each in value.items()}
    value = whole(value)
    return list(value) if isinstance(value, Collection) and not isinstance(value, str) else value


def control_spec(init: Any, options: ControlOptions) -> client.Open:
    return new_spec(
        init,
        model=options.model,
        label=options.label,
        seed=options.seed,
        priority=options.priority,
        reopen=options.reopen,
        control=client.Control(options.horizon, options.weight, options.waits, options.speed),
    )


class Cadence:
    """A step is one row of a chunk. A tick is the same, unless the servo is faster."""

    def __init__(self, options: ControlOptions, assigned: client.Assigned) -> None:
        rate, items = assigned.rate, assigned.chunk_items
        _check_rate(options, rate / options.speed)
        self.tick_rate = float(options.servo_rate or rate)
        if not rate <= self.tick_rate <= _MAX_TICKS_PER_STEP * rate:
            text = f"1 to {_MAX_TICKS_PER_STEP} times the policy's rate of {rate:g}"
            raise Error("bad_input", f"servo_rate must be {text}, not {self.tick_rate:g}")
        if (options.horizon or 0) > items:
            raise Error("bad_input", f"horizon is {options.horizon}, but a chunk has {items} rows")
        self.chunk_items = items
        horizon = self.horizon = options.horizon or items
        if horizon == 1 and not options.wait_s:
            cause = "horizon is 1" if options.horizon else "the model's chunk_items is 1"
            text = f"{cause}, so each action's step has passed when it arrives. Give wait_s"
            raise Error("bad_input", f"{text}, for which a tick then waits for its own action")
        self.step_s = 1 / rate
        self.tick_s = 1 / self.tick_rate
        self.steps_per_tick = rate / self.tick_rate
        self.horizon_s = horizon / rate
        self.prefetch = math.ceil(horizon / 4) if options.prefetch is None else options.prefetch
        self.prefetch_s = self.prefetch / rate
        usual_age_s = _DEFAULT_MAX_AGE_CHUNKS * items / rate + (options.wait_s or 0.0)
        self.max_age_s = options.max_age or usual_age_s
        # The longest delay from an observation to its chunk that starves no tick.
        self.allowed_s = options.wait_s or min(self.horizon_s, self.max_age_s) / 2

    def step_of(self, tick: int) -> int:
        return int(tick * self.steps_per_tick + _ROUNDING)

    def first_tick_of(self, step: int) -> int:
        return math.ceil((step - _ROUNDING) / self.steps_per_tick)


def _check_rate(options: ControlOptions, rate: float) -> None:
    if options.rate is not None and not math.isclose(options.rate, rate, rel_tol=_SAME_RATE):
        text = f"rate is {options.rate:g}, but the model's is {rate:g}, and another would change"
        cure = "give servo_rate to tick more often, or speed to move faster or slower on purpose"
        raise Error("bad_input", f"{text} how fast the robot moves: {cure}")
