"""A ROUTER socket that stands in for REP, and answers many REQ sockets at once."""

import asyncio
import logging
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, Protocol, cast

import zmq
from zmq.utils.monitor import parse_monitor_message

from tempoact.bridges.tasks import Tasks
from tempoact.errors import Error
from tempoact.transport.curve import Authenticator
from tempoact.transport.descriptors import with_spare

_log = logging.getLogger("tempoact.bridges")

_MAX_FRAMES = 8  # the route, a few of envelope, and the request
_RECEIVE_QUEUE_MESSAGES = 2  # for each peer; beyond it, TCP pushes back
_SEND_QUEUE_MESSAGES = 8  # for each peer; one that reads no replies loses the rest
_HANDSHAKE_MS = 5000
_REQUESTS_PER_TURN = 64


@dataclass(eq=False)
class Peer:
    """One connection."""

    descriptor: int
    host: str
    busy: bool = False
    is_gone: bool = False
    session_id: str | None = None
    has_episode: bool = False  # it has asked for an action or a reset
    has_task: bool = False  # its last reset had options
    unused_reset: dict[str, Any] | None = None  # its options, until an action is asked for
    envelope: tuple[bytes, ...] = ()  # of the request under way; it differs behind a broker


class Handler(Protocol):
    async def answer(self, peer: Peer, request: memoryview) -> bytes: ...

    def refuse(self, error: Error) -> bytes: ...

    def on_disconnect(self, peer: Peer) -> Coroutine[Any, Any, None]: ...


class Router:
    def __init__(self, host: str, port: int, max_frame_bytes: int, max_connections: int) -> None:
        self._max_frame_bytes = max_frame_bytes
        self._max_connections = max_connections
        self._descriptors: set[int] = set()
        self._peers: dict[bytes, Peer] = {}
        self._tasks = Tasks()
        self._handler: Handler | None = None

        self._context: zmq.Context[zmq.Socket[bytes]] = with_spare("start a bridge", zmq.Context)
        self._context.linger = 0
        # ZeroMQ's authentication hook is the only way to turn a connection away.
        self._authenticator = Authenticator(self._context, self._admit)
        self._socket = socket = self._context.socket(zmq.ROUTER)
        socket.zap_domain = b"bridge"
        socket.maxmsgsize = max_frame_bytes
        socket.rcvhwm, socket.sndhwm = _RECEIVE_QUEUE_MESSAGES, _SEND_QUEUE_MESSAGES
        socket.handshake_ivl = _HANDSHAKE_MS
        socket.tcp_keepalive = 1
        socket.ipv6 = host.startswith("[")
        # A ROUTER does not say when a peer leaves, but its monitor names the descriptor.
        self._monitor = socket.get_monitor_socket(zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED)
        try:
            socket.bind(f"tcp://{host}:{port or '*'}")
        except zmq.ZMQError as error:
            self.close()
            text = f"cannot listen on {host}:{port}: {zmq.strerror(error.errno or 0)}"
            raise Error("start_failed", text) from None
        self.address = socket.getsockopt_string(zmq.LAST_ENDPOINT)

    @asynccontextmanager
    async def serving(self, handler: Handler) -> AsyncIterator[None]:
        loop = asyncio.get_running_loop()
        sockets = self._socket, self._monitor, self._authenticator.socket
        self._handler = handler
        for socket in sockets:
            loop.add_reader(socket.fileno(), self._pump)
        self._pump()
        try:
            yield
        finally:
            self._handler = None
            for socket in sockets:
                loop.remove_reader(socket.fileno())

    def close(self) -> None:
        self._socket.disable_monitor()
        self._context.destroy()

    def _pump(self) -> None:
        """Drain all three sockets. They are edge-triggered, so every send must end here too."""
        if (handler := self._handler) is None:
            return
        self._track_connections(handler)
        while _readable(self._authenticator.socket):
            self._track_connections(handler)
            self._authenticator.answer()
        for _ in range(_REQUESTS_PER_TURN):
            if not _readable(self._socket):
                return
            self._take_request(handler)
        asyncio.get_running_loop().call_soon(self._pump)

    def _track_connections(self, handler: Handler) -> None:
        while _readable(self._monitor):
            event = parse_monitor_message(self._monitor.recv_multipart())
            descriptor = int(event["value"])
            if event["event"] == zmq.EVENT_ACCEPTED:
                self._descriptors.add(descriptor)
                continue
            self._descriptors.discard(descriptor)
            # ZeroMQ does not say which of the two it was.
            _log.info("a robot hung up, or sent a frame of over %d bytes", self._max_frame_bytes)
            for route, peer in list(self._peers.items()):
                if peer.descriptor == descriptor:
                    peer.is_gone = True
                    self._tasks.spawn(handler.on_disconnect(self._peers.pop(route)))

    def _admit(self, *_: object) -> str | None:
        full = len(self._descriptors) > self._max_connections
        if full:
            _log.warning("refused a robot: max_connections is %d", self._max_connections)
        return None if full else ""

    def _take_request(self, handler: Handler) -> None:
        frames = [last := self._socket.recv(copy=False)]
        while last.more:
            last = self._socket.recv(copy=False)
            if len(frames) <= _MAX_FRAMES:
                frames.append(last)
        # Now, so that the last owner of a reused descriptor has left before its new one is noted.
        self._track_connections(handler)
        descriptor = last.get(zmq.SRCFD)
        envelope = [frame.bytes for frame in frames[:-1]]
        if descriptor not in self._descriptors or len(frames) > _MAX_FRAMES or envelope[-1]:
            return  # its sender has gone, or is no REQ socket and would get nothing from REP
        peer = self._peers.setdefault(envelope[0], Peer(descriptor, str(last.get("Peer-Address"))))
        peer.descriptor = descriptor
        if peer.busy or len(self._tasks) >= 2 * self._max_connections:
            # The tasks include those of peers that gave up waiting, hence twice the connections.
            error = Error("busy", "earlier requests are still unanswered")
            self._socket.send_multipart([*envelope, handler.refuse(error)])
        else:
            peer.busy, peer.envelope = True, tuple(envelope)
            self._tasks.spawn(self._reply(handler, peer, envelope, last.buffer))

    async def _reply(
        self, handler: Handler, peer: Peer, envelope: list[bytes], request: memoryview
    ) -> None:
        reply = await handler.answer(peer, request)
        peer.busy = False
        if self._peers.get(envelope[0]) is peer:  # a successor may have taken the same identity
            self._socket.send_multipart([*envelope, reply])
            self._pump()


def _readable(socket: zmq.Socket[bytes]) -> bool:
    return bool(cast(int, socket.get(zmq.EVENTS)) & zmq.POLLIN)
