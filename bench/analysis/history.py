"""What each session went through, rebuilt from the logs for the metrics and the report."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from operator import itemgetter

import numpy as np

from tempoact.logs import Row

# A burst is not blamed for having no picture while its first chunk is being made.
STALL_GRACE_S = 1.0
# Shorter gaps between frames come from rounding their times.
_MIN_STALL_S = 1e-5


@dataclass
class Burst:
    """From a session's input to its next pause or close."""

    start_s: float
    end_s: float
    sent_s: dict[int, float] = field(default_factory=dict)  # by input id, in the order sent

    @property
    def watched_s(self) -> float:
        """The time in which a missing frame counts as a stall."""
        return max(0.0, self.end_s - self.start_s - STALL_GRACE_S)


@dataclass
class History:
    """One session, as its client saw it."""

    name: str
    open_s: float
    close_s: float
    bursts: list[Burst]
    admitted: bool = True
    rejected: bool = False
    dropped_chunks: int = 0
    frames_s: np.ndarray = field(default_factory=lambda: np.empty(0))
    first_shown_s: dict[int, float] = field(default_factory=dict)  # by the input a frame applied

    def stalls(self, rate: float) -> list[tuple[float, float]]:
        """The stretches of watched burst time with no frame showing."""
        dark_from_s = np.concatenate(([-math.inf], self.frames_s + 1 / rate))
        dark_to_s = np.concatenate((self.frames_s, [math.inf]))
        stalls: list[tuple[float, float]] = []
        for burst in self.bursts:
            watch_s = burst.start_s + STALL_GRACE_S
            first, last = self.frames_s.searchsorted((watch_s, burst.end_s))
            starts_s = np.maximum(dark_from_s[first : last + 1], watch_s)
            ends_s = np.minimum(dark_to_s[first : last + 1], burst.end_s)
            real = ends_s - starts_s > _MIN_STALL_S
            stalls += zip(starts_s[real].tolist(), ends_s[real].tolist(), strict=True)
        return stalls


def first_frame_latencies_s(sessions: Iterable[History]) -> list[float]:
    shown = (each for each in sessions if each.bursts and each.frames_s.size)
    return [float(each.frames_s[0]) - each.bursts[0].start_s for each in shown]


def action_latencies_s(sessions: Iterable[History]) -> list[float]:
    """For each answered input, the wait for a frame of it or of a later one in its burst."""
    latencies_s = []
    for session in sessions:
        for burst in session.bursts:
            shown_s = math.inf
            for input_id, sent_s in reversed(burst.sent_s.items()):
                shown_s = min(shown_s, session.first_shown_s.get(input_id, math.inf))
                if shown_s < math.inf:
                    latencies_s.append(shown_s - sent_s)
    return latencies_s


def session_histories(client_rows: Iterable[Row]) -> list[History]:
    """The sessions in order of appearance. Whatever the log leaves open ends with the log."""
    rows = sorted(client_rows, key=itemgetter("t"))
    by_session: defaultdict[str, list[Row]] = defaultdict(list)
    for row in rows:
        by_session[row["session"]].append(row)
    return [_history(name, own, rows[-1]["t"]) for name, own in by_session.items()]


def _history(name: str, rows: Sequence[Row], log_end_s: float) -> History:
    bursts: list[Burst] = []
    burst: Burst | None = None
    frames_s: list[float] = []
    first_shown_s: dict[int, float] = {}
    milestones: dict[str, Row] = {}
    for row in rows:
        t_s, event = row["t"], row["event"]
        if event == "frame":
            frames_s.append(t_s)
            first_shown_s.setdefault(row.get("input", -1), t_s)
        elif event == "input":
            if burst is None:
                bursts.append(burst := Burst(t_s, log_end_s))
            burst.sent_s.setdefault(row["input"], t_s)
        else:
            milestones[event] = row
            if burst and event in ("pause", "close"):
                burst.end_s, burst = t_s, None

    rejected = "rejected" in milestones
    ending = milestones.get("close") or milestones.get("rejected") or {"t": log_end_s}
    return History(
        name=name,
        open_s=rows[0]["t"],
        close_s=ending["t"],
        admitted="admitted" in milestones,
        rejected=rejected,
        dropped_chunks=ending.get("dropped_chunks") or 0,
        bursts=[] if rejected else bursts,
        frames_s=np.array(frames_s, dtype=np.float64),
        first_shown_s=first_shown_s,
    )


def histories_from_calls(dispatch_rows: Iterable[Row]) -> list[History]:
    """The little that a server's own log tells of its sessions: each call stands for a burst."""
    calls: defaultdict[str, list[Burst]] = defaultdict(list)
    for call in sorted(dispatch_rows, key=itemgetter("start")):
        for session in call["sessions"]:
            calls[session].append(Burst(call["start"], call["end"]))
    return [History(name, own[0].start_s, own[-1].end_s, own) for name, own in calls.items()]


def find_handoffs(dispatch_rows: Iterable[Row]) -> defaultdict[str, list[float]]:
    """For each session, the start of every call that ran on another worker than the last."""
    handoffs_s = defaultdict(list)
    last_worker: dict[str, str] = {}
    for call in sorted(dispatch_rows, key=itemgetter("start")):
        for session in call["sessions"]:
            if last_worker.get(session, call["worker"]) != call["worker"]:
                handoffs_s[session].append(call["start"])
            last_worker[session] = call["worker"]
    return handoffs_s
