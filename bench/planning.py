"""Capacity planning by simulation."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from tempoact.bench.analysis.metrics import Summary, summarize
from tempoact.bench.run import Run, perform
from tempoact.config import Config, read_toml
from tempoact.errors import Error
from tempoact.kernels.profile import Profile
from tempoact.sim.fleet import Robots, simulate_fleet
from tempoact.validation import check_keys, parse_table


def least(holds: Callable[[int], bool], most: int) -> int | None:
    """The least of 1 to `most` that holds, if all greater ones then do. Doubles, then bisects."""
    too_few, enough = 0, 1
    while not holds(enough):
        if enough >= most:
            return None
        too_few, enough = enough, min(2 * enough, most)
    return bisect_left(range(enough), True, lo=too_few + 1, key=holds)


def fewest_workers(run: Run, stall_ratio: float, show: Callable[[int, Summary], None]) -> int:
    def suffices(workers: int) -> bool:
        logs = perform(replace(run, config=_with_workers(run.config, workers)))
        summary = summarize(logs.client, logs.dispatch, logs.rate)
        show(workers, summary)
        served_all = not (summary["rejected"] or logs.failures)
        return served_all and (summary["stall_ratio"] or 0) <= stall_ratio

    return _fewest(suffices, run.trace.peak_open, run.config, "the trace peaks at")


def read_fleet(path: Path) -> list[Robots]:
    document = read_toml(path)
    check_keys(document, ["robots"], str(path))
    tables = document.get("robots")
    tables = [tables] if isinstance(tables, dict) else tables
    if not (tables and isinstance(tables, list) and all(isinstance(x, dict) for x in tables)):
        raise Error("bad_config", f"{path}: a fleet is one or more [[robots]] tables")
    fleet = [
        parse_table(Robots, table, f"{path}: [[robots]] number {number}")
        for number, table in enumerate(tables, start=1)
    ]
    if sum(group.count is None for group in fleet) > 1:
        raise Error("bad_config", f"{path}: only one of the [[robots]] may leave out its 'count'")
    return fleet


@dataclass(frozen=True)
class FleetPlanner:
    """A fleet is served if no group of it starves on more than `stall_ratio` of its ticks."""

    config: Config
    profile: Profile
    stall_ratio: float
    show: Callable[[int, Sequence[Robots], Sequence[float]], None]  # workers, fleet and shares
    duration_s: float | None = None
    seed: int = 0

    def fewest_workers(self, fleet: Sequence[Robots]) -> int:
        robots = sum(group.count or 0 for group in fleet)
        return _fewest(lambda n: self._serves(n, fleet), robots, self.config, "the fleet has")

    def most_robots(self, fleet: Sequence[Robots]) -> int:
        """How many the config's workers carry of the group that has no count, beside the others."""

        def is_too_many(count: int) -> bool:
            filled = [replace(group, count=group.count or count) for group in fleet]
            return not self._serves(self.config.workers, filled)

        room = self.config.max_sessions - sum(group.count or 0 for group in fleet)
        if not self.config.workers:
            raise Error("bad_config", "'workers' must be at least 1, to carry any robots")
        if room < 1 or (too_many := least(is_too_many, room)) is None:
            limit = self.config.max_sessions
            raise Error("at_capacity", f"max_sessions ends the search at {limit} robots: raise it")
        return too_many - 1

    def _serves(self, workers: int, fleet: Sequence[Robots]) -> bool:
        config = _with_workers(self.config, workers)
        groups = simulate_fleet(config, self.profile, fleet, self.duration_s, self.seed)
        self.show(workers, fleet, shares := list(map(fmean, groups)))
        return max(shares) <= self.stall_ratio


def _with_workers(config: Config, workers: int) -> Config:
    return replace(config, workers=workers, min_workers=None, max_workers=None)


def _fewest(suffices: Callable[[int], bool], sessions: int, config: Config, subject: str) -> int:
    if sessions > config.max_sessions:
        text = f"{subject} {sessions} sessions, but max_sessions is {config.max_sessions}"
        raise Error("at_capacity", text)
    if (workers := least(suffices, sessions)) is None:
        raise Error("at_capacity", "not even a worker for each session meets that stall ratio")
    return workers
