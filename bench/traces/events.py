"""What a trace is, and the lifecycle rules that every trace obeys, whatever its source."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Literal, NamedTuple
from unicodedata import normalize

from tempoact.errors import Error

Kind = Literal["open", "activate", "idle", "close"]

# Anything longer is a timestamp, or a number that lost its decimal point.
MAX_DURATION_S = 7 * 24 * 3600
# Of a trace that is made from a few numbers, where the size of no file bounds it.
MAX_EVENTS = 500_000

Life = list[tuple[float, Kind]]  # one session's events

EVENT_NAMES: dict[Kind, str] = {
    "open": "session_arrival",
    "activate": "user_active",
    "idle": "user_idle",
    "close": "session_departure",
}


class TraceEvent(NamedTuple):
    t_s: float
    session: str
    kind: Kind


@dataclass(frozen=True)
class Trace:
    """Session lifecycles in order of time.

    A session opens once, alternates between `activate` and `idle`, and closes by `duration_s`.
    """

    name: str
    duration_s: float
    events: tuple[TraceEvent, ...]

    def until(self, seconds: float) -> "Trace":
        """The events before `seconds`, with whatever is open then closed."""
        if not seconds > 0:
            raise Error("bad_trace", f"cannot cut a trace at {seconds} s; give a positive time")
        if seconds >= self.duration_s:
            return self
        builder = TraceBuilder()
        for event in self.events:
            if event.t_s < seconds:
                builder.add(*event)
        return builder.finish(self.name, seconds)

    @property
    def peak_open(self) -> int:
        return self._peak("open", ends=("close",))

    @property
    def peak_active(self) -> int:
        return self._peak("activate", ends=("idle", "close"))

    @property
    def active_s(self) -> float:
        """Summed over the sessions."""
        since_s: dict[str, float] = {}
        total_s = 0.0
        for t_s, session, kind in self.events:
            total_s += t_s - since_s.pop(session, t_s)
            if kind == "activate":
                since_s[session] = t_s
        return total_s

    def _peak(self, start: Kind, ends: tuple[Kind, ...]) -> int:
        sessions: set[str] = set()
        peak = 0
        for _, session, kind in self.events:
            if kind == start:
                sessions.add(session)
                peak = max(peak, len(sessions))
            elif kind in ends:
                sessions.discard(session)
        return peak


class TraceFault(Exception):
    """What is wrong with a trace. Each reader on the way up adds where it is."""

    def at(self, place: str) -> "TraceFault":
        return TraceFault(f"{place}: {self}")


class TraceBuilder:
    """Collects events in order of time, and refuses those that cannot happen."""

    def __init__(self) -> None:
        self._events: list[TraceEvent] = []
        self._is_active: dict[str, bool] = {}  # of the open sessions, oldest first
        self._closed: set[str] = set()
        self.now_s = 0.0

    def add(self, t_s: float, session: str, kind: Kind) -> None:
        self._advance(t_s)
        if not session:
            raise TraceFault("the session has no name")
        if session in self._closed:
            raise TraceFault(f"session {session!r} has already left; a new one needs a new name")
        if kind == "open" and session in self._is_active:
            raise TraceFault(f"session {session!r} arrives twice")
        if kind != "open" and session not in self._is_active:
            raise TraceFault(f"session {session!r} has not arrived")

        if kind == "close":
            del self._is_active[session]
            self._closed.add(session)
        elif self._is_active.get(session) == (kind == "activate"):
            return  # repeating the current state changes nothing
        else:
            self._is_active[session] = kind == "activate"
        self._events.append(TraceEvent(t_s, session, kind))

    def add_recorded(self, t_s: float, session: str, event: str, enabled: bool | None) -> None:
        """Add an event as the files spell it, where an arrival also says whether input is on."""
        kind = _KINDS.get(fold(event))
        if kind is None:
            raise TraceFault(f"unknown event {event!r}; use {', '.join(EVENT_NAMES.values())}")
        if kind == "open" and enabled is None:
            raise TraceFault("an arrival needs input_enabled: true or false")
        if (kind, enabled) in (("activate", False), ("idle", True)):
            raise TraceFault(f"{event} contradicts input_enabled {str(enabled).lower()}")
        session = normalize("NFC", session)  # macOS writes an accent as a character of its own
        self.add(t_s, session, kind)
        if kind == "open" and enabled:
            self.add(t_s, session, "activate")

    def finish(self, name: str, duration_s: float | None = None) -> Trace:
        """Close what is still open, at `duration_s` or else at the last event."""
        if duration_s is not None:
            self._advance(float(duration_s))
        for session in list(self._is_active):
            self.add(self.now_s, session, "close")
        return Trace(name, self.now_s, tuple(self._events))

    def _advance(self, t_s: float) -> None:
        if not 0 <= t_s <= MAX_DURATION_S:
            raise TraceFault(f"time {t_s} is not between 0 and {MAX_DURATION_S} s")
        if t_s < self.now_s:
            raise TraceFault(f"time {t_s} comes after {self.now_s}; events must be in time order")
        self.now_s = t_s


def gather_lives(lives: Iterable[Iterable[tuple[float, Kind]]]) -> list[Life]:
    gathered, count = [], 0
    for life in lives:
        gathered.append(list(islice(life, MAX_EVENTS + 1)))
        check_events(count := count + len(gathered[-1]))
    return gathered


def check_events(count: int) -> None:
    if count > MAX_EVENTS:
        raise TraceFault(f"it would have over {MAX_EVENTS:,} events; use less time or fewer users")


def fold(label: str) -> str:
    """A label without its case and punctuation, so that `User Active` matches `user_active`."""
    return re.sub(r"[\W_]+", "", normalize("NFKC", label).casefold())


_KINDS = {fold(name): kind for kind, name in EVENT_NAMES.items()}
