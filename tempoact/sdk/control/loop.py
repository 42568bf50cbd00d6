"""Control loops: each tick hands in an observation and gets an action, or its fallback and why."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

from tempoact.errors import require
from tempoact.sdk.base import AsyncSessionBase, BlockingSessionBase, SessionBase
from tempoact.sdk.connection import Connection
from tempoact.sdk.control.buffer import Counters
from tempoact.sdk.control.controller import Controller, Tick, open_controller
from tempoact.sdk.control.observations import freeze
from tempoact.sdk.control.options import control_spec, parse_options
from tempoact.sdk.operations import Operation
from tempoact.sdk.recording.episodes import EpisodeWriter
from tempoact.sdk.remote import Action, RemoteSession
from tempoact.sdk.wakeups import Bell

_Kind = TypeVar("_Kind", bound="_Loop")


class _Waiter(Bell):
    """A tick keeps its own deadline, so it ends in time whatever the I/O thread is doing."""

    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self._connection = connection

    def wait(self, send: Action, is_answered: Callable[[], bool], until: float) -> float:
        self._connection.post(send, may_wait=False)
        while (now := time.monotonic()) < until and not is_answered():
            self.sleep(until - now)
        return now


class _Loop(SessionBase):
    """All that never waits for the server. Use a loop from one thread at a time."""

    def __init__(
        self, connection: Connection, controller: Controller, writer: EpisodeWriter | None
    ) -> None:
        """Call it in the actor's turn."""
        super().__init__(connection, controller.uplink.remote)
        self._controller = controller
        controller.uplink.on_reopen = self._follow
        self._writer = writer
        if writer:
            writer.start(self._actor, self._remote.spec, self._assigned, self.rate)

    @property
    def rate(self) -> float:
        """How many times a second to call `tick`."""
        return self._controller.cadence.tick_rate

    @property
    def counters(self) -> Counters:
        """A copy of the totals over all episodes. See docs/reference/python.md#control-counters."""
        return replace(
            self._controller.counters, unrecorded=self._writer.dropped if self._writer else 0
        )

    def tick(self, observation: Any) -> Tick:
        """Hand in this step's observation and get its action. Call this `rate` times a second.

        Without `wait_s`, it takes no lock and makes no system call. A robot needs a command
        whatever happens, so failures come back in `Tick.error`: this raises only after you have
        closed the loop, or if your fallback function fails.
        """
        now, frozen = time.monotonic(), None
        if not self._writer:
            return self._controller.tick(observation, now)
        ticks = self._controller.counters.ticks
        with suppress(Exception):  # the tick and the writer each say what is wrong with it
            frozen = freeze(observation)
        try:
            tick = self._controller.tick(observation, now, frozen)
        except BaseException:
            if self._controller.counters.ticks > ticks:  # its step has passed
                self._writer.skip()
            raise
        self._writer.add(tick, now, observation, frozen)
        return tick

    def reset(self) -> None:
        """Start a new episode at step 0. No action of an earlier one comes after this."""
        episode = self._connection.invoke(self._controller.reset)
        if self._writer:
            self._writer.begin_episode(episode)

    def clear(self) -> None:
        """Open the latch. Actions come again with the next chunk."""
        self._connection.invoke(self._controller.clear)

    def _follow(self, remote: RemoteSession) -> None:
        self._remote = remote


class ControlLoop(_Loop, BlockingSessionBase):
    """A session that feeds a control loop with actions. Use it from one thread at a time.

    `Client.control` returns one. See docs/robots.md.
    """

    def prime(self, observation: Any, *, timeout: float | None = None) -> None:
        """Wait for a chunk made from this observation, so that the next tick is not starved."""
        self._connection.run(self._controller.prime(freeze(observation)), timeout)

    def close(self) -> None:
        """End the session, and wait until `on_chunk` and `record` have had everything."""
        self._controller.uplink.is_closing = True
        try:
            super().close()
        finally:
            if hook := self._controller.uplink.hook:
                hook.finish(wait=True)
            if self._writer:
                self._writer.close()


class AsyncControlLoop(_Loop, AsyncSessionBase):
    """The asyncio form of `ControlLoop`. With `wait_s`, a tick blocks its thread here too."""

    async def prime(self, observation: Any, *, timeout: float | None = None) -> None:
        await self._connection.run_async(self._controller.prime(freeze(observation)), timeout)

    async def close(self) -> None:
        self._controller.uplink.is_closing = True
        try:
            await super().close()
        finally:
            if hook := self._controller.uplink.hook:
                await asyncio.to_thread(hook.finish, wait=True)
            if self._writer:
                await self._writer.close_async()


def open_loop(
    kind: type[_Kind], connection: Connection, init: Any, given: dict[str, Any]
) -> Operation[_Kind]:
    options = parse_options(given)
    spec = control_spec(init, options)
    if options.encoding == "jpeg":
        require("simplejpeg", "jpeg")
    writer = None if options.record is None else EpisodeWriter(options.record)

    def opening() -> Operation[_Kind]:
        actor, waiter = connection.actor, _Waiter(connection)
        opened = yield from open_controller(actor, spec, options, connection.silent_s, waiter)
        return kind(connection, opened, writer)

    return opening()  # `init` has been packed by now, in the caller's thread
