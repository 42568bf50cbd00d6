"""Capacity planning by simulation."""

from collections.abc import Callable
from dataclasses import replace

from tempoact.bench.analysis.metrics import Summary, summarize
from tempoact.bench.run import Run, perform
from tempoact.errors import Error


def fewest_workers(run: Run, stall_ratio: float, show: Callable[[int, Summary], None]) -> int:
    """Double and then bisect, taking it that more workers never stall more."""

    def suffices(workers: int) -> bool:
        config = replace(run.config, workers=workers, min_workers=None, max_workers=None)
        logs = perform(replace(run, config=config))
        summary = summarize(logs.client, logs.dispatch, logs.rate)
        show(workers, summary)
        served_all = not (summary["rejected"] or logs.failures)
        return served_all and (summary["stall_ratio"] or 0) <= stall_ratio

    peak = run.trace.peak_open
    if peak > run.config.max_sessions:
        text = f"the trace peaks at {peak} sessions, but max_sessions is {run.config.max_sessions}"
        raise Error("at_capacity", text)
    too_few, enough = 0, 1
    while not suffices(enough):
        if enough >= peak:
            raise Error("at_capacity", "not even a worker for each session meets that stall ratio")
        too_few, enough = enough, min(2 * enough, peak)
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        too_few, enough = (too_few, middle) if suffices(middle) else (middle, enough)
    return enough
