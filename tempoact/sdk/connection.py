"""One client's socket and thread, and the two ways of waiting for an operation."""

import asyncio
import contextlib
import os
import secrets
import threading
from weakref import WeakSet

from tempoact.actors.actor import CLIENT
from tempoact.actors.messages import client, kinds_in
from tempoact.actors.node import Dialler
from tempoact.errors import Error
from tempoact.sdk import arguments, operations
from tempoact.sdk.actor import ClientActor
from tempoact.sdk.call import Call
from tempoact.sdk.operations import Operation, Result
from tempoact.sdk.remote import Watchers
from tempoact.transport.address import with_scheme
from tempoact.transport.curve import check_exposure, read_keys
from tempoact.transport.loop import Loop
from tempoact.transport.sockets import Context, Socket
from tempoact.transport.wire.codec import LINK_TOKEN_BYTES, Codec

KeyPath = str | os.PathLike[str] | None

# Servers that this process started, by address: a shorter way to each, and its context if any.
SHORTCUTS: dict[str, tuple[Context | None, str]] = {}

FAREWELL_TIMEOUT_S = 2.0
_SUSPICIOUS_SILENCE_S = 1.0
_INHERITED = "a client does not work in a forked child: connect again in this process"

_connections: WeakSet["Connection"] = WeakSet()


class Connection:
    def __init__(
        self,
        address: str,
        key: KeyPath,
        insecure: bool,
        timeout_s: float,
        actor: ClientActor | None = None,
    ) -> None:
        self.address = with_scheme(address)
        self.timeout_s = arguments.seconds(timeout_s)
        self.actor = actor or ClientActor()
        self._closed = False
        self._inherited = False
        self._keys = read_keys(key) if key else None
        self._node = Dialler(
            {CLIENT: self.actor}, CLIENT, {}, lambda: secrets.token_bytes(LINK_TOKEN_BYTES)
        )
        socket = self._dial(insecure)
        self.loop = Loop(socket, Codec(kinds_in(client)), self._node, answers_junk=False)
        self._thread = threading.Thread(target=self._serve, name="tempoact-client", daemon=True)
        _connections.add(self)
        self._thread.start()

    def run(
        self, operation: Operation[Result], watchers: Watchers, timeout_s: float | None
    ) -> Result:
        """Block until the operation is done. No timeout means the connection's own."""
        call = self._prepare(operation, watchers, timeout_s)
        bell = threading.Lock()
        bell.acquire()
        call.notify = lambda: bell.release() if bell.locked() else None
        try:
            call.resume()
            while not call.done:
                if not bell.acquire(timeout=call.sleep_s):
                    call.time_is_up()
            return call.outcome()
        except BaseException:
            call.cancel()
            raise

    async def run_async(
        self, operation: Operation[Result], watchers: Watchers, timeout_s: float | None
    ) -> Result:
        call = self._prepare(operation, watchers, timeout_s)
        event_loop, bell = asyncio.get_running_loop(), asyncio.Event()

        def ring() -> None:
            with contextlib.suppress(RuntimeError):  # the event loop has closed
                event_loop.call_soon_threadsafe(bell.set)

        try:
            call.resume()
            call.notify = ring
            while not call.done:
                timer = event_loop.call_later(call.sleep_s, call.time_is_up)
                try:
                    await bell.wait()
                finally:
                    timer.cancel()
                bell.clear()
            return call.outcome()
        except BaseException:
            call.cancel()
            raise

    @property
    def is_open(self) -> bool:
        return not self._closed

    @property
    def answering(self) -> bool:
        """Whether it is worth waiting for the server to confirm a close."""
        return (
            not self._closed
            and self.actor.limits is not None
            and self._node.silent_s < _SUSPICIOUS_SILENCE_S
        )

    def greet(self) -> None:
        try:
            self.run(operations.greet(self.actor), self.actor.watchers, None)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._inherited:
            return
        if self.answering:
            with contextlib.suppress(Error):
                self.run(operations.leave(self.actor), self.actor.watchers, FAREWELL_TIMEOUT_S)
        self.loop.stop()
        self._thread.join()

    def _dial(self, insecure: bool) -> Socket:
        address = self.address
        remedy = "give a key (see tempoact keygen), or allow plain text with insecure"
        check_exposure(address, protected=bool(self._keys) or insecure, remedy=remedy)
        context, target = SHORTCUTS.get(address, (None, address))
        if context is None and target.startswith("inproc://"):
            raise Error("bad_config", f"no server that this process started is at {address}")
        socket = Socket(context or Context(), listens=False)
        try:
            socket.connect(target, self._keys)
        except Error:
            socket.close()
            raise
        return socket

    def _serve(self) -> None:
        try:
            self.loop.run()
        finally:
            with self.loop:
                self._closed = True
                self.actor.abandon("closed", Error("closed", "the client is closed"))
            self.loop.close(linger=False)

    def _prepare(
        self, operation: Operation[Result], watchers: Watchers, timeout_s: float | None
    ) -> Call[Result]:
        if self._inherited:
            raise Error("closed", _INHERITED)
        timeout_s = self.timeout_s if timeout_s is None else arguments.seconds(timeout_s)
        return Call(self, operation, watchers, timeout_s)

    def timeout_error(self, timeout_s: float) -> Error:
        text = f"no answer from {self.address} within {timeout_s:g} s"
        if self.actor.limits is None:
            doubt = "it does not allow this key" if self._keys else "it requires a key"
            text += f": no server is there, or {doubt}"
        elif self._node.silent_s >= _SUSPICIOUS_SILENCE_S:
            text += f": the server has been silent for {self._node.silent_s:g} s"
        elif any(session.queued for session in self.actor.sessions.values()):
            text += ": a session is waiting in the admission queue"
        return Error("timeout", text)


def _disown_after_fork() -> None:
    """The child has none of the threads, and may not use the parent's locks or ZeroMQ contexts."""
    for connection in _connections:
        connection._closed = connection._inherited = True
        for session in connection.actor.sessions.values():  # a tick looks nowhere else
            session.closed = client.Closed(session.id, "closed", "closed", _INHERITED)
    for address, (context, _) in list(SHORTCUTS.items()):
        if context:
            del SHORTCUTS[address]


os.register_at_fork(after_in_child=_disown_after_fork)
