"""Control loops: each tick hands in an observation and gets an action, without ever waiting."""

import math
import time
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from tempoact.errors import Error, describe
from tempoact.sdk import operations
from tempoact.sdk.base import AsyncSessionBase, BlockingSessionBase, SessionBase
from tempoact.sdk.connection import Connection
from tempoact.sdk.control.feed import Feed
from tempoact.sdk.control.observations import freeze
from tempoact.sdk.control.plan import ActionBuffer, ControlOptions, Counters, Episode
from tempoact.sdk.operations import Operation, Wait
from tempoact.sdk.remote import RemoteSession

_Kind = TypeVar("_Kind", bound="_Loop")


@dataclass(slots=True)
class Tick:
    action: Any  # the fallback, if starved
    starved: bool
    step: int  # counts this episode's ticks
    age_s: float  # of the observation that the action was made from; infinite if starved
    error: Error | None  # what was wrong with a recent observation or chunk, or with the session


class _Loop(SessionBase):
    """All that never waits for the server. Use a loop from one thread at a time."""

    def __init__(
        self, connection: Connection, remote: RemoteSession, options: ControlOptions
    ) -> None:
        """Call it in the actor's turn."""
        super().__init__(connection, remote)
        self._fallback = options.fallback
        self._last_action: Any = None
        assert isinstance(remote.playback, ActionBuffer)
        self._buffer = remote.playback
        self._feed = Feed(self._actor, remote, self._buffer)

    @property
    def counters(self) -> Counters:
        """A copy of the totals over all episodes."""
        return replace(self._buffer.counters)

    def tick(self, observation: Any) -> Tick:
        """Hand in this step's observation and get its action. Call this `rate` times a second.

        It takes no lock and makes no system call. A robot needs a command whatever happens, so
        failures come back in `Tick.error`: this raises only after you have closed the loop.
        """
        now = time.monotonic()
        remote, buffer = self._remote, self._buffer
        episode, counters = buffer.episode, buffer.counters
        step, plan, error = episode.next_step, episode.plan, None
        if closed := remote.closed:
            error = Error(closed.code, closed.message)
            if closed.reason == "closed":
                raise error
        else:
            try:
                buffer.observed.append((episode, step, now, freeze(observation)))
            except Exception as failure:
                error = describe(failure, "bad_input")
        if error is None and remote.errors:
            error = remote.errors.popleft()
        episode.next_step = step + 1
        counters.ticks += 1

        row, age_s = step - plan.first_step, now - plan.observed_at
        if row >= len(plan.actions) or age_s > buffer.max_age_s:
            counters.starved += 1
            return Tick(self._fall_back(observation), True, step, math.inf, error)
        counters.late += len(plan.actions) - row < buffer.prefetch
        self._last_action = plan.actions[row]
        return Tick(self._last_action, False, step, age_s, error)

    def reset(self) -> None:
        """Start a new episode at step 0. No action of an earlier one comes after this."""
        self._connection.invoke(self._reset)

    def _reset(self) -> None:
        self._remote.check_open()
        self._buffer.episode = Episode(self._buffer.episode.number + 1)
        self._last_action = None
        self._feed.restart()

    def _fall_back(self, observation: Any) -> Any:
        if isinstance(self._fallback, str):
            return self._last_action
        return self._fallback(observation) if callable(self._fallback) else self._fallback

    def _prime(self, frozen: Any) -> Operation[None]:
        remote, episode, now = self._remote, self._buffer.episode, self._actor.now
        remote.check_open()
        self._feed.restart()
        self._buffer.observed.append((episode, episode.next_step, now, frozen))
        while episode.plan.observed_at < now:
            remote.check_open()
            if remote.errors:
                raise remote.errors.popleft()
            yield Wait(remote.waiters)


class ControlLoop(_Loop, BlockingSessionBase):
    """A session that feeds a control loop with actions."""

    def prime(self, observation: Any, *, timeout: float | None = None) -> None:
        """Wait for a chunk made from this observation, so that the next tick is not starved."""
        self._connection.run(self._prime(freeze(observation)), timeout)


class AsyncControlLoop(_Loop, AsyncSessionBase):
    """The asyncio twin. `tick` and `reset` do not wait, so they stay plain methods."""

    async def prime(self, observation: Any, *, timeout: float | None = None) -> None:
        await self._connection.run_async(self._prime(freeze(observation)), timeout)


def open_loop(
    kind: type[_Kind], connection: Connection, init: Any, given: dict[str, Any]
) -> Operation[_Kind]:
    options = ControlOptions(**given)
    spec = operations.new_spec(
        init, seed=options.seed, priority=options.priority, rate=options.rate
    )

    def opening() -> Operation[_Kind]:
        playback = partial(ActionBuffer, options=options)
        remote = yield from operations.open_session(connection.actor, spec, playback=playback)
        return kind(connection, remote, options)

    return opening()  # `init` has been packed by now, in the caller's thread
