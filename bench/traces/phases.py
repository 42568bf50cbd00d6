"""Turn phases of "so many users for so long" into lifecycle events."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from random import Random

from tempoact.bench.traces.events import (
    Kind,
    Life,
    Trace,
    TraceBuilder,
    TraceFault,
    check_events,
    gather_lives,
)

_MOST_TURNS = 10_000_000  # a user takes one in each phase, and one for each chance of a break


@dataclass(frozen=True)
class Phase:
    duration_s: float
    users: int
    active_share: float
    arrival_window_s: float
    departure_window_s: float
    toggle_window_s: float


@dataclass(frozen=True)
class Habits:
    """How often an active user sends input, and takes a short break instead."""

    interval_s: float
    jitter_s: float
    idle_probability: float
    idle_min_s: float
    idle_max_s: float


def expand_phases(name: str, phases: Sequence[Phase], habits: Habits | None, seed: int) -> Trace:
    interval_s = habits.interval_s if habits else math.inf
    if sum(each.users * (1 + each.duration_s / interval_s) for each in phases) > _MOST_TURNS:
        text = f"its users would take over {_MOST_TURNS:,} turns"
        raise TraceFault(f"{text}; use less time, fewer users or a longer interval_seconds")
    lives, duration_s = _lives(phases)
    if habits:
        lives = gather_lives(
            _with_breaks(life, habits, Random(seed + i)) for i, life in enumerate(lives)
        )
    events = [
        (round(t_s, 6), f"user-{i:03d}", kind) for i, life in enumerate(lives) for t_s, kind in life
    ]
    builder = TraceBuilder()
    # The sort is stable, so a user who leaves makes room before a newer one arrives.
    for event in sorted(events, key=lambda event: event[0]):
        builder.add(*event)
    return builder.finish(name, round(duration_s, 6))


def _lives(phases: Sequence[Phase]) -> tuple[list[Life], float]:
    """Each user's events, in order of arrival, and the time at which the last phase ends."""
    lives: list[Life] = []
    present: list[Life] = []  # oldest first; the oldest are also the ones kept active
    start_s, events = 0.0, 0
    for phase in phases:
        active = round(phase.users * phase.active_share)
        present, leaving = present[: phase.users], present[phase.users :][::-1]
        for t_s, life in _spread(leaving, start_s, phase.departure_window_s):
            life.append((t_s, "close"))

        toggling = [life for i, life in enumerate(present) if _is_active(life) != (i < active)]
        for t_s, life in _spread(toggling, start_s, phase.toggle_window_s):
            life.append((t_s, "idle" if _is_active(life) else "activate"))

        arriving: list[Life] = [[] for _ in range(phase.users - len(present))]
        for t_s, life in _spread(arriving, start_s, phase.arrival_window_s):
            life.append((t_s, "open"))
            if len(present) < active:
                life.append((t_s, "activate"))
            present.append(life)
        lives += arriving
        check_events(events := events + len(toggling) + sum(map(len, arriving)) + len(arriving))
        start_s += phase.duration_s

    for life in present:
        life.append((start_s, "close"))
    return lives, start_s


def _is_active(life: Life) -> bool:
    return life[-1][1] == "activate"


def _spread(lives: list[Life], start_s: float, window_s: float) -> Iterator[tuple[float, Life]]:
    for k, life in enumerate(lives):
        yield start_s + k * window_s / max(1, len(lives) - 1), life


def _with_breaks(life: Life, habits: Habits, rng: Random) -> Iterator[tuple[float, Kind]]:
    for (t_s, kind), (end_s, _) in pairwise(life):
        yield t_s, kind
        while kind == "activate":
            t_s += habits.interval_s + rng.uniform(-habits.jitter_s, habits.jitter_s)
            if t_s >= end_s:
                break
            if rng.random() < habits.idle_probability:
                yield t_s, "idle"
                t_s += rng.uniform(habits.idle_min_s, habits.idle_max_s)
                if t_s < end_s:
                    yield t_s, "activate"
    yield life[-1]
