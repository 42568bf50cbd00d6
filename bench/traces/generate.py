"""Seeded workloads with the habits of real users.

A trace has as many seats as its peak. While a seat is in demand, each session that leaves it is
replaced at once; the shape decides when that is. The habits are fitted to the public trace of
Tele-AI/TeleFuser. Every draw is a `Random.random()`, the one stream that Python promises to keep.
"""

import argparse
import csv
import io
import math
from collections.abc import Iterator, Sequence
from os import PathLike
from pathlib import Path
from random import Random
from typing import Literal, get_args

from tempoact.bench.traces.csv_format import COLUMNS
from tempoact.bench.traces.events import (
    EVENT_NAMES,
    MAX_DURATION_S,
    Kind,
    Life,
    Trace,
    TraceBuilder,
    TraceFault,
    gather_lives,
)
from tempoact.errors import Error
from tempoact.files import write_file

Shape = Literal["waves", "steady", "all-active"]
_Span = tuple[float, float]

_WAVE_S = 600.0
_LESSER_CRESTS = (0.4, 0.65)  # as shares of the peak
_FILL_S = 2.0

_ARRIVES_ACTIVE = 0.65
_MEAN_ACTIVE_S = 18.0  # departures cut bursts short, to about 13 s
_MEAN_IDLE_S = 23.0
# Lifetimes are Weibull: many sessions only glance in, and a few stay for minutes.
_LIFETIME_SCALE_S = 35.0
_LIFETIME_SHAPE = 0.7


def generate_trace(
    seed: int, duration_s: float, peak_sessions: int, shape: Shape = "waves"
) -> Trace:
    """A trace that has `peak_sessions` open at its busiest.

    With `waves`, demand swells and ebbs every ten minutes or so. With `steady`, every seat is
    taken within two seconds and stays taken. `all-active` is the same, but nobody idles or leaves.
    """
    if not 1 <= duration_s <= MAX_DURATION_S:
        raise Error("bad_trace", f"the duration must be between 1 and {MAX_DURATION_S} s")
    if peak_sessions < 1:
        raise Error("bad_trace", "the peak must be at least one session")
    if shape not in get_args(Shape):
        raise Error("bad_trace", f"the shape must be one of {', '.join(get_args(Shape))}")

    try:
        lives = gather_lives(_lives(Random(seed), duration_s, peak_sessions, shape))
    except TraceFault as fault:
        raise Error("bad_trace", f"cannot make that trace: {fault}") from None
    lives.sort(key=lambda life: life[0][0])
    events = [(t_s, f"s{i:04d}", kind) for i, life in enumerate(lives) for t_s, kind in life]
    builder = TraceBuilder()
    # The sort is stable, so a seat is left before it is taken again.
    for t_s, session, kind in sorted(events, key=lambda event: event[0]):
        # Whole milliseconds hide the last-bit differences between platforms' logarithms.
        builder.add(round(float(t_s), 3), session, kind)
    return builder.finish(f"{shape}-peak{peak_sessions}-seed{seed}")


def write_trace(trace: Trace, path: str | PathLike[str]) -> None:
    """Write the lifecycle CSV, whose duration is the time of its last event."""
    rows: list[list[str]] = []
    for t_s, session, kind in trace.events:
        if kind == "activate" and rows[-1] == [repr(t_s), session, EVENT_NAMES["open"], "false"]:
            rows[-1][-1] = "true"
        else:
            enabled = {"activate": "true", "close": ""}.get(kind, "false")
            rows.append([repr(t_s), session, EVENT_NAMES[kind], enabled])
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([COLUMNS, *rows])
    write_file(Path(path), text.getvalue().encode(), "bad_trace")


def _lives(rng: Random, duration_s: float, peak_sessions: int, shape: Shape) -> Iterator[Life]:
    crests = _crests(rng, duration_s, peak_sessions)
    for seat in range(peak_sessions):
        filled_s = min(_FILL_S, duration_s / 2) * seat / peak_sessions
        if shape == "all-active":
            yield [(filled_s, "open"), (filled_s, "activate"), (duration_s, "close")]
        elif shape == "steady":
            yield from _occupants(rng, [(filled_s, duration_s)], duration_s)
        else:
            yield from _occupants(rng, _in_demand(seat, crests, duration_s), duration_s)


def _crests(rng: Random, duration_s: float, peak_sessions: int) -> list[float]:
    """The seats in demand at the top of each wave. One wave reaches the peak."""
    low, high = _LESSER_CRESTS
    waves = max(1, round(duration_s / _WAVE_S))
    shares = [low + (high - low) * rng.random() for _ in range(waves)]
    shares[int(rng.random() * waves)] = 1.0
    return [share * peak_sessions for share in shares]


def _in_demand(seat: int, crests: Sequence[float], duration_s: float) -> list[_Span]:
    """When each triangular wave is above this seat. Seat 0 is always in demand."""
    wave_s = duration_s / len(crests)
    return [
        ((wave + margin) * wave_s, (wave + 1 - margin) * wave_s)
        for wave, crest in enumerate(crests)
        if (margin := seat / crest / 2) < 0.5
    ]


def _occupants(rng: Random, in_demand: Sequence[_Span], duration_s: float) -> Iterator[Life]:
    t_s = 0.0
    for start_s, end_s in in_demand:
        t_s = max(t_s, start_s)
        while t_s < min(end_s, duration_s):
            lifetime_s = _LIFETIME_SCALE_S * _exponential(rng) ** (1 / _LIFETIME_SHAPE)
            close_s = min(t_s + lifetime_s, duration_s)
            yield list(_life(rng, t_s, close_s))
            t_s = close_s


def _life(rng: Random, t_s: float, close_s: float) -> Iterator[tuple[float, Kind]]:
    yield t_s, "open"
    active = rng.random() < _ARRIVES_ACTIVE
    while t_s < close_s:
        yield t_s, "activate" if active else "idle"
        t_s += (_MEAN_ACTIVE_S if active else _MEAN_IDLE_S) * _exponential(rng)
        active = not active
    yield close_s, "close"


def _exponential(rng: Random) -> float:
    return -math.log(1 - rng.random())


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m tempoact.bench.traces.generate", description="Write a seeded lifecycle CSV."
    )
    parser.add_argument("out", type=Path, help="the file to write")
    parser.add_argument("--seed", type=int, default=0, help="default: 0")
    parser.add_argument("--duration", type=float, default=1800, help="seconds; default: 1800")
    parser.add_argument("--peak", type=int, default=16, help="most open sessions; default: 16")
    parser.add_argument("--shape", choices=get_args(Shape), default="waves", help="default: waves")
    args = parser.parse_args(argv)
    try:
        trace = generate_trace(args.seed, args.duration, args.peak, args.shape)
        write_trace(trace, args.out)
    except Error as error:
        parser.error(error.message)
    sessions = sum(event.kind == "open" for event in trace.events)
    print(
        f"{args.out}: {sessions} sessions in {trace.duration_s:g} s, "
        f"at most {trace.peak_open} open and {trace.peak_active} active"
    )


if __name__ == "__main__":
    main()
