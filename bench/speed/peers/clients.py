"""Bare clients for the peers, so that no library's cost counts against them.

Each keeps its connection. Like our SDK, it encodes every request and decodes every reply.
"""

import json
import selectors
import socket
import struct
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import msgpack
import numpy as np

from tempoact.bench.speed.peers.ours import INPUTS, check_reply

Value = dict[str, np.ndarray]

_PATIENCE_S = 60
_BOUNDARY = "4f1d0c6b7a3e49d2b58c"


class BareClient(ABC):
    def __init__(self, port: int) -> None:
        self.socket = socket.create_connection(("127.0.0.1", port))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # Python's own timeout would add a system call to each of the socket's.
        patience = struct.pack("ll", _PATIENCE_S, 0)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, patience)
        self._unread = b""

    @abstractmethod
    def send(self, value: Value) -> None: ...

    @abstractmethod
    def receive(self) -> dict[str, Any]: ...

    def call(self, value: Value) -> dict[str, Any]:
        self.send(value)
        return self.receive()

    def close(self) -> None:
        self.socket.close()

    def _write(self, *pieces: Any) -> None:
        """In one system call, and with no copy of a large body."""
        if (sent := self.socket.sendmsg(pieces)) < sum(map(len, pieces)):
            self.socket.sendall(b"".join(pieces)[sent:])

    def _fill(self) -> None:
        if not (more := self.socket.recv(2**16)):
            raise ConnectionError("the server hung up")
        self._unread += more

    def _read(self, nbytes: int) -> bytes:
        while len(self._unread) < nbytes:
            self._fill()
        taken, self._unread = self._unread[:nbytes], self._unread[nbytes:]
        return taken

    def _read_head(self, status: bytes) -> bytes:
        while (end := self._unread.find(b"\r\n\r\n")) < 0:
            self._fill()
        if (head := self._read(end + 4))[9:12] != status:
            raise ConnectionError(f"the server answered {head[:40]!r}")
        return head

    def _post(self, path: str, kind: str, *body: Any) -> None:
        head = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: {kind}\r\n"
        self._write(f"{head}Content-Length: {sum(map(len, body))}\r\n\r\n".encode(), *body)

    def _read_body(self) -> bytes:
        length = self._read_head(b"200").partition(b"content-length:")[2].partition(b"\r")[0]
        return self._read(int(length))


class MosecClient(BareClient):
    def send(self, value: Value) -> None:
        body = msgpack.packb({key: each.data for key, each in value.items()})
        self._post("/inference", "application/msgpack", body)

    def receive(self) -> dict[str, Any]:
        reply: dict[str, Any] = msgpack.unpackb(self._read_body())
        reply["actions"] = np.frombuffer(reply["actions"], np.float32).reshape(12, 7)
        return reply


class LitServeClient(BareClient):
    def send(self, value: Value) -> None:
        if all(each.ndim == 1 for each in value.values()):
            body = json.dumps({key: each.tolist() for key, each in value.items()})
            self._post("/predict", "application/json", body.encode())
            return
        pieces: list[Any] = []
        for key, each in value.items():
            head = f'Content-Disposition: form-data; name="{key}"; filename="{key}"'
            pieces += f"--{_BOUNDARY}\r\n{head}\r\n\r\n".encode(), each.data.cast("B"), b"\r\n"
        kind = f"multipart/form-data; boundary={_BOUNDARY}"
        self._post("/predict", kind, *pieces, f"--{_BOUNDARY}--\r\n".encode())

    def receive(self) -> dict[str, Any]:
        reply: dict[str, Any] = json.loads(self._read_body())
        return reply


class OpenPiClient(BareClient):
    def __init__(self, port: int) -> None:
        super().__init__(port)
        self._write(
            b"GET / HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
            b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
        )
        self._read_head(b"101")
        self._read_message()  # its metadata

    def send(self, value: Value) -> None:
        arrays = {
            key: {b"__ndarray__": True, b"data": x.data, b"dtype": x.dtype.str, b"shape": x.shape}
            for key, x in value.items()
        }
        body = msgpack.packb(arrays)
        self._write(struct.pack("!BBQI", 0x82, 0xFF, len(body), 0), body)  # masked with zeros

    def receive(self) -> dict[str, Any]:
        reply: dict[str, Any] = msgpack.unpackb(self._read_message())
        array = reply["actions"]
        reply["actions"] = np.frombuffer(array[b"data"], array[b"dtype"]).reshape(array[b"shape"])
        return reply

    def _read_message(self) -> bytes:
        while True:
            kind, length = self._read(2)
            body = self._read(int.from_bytes(self._read(2), "big") if length == 126 else length)
            if kind == 0x82:
                return body
            if kind != 0x89:
                raise ConnectionError(f"the server answered {body[:200]!r}")
            self._write(struct.pack("!BBI", 0x8A, 0x80 | len(body), 0), body)  # to its ping


def calls_per_s(clients: Sequence[BareClient], turn_s: float) -> float:
    """Each client calls again as soon as it has its reply."""
    value, calls = INPUTS["small"], 0
    for client in clients:
        client.send(value)
    for client in clients:
        check_reply(client.receive(), value)
    with selectors.DefaultSelector() as selector:
        started_at = time.perf_counter()
        for client in clients:
            selector.register(client.socket, selectors.EVENT_READ, client)
            client.send(value)
        while selector.get_map():
            if not (ready := selector.select(_PATIENCE_S)):
                raise TimeoutError("the server does not answer")
            for key, _ in ready:
                key.data.receive()
                calls += 1
                if time.perf_counter() < started_at + turn_s:
                    key.data.send(value)
                else:
                    selector.unregister(key.fileobj)
        return calls / (time.perf_counter() - started_at)
