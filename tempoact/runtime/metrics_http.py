"""The HTTP server behind /metrics, /healthz and /readyz."""

import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from socketserver import ThreadingTCPServer
from typing import Any

from prometheus_client import CollectorRegistry, MetricsHandler

from tempoact.errors import Error
from tempoact.runtime.metrics import Status
from tempoact.transport.address import check_exposure, family_of, split_host_port
from tempoact.transport.threads import start_thread

_MOST_CONNECTIONS = 32  # any more are closed unanswered
_SILENCE_TIMEOUT_S = 5.0
_STOP_POLL_S = 0.1


class MetricsServer(ThreadingTCPServer):
    """Serves from its creation until `close`, which leaves no thread behind."""

    allow_reuse_address = True
    request_queue_size = _MOST_CONNECTIONS

    def __init__(
        self,
        bind: str,
        registry: CollectorRegistry,
        read_status: Callable[[], Status],
        *,
        insecure: bool,
    ) -> None:
        host, port = split_host_port(bind, "'metrics_bind'")
        remedy = "'metrics_bind' has no authentication, so serving other hosts needs insecure"
        check_exposure(bind, protected=insecure, remedy=remedy)
        self.address_family = family_of(host)
        try:
            super().__init__((host.strip("[]"), port), _Handler.factory(registry))
        except OSError as error:
            raise Error("start_failed", f"cannot serve metrics on {bind}: {error}") from None
        self.url = f"http://{host}:{self.server_address[1]}"
        self.read_status = read_status
        self._connections: dict[threading.Thread, socket.socket] = {}
        self._acceptor = start_thread("metrics", self.serve_forever, _STOP_POLL_S)

    def close(self) -> None:
        self.shutdown()
        self._acceptor.join()
        self.server_close()
        for thread, connection in self._connections.items():
            with suppress(OSError):  # it has been answered and closed
                connection.shutdown(socket.SHUT_RDWR)
            thread.join()

    def process_request(self, request: Any, client_address: Any) -> None:
        self._connections = {
            thread: each for thread, each in self._connections.items() if thread.is_alive()
        }
        if len(self._connections) < _MOST_CONNECTIONS:
            thread = start_thread("metrics", self.process_request_thread, request, client_address)
            self._connections[thread] = request
        else:
            self.shutdown_request(request)

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exc_info()[1], ConnectionError):  # a client may hang up
            super().handle_error(request, client_address)


class _Handler(MetricsHandler):
    server: MetricsServer
    timeout = _SILENCE_TIMEOUT_S

    def do_GET(self) -> None:
        match self.path.partition("?")[0]:
            case "/metrics":
                super().do_GET()
            case "/healthz":
                self.server.read_status()  # takes a turn on the hub's loop
                self._answer(HTTPStatus.OK, "alive")
            case "/readyz":
                workers = self.server.read_status()["workers"]
                if any(worker["state"] == "ready" for worker in workers):
                    self._answer(HTTPStatus.OK, "ready")
                else:
                    self._answer(HTTPStatus.SERVICE_UNAVAILABLE, "no worker is ready")
            case _:
                self._answer(HTTPStatus.NOT_FOUND, "try /metrics, /healthz or /readyz")

    def _answer(self, status: HTTPStatus, text: str) -> None:
        body = f"{text}\n".encode()
        self.send_response(status)
        self.send_header("Content-Type", "text/plain; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
