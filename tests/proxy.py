"""A connection that a test can cut."""

import socket
import threading
from contextlib import suppress


class Proxy:
    """Forwards TCP on loopback. A cut loses whatever was on its way."""

    def __init__(self, address):
        self.swallowed = False
        self.uplink = threading.Event()  # while it is clear, only the server's bytes pass
        self.uplink.set()
        self._swallowing = False
        self._target = ("127.0.0.1", int(address.rpartition(":")[2]))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = []
        self.address = f"tcp://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def swallow(self):
        self.swallowed, self._swallowing = False, True

    def cut_and_mend(self):
        sockets, self._sockets = self._sockets, []
        _hang_up(*sockets)
        self._swallowing = False

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _hang_up(self._listener, *self._sockets)

    def _accept(self):
        with suppress(OSError):
            while True:
                ends = self._listener.accept()[0], socket.create_connection(self._target)
                self._sockets += ends
                for way in ((*ends, True), (*ends[::-1], False)):
                    threading.Thread(target=self._forward, args=way, daemon=True).start()

    def _forward(self, source, sink, is_up):
        with suppress(OSError):
            while data := source.recv(65536):
                if self._swallowing:
                    self.swallowed = True
                    break
                if is_up:
                    self.uplink.wait()
                sink.sendall(data)
        _hang_up(source, sink)


def _hang_up(*sockets):
    for each in sockets:
        with suppress(OSError), each:
            each.shutdown(socket.SHUT_RDWR)
