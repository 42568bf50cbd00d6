"""Control loops: each tick hands in an observation and gets an action, without ever waiting."""

import asyncio
import time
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
from tempoact.sdk.remote import RemoteSession

_Kind = TypeVar("_Kind", bound="_Loop")


class _Loop(SessionBase):
    """All that never waits for the server. Use a loop from one thread at a time."""

    def __init__(self, connection: Connection, controller: Controller) -> None:
        """Call it in the actor's turn."""
        super().__init__(connection, controller.remote)
        self._controller = controller
        controller.on_reopen = self._follow

    @property
    def rate(self) -> float:
        """Ticks a second."""
        return self._controller.cadence.tick_rate

    @property
    def counters(self) -> Counters:
        """A copy of the totals over all episodes."""
        return replace(self._controller.counters)

    def tick(self, observation: Any) -> Tick:
        """Hand in this step's observation and get its action. Call this `rate` times a second.

        It takes no lock and makes no system call. A robot needs a command whatever happens, so
        failures come back in `Tick.error`: this raises only after you have closed the loop.
        """
        return self._controller.tick(observation, time.monotonic())

    def reset(self) -> None:
        """Start a new episode at step 0. No action of an earlier one comes after this."""
        self._connection.invoke(self._controller.reset)

    def _follow(self, remote: RemoteSession) -> None:
        self._remote = remote


class ControlLoop(_Loop, BlockingSessionBase):
    """A session that feeds a control loop with actions."""

    def prime(self, observation: Any, *, timeout: float | None = None) -> None:
        """Wait for a chunk made from this observation, so that the next tick is not starved."""
        self._connection.run(self._controller.prime(freeze(observation)), timeout)

    def close(self) -> None:
        """End the session, and wait until `on_chunk` has had every chunk."""
        self._controller.is_closing = True
        super().close()
        if recorder := self._controller.recorder:
            recorder.finish(wait=True)


class AsyncControlLoop(_Loop, AsyncSessionBase):
    """The asyncio twin. `tick` and `reset` do not wait, so they stay plain methods."""

    async def prime(self, observation: Any, *, timeout: float | None = None) -> None:
        await self._connection.run_async(self._controller.prime(freeze(observation)), timeout)

    async def close(self) -> None:
        self._controller.is_closing = True
        await super().close()
        if recorder := self._controller.recorder:
            await asyncio.to_thread(recorder.finish, wait=True)


def open_loop(
    kind: type[_Kind], connection: Connection, init: Any, given: dict[str, Any]
) -> Operation[_Kind]:
    options = parse_options(given)
    spec = control_spec(init, options)
    if options.encoding == "jpeg":
        require("simplejpeg", "jpeg")

    def opening() -> Operation[_Kind]:
        opened = yield from open_controller(connection.actor, spec, options, connection.silent_s)
        return kind(connection, opened)

    return opening()  # `init` has been packed by now, in the caller's thread
