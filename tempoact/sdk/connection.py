"""One client's socket and thread, and the two ways of waiting for an operation."""

import asyncio
import contextlib
import logging
import math
import os
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from weakref import WeakSet

from tempoact.actors.actor import CLIENT
from tempoact.actors.messages import client, kinds_in
from tempoact.actors.node import Dialler, Hubs
from tempoact.errors import Error
from tempoact.sdk import arguments, operations
from tempoact.sdk.actor import ClientActor, Invoke
from tempoact.sdk.call import Call
from tempoact.sdk.operations import Operation, Result
from tempoact.sdk.remote import Action, RemoteSession
from tempoact.sdk.wakeups import Bell, Waker, end_sleep
from tempoact.transport.address import check_exposure, with_schemes
from tempoact.transport.curve import read_keys
from tempoact.transport.loop import Loop
from tempoact.transport.sockets import Context, Socket
from tempoact.transport.wire.codec import LINK_TOKEN_BYTES, Codec

Addresses = str | Sequence[str]
KeyPath = str | os.PathLike[str] | None

# Servers that this process started, by address: the context, if any, and a faster address.
SHORTCUTS: dict[str, tuple[Context | None, str]] = {}

_CLOSE_TIMEOUT_S = 2.0
_SUSPICIOUS_SILENCE_S = 1.0
_INHERITED = "a client does not work in a forked child: connect again in this process"

_log = logging.getLogger("tempoact.client")
_connections: WeakSet["Connection"] = WeakSet()


class Connection:
    def __init__(
        self,
        addresses: Addresses,
        key: KeyPath,
        insecure: bool,
        timeout_s: float,
        actor: ClientActor | None = None,
        context: Context | None = None,
    ) -> None:
        self.addresses = deque(with_schemes(addresses))  # the first is the one in use
        self.timeout_s = arguments.seconds(timeout_s)
        self.actor = actor or ClientActor()
        self._key, self._insecure = key, insecure
        self._branches: WeakSet[Connection] = WeakSet()
        self._closed = False
        self._inherited = False
        self._waker: Waker | None = None
        self._keys = read_keys(key) if key else None
        self.actor.has_several_hubs = len(self.addresses) > 1
        hubs = Hubs(len(self.addresses), self._dial_next, self.actor.loyalty_s)
        new_token = partial(secrets.token_bytes, LINK_TOKEN_BYTES)
        self._node = Dialler({CLIENT: self.actor}, CLIENT, {}, new_token, hubs)
        socket = self._socket = self._dial(insecure, context)
        self.loop = Loop(socket, Codec(kinds_in(client)), self._node, answers_junk=False)
        self._thread = threading.Thread(target=self._serve, name="tempoact-client", daemon=True)
        _connections.add(self)
        self._thread.start()

    def run(self, operation: Operation[Result], timeout_s: float | None = None) -> Result:
        """Block until the operation is done. No timeout means the connection's own."""
        call = self._new_call(operation, timeout_s)
        bell = Bell()
        call.notify = bell.ring
        try:
            self.post(call.advance)
            while not call.done:
                if not bell.sleep(call.sleep_s()):
                    self._on_timer(call)
            return call.outcome()
        except BaseException:
            self._cancel(call)
            raise

    async def run_async(
        self, operation: Operation[Result], timeout_s: float | None = None
    ) -> Result:
        call = self._new_call(operation, timeout_s)
        event_loop, waker = asyncio.get_running_loop(), self._waker
        if waker is None or waker.event_loop is not event_loop:
            waker = self._waker = Waker(event_loop)
        try:
            self.post(call.advance)
            while not call.done:
                wakeup = event_loop.create_future()
                call.notify = partial(waker.wake, wakeup)
                if not call.done:  # only now is it sure to be told
                    waker.wake_all()
                    timer = event_loop.call_later(call.sleep_s(), end_sleep, wakeup, False)
                    try:
                        if not await wakeup:
                            self._on_timer(call)
                    finally:
                        timer.cancel()
            return call.outcome()
        except BaseException:
            self._cancel(call)
            raise

    def invoke(self, action: Callable[[], Result]) -> Result:
        """Call `action` in the actor's turn. This does not wait for the server."""

        def operation() -> Operation[Result]:
            yield from ()
            return action()

        return self.run(operation())

    def post(self, action: Action, *, may_wait: bool = True) -> None:
        """Have `action` called in the actor's turn, and do not wait for that.

        Unless it `may_wait` for a turn that is under way, the caller never takes a turn itself.
        """
        self.loop.post(partial(self._node.tell, CLIENT, Invoke(action)), may_wait=may_wait)
        if self._closed:  # the loop gives the node no more turns, but every call needs its answer
            self.loop.post(lambda: self._node.advance(time.monotonic()))

    def silent_s(self) -> float:
        """How long ago the hub was last heard. Call it in the actor's turn."""
        return self._node.silent_s

    @property
    def close_timeout_s(self) -> float:
        """How long it is worth waiting for the server to confirm a close."""
        answering = self.actor.limits and self._node.silent_s < _SUSPICIOUS_SILENCE_S
        return _CLOSE_TIMEOUT_S if answering and not self._closed else 0.0

    def greet(self) -> None:
        try:
            self.run(operations.greet(self.actor))
        except BaseException:
            self.close()
            raise

    def branch(self) -> "Connection":
        """Another link to the hub, on the same ZeroMQ threads, and abandoned when this ends."""
        addresses, key, insecure = list(self.addresses), self._key, self._insecure
        branch = Connection(addresses, key, insecure, self.timeout_s, context=self._context)
        self._branches.add(branch)
        return branch

    async def close_async(self) -> None:
        if self._inherited:
            return
        try:
            await self.end_async(self.actor.sessions.values(), operations.leave(self.actor))
        finally:
            self.abandon()

    def close(self) -> None:
        if self._inherited:
            return
        try:
            self.end(self.actor.sessions.values(), operations.leave(self.actor))
        except Error:  # after an interrupt, the link stays for another try
            self.abandon()
            raise
        self.abandon()

    def end(self, sessions: Iterable[RemoteSession], ending: Operation[None]) -> None:
        """Only what named sessions have left undone is an error."""
        if self._inherited:
            return
        try:
            if named := _named(sessions):
                self.run(operations.close_named(self.actor, named))
        finally:
            with contextlib.suppress(Error):  # a silent server ends them when the lease is over
                self.run(ending, self.close_timeout_s)

    async def end_async(self, sessions: Iterable[RemoteSession], ending: Operation[None]) -> None:
        if self._inherited:
            return
        try:
            if named := _named(sessions):
                await self.run_async(operations.close_named(self.actor, named))
        finally:
            with contextlib.suppress(Error):
                await self.run_async(ending, self.close_timeout_s)

    def abandon(self) -> None:
        """Go without a goodbye, so that the sessions can be resumed within their lease."""
        for branch in list(self._branches):
            branch.abandon()
        self.loop.stop()
        self._thread.join()

    def _dial(self, insecure: bool, shared: Context | None) -> Socket:
        address = self.addresses[0]
        remedy = "give a key (see tempoact keygen), or allow plain text with insecure"
        for each in self.addresses:
            check_exposure(each, protected=bool(self._keys) or insecure, remedy=remedy)
        context, target = SHORTCUTS.get(address, (None, address))
        if context is None and target.startswith("inproc://"):
            raise Error("bad_config", f"no server that this process started is at {address}")
        self._context = context or shared or Context()
        socket = Socket(self._context, listens=False)
        try:
            socket.connect(target, self._keys)
        except Error:
            socket.close()
            raise
        return socket

    def _dial_next(self) -> None:
        self.addresses.rotate(-1)
        context, target = SHORTCUTS.get(address := self.addresses[0], (None, address))
        self._socket.reconnect(target if context in (None, self._context) else address)

    def _serve(self) -> None:
        try:
            self.loop.run()
        finally:
            self.loop.close(linger=False)
            self._closed = True
            self.post(self.actor.stop)

    def _new_call(self, operation: Operation[Result], timeout_s: float | None) -> Call[Result]:
        if self._inherited:
            raise Error("closed", _INHERITED)
        timeout_s = self.timeout_s if timeout_s is None else arguments.seconds(timeout_s)
        return Call(self.actor, operation, timeout_s, self._timeout_error)

    def _cancel(self, call: Call[Result]) -> None:
        self.post(call.cancel)
        self.loop.ring()  # which an interrupted post may have left undone

    def _on_timer(self, call: Call[Result]) -> None:
        call.wake_at = math.inf
        self.post(call.advance)

    def _timeout_error(self, timeout_s: float) -> Error:
        text = f"no answer from {' or '.join(sorted(self.addresses))} within {timeout_s:g} s"
        if self.actor.limits is None:
            doubt = "it does not allow this key" if self._keys else "it requires a key"
            text += f": no server is there, or {doubt}"
        elif self._node.silent_s >= _SUSPICIOUS_SILENCE_S:
            text += f": the server has been silent for {self._node.silent_s:g} s"
        elif delay := next(filter(None, (x.delay for x in self.actor.sessions.values())), None):
            text += f": {delay}"
        return Error("timeout", text)


@contextlib.contextmanager
def yielding_to(raised: object) -> Iterator[None]:
    """A close's error must not replace what is leaving the `with` block, such as Ctrl-C."""
    try:
        yield
    except Error as error:
        if raised is None:
            raise
        _log.warning("%s", error)


def _named(sessions: Iterable[RemoteSession]) -> list[RemoteSession]:
    """`list` copies a dict's values in one step, while the actor may be changing that dict."""
    return [each for each in list(sessions) if each.spec.name is not None]


def _disown_after_fork() -> None:
    """The child has none of the threads, and may not use the parent's locks or ZeroMQ contexts."""
    for connection in _connections:
        connection._inherited = True
        for session in connection.actor.sessions.values():  # this is all that a tick checks
            session.closed = client.Closed(session.id, "closed", "closed", _INHERITED)
    for address, (context, _) in list(SHORTCUTS.items()):
        if context:
            del SHORTCUTS[address]


os.register_at_fork(after_in_child=_disown_after_fork)
