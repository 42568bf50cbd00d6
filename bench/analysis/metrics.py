"""The benchmark's figures, computed from a run's two logs and from nothing else."""

import math
from collections import Counter
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tempoact.bench.analysis import history
from tempoact.bench.analysis.history import History
from tempoact.errors import Error
from tempoact.logs import CLIENT_LOG, DISPATCH_LOG, Row, read_log

Summary = dict[str, Any]

CLIENT_FILE = "client.jsonl"
DISPATCH_FILE = "dispatch.jsonl"
SUMMARY_FORMAT = "tempoact.summary"
SUMMARY_VERSION = 1

_SLO_GRACE_S = 15.0
_SLO_SLACK_FRAMES = 0.25
# Frame times are running sums of 1/rate, so one that is due on a whole second lands a hair to
# either side of it. Times this close are the same time.
_EPSILON_S = 1e-7


class Figure(NamedTuple):
    """How a metric is shown to people."""

    key: str
    label: str
    template: str

    def show(self, summary: Summary) -> str:
        value = summary.get(self.key)
        return "-" if value is None else self.template.format(value)


FACTS = ("policy", "clock", "config", "workers", "trace", "seed")
FIGURES = (
    Figure("demand_slo", "demand SLO", "{:.1%}"),
    Figure("stall_ratio", "stall ratio", "{:.2%}"),
    Figure("active_fps", "active frames/s", "{:.2f}"),
    Figure("action_p50_s", "action p50", "{:.2f} s"),
    Figure("action_p95_s", "action p95", "{:.2f} s"),
    Figure("first_frame_p95_s", "first frame p95", "{:.2f} s"),
    Figure("calls_saved", "calls saved", "{:.1%}"),
    Figure("device_seconds", "device time", "{:,.1f} s"),
    Figure("admitted", "admitted", "{:,}"),
    Figure("rejected", "rejected", "{:,}"),
    Figure("handoffs", "handoffs", "{:,}"),
    Figure("frames_made", "frames made", "{:,}"),
    Figure("unplayed_frames", "unplayed frames", "{:,}"),
    Figure("dropped_chunks", "dropped chunks", "{:,}"),
    Figure("graph_fallbacks", "graph fallbacks", "{:,}"),
)


def summarize(client_rows: Sequence[Row], dispatch_rows: Sequence[Row], rate: float) -> Summary:
    """Every metric of a run that plays `rate` frames a second; None where there is no sample."""
    return summarize_histories(history.session_histories(client_rows), dispatch_rows, rate)


def summarize_histories(
    sessions: Sequence[History], dispatch_rows: Sequence[Row], rate: float
) -> Summary:
    calls = summarize_calls(dispatch_rows)
    made, played = calls["frames_made"], sum(session.frames_s.size for session in sessions)
    return {
        **_smoothness(sessions, rate),
        **_latency(sessions),
        **calls,
        "admitted": sum(session.admitted for session in sessions),
        "rejected": sum(session.rejected for session in sessions),
        "dropped_chunks": sum(session.dropped_chunks for session in sessions),
        "unplayed_frames": None if made is None else made - played,
    }


def summarize_calls(calls: Sequence[Row]) -> Summary:
    """The metrics that need only the dispatch log."""
    succeeded = [call for call in calls if call["outcome"] == "ok"]
    chunks = sum(len(call["sessions"]) for call in succeeded)
    items: list[Any] = [call.get("items") for call in succeeded]
    batch_sizes = Counter(len(call["sessions"]) for call in calls)
    return {
        "calls_saved": 1 - len(calls) / chunks if chunks else None,
        "batch_sizes": {str(size): batch_sizes[size] for size in sorted(batch_sizes)},
        "device_seconds": math.fsum(call["end"] - call["start"] for call in calls),
        "chunks": chunks,
        "frames_made": None if None in items else sum(map(sum, items)),
        "handoffs": sum(map(len, history.find_handoffs(calls).values())),
        "graph_fallbacks": sum(call["mode"] == "fallback" for call in calls),
    }


def summarize_run(directory: str | PathLike[str]) -> Summary:
    """The content of a run's summary.json: the facts in its client log's header, and metrics."""
    header, client_rows = read_client_log(Path(directory))
    _, dispatch_rows = read_log(Path(directory, DISPATCH_FILE), DISPATCH_LOG)
    metrics = summarize(client_rows, dispatch_rows, header["rate"])
    return {**header, "format": SUMMARY_FORMAT, "version": SUMMARY_VERSION, **metrics}


def read_client_log(directory: Path) -> tuple[Row, list[Row]]:
    path = directory / CLIENT_FILE
    header, rows = read_log(path, CLIENT_LOG)
    if type(header.get("rate")) not in (int, float) or header["rate"] <= 0:
        raise Error("bad_log", f"{path}, line 1: the header needs a positive 'rate'")
    return header, rows


def percentile(values: Sequence[float], percent: int) -> float | None:
    """Nearest rank, in whole numbers: 0.07 * 100 is a little over 7."""
    if not values:
        return None
    rank = max(1, -(-len(values) * percent // 100))
    return float(np.partition(values, rank - 1)[rank - 1])


def show_fact(summary: Summary, fact: str) -> str:
    value = summary.get(fact)
    if (fact, value) == ("clock", "sim"):
        return "simulated"
    if isinstance(value, dict):
        return ", ".join(f"{key} {part}" for key, part in value.items())
    return "-" if value is None else str(value)


def format_table(summaries: Sequence[Summary]) -> str:
    """An aligned table for the terminal, with a column for each run."""
    rows = [[fact, *(show_fact(run, fact) for run in summaries)] for fact in FACTS]
    heading_rows = len(rows)
    rows += [[figure.label, *map(figure.show, summaries)] for figure in FIGURES]

    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([label.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
        for label, *cells in rows
    ]
    lines.insert(heading_rows, "  ".join("-" * width for width in widths))
    return "\n".join(lines)


def _smoothness(sessions: Sequence[History], rate: float) -> Summary:
    hits = samples = 0
    frames_at: Counter[int] = Counter()  # by whole second, over the sessions watching then
    watchers_at: Counter[int] = Counter()
    for session in sessions:
        seconds = np.array([t for b in session.bursts for t in _whole_seconds(b.start_s, b.end_s)])
        if not seconds.size:
            continue
        played = session.frames_s.searchsorted(seconds + _EPSILON_S)
        recent = played - session.frames_s.searchsorted(seconds - 1 + _EPSILON_S)

        judged = recent[seconds + _EPSILON_S >= session.bursts[0].start_s + _SLO_GRACE_S]
        hits += int(np.count_nonzero(judged >= rate - _SLO_SLACK_FRAMES))
        samples += judged.size

        watching = seconds[played > 0].tolist()
        frames_at.update(dict(zip(watching, recent[played > 0].tolist(), strict=True)))
        watchers_at.update(watching)

    fps = [frames_at[second] / watchers for second, watchers in watchers_at.items()]
    stalled_s = math.fsum(end - start for s in sessions for start, end in s.stalls(rate))
    watched_s = math.fsum(burst.watched_s for s in sessions for burst in s.bursts)
    return {
        "demand_slo": hits / samples if samples else None,
        "active_fps": math.fsum(fps) / len(fps) if fps else None,
        "stall_ratio": min(1.0, stalled_s / watched_s) if watched_s > _EPSILON_S else None,
    }


def _whole_seconds(start_s: float, end_s: float) -> range:
    """The whole seconds from `start_s` up to, and not including, `end_s`."""
    return range(math.ceil(start_s - _EPSILON_S), math.ceil(end_s - _EPSILON_S))


def _latency(sessions: Sequence[History]) -> Summary:
    actions_s = history.action_latencies_s(sessions)
    inputs = sum(len(burst.sent_s) for session in sessions for burst in session.bursts)
    return {
        "first_frame_p95_s": percentile(history.first_frame_latencies_s(sessions), 95),
        "action_p50_s": percentile(actions_s, 50),
        "action_p95_s": percentile(actions_s, 95),
        "unanswered_inputs": inputs - len(actions_s),
    }
