"""What the hub lets others see: probes, metrics and the dispatch log."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tempoact.actors.messages.local import Called
from tempoact.config import Config
from tempoact.errors import require
from tempoact.runtime.dispatch_log import DispatchLog
from tempoact.runtime.probes import ProbeServer
from tempoact.transport.address import check_exposure, split_host_port
from tempoact.transport.wire.codec import Message

if TYPE_CHECKING:
    from tempoact.runtime.metrics import Metrics


class Observer:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._dispatch_log: DispatchLog | None = None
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
            self._dispatch_log = DispatchLog(Path(config.dispatch_log), config.policy)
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
