"""The hub's Prometheus metrics. Their names and labels are public, and the reference is their help.

Distributions are recorded as the hub's messages pass. All else is read from the status document
at each scrape, and costs nothing in between.
"""

import threading
from collections import Counter as Tally
from collections.abc import Callable, Iterator, Mapping
from typing import Any, get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, MetricsHandler
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tempoact.actors.messages.client import Chunk, CloseReason
from tempoact.actors.messages.cluster import LateCause
from tempoact.actors.messages.local import Called, Delivered
from tempoact.runtime.probes import ProbeHandler
from tempoact.transport.wire.codec import Message

Status = dict[str, Any]

# From a robot policy's milliseconds to a video model's seconds, finest where people notice.
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.15, 0.25, 0.35, 0.5, 0.75)
_SECONDS_TAIL = (1, 1.25, 1.5, 1.75, 2, 2.5, 3, 5, 10, 30)
_BATCH_SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 32, 64, 128, 256)

_STATES = {
    "sessions": ("queued", "opening", "active", "idle", "suspended", "moving", "recovering"),
    "workers": ("loading", "ready", "draining", "drained", "down"),
}
# By the key of the hub's counter.
_HUB_COUNTERS = {
    "adopted": ("adoptions", "Sessions taken over from a worker that had lost its hub."),
    "carried_over": ("carried_over", "Sessions whose states went on with other weights."),
    "exports_failed": ("export_failures", "States that a worker could not copy out."),
    "internal_errors": ("internal_errors", "Exceptions that the hub met and survived."),
    "link_failures": (
        "link_failures",
        "Handoffs that went another way as a tensor channel failed.",
    ),
    "recoveries": ("recoveries", "Sessions rebuilt after their state was lost."),
    "reopens": ("reopens", "Sessions that started afresh, on a new version or after a loss."),
    "suspensions": ("suspensions", "Idle sessions moved off their device."),
    "unparked": ("unparked", "Named sessions that were built again from the store."),
    "worker_exits": ("worker_exits", "Joined workers that were told to stop."),
    "worker_failures": (
        "worker_failures",
        "Workers that crashed, hung, lost their link or were refused.",
    ),
}
# By name: the help, the label, and the hub's counter for each value of that label.
_HUB_OUTCOMES = {
    "admissions": (
        "Requests for a session, which were admitted or rejected for lack of room.",
        "outcome",
        {x: x for x in ("admitted", "rejected")},
    ),
    "closes": ("Sessions that ended.", "reason", {x: f"closed_{x}" for x in get_args(CloseReason)}),
    "handoffs": (
        "Moves of a session between workers.",
        "outcome",
        {"committed": "handoffs", "aborted": "handoffs_aborted"},
    ),
    "late_chunks": (
        "Chunks that were late.",
        "cause",
        {x: f"late_{x}" for x in get_args(LateCause)},
    ),
    "snapshots": (
        "Snapshots for recovery, which were stored or skipped for lack of memory.",
        "outcome",
        {"stored": "snapshots", "skipped": "snapshots_skipped"},
    ),
}
# By the key in a worker's status.
_WORKER_GAUGES = {
    "sessions": ("worker_sessions", "Sessions that the worker owns."),
    "active": ("worker_active_sessions", "The worker's sessions that want chunks."),
    "waiting": ("worker_waiting_sessions", "The worker's sessions that wait for a call."),
    "capacity": ("worker_capacity_sessions", "Sessions that it could stream in real time."),
    "slots": ("worker_slots", "States of its mean size that the worker has room for."),
    "memory_bytes": (
        "device_memory_bytes",
        "Memory that torch has reserved on a GPU, or else the worker's resident size.",
    ),
}
_WORKER_COUNTERS = {
    "busy_s": ("device_busy_seconds", "Time spent in model calls. Its rate is the utilisation."),
    "deadline_misses": ("deadline_misses", "Chunks that were late because of the worker."),
    "graph_fallbacks": ("graph_fallbacks", "Times that eager code ran in place of a CUDA Graph."),
}


class Metrics:
    def __init__(self, read_status: Callable[[], Status]) -> None:
        self.registry = CollectorRegistry()  # not the global one: servers can share a process
        self.registry.register(_StatusCollector(read_status))

        self._calls = Counter(
            "tempoact_calls", "Model calls.", ["mode", "outcome"], registry=self.registry
        )
        for mode in ("eager", "graph", "fallback"):
            for outcome in ("ok", "error"):
                self._calls.labels(mode, outcome)
        self._batch_size = self._histogram("batch_size", "Sessions in a model call.", _BATCH_SIZES)

        seconds = _SECONDS + _SECONDS_TAIL
        stages = self._histogram(
            "stage_seconds",
            "A chunk's wait for its call (queue), its time from there until it is encoded "
            "(compute), and a call's step and commit (call).",
            seconds,
            "stage",
        )
        self._queue_s, self._compute_s, self._call_s = map(
            stages.labels, ("queue", "compute", "call")
        )
        self._credit_s = self._histogram(
            "credit_seconds",
            "What a client had left to play as a streamed chunk arrived. It is 0 after a stall.",
            (0, *seconds),
        )
        self._action_s = self._histogram(
            "action_latency_seconds",
            "The time from a streamed input's arrival at the hub until its first item plays.",
            seconds,
        )
        self._chunks = Counter("tempoact_chunks", "Chunks sent to clients.", registry=self.registry)

    def record(self, message: Message) -> None:
        if isinstance(message, Chunk):
            self._chunks.inc()
            self._queue_s.observe(message.queue_s)
            self._compute_s.observe(message.compute_s)
        elif isinstance(message, Delivered):
            self._credit_s.observe(message.credit_s)
            if message.action_s is not None:
                self._action_s.observe(message.action_s)
        elif isinstance(message, Called):
            for call in message.calls:
                self._calls.labels(call.mode, call.outcome).inc()
                self._batch_size.observe(len(call.sessions))
                self._call_s.observe(call.end - call.start)

    def _histogram(
        self, name: str, text: str, buckets: tuple[float, ...], *labels: str
    ) -> Histogram:
        return Histogram(f"tempoact_{name}", text, labels, registry=self.registry, buckets=buckets)


class _StatusCollector(Collector):
    def __init__(self, read_status: Callable[[], Status]) -> None:
        self._read_status = read_status
        self._totals: dict[tuple[str, str], _RunningTotal] = {}
        self._lock = threading.Lock()  # readings out of order would look like a restart

    def collect(self) -> list[Metric]:
        with self._lock:
            status = self._read_status()
            return [
                *_hub_gauges(status),
                *_model_gauges(status["models"]),
                *_hub_counters(status["counters"]),
                *self._worker_metrics(status["workers"]),
            ]

    def _worker_metrics(self, workers: list[Status]) -> Iterator[Metric]:
        for key, (name, text) in _WORKER_GAUGES.items():
            yield _family(
                GaugeMetricFamily, name, text, "worker", {w["id"]: w[key] for w in workers}
            )
        known, self._totals = self._totals, {}  # which forgets the workers that have left
        for key, (name, text) in _WORKER_COUNTERS.items():
            totals = {}
            for worker in workers:
                total = known.get((worker["id"], key)) or _RunningTotal()
                self._totals[worker["id"], key] = total
                totals[worker["id"]] = total.advance(worker[key])
            yield _family(CounterMetricFamily, name, text, "worker", totals)


class _RunningTotal:
    """The total of a count that starts again from 0 whenever its worker is restarted."""

    def __init__(self) -> None:
        self._before_restart = self._reading = 0.0

    def advance(self, reading: float) -> float:
        if reading < self._reading:
            self._before_restart += self._reading
        self._reading = reading
        return self._before_restart + reading


def _hub_gauges(status: Status) -> Iterator[Metric]:
    for kind, states in _STATES.items():
        counts = dict.fromkeys(states, 0) | Tally(each["state"] for each in status[kind])
        yield _family(GaugeMetricFamily, kind, f"The {kind} in each state.", "state", counts)
    depths = [session["unacknowledged_inputs"] for session in status["sessions"]]
    journal_bytes = sum(session["journal_bytes"] for session in status["sessions"])
    for name, text, value in (
        ("mailbox_inputs", "Unacknowledged inputs of all sessions.", sum(depths)),
        (
            "fullest_mailbox_inputs",
            "The most unacknowledged inputs of one session.",
            max(depths, default=0),
        ),
        ("journal_bytes", "Inputs or records kept for recovery and for going back.", journal_bytes),
    ):
        yield GaugeMetricFamily(f"tempoact_{name}", text, value)


def _model_gauges(models: dict[str, Status]) -> Iterator[Metric]:
    demand = {name: model["demand_workers"] for name, model in models.items()}
    text = (
        "Average workers that the model's sessions would fill, in compute or in slots, counting "
        "those that wait. It is 1 while a client asks for a model with no worker. Scale on this."
    )
    yield _family(GaugeMetricFamily, "model_demand_workers", text, "model", demand)
    for key, text in (("workers", "Workers that have loaded."), ("sessions", "Admitted sessions.")):
        counts = Tally[tuple[str, str]]()
        for name, model in models.items():
            for version in model["versions"] or [{"fingerprint": "", key: 0}]:
                counts[name, version["fingerprint"]] += version[key]
        family = GaugeMetricFamily(f"tempoact_model_{key}", text, labels=["model", "version"])
        for labels, count in counts.items():
            family.add_metric(labels, count)
        yield family


def _hub_counters(counters: dict[str, int]) -> Iterator[Metric]:
    for key, (name, text) in _HUB_COUNTERS.items():
        yield CounterMetricFamily(f"tempoact_{name}", text, counters.get(key, 0))
    for name, (text, label, keys) in _HUB_OUTCOMES.items():
        counts = {value: counters.get(key, 0) for value, key in keys.items()}
        yield _family(CounterMetricFamily, name, text, label, counts)


def _family(
    kind: type[CounterMetricFamily | GaugeMetricFamily],
    name: str,
    text: str,
    label: str,
    samples: Mapping[str, float],
) -> Metric:
    family = kind(f"tempoact_{name}", text, labels=[label])
    for label_value, sample in samples.items():
        family.add_metric([label_value], sample)
    return family


class MetricsAndProbes(ProbeHandler, MetricsHandler):
    def do_GET(self) -> None:
        is_scrape = self.path.partition("?")[0] == "/metrics"
        (MetricsHandler if is_scrape else ProbeHandler).do_GET(self)
