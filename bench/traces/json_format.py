"""The two JSON forms of a workload: explicit lifecycle events, or phases that imply them."""

import json
import math
from typing import Any

from tempoact.bench.traces.csv_format import parse_flag, parse_number
from tempoact.bench.traces.events import MAX_DURATION_S, Trace, TraceBuilder, TraceFault, fold
from tempoact.bench.traces.phases import Habits, Phase, expand_phases

_MAX_USERS = 20_000  # the load generator needs some kilobytes for each
_MIN_INTERVAL_S = 0.001


def parse_json(text: str, name: str) -> Trace:
    try:
        root = _Object(json.loads(text), "")
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise TraceFault(f"{place}: not valid JSON ({error.msg})") from None
    except (RecursionError, ValueError):
        raise TraceFault("the JSON is nested too deeply, or has an endless number") from None

    lifecycle = root.child("lifecycle_trace")
    if lifecycle.get("events") is not None:
        return _lifecycle(lifecycle, name)
    if root.get("phases") is None:
        raise TraceFault("expected lifecycle_trace.events or phases")
    phases = [_phase(phase) for phase in root.children("phases")]
    habits = _habits(root.child("session").child("control"))
    return expand_phases(name, phases, habits, root.whole("seed", 0, low=-math.inf))


class _Object:
    """A JSON object that knows its place in the file, and ignores the letter case of its keys."""

    def __init__(self, value: object, place: str) -> None:
        if not isinstance(value, dict):
            raise TraceFault(f"{place or 'the file'} must be a JSON object")
        self.place = place
        self._fields = {fold(key): field for key, field in value.items()}

    def get(self, key: str) -> Any:
        return self._fields.get(fold(key))

    def child(self, key: str) -> "_Object":
        value = self.get(key)
        return _Object({} if value is None else value, self._path(key))

    def children(self, key: str) -> list["_Object"]:
        values = self.get(key)
        if not isinstance(values, list):
            raise self.fault(key, "must be a list")
        return [_Object(value, f"{self._path(key)}[{i}]") for i, value in enumerate(values)]

    def text(self, key: str) -> str:
        value = self.get(key)
        if type(value) is float and value.is_integer():  # a data frame's form of a numeric id
            value = int(value)
        if type(value) not in (str, int):
            raise self.fault(key, "is missing" if value is None else "must be text")
        return str(value).strip()

    def number(
        self, key: str, default: float | None = None, low: float = 0, high: float = MAX_DURATION_S
    ) -> float:
        value = self.get(key)
        if value is None and default is None:
            raise self.fault(key, "is missing")
        # Quoted numbers are welcome, but nothing here says what the comma in "1,234" means.
        text = str(default if value is None else value)
        number = parse_number(self._path(key), text, None if "," in text else ".")
        if not low <= number <= high:
            raise self.fault(key, f"is {number:g}, but must be between {low:g} and {high:g}")
        return number

    def whole(
        self, key: str, default: int | None = None, low: float = 0, high: float = math.inf
    ) -> int:
        number = self.number(key, default, low, high)
        if not number.is_integer():
            raise self.fault(key, "must be a whole number")
        return int(number)

    def fault(self, key: str, problem: str) -> TraceFault:
        return TraceFault(f"{self._path(key)} {problem}")

    def _path(self, key: str) -> str:
        return f"{self.place}.{key}" if self.place else key


def _lifecycle(lifecycle: _Object, name: str) -> Trace:
    builder = TraceBuilder()
    for event in lifecycle.children("events"):
        t_s = event.number("offset_seconds")
        session, kind = event.text("trace_session_id"), event.text("event")
        try:
            builder.add_recorded(t_s, session, kind, parse_flag(str(event.get("input_enabled"))))
        except TraceFault as fault:
            raise fault.at(event.place) from None
    last_s = builder.now_s
    return builder.finish(name, lifecycle.number("duration_seconds", last_s, low=last_s))


def _phase(phase: _Object) -> Phase:
    duration_s = phase.number("duration_seconds")
    return Phase(
        duration_s=duration_s,
        users=phase.whole("target_users", high=_MAX_USERS),
        active_share=phase.number("active_input_fraction", 1, high=1),
        arrival_window_s=phase.number("arrival_window_seconds", 0, high=duration_s),
        departure_window_s=phase.number("departure_window_seconds", 0, high=duration_s),
        toggle_window_s=phase.number("input_transition_window_seconds", 0, high=duration_s),
    )


def _habits(control: _Object) -> Habits | None:
    idle_probability = control.number("idle_probability", 0, high=1)
    if not idle_probability:
        return None
    interval_s = control.number("interval_seconds", 0.5, low=_MIN_INTERVAL_S)
    idle_min_s = control.number("idle_min_seconds")
    return Habits(
        interval_s=interval_s,
        jitter_s=control.number("jitter_seconds", 0, high=interval_s),
        idle_probability=idle_probability,
        idle_min_s=idle_min_s,
        idle_max_s=control.number("idle_max_seconds", low=idle_min_s),
    )
