"""The HTTP server behind /metrics, which also answers the probes."""

from prometheus_client import CollectorRegistry, MetricsHandler

from tempoact.runtime.probes import FindObstacle, ProbeHandler, ProbeServer
from tempoact.transport.address import check_exposure, split_host_port


class MetricsServer(ProbeServer):
    serves = "metrics"
    setting = "'metrics_bind'"

    def __init__(
        self, bind: str, registry: CollectorRegistry, find_obstacle: FindObstacle, *, insecure: bool
    ) -> None:
        split_host_port(bind, self.setting)  # a malformed address is not an exposed one
        remedy = "'metrics_bind' has no authentication, so serving other hosts needs insecure"
        check_exposure(bind, protected=insecure, remedy=remedy)
        super().__init__(bind, find_obstacle, _Handler.factory(registry))


class _Handler(ProbeHandler, MetricsHandler):
    paths = "/metrics, /healthz or /readyz"

    def do_GET(self) -> None:
        if self.path.partition("?")[0] == "/metrics":
            MetricsHandler.do_GET(self)
        else:
            super().do_GET()
