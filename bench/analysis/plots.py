"""The report's drawings, as inline SVG. Every function escapes the text that it is given.

matplotlib draws the curves. The timelines are plain paths, which a style sheet can zoom.
"""

import heapq
import io
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape
from typing import NamedTuple

import numpy as np

from tempoact.bench.analysis.history import History, find_handoffs
from tempoact.errors import require
from tempoact.logs import Row

ZOOMS = (1, 4, 16, 64)

# A timeline is drawn on a grid of about one step per pixel at the deepest zoom. Spans that touch
# on it are merged, which bounds the size of a lane however long the run was.
_GRID = 64_000
_WORKER_LANE_PX = 28
_SESSION_LANE_PX = 22
_REDUCED_PX = 3
_TICK_STEPS_S = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 1800)
_BATCH_CLASSES = ((1, "1"), (2, "2"), (3, "3"), (4, "4"), (8, "5-8"), (math.inf, "9+"))
_CHARACTERS_ACROSS = 200
_CURVE_STYLE = {
    "figure.figsize": (4, 2.2),
    "font.size": 8,
    "axes.grid": True,
    **{f"axes.spines.{side}": False for side in ("left", "right", "top", "bottom")},
    "xtick.bottom": False,
    "ytick.left": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "",  # the same logs give the same page
}

_Span = tuple[float, float]


class Series(NamedTuple):
    label: str
    style: str  # a class in the style sheet
    values: Sequence[float]


@dataclass(frozen=True)
class TimeAxis:
    start_s: float
    end_s: float

    @property
    def length_s(self) -> float:
        return max(self.end_s - self.start_s, 0.1)

    def share(self, t_s: float) -> float:
        return (t_s - self.start_s) / self.length_s

    def bars(self, style: str, spans: Iterable[_Span], y_px: int, height_px: int) -> str:
        """One path for all the spans of a lane, to go inside `_stretched`."""
        merged: list[list[int]] = []
        for start_s, end_s in sorted(spans):
            left = round(self.share(start_s) * _GRID)
            right = max(left + 1, round(self.share(end_s) * _GRID))
            if merged and left <= merged[-1][1]:
                merged[-1][1] = max(right, merged[-1][1])
            else:
                merged.append([left, right])
        outline = "".join(f"M{left} {y_px}H{right}v{height_px}H{left}z" for left, right in merged)
        return f'<path class="{style}" d="{outline}"/>' if merged else ""

    def ruler(self) -> str:
        """A set of ticks for each zoom; the style sheet shows the one that is chosen."""
        ticks = []
        for zoom in ZOOMS:
            least_s = self.length_s / zoom / 10
            hours_s = 3600 * math.ceil(least_s / 3600)
            step_s = next((step for step in _TICK_STEPS_S if step >= least_s), hours_s)
            last = self.end_s / step_s - 0.3  # a label needs some room after its tick
            times_s = step_s * np.arange(math.ceil(self.start_s / step_s), last)
            labels = "".join(
                f'<span style="left:{self.share(t_s):.4%}">{_clock_time(t_s)}</span>'
                for t_s in times_s.tolist()
            )
            ticks.append(f'<div class="ruler x{zoom}">{labels}</div>')
        return "".join(ticks)


def legend(entries: Iterable[tuple[str, str]]) -> str:
    keys = (f'<span><i class="{style}"></i>{escape(label)}</span>' for style, label in entries)
    return f'<div class="legend">{"".join(keys)}</div>'


def worker_timeline(calls: Sequence[Row], axis: TimeAxis) -> str:
    """A lane for each worker. A call's colour is its batch size, and its height its length."""
    full_px = _WORKER_LANE_PX - 6
    longest = max(map(_call_items, calls), default=1)
    lanes: defaultdict[str, list[Row]] = defaultdict(list)
    for call in calls:
        lanes[call["worker"]].append(call)

    labels, paths, used = [], [], set()
    for lane, worker in enumerate(sorted(lanes, key=lambda name: (len(name), name))):
        busy_s = sum(call["end"] - call["start"] for call in lanes[worker])
        labels.append(
            f'<div style="height:{_WORKER_LANE_PX}px"><b>{escape(worker)}</b>'
            f"{busy_s / axis.length_s:.0%} busy</div>"
        )
        bands: defaultdict[tuple[str, int], list[_Span]] = defaultdict(list)
        for call in lanes[worker]:
            span = call["start"], call["end"]
            bands[_call_style(call), math.ceil(full_px * _call_items(call) / longest)].append(span)
            if call.get("reduced"):
                bands["reduced", _REDUCED_PX].append(span)
        floor_px = lane * _WORKER_LANE_PX + 3 + full_px
        paths.append(axis.bars("track", [(axis.start_s, axis.end_s)], floor_px - full_px, full_px))
        for (style, bar_px), spans in sorted(bands.items()):
            paths.append(axis.bars(style, spans, floor_px - bar_px, bar_px))
            used.add(style)

    keys = [(f"batch{i}", f"batch {label}") for i, (_, label) in enumerate(_BATCH_CLASSES)]
    keys += [("reduced", "less effort"), ("failed", "failed call")]
    keys = [key for key in keys if key[0] in used]
    if len({_call_items(call) for call in calls}) > 1:
        keys.append(("track", f"full height: {longest} items a chunk"))
    height_px = len(lanes) * _WORKER_LANE_PX
    return _strip("Workers", legend(keys), "".join(labels), _stretched(paths, height_px), height_px)


def session_timeline(
    sessions: Sequence[History], calls: Sequence[Row], rate: float | None, axis: TimeAxis
) -> str:
    """A bar for each session, on the first lane that is free. Without a rate, no stalls."""
    handoffs_s = find_handoffs(calls)
    lanes = _pack(sessions)
    paths, tags = [], []
    for lane, occupants in enumerate(lanes):
        top_px = lane * _SESSION_LANE_PX
        layers: defaultdict[str, list[_Span]] = defaultdict(list)
        for session in occupants:
            stalls = session.stalls(rate) if rate else []
            own_moves = handoffs_s[session.name]
            lifetime = (session.open_s, session.close_s)
            layers["rejected" if session.rejected else "idle"].append(lifetime)
            layers["active"] += [(burst.start_s, burst.end_s) for burst in session.bursts]
            layers["stall"] += stalls
            layers["handoff"] += [(t_s, t_s) for t_s in own_moves]
            tags.append(_session_tag(session, stalls, len(own_moves), axis, top_px))
        for style in ("idle", "active", "rejected", "stall"):
            paths.append(axis.bars(style, layers[style], top_px + 11, 9))
        paths.append(axis.bars("handoff", layers["handoff"], top_px + 15, 1))

    keys = [("active", "active"), ("idle", "idle"), ("stall", "stall"), ("rejected", "rejected")]
    keys = keys if rate else [("active", "in a call"), ("idle", "between calls")]
    height_px = len(lanes) * _SESSION_LANE_PX
    return _strip(
        "Sessions",
        legend([*keys, ("handoff", "handoff")]),
        f"<p>{len(sessions):,} in all. Point at one for details.</p>",
        _stretched(paths, height_px) + "".join(tags),
        height_px,
    )


def distribution(series: Sequence[Series]) -> str:
    """The share of each series' samples at or under a time, with the far tail cut off."""
    with require("matplotlib.style", "server").context(["default", _CURVE_STYLE]):
        figure = require("matplotlib.figure", "server").Figure(layout="constrained")
        axes = figure.subplots()
        for one in series:
            axes.ecdf(one.values, gid=one.style)
        longest_s = max(np.quantile(one.values, 0.995, method="higher") for one in series)
        axes.set(xlim=(0, 1.05 * max(0.001, longest_s)), ylim=(0, 1.02))
        axes.locator_params(axis="x", nbins=6)
        axes.set_yticks([0, 0.25, 0.5, 0.75, 0.95])
        axes.xaxis.set_major_formatter("{x:g} s")
        axes.yaxis.set_major_formatter("{x:.0%}")
        no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(file := io.StringIO(), format="svg", transparent=True, metadata=no_metadata)
    # The style sheet colours a curve by its class.
    drawing = file.getvalue().partition("<svg")[2].replace('<g id="', '<g class="')
    return f'<svg class="curves" role="img"{drawing}'


def _call_items(call: Row) -> int:
    return max([1, *(call.get("items") or [])])


def _call_style(call: Row) -> str:
    if call["outcome"] != "ok":
        return "failed"
    size = len(call["sessions"])
    return next(f"batch{i}" for i, (most, _) in enumerate(_BATCH_CLASSES) if size <= most)


def _pack(sessions: Sequence[History]) -> list[list[History]]:
    lanes: list[list[History]] = []
    taken: list[tuple[float, int]] = []  # until when, and which lane
    free: list[int] = []
    for session in sorted(sessions, key=lambda session: session.open_s):
        while taken and taken[0][0] <= session.open_s:
            heapq.heappush(free, heapq.heappop(taken)[1])
        lane = heapq.heappop(free) if free else len(lanes)
        if lane == len(lanes):
            lanes.append([])
        lanes[lane].append(session)
        heapq.heappush(taken, (session.close_s, lane))
    return lanes


def _session_tag(
    session: History, stalls: Sequence[_Span], handoffs: int, axis: TimeAxis, top_px: int
) -> str:
    """The session's name and tooltip, in a box of their own that clips the name to the bar."""
    name = escape(session.name)
    facts = [name, f"{_clock_time(session.open_s)} to {_clock_time(session.close_s)}"]
    if session.rejected:
        facts.append("rejected")
    if stalls:
        facts.append(f"stalls: {len(stalls)}, {sum(b - a for a, b in stalls):.2f} s in all")
    if handoffs:
        facts.append(f"handoffs: {handoffs}")
    left, right = axis.share(session.open_s), axis.share(session.close_s)
    # The name waits for a zoom at which it fits.
    zoom = next(
        (z for z in ZOOMS if (right - left) * z * _CHARACTERS_ACROSS > len(name)), ZOOMS[-1]
    )
    return (
        f'<svg x="{left:.4%}" y="{top_px}" width="{right - left:.4%}" height="{_SESSION_LANE_PX}">'
        f'<rect width="100%" height="100%"><title>{"&#10;".join(facts)}</title></rect>'
        f'<path class="seam" d="M0 10v11"/>'
        f'<text class="from{zoom}" x="2" y="8">{name}</text></svg>'
    )


def _stretched(paths: Iterable[str], height_px: int) -> str:
    """Fit the grid to whatever width the zoom gives, leaving the text outside it undistorted."""
    view = f'viewBox="0 0 {_GRID} {height_px}" preserveAspectRatio="none"'
    return f"<svg {view}>{''.join(paths)}</svg>"


def _strip(title: str, keys: str, labels: str, drawing: str, height_px: int) -> str:
    return (
        f'<div class="caption"><h4>{title}</h4>{keys}</div>'
        f'<div class="strip"><div class="labels">{labels}</div>'
        f'<svg height="{height_px}" role="img" aria-label="{title} over time">{drawing}</svg></div>'
    )


def _clock_time(t_s: float) -> str:
    minutes, seconds = divmod(round(t_s, 2), 60)
    return f"{minutes:.0f}:{seconds:05.2f}".rstrip("0").rstrip(".")
