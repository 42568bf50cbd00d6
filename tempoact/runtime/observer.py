"""What the hub lets others see: probes, metrics and the dispatch log."""

import logging
import queue
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tempoact.actors.messages.local import Called
from tempoact.config import Config
from tempoact.errors import Error, require
from tempoact.logs import DISPATCH_LOG, Row, encode_log, encode_rows
from tempoact.runtime.probes import ProbeServer
from tempoact.transport.address import check_exposure, split_host_port
from tempoact.transport.threads import start_thread
from tempoact.transport.wire.codec import Message

if TYPE_CHECKING:
    from tempoact.runtime.metrics import Metrics

_log = logging.getLogger("tempoact.hub")
_MOST_UNWRITTEN_REPORTS = 4096
_BUFFER_BYTES = 2**16  # what a failed write leaves here is tried again with the next


def dispatch_rows(called: Called, started_at: float) -> list[Row]:
    return [
        {
            "worker": called.worker,
            "start": round(call.start - started_at, 6),
            "end": round(call.end - started_at, 6),
            "sessions": call.sessions,
            "items": call.items,
            "mode": call.mode,
            "outcome": call.outcome,
            **({"reduced": True} if call.reduced else {}),
        }
        for call in called.calls
    ]


class Observer:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._dispatch_log: _DispatchLog | None = None
        self._metrics: Metrics | None = None
        self._cleanup = ExitStack()

    def start(self, read_status: Callable[[], dict[str, Any]]) -> dict[str, str]:
        """Return the addresses, by name, of what it serves. Any thread may call `read_status`."""
        config, addresses = self._config, {}

        def find_obstacle(model: str | None) -> str | None:
            status = read_status()
            if model is not None and model not in status["models"]:
                return "the hub has no model of that name"
            ready = {each["model"] for each in status["workers"] if each["state"] == "ready"}
            return None if (ready if model is None else model in ready) else "no worker is ready"

        if config.probe_bind is not None:
            probes = ProbeServer(config.probe_bind, find_obstacle)
            self._cleanup.callback(probes.close)
            addresses["probes"] = probes.url
        if config.metrics_bind is not None:
            require("prometheus_client", "server")
            from tempoact.runtime.metrics import Metrics, MetricsAndProbes

            split_host_port(config.metrics_bind, "'metrics_bind'")  # malformed is not exposed
            remedy = "metrics have no authentication, so serving other hosts needs insecure_metrics"
            allowed = config.insecure_metrics or config.insecure
            check_exposure(config.metrics_bind, protected=allowed, remedy=remedy)
            self._metrics = Metrics(read_status)
            handler = MetricsAndProbes.factory(self._metrics.registry)
            server = ProbeServer(config.metrics_bind, find_obstacle, handler, "metrics")
            self._cleanup.callback(server.close)
            addresses["metrics"] = server.url
        # Last, so that a server whose port is taken does not move the log of the one that has it.
        if config.dispatch_log:
            self._dispatch_log = _DispatchLog(Path(config.dispatch_log), config.policy)
            self._cleanup.callback(self._dispatch_log.close)
        return addresses

    def see(self, message: Message) -> None:
        """Runs on the hub's loop, for every chunk among others: it must be quick."""
        if self._metrics:
            self._metrics.record(message)
        if self._dispatch_log and isinstance(message, Called):
            self._dispatch_log.add(message)

    def close(self) -> None:
        self._cleanup.close()


class _DispatchLog:
    """Written by a thread of its own, so that a slow disk stalls no session."""

    def __init__(self, path: Path, policy: str) -> None:
        self._started_at = time.monotonic()
        started = {"started_unix_s": time.time(), "started_monotonic_s": self._started_at}
        try:
            if path.is_file():  # an earlier server's log
                older = (path.with_name(f"{path.name}.{number}") for number in count(1))
                path.rename(next(each for each in older if not each.exists()))
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("wb", buffering=_BUFFER_BYTES)
            self._file.write(encode_log(DISPATCH_LOG, [], policy=policy, **started))
            self._file.flush()  # the log is valid from the start, even if no call is ever made
        except OSError as error:
            raise Error("bad_config", f"'dispatch_log': cannot write {path}: {error}") from None
        self._reports: queue.Queue[Called | None] = queue.Queue(_MOST_UNWRITTEN_REPORTS)
        self._thread = start_thread("log", self._write)

    def add(self, called: Called) -> None:
        try:
            self._reports.put_nowait(called)
        except queue.Full:
            _log.warning("the dispatch log is behind, and misses %d calls", len(called.calls))

    def close(self) -> None:
        self._reports.put(None)
        self._thread.join()

    def _write(self) -> None:
        while called := self._reports.get():
            try:
                self._file.write(encode_rows(dispatch_rows(called, self._started_at)))
                self._file.flush()
            except OSError as error:
                _log.warning("the dispatch log misses %d calls: %s", len(called.calls), error)
        with suppress(OSError):  # only rows that have been reported missing are left to write
            self._file.close()
