"""One client's socket and thread, and the two ways of waiting for an operation."""

import asyncio
import contextlib
import math
import os
import secrets
import threading
import time
from collections.abc import Callable
from typing import Any

from tempoact.actors.actor import CLIENT
from tempoact.actors.messages import client, kinds_in
from tempoact.actors.node import Dialler
from tempoact.errors import Error
from tempoact.sdk import operations
from tempoact.sdk.actor import ClientActor
from tempoact.sdk.operations import Operation, Result
from tempoact.sdk.remote import Watchers
from tempoact.transport.codec import LINK_TOKEN_BYTES, Codec
from tempoact.transport.curve import check_exposure, read_keys
from tempoact.transport.loop import Loop
from tempoact.transport.sockets import Context, Socket

KeyPath = str | os.PathLike[str] | None

# Servers that this process started, by address: a shorter way to each, and its context if any.
SHORTCUTS: dict[str, tuple[Context | None, str]] = {}

FAREWELL_TIMEOUT_S = 2.0
_SUSPICIOUS_SILENCE_S = 1.0


class Connection:
    def __init__(
        self,
        address: str,
        key: KeyPath,
        insecure: bool,
        timeout_s: float,
        actor: ClientActor | None = None,
    ) -> None:
        self.address = address
        self.timeout_s = timeout_s
        self.actor = actor or ClientActor()
        self._closed = False
        self._keys = read_keys(key) if key else None
        self._node = Dialler(
            {CLIENT: self.actor}, CLIENT, {}, lambda: secrets.token_bytes(LINK_TOKEN_BYTES)
        )
        socket = self._dial(insecure)
        self.loop = Loop(socket, Codec(kinds_in(client)), self._node, answers_junk=False)
        self._thread = threading.Thread(target=self._serve, name="tempoact-client", daemon=True)
        self._thread.start()

    def run(
        self, operation: Operation[Result], watchers: Watchers, timeout_s: float | None
    ) -> Result:
        """Block until the operation is done. No timeout means the connection's own."""
        timeout_s = self.timeout_s if timeout_s is None else timeout_s
        deadline = time.monotonic() + timeout_s
        bell = threading.Lock()
        bell.acquire()

        def ring() -> None:
            if bell.locked():
                bell.release()

        try:
            while True:
                wait_s = self._resume(operation, watchers, ring, deadline, timeout_s)
                bell.acquire(timeout=min(wait_s, threading.TIMEOUT_MAX))
        except StopIteration as done:
            result: Result = done.value
            watchers.discard(ring)
            return result
        except BaseException:
            self._cancel(operation, watchers, ring)
            raise

    async def run_async(
        self, operation: Operation[Result], watchers: Watchers, timeout_s: float | None
    ) -> Result:
        timeout_s = self.timeout_s if timeout_s is None else timeout_s
        deadline = time.monotonic() + timeout_s
        event_loop, bell = asyncio.get_running_loop(), asyncio.Event()

        def ring() -> None:
            with contextlib.suppress(RuntimeError):  # the event loop has closed
                event_loop.call_soon_threadsafe(bell.set)

        try:
            while True:
                bell.clear()
                wait_s = self._resume(operation, watchers, ring, deadline, timeout_s)
                timer = event_loop.call_later(min(wait_s, threading.TIMEOUT_MAX), bell.set)
                try:
                    await bell.wait()
                finally:
                    timer.cancel()
        except StopIteration as done:
            result: Result = done.value
            watchers.discard(ring)
            return result
        except BaseException:
            self._cancel(operation, watchers, ring)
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
        self.loop.abandon_turn()
        if self.answering:
            goodbye = operations.request(self.actor, client.Goodbye)
            with self.loop:
                for session in list(self.actor.sessions.values()):
                    self.actor.close(session)
            with contextlib.suppress(Error):
                self.run(goodbye, self.actor.watchers, FAREWELL_TIMEOUT_S)
        self.loop.stop()
        self._thread.join()

    def _dial(self, insecure: bool) -> Socket:
        address = self.address
        context, target = SHORTCUTS.get(str(address), (None, address))
        socket = Socket(context or Context(), listens=False)
        try:
            if not isinstance(address, str) or "://" not in address:
                raise Error("bad_config", f"{address!r} is not an address like tcp://HOST:PORT")
            remedy = "give a key (see tempoact keygen), or allow plain text with insecure"
            check_exposure(address, protected=bool(self._keys) or insecure, remedy=remedy)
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

    def _resume(
        self,
        operation: Operation[Any],
        watchers: Watchers,
        ring: Callable[[], None],
        deadline: float,
        timeout_s: float,
    ) -> float:
        """Take the operation one step on, and return how long it may sleep."""
        with self.loop as now:
            self.actor.out.now = now
            wake_at = next(operation)
            if self._closed:
                raise Error("closed", "the client is closed")
            if now >= deadline and wake_at == math.inf:
                raise self._timeout(timeout_s)
            watchers.add(ring)
        # What is merely paced has arrived already, and so cannot time out.
        return max(0.0, (deadline if wake_at == math.inf else wake_at) - time.monotonic())

    def _cancel(
        self, operation: Operation[Any], watchers: Watchers, ring: Callable[[], None]
    ) -> None:
        self.loop.abandon_turn()
        with self.loop:
            watchers.discard(ring)
            operation.close()

    def _timeout(self, timeout_s: float) -> Error:
        text = f"no answer from {self.address} within {timeout_s:g} s"
        if self.actor.limits is None:
            doubt = "it does not allow this key" if self._keys else "it requires a key"
            text += f": no server is there, or {doubt}"
        elif self._node.silent_s >= _SUSPICIOUS_SILENCE_S:
            text += f": the server has been silent for {self._node.silent_s:g} s"
        elif any(session.queued for session in self.actor.sessions.values()):
            text += ": a session is waiting in the admission queue"
        return Error("timeout", text)
