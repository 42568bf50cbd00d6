"""ZeroMQ sockets with bounded queues, that never block and never send half a message."""

import errno
import os
import secrets
import socket
import threading
from collections import deque
from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from pathlib import Path

import zmq
from zmq.utils.garbage import gc as zero_copy_collector

from tempoact.errors import Error
from tempoact.transport.address import with_scheme
from tempoact.transport.curve import Keys
from tempoact.transport.descriptors import with_spare
from tempoact.transport.senders import PRIVATE, PUBLIC, Senders
from tempoact.transport.wire.codec import MAX_FRAMES
from tempoact.transport.wire.payload import Part

_LINGER_MS = 200
_SEND_QUEUE_MESSAGES = 4096
_RECEIVE_QUEUE_MESSAGES = 256
_PEER_QUEUE_BYTES = 512 * 2**20
_IPC_BUFFER_BYTES = 2**20
_ZERO_COPY_BYTES = 64 * 1024
_STALLED_TCP_MS = 10_000  # then the connection and its queue go; a live link carries on by the next
_CONNECT_TIMEOUT_MS = 2500  # time for one lost SYN, and then the next attempt
# Plain ints: arithmetic on pyzmq's enums costs more than the send itself.
_DONTWAIT, _MORE = int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE)
_POLLIN = int(zmq.POLLIN)
_send = zmq.backend.Socket.send

Route = bytes  # a listener's name for one connection; a dialler's only route is b""


class Context:
    """A ZeroMQ context of our own, which ends with the last of its holders."""

    def __init__(self) -> None:
        self.zmq: zmq.Context[zmq.Socket[bytes]] = with_spare("open a socket", zmq.Context)
        self.inproc_prefix = b"inproc" + secrets.token_bytes(8)  # of its inproc diallers' routes
        self._holders = 0
        self._lock = threading.Lock()

    def hold(self) -> None:
        with self._lock:
            self._holders += 1

    def release(self) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                self.zmq.term()


class Socket:
    """A ROUTER that listens or a DEALER that dials. Use it from one thread at a time."""

    def __init__(self, context: Context, *, listens: bool) -> None:
        self._listens = listens
        self._senders: Senders | None = None
        self._borrowed: dict[Route, deque[tuple[zmq.MessageTracker, int]]] = {}
        self._context = context
        self._dialled = ""
        kind = zmq.ROUTER if listens else zmq.DEALER
        context.hold()
        try:
            self._socket = with_spare("open a socket", lambda: context.zmq.socket(kind))
        except Error:
            context.release()
            raise
        self._socket.linger = _LINGER_MS
        self._socket.sndhwm = _SEND_QUEUE_MESSAGES
        self._socket.rcvhwm = _RECEIVE_QUEUE_MESSAGES
        self._socket.tcp_keepalive = 1
        # After a drop-out, TCP's own retries would be up to minutes apart.
        self._socket.tcp_maxrt = _STALLED_TCP_MS
        self._socket.connect_timeout = _CONNECT_TIMEOUT_MS
        if listens:
            self._socket.router_mandatory = 1

    def screen(self, allowed_keys: Container[str]) -> dict[zmq.Socket[bytes], Callable[[], None]]:
        """Before `bind`. Return more sockets, and what to call when each has a message."""
        self._senders = with_spare("open a socket", lambda: Senders(self._socket, allowed_keys))
        return self._senders.sources

    def bind(self, address: str, max_frame_bytes: int, keys: Keys | None = None) -> str:
        """Return the address with its port filled in. A larger frame costs its connection."""
        address = with_scheme(address)
        if keys is not None:
            keys.apply(self._socket, listens=True)
        self._socket.zap_domain = PUBLIC
        self._socket.maxmsgsize = max_frame_bytes
        self._tune_for(address)
        try:
            if address.startswith("ipc://"):
                _check_vacant(address.removeprefix("ipc://"))
            self._socket.bind(address.replace("//localhost:", "//127.0.0.1:"))
        except (zmq.ZMQError, OSError) as error:
            raise Error("start_failed", f"cannot listen on {address}: {error.strerror}") from None
        return self._socket.getsockopt_string(zmq.LAST_ENDPOINT)

    def bind_privately(self, address: str, listening_fd: int | None) -> None:
        """After `bind`: an inproc address, or a Unix socket that only this user may connect to."""
        self._socket.curve_server, self._socket.zap_domain = False, PRIVATE
        if listening_fd is not None:
            self._socket.use_fd, self._socket.ipc_filter_uid = listening_fd, os.geteuid()
        self._tune_for(address)
        self._socket.bind(address)

    def connect(self, address: str, keys: Keys | None = None) -> None:
        address = with_scheme(address)
        if keys is not None:
            keys.apply(self._socket, listens=False)
        self._dialled = address
        if address.startswith("inproc://"):
            self._socket.routing_id = self._context.inproc_prefix + secrets.token_bytes(8)
        self._tune_for(address)
        try:
            self._socket.connect(address)
        except zmq.ZMQError:
            raise Error(
                "bad_config", f"{address!r} is not an address such as tcp://127.0.0.1:5870"
            ) from None

    def reconnect(self, address: str) -> None:
        """Even to the same TCP address, which may lead to another host. What is queued is lost."""
        if address != self._dialled or address.startswith("tcp://"):
            with suppress(zmq.ZMQError):  # an inproc peer that has gone takes its address along
                self._socket.disconnect(self._dialled)
            self.connect(address)

    def fileno(self) -> int:
        """Edge-triggered: after any use of the socket, check `readable` before waiting on it."""
        return self._socket.fileno()

    def readable(self) -> bool:
        return bool(self._socket.get(zmq.EVENTS) & _POLLIN)  # type: ignore[operator]

    def send(self, route: Route, frames: Sequence[Part]) -> None:
        """Queue a whole message, or none of it if the peer is gone or full: its link resends."""
        if route in self._borrowed and self._borrowed_bytes(route) > _PEER_QUEUE_BYTES:
            return
        last = len(frames) - 1
        try:
            if self._listens:
                _send(self._socket, route, _MORE)
            for index, frame in enumerate(frames):
                flags = _MORE if index < last else _DONTWAIT
                if len(frame) < _ZERO_COPY_BYTES or not _can_lend_buffers():
                    _send(self._socket, frame, flags)
                elif self._dialled.startswith("inproc://") or route.startswith(
                    self._context.inproc_prefix
                ):
                    # The receiver keeps this very buffer, so its release says nothing of the queue.
                    _send(self._socket, frame, flags, False)
                else:
                    tracker = self._socket.send(frame, flags, copy=False, track=True)
                    self._borrowed.setdefault(route, deque()).append((tracker, len(frame)))
        except zmq.ZMQError as error:  # only the first frame can meet these
            if error.errno not in (zmq.EAGAIN, zmq.EHOSTUNREACH):
                raise

    def receive(self) -> tuple[Route, str | None, list[Part]] | None:
        """Return a waiting message, if any, as (route, sender, frames). See `Senders`."""
        recv = self._socket.recv
        try:
            route = recv(_DONTWAIT) if self._listens else b""
            frame = recv(_DONTWAIT, False)
        except zmq.Again:
            return None
        key = None
        if self._senders and not route.startswith(self._context.inproc_prefix):
            key = self._senders.identify(frame)
        frames: list[Part] = []
        while True:
            if len(frames) <= MAX_FRAMES:  # one more than the limit shows the excess
                # A view of a small frame would pin the whole buffer that it shares with others.
                small = len(frame) < _ZERO_COPY_BYTES
                frames.append(frame.bytes if small else frame.buffer.toreadonly())
            if not frame.more:
                return route, key, frames
            frame = recv(_DONTWAIT, False)

    def release_sent_buffers(self) -> None:
        for route in list(self._borrowed):
            self._borrowed_bytes(route)

    def close(self, *, linger: bool = True) -> None:
        if not linger:
            self._socket.linger = 0
        if self._senders:
            self._senders.close()
        self._socket.close()
        self._context.release()

    def _tune_for(self, address: str) -> None:
        self._socket.ipv6 = "[" in address
        # TCP sizes its own buffers. A Unix socket's small one would wake its reader all the time.
        self._socket.sndbuf = _IPC_BUFFER_BYTES if address.startswith("ipc://") else -1

    def _borrowed_bytes(self, route: Route) -> int:
        """ZeroMQ bounds its queues in messages, which says little about 14 MB ones."""
        borrowed = self._borrowed[route]
        while borrowed and borrowed[0][0].done:
            borrowed.popleft()
        if not borrowed:
            del self._borrowed[route]
        return sum(size for _, size in borrowed)


def _check_vacant(path: str) -> None:
    """ZeroMQ deletes whatever is at the path, even the socket of a running server."""
    if Path(path).is_socket():
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            if probe.connect_ex(path) != errno.ECONNREFUSED:
                raise OSError(errno.EADDRINUSE, os.strerror(errno.EADDRINUSE))
    elif Path(path).exists() and Path(path).stat().st_size:  # an empty one only holds the name
        raise OSError(errno.EEXIST, "a file that is not a socket is there")


def _can_lend_buffers() -> bool:
    """pyzmq's first send without a copy starts a thread, with a context of its own."""
    if not zero_copy_collector.is_alive():
        try:
            with_spare("send without a copy", lambda: zmq.Frame(b"!", copy=False))
        except (Error, RuntimeError):  # the latter once Python is exiting
            return False
    return True


# A forked child restarts that thread and frees what was lent, though inherited arrays still use it.
_lent_before_fork: list[object] = []
os.register_at_fork(
    after_in_child=lambda: _lent_before_fork.extend(zero_copy_collector.refs.values())
)
