"""The poller loop that gives a state machine a socket and a clock."""

import contextlib
import math
import socket as os_socket
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

import zmq

from tempoact.errors import Error
from tempoact.transport.descriptors import with_spare
from tempoact.transport.sockets import Route, Socket
from tempoact.transport.wire.codec import LINK_TOKEN_BYTES, Codec, Fault, Packet

_MESSAGES_PER_TURN = 64  # so that a flood cannot hold timers back


class Machine(Protocol):
    outgoing: list[tuple[Route, Packet]]

    def receive(self, route: Route, key: str | None, packet: Packet, now: float) -> None: ...

    def advance(self, now: float) -> float:
        """Do all that is due, and return when to be called next."""


class Loop:
    """One thread calls `run`. Any other may take a turn, as `with loop as now: ...`.

    A turn holds the lock that guards both the machine and the socket, and ends by sending what
    the machine has to say. That spares each call the cost of waking another thread. A user's
    main thread must `post` instead: a signal handler can raise in it at any point of a turn.
    """

    def __init__(self, socket: Socket, codec: Codec, machine: Machine, *, answers_junk: bool):
        self._socket = socket
        self._codec = codec
        self._machine = machine
        self._answers_junk = answers_junk
        self._lock = threading.RLock()
        self._depth = 0
        self._stopping = False
        self._closed = False
        self._wake_at = -math.inf
        self._posted: deque[Callable[[], object]] = deque()
        try:
            self._bell, self._ringer = with_spare("start a loop", os_socket.socketpair)
        except Error:
            socket.close(linger=False)
            raise
        self._ringer.setblocking(False)
        self._poller = zmq.Poller()
        self._poller.register(socket.fileno(), zmq.POLLIN)
        self._handlers: dict[Any, Callable[[], object]] = {}
        self.watch(self._bell.fileno(), lambda: self._bell.recv(4096))

    def watch(self, source: int | zmq.Socket[bytes], on_readable: Callable[[], object]) -> None:
        """Call `on_readable` on the loop's thread. Use this before `run`, or from that thread."""
        self._handlers[source] = on_readable
        self._poller.register(source, zmq.POLLIN)

    def __enter__(self) -> float:
        self._lock.acquire()
        self._depth += 1
        return time.monotonic()

    def __exit__(self, *_: object) -> None:
        try:
            if not self._closed and self._depth == 1:  # an outer turn will do it
                sent, wake_at = self._advance()
                # A send may swallow the edge that would have woken the loop.
                if wake_at < self._wake_at or (sent and self._socket.readable()):
                    self._wake_at = wake_at
                    self._ring()
        finally:
            self._depth -= 1
            self._lock.release()

    def post(self, task: Callable[[], object]) -> None:
        """Have `task` called in a turn, after those posted before it. It must not raise."""
        self._posted.append(task)
        if not self._closed:
            if threading.get_ident() == threading.main_thread().ident:
                self._ring()
            else:
                with self:
                    pass
        if self._closed:
            with self._lock:
                self._run_posted()

    def run(self) -> None:
        """Serve until `stop`."""
        ready: list[tuple[Any, int]] = []
        while not self._stopping:
            with self._lock:
                self._depth = 1
                for source, _ in ready:
                    if source in self._handlers:
                        self._handlers[source]()
                drained = self._receive() < _MESSAGES_PER_TURN
                sent, self._wake_at = self._advance()
                more = not drained or (sent and self._socket.readable())
                wait_s = 0 if more else self._wake_at - time.monotonic()
                self._depth = 0
            ready = self._poller.poll(max(0, math.ceil(wait_s * 1000)))

    def stop(self) -> None:
        """Safe in any thread, and in a signal handler."""
        self._stopping = True
        self._ring()

    def close(self, *, linger: bool = True) -> None:
        """Call once `run` has returned. Later turns send nothing."""
        with self._lock:
            self._closed = True
            self._run_posted()
            self._socket.close(linger=linger)
            self._bell.close()
            self._ringer.close()

    def _ring(self) -> None:
        with contextlib.suppress(OSError):  # already ringing, or closed
            self._ringer.send(b"!")

    def _receive(self) -> int:
        count = 0
        for route, key, frames in self._socket.receive(_MESSAGES_PER_TURN):
            count += 1
            try:
                packet = self._codec.decode(frames)
            except Error as error:
                if self._answers_junk:
                    fault = Packet(bytes(LINK_TOKEN_BYTES), 0, 0, Fault(error.code, error.message))
                    self._machine.outgoing.append((route, fault))
            else:
                self._machine.receive(route, key, packet, time.monotonic())
        self._socket.release_sent_buffers()
        return count

    def _run_posted(self) -> None:
        while self._posted:
            self._posted.popleft()()

    def _advance(self) -> tuple[bool, float]:
        sent = False
        while True:
            self._run_posted()
            wake_at = self._machine.advance(time.monotonic())
            outgoing, self._machine.outgoing = self._machine.outgoing, []
            for route, packet in outgoing:
                self._socket.send(route, self._codec.encode(packet))
                sent = True
            if not self._posted:
                return sent, wake_at
