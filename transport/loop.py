"""The poller loop that gives a state machine a socket and a clock."""

import math
import select
import socket as os_socket
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

import zmq

from tempoact.errors import Error
from tempoact.transport.descriptors import with_spare
from tempoact.transport.sockets import Route, Socket
from tempoact.transport.wire.bundles import encode_bundled
from tempoact.transport.wire.codec import LINK_TOKEN_BYTES, Bundle, Codec, Fault, Packet
from tempoact.transport.wire.payload import Part

_PACKETS_PER_TURN = 64  # so that a flood cannot hold timers back


class Machine(Protocol):
    outgoing: list[tuple[Route, Packet]]

    def receive(self, route: Route, key: str | None, packet: Packet, now: float) -> None: ...

    def advance(self, now: float) -> float:
        """Do all that is due, and return when to be called next."""


class Loop:
    """One thread calls `run`. Any other may take a turn, as `with loop: ...`.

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
        self._main_thread_id = threading.main_thread().ident
        self._depth = 0
        self._stopping = False
        self._closed = False
        self._unread = False  # messages wait, of which the socket's descriptor will not tell
        self._wake_at = -math.inf
        self._posted: deque[Callable[[], object]] = deque()
        try:
            self._bell, self._ringer = with_spare("start a loop", os_socket.socketpair)
        except Error:
            socket.close(linger=False)
            raise
        self._ringer.setblocking(False)
        self._poller = select.poll()
        self._handlers: dict[int, Callable[[], object]] = {
            socket.fileno(): self._receive,
            self._bell.fileno(): partial(self._bell.recv, 4096),
        }
        for descriptor in self._handlers:
            self._poller.register(descriptor, select.POLLIN)

    def watch(self, source: zmq.Socket[bytes], on_readable: Callable[[], object]) -> None:
        """Call `on_readable` on the loop's thread, for each message. Use this before `run`."""

        def drain() -> None:
            while source.poll(0):
                on_readable()

        self._handlers[source.fileno()] = drain
        self._poller.register(source.fileno(), select.POLLIN)

    def __enter__(self) -> None:
        self._lock.acquire()
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        try:
            if not self._closed and self._depth == 1:  # an outer turn will do it
                wake_at = self._advance()
                if wake_at < self._wake_at or self._unread:
                    self._wake_at = wake_at
                    self.ring()
        finally:
            self._depth -= 1
            self._lock.release()

    def post(self, task: Callable[[], object], *, may_wait: bool = True) -> None:
        """Have `task` called in a turn, after those posted before it. It must not raise.

        A caller that `may_wait` for another's turn to end takes the next itself.
        """
        self._posted.append(task)
        if not self._closed:
            if may_wait and threading.get_ident() != self._main_thread_id:
                with self:
                    pass
            elif self._is_next(task):  # or else a turn is on its way, and will take all
                self.ring()
        if self._closed:
            with self._lock:
                self._run_posted()

    def run(self, until: Callable[[], bool] | None = None) -> None:
        """Serve until `stop`, or else until a condition holds."""
        ready: list[tuple[int, int]] = []
        while not (until() if until else self._stopping):
            with self._lock:
                self._depth = 1
                if self._unread or not ready:  # timers fire only once no message is waiting
                    self._receive()
                for descriptor, _ in ready:
                    self._handlers[descriptor]()
                self._wake_at = self._advance()
                self._socket.release_sent_buffers()
                wait_s = 0 if self._unread else self._wake_at - time.monotonic()
                self._depth = 0
            ready = self._poller.poll(max(0, wait_s * 1000))

    def stop(self) -> None:
        """Safe in any thread, and in a signal handler."""
        self._stopping = True
        self.ring()

    def close(self, *, linger: bool = True) -> None:
        """Call once `run` has returned. Later turns send nothing."""
        with self._lock:
            self._closed = True
            self._run_posted()
            self._socket.close(linger=linger)
            self._bell.close()
            self._ringer.close()

    def _is_next(self, task: Callable[[], object]) -> bool:
        try:
            return self._posted[0] is task
        except IndexError:  # it has been taken
            return False

    def ring(self) -> None:
        """Wake the loop's thread."""
        try:  # noqa: SIM105 (`suppress` costs three calls)
            self._ringer.send(b"!")
        except OSError:  # already ringing, or closed
            pass

    def _receive(self) -> None:
        room = _PACKETS_PER_TURN
        while room > 0:
            received = self._socket.receive()
            room -= self._take(*received) if received else 1
            self._unread = self._socket.readable()
            if not self._unread:
                return

    def _take(
        self, route: Route, key: str | None, frames: Sequence[Part], is_inner: bool = False
    ) -> int:
        """Return how many packets that was."""
        try:
            packet = self._codec.decode(frames)
        except Error as error:
            self._answer_junk(route, error)
            return 1
        if type(bundle := packet.message) is not Bundle or is_inner:
            self._machine.receive(route, key, packet, time.monotonic())
            return 1
        for each in bundle.packets:
            self._take(route, key, each, is_inner=True)
        return 1 + len(bundle.packets)

    def _answer_junk(self, route: Route, error: Error) -> None:
        if self._answers_junk:
            fault = Packet(bytes(LINK_TOKEN_BYTES), 0, 0, Fault(error.code, error.message))
            self._machine.outgoing.append((route, fault))

    def _run_posted(self) -> None:
        while self._posted:
            self._posted.popleft()()

    def _advance(self) -> float:
        machine = self._machine
        while True:
            if self._posted:
                self._run_posted()
            wake_at = machine.advance(time.monotonic())
            if outgoing := machine.outgoing:
                machine.outgoing = []
                if len(outgoing) == 1:
                    self._socket.send(outgoing[0][0], self._codec.encode(outgoing[0][1]))
                else:
                    for route, frames in encode_bundled(self._codec, outgoing):
                        self._socket.send(route, frames)
                self._unread = self._socket.readable()  # a send may swallow the socket's signal
            if not self._posted:
                return wake_at
