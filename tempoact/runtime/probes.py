"""The HTTP server behind /healthz, /readyz and /metrics, of a hub or of a joined worker."""

import io
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any
from unicodedata import normalize
from urllib.parse import parse_qsl

from tempoact.errors import Error
from tempoact.transport.address import family_of, split_host_port
from tempoact.transport.threads import start_thread

_MOST_CONNECTIONS = 32  # any more are closed unanswered
_SILENCE_TIMEOUT_S = 5.0
_STOP_POLL_S = 0.1

# Why it is not ready for the model of that name, or else for any. It takes a turn on the loop, and
# so returns only if that runs.
FindObstacle = Callable[[str | None], str | None]


class ProbeHandler(BaseHTTPRequestHandler):
    server: "ProbeServer"
    timeout = _SILENCE_TIMEOUT_S

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        if path == "/healthz":
            self.server.find_obstacle(None)
            self._answer(HTTPStatus.OK, "alive")
        elif path == "/readyz":
            model = dict(parse_qsl(query, keep_blank_values=True)).get("model")
            if obstacle := self.server.find_obstacle(model and normalize("NFC", model)):
                self._answer(HTTPStatus.SERVICE_UNAVAILABLE, obstacle)
            else:
                self._answer(HTTPStatus.OK, "ready")
        else:
            self._answer(HTTPStatus.NOT_FOUND, "try /healthz, /readyz, or /metrics at metrics_bind")

    def do_HEAD(self) -> None:
        self.do_GET()

    def end_headers(self) -> None:
        super().end_headers()
        if self.command == "HEAD":
            self.wfile = io.BytesIO()  # which takes the body

    def log_message(self, *_: Any, **__: Any) -> None:
        """A probe comes every few seconds."""

    def _answer(self, status: HTTPStatus, text: str) -> None:
        body = f"{text}\n".encode()
        self.send_response(status)
        self.send_header("Content-Type", "text/plain; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


class ProbeServer(ThreadingTCPServer):
    """Serves from its creation until `close`, which leaves no thread behind."""

    allow_reuse_address = True
    request_queue_size = _MOST_CONNECTIONS

    def __init__(
        self,
        bind: str,
        find_obstacle: FindObstacle,
        handler: type[BaseHTTPRequestHandler] = ProbeHandler,
        serves: str = "probe",
    ) -> None:
        host, port = split_host_port(bind, f"'{serves}_bind'")
        self.address_family = family_of(host)
        try:
            super().__init__((host.strip("[]"), port), handler)
        except OSError as error:
            raise Error("start_failed", f"cannot listen on {serves}_bind {bind}: {error}") from None
        self.url = f"http://{host}:{self.server_address[1]}"
        self.find_obstacle, self._serves = find_obstacle, serves
        self._connections: dict[threading.Thread, socket.socket] = {}
        self._acceptor = start_thread(serves, self.serve_forever, _STOP_POLL_S)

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
            thread = start_thread(
                self._serves, self.process_request_thread, request, client_address
            )
            self._connections[thread] = request
        else:
            self.shutdown_request(request)

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exc_info()[1], ConnectionError):  # a client may hang up
            super().handle_error(request, client_address)
