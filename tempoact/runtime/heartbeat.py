"""A worker's sign of life that needs no GIL, which a model's step may hold for long."""

import contextlib
import secrets

import zmq

from tempoact.actors.messages.cluster import Join
from tempoact.transport.curve import Keys
from tempoact.transport.threads import start_thread
from tempoact.transport.wire.codec import LINK_TOKEN_BYTES, Codec, Packet


class Heartbeat:
    """A second link to the hub, whose own beats ZeroMQ's native code sends back."""

    def __init__(self, hub: str, keys: Keys | None, join: Join) -> None:
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        socket = self._context.socket(zmq.DEALER)
        socket.linger = 0
        socket.ipv6 = "[" in hub
        if keys is not None:
            keys.apply(socket, listens=False)
        socket.connect(hub)
        greeting = Packet(secrets.token_bytes(LINK_TOKEN_BYTES), 1, 0, join)
        socket.send_multipart(Codec([Join]).encode(greeting))
        start_thread("heartbeat", _echo, socket)

    def close(self) -> None:
        self._context.term()


def _echo(socket: "zmq.Socket[bytes]") -> None:
    with socket, contextlib.suppress(zmq.ContextTerminated):
        zmq.proxy(socket, socket)
