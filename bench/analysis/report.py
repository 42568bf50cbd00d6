"""One self-contained HTML page that shows what happened in some runs, drawn from their logs."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from html import escape
from importlib.resources import files
from os import PathLike
from pathlib import Path

from tempoact.bench.analysis import history, metrics, plots
from tempoact.bench.analysis.metrics import FIGURES, Figure, Summary
from tempoact.errors import Error
from tempoact.files import write_file
from tempoact.logs import DISPATCH_LOG, Row, read_log

_HEADLINES = {
    "demand_slo": "Seconds at full rate; higher is better.",
    "stall_ratio": "Active time frozen; lower is better.",
    "action_p95_s": "Input to effect; lower is better.",
    "calls_saved": "Model calls avoided by batching.",
}
_RUN_COLOURS = 8
_SIMULATED = '<span class="badge">simulated</span>'
# Names come from traces and clients. They are escaped, and the page may run and load nothing.
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


@dataclass
class _Run:
    directory: Path
    summary: Summary
    calls: list[Row]
    sessions: list[history.History]
    rate: float | None  # None for a server's own log, which says nothing of playback
    label: str = ""
    style: str = ""

    @property
    def simulated(self) -> bool:
        modes = (call["mode"] for call in self.calls)
        return self.summary.get("clock") == "sim" or "simulated" in modes


_DISTRIBUTIONS: dict[str, Callable[[_Run], list[float]]] = {
    "Action latency": lambda run: history.action_latencies_s(run.sessions),
    "Time to first frame": lambda run: history.first_frame_latencies_s(run.sessions),
    "Model call time": lambda run: [call["end"] - call["start"] for call in run.calls],
}


def write_report(
    run_directories: Iterable[str | PathLike[str]], out_path: str | PathLike[str]
) -> None:
    """Each directory holds a dispatch log and, unless a live server wrote it, a client log."""
    runs = [_read_run(Path(directory)) for directory in run_directories]
    if not runs:
        raise Error("bad_log", "a report needs at least one run directory")
    _label(runs)
    write_file(Path(out_path), _page(runs).encode(errors="replace"), "bad_log")


def _read_run(directory: Path) -> _Run:
    facts, calls = read_log(directory / metrics.DISPATCH_FILE, DISPATCH_LOG)
    if not (directory / metrics.CLIENT_FILE).exists():
        summary = facts | metrics.summarize_calls(calls)
        return _Run(directory, summary, calls, history.histories_from_calls(calls), rate=None)
    header, client_rows = metrics.read_client_log(directory)
    sessions = history.session_histories(client_rows)
    summary = facts | header | metrics.summarize_histories(sessions, calls, header["rate"])
    return _Run(directory, summary, calls, sessions, header["rate"])


def _label(runs: Sequence[_Run]) -> None:
    """Name a run by its policy, or by its directory if it is compared with the same policy."""
    alike = Counter((run.simulated, str(run.summary.get("policy"))) for run in runs)
    folders = Counter(run.directory.resolve().name for run in runs)
    for i, run in enumerate(runs):
        policy, folder = run.summary.get("policy"), run.directory.resolve().name
        if policy and alike[run.simulated, str(policy)] == 1:
            run.label = str(policy)
        else:
            run.label = folder if folders[folder] == 1 else str(run.directory)
        run.style = f"run{i % _RUN_COLOURS}"


def _page(runs: Sequence[_Run]) -> str:
    style_sheet = files(__package__).joinpath("report.css").read_text(encoding="utf-8")
    # Simulated figures are only ever set beside other simulated figures.
    groups = [[run for run in runs if run.simulated == simulated] for simulated in (True, False)]
    sections = [_comparison(group) for group in groups if group]
    sections += [_timelines(run, number) for number, run in enumerate(runs)]
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>tempoact report</title><style>{style_sheet}</style></head>"
        f"<body><h1>tempoact <span>report</span></h1>{''.join(sections)}</body></html>\n"
    )


def _comparison(runs: Sequence[_Run]) -> str:
    badge = _SIMULATED if runs[0].simulated else ""
    figures = [f for f in FIGURES if any(run.summary.get(f.key) is not None for run in runs)]
    headlines = [_headline(figure, runs, badge) for figure in figures if figure.key in _HEADLINES]
    curves = []
    for title, samples in _DISTRIBUTIONS.items():
        series = [plots.Series(run.label, run.style, samples(run)) for run in runs]
        if series := [one for one in series if one.values]:
            keys = plots.legend((one.style, f"{one.label} ({len(one.values):,})") for one in series)
            curves.append(_card(title, badge, plots.distribution(series) + keys))
    return (
        f"<section><h2>{'Simulated' if badge else 'Measured'} results</h2>"
        f'<div class="cards">{"".join(headlines)}</div><div class="cards">{"".join(curves)}</div>'
        f"{_card('All figures', badge, _table(runs, figures))}</section>"
    )


def _headline(figure: Figure, runs: Sequence[_Run], badge: str) -> str:
    values = [max(0, run.summary.get(figure.key) or 0) for run in runs]
    full = 1 if figure.key in ("demand_slo", "calls_saved") else max(values) or 1
    bars = "".join(
        f"<span>{escape(run.label)}</span>"
        f'<div class="track"><i class="{run.style}" style="width:{value / full:.1%}"></i></div>'
        f"<b>{figure.show(run.summary)}</b>"
        for run, value in zip(runs, values, strict=True)
    )
    body = f'<div class="bars">{bars}</div><p>{_HEADLINES[figure.key]}</p>'
    return _card(figure.label, badge, body)


def _table(runs: Sequence[_Run], figures: Sequence[Figure]) -> str:
    rows = {figure.label: [figure.show(run.summary) for run in runs] for figure in figures}
    for size in sorted({size for run in runs for size in run.summary["batch_sizes"]}, key=int):
        counts = (run.summary["batch_sizes"].get(size, 0) for run in runs)
        rows[f"calls of batch {size}"] = [f"{count:,}" for count in counts]
    head = "".join(f'<th><i class="{run.style}"></i>{escape(run.label)}</th>' for run in runs)
    body = "".join(
        f"<tr><th>{label}</th>{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>"
        for label, cells in rows.items()
    )
    return f"<table><thead><tr><th></th>{head}</tr></thead><tbody>{body}</tbody></table>"


def _timelines(run: _Run, number: int) -> str:
    facts = "".join(
        f"<div><dt>{fact}</dt><dd>{escape(metrics.show_fact(run.summary, fact))}</dd></div>"
        for fact in (*metrics.FACTS, "hardware")
        if run.summary.get(fact) is not None
    )
    title = f'<i class="{run.style}"></i>{escape(run.label)}{_SIMULATED if run.simulated else ""}'
    body = _zoomable(run, number) if run.sessions else "<p>The logs have no rows yet.</p>"
    return f'<section><h2>{title}</h2><dl>{facts}</dl><div class="card">{body}</div></section>'


def _zoomable(run: _Run, number: int) -> str:
    spans = [(session.open_s, session.close_s) for session in run.sessions]
    spans += [(call["start"], call["end"]) for call in run.calls]
    # A server may have been up for hours before its first call.
    start_s = 0.0 if run.rate else min(start for start, _ in spans)
    axis = plots.TimeAxis(start_s, max(end for _, end in spans))
    zooms = "".join(
        f'<input type="radio" class="x{zoom}" name="zoom{number}" id="zoom{number}x{zoom}"'
        f'{" checked" if zoom == 1 else ""}><label for="zoom{number}x{zoom}">{zoom}×</label>'
        for zoom in plots.ZOOMS
    )
    return (
        f'<span class="hint">Zoom</span>{zooms}<div class="scroller"><div class="timeline">'
        f"{plots.worker_timeline(run.calls, axis)}{axis.ruler()}"
        f"{plots.session_timeline(run.sessions, run.calls, run.rate, axis)}"
        f"{axis.ruler()}</div></div>"
    )


def _card(title: str, badge: str, body: str) -> str:
    return f'<div class="card"><h3><span>{title}</span>{badge}</h3>{body}</div>'
