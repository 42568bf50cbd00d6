"""How every case is timed."""

import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import psutil


class Timing(NamedTuple):
    median_s: float
    cpu_s: float  # for each call, of this process and all its descendants


Case = tuple[str, str, str, Timing]  # a feature, its input, and an interface


def cpu_s() -> float:
    own = psutil.Process()
    total_s = time.process_time() + sum(own.cpu_times()[2:4])
    for child in own.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            total_s += sum(child.cpu_times()[:4])
    return total_s


def timed(call: Callable[[], object], seconds: float) -> Timing:
    """Call it for so long, and at least once. What it returns is closed, outside the median."""
    times_s: list[float] = []
    before_s, until = cpu_s(), time.perf_counter() + seconds
    while (started_at := time.perf_counter()) < until or not times_s:
        result = call()
        times_s.append(time.perf_counter() - started_at)
        if close := getattr(result, "close", None):
            close()
    return Timing(statistics.median(times_s), (cpu_s() - before_s) / len(times_s))
