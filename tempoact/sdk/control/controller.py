"""A control loop without a clock or a thread, so that the simulator can run it too.

`tick` may be called from any one thread. All else belongs in the client actor's turn.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tempoact.actors.messages import client
from tempoact.errors import Error, describe
from tempoact.sdk import operations
from tempoact.sdk.actor import ClientActor
from tempoact.sdk.control.buffer import ActionBuffer, Episode
from tempoact.sdk.control.feed import Feed
from tempoact.sdk.control.observations import freeze
from tempoact.sdk.control.options import Cadence, ControlOptions
from tempoact.sdk.control.plan import ActionChunk
from tempoact.sdk.control.recorder import Recorder
from tempoact.sdk.control.reopening import Reopener, is_final
from tempoact.sdk.operations import Operation, Wait
from tempoact.sdk.remote import RemoteSession
from tempoact.sdk.results import Reset

_LINK_DOWN_SILENCE_S = 0.75  # the hub's beats are a quarter of a second apart
_LONGEST_SLEEP_S = 0.02


@dataclass(slots=True)
class Tick:
    action: Any  # the fallback, if starved
    starved: bool
    step: int  # of the policy, in this episode
    age_s: float  # of the observation that the action was made from; infinite if starved
    error: Error | None  # what was wrong with a recent observation or chunk, or with the session
    chunk: ActionChunk | None = None  # that the action comes from
    connected: bool = True

    @property
    def version(self) -> str | None:
        """Of the model that made the action."""
        return self.chunk.version if self.chunk else None


class Controller:
    def __init__(
        self,
        actor: ClientActor,
        remote: RemoteSession,
        options: ControlOptions,
        silent_s: Callable[[], float],
    ) -> None:
        assert remote.assigned is not None
        self.cadence = Cadence(options, remote.assigned)
        self.on_reopen: Callable[[RemoteSession], object] = lambda _: None
        self.is_closing = False  # its owner's thread sets this before it closes `remote`
        self._actor = actor
        self._options = options
        self._silent_s = silent_s
        self._buffer = ActionBuffer(options, self.cadence)
        self.counters = self._buffer.counters
        self.recorder = Recorder(options.on_chunk, remote.errors) if options.on_chunk else None
        self._errors = remote.errors
        self._reopener = Reopener(actor) if options.reopen else None
        self._waits = options.waits
        self._last_action: Any = None
        self._attach(remote, None)
        self._poll()

    def tick(self, observation: Any, now: float) -> Tick:
        buffer, cadence, counters = self._buffer, self.cadence, self.counters
        episode, connected = buffer.episode, buffer.connected
        number, plan = episode.next_tick, episode.plan
        row, step = number - plan.first_tick, cadence.step_of(number)
        rows_left, life_s = len(plan.actions) - row, plan.expires_at - now
        starved = rows_left <= 0 or life_s < 0
        stands = starved and self._waits

        error = None if connected and not self.remote.closed else self._link_error()
        if stands or number == cadence.first_tick_of(step):
            left_s = min(rows_left * cadence.tick_s, life_s)
            if now < buffer.copy_at or left_s > buffer.copy_below_s:
                buffer.passed_over_at = now
            else:
                try:
                    buffer.observe(episode, step, now, freeze(observation))
                except Exception as failure:
                    error = error or describe(failure, "bad_input")
        if error is None and self._errors:
            error = self._errors.popleft()
        episode.next_tick = number + (not stands)
        counters.ticks += 1

        if starved:
            counters.starved += 1
            return Tick(self._fall_back(observation), True, step, math.inf, error, None, connected)
        counters.late += rows_left * cadence.steps_per_tick < cadence.prefetch
        action = self._last_action = plan.actions[row]
        return Tick(action, False, step, now - plan.observed_at, error, plan.chunk, connected)

    def reset(self) -> None:
        self._check_open()
        self._buffer.episode = Episode(self._buffer.episode.number + 1)
        self._last_action = None
        self._restart()

    def prime(self, frozen: Any) -> Operation[None]:
        episode, asked, asked_at = self._buffer.episode, None, math.inf
        while episode.plan.observed_at < asked_at:
            self._check_open()
            if asked is not self.remote:  # at first, and after reopening
                asked, asked_at = self.remote, self._actor.now
                self._restart()
                step = self.cadence.step_of(episode.next_tick)
                self._buffer.observe(episode, step, asked_at, frozen)
            if self._errors:
                raise self._errors.popleft()
            if self._feed.misfit:
                raise Error(*self._feed.misfit.args)
            yield Wait(self.remote.waiters)

    def _fall_back(self, observation: Any) -> Any:
        fallback = self._options.fallback
        if isinstance(fallback, str):
            return self._last_action
        return fallback(observation) if callable(fallback) else fallback

    def _link_error(self) -> Error:
        """Raise if the loop's owner has ended it."""
        closed, reopener = self.remote.closed, self._reopener
        if reopener and (self.is_closing or self._actor.stopped):
            raise Error("closed", "the loop is closed")
        if closed and closed.reason == "closed":
            raise Error(closed.code, closed.message)
        if reopener and (failure := reopener.failure or self._feed.misfit):
            return Error(failure.code, f"reopening failed: {failure.message}")
        if closed:
            return Error(closed.code, closed.message)
        return Error("disconnected", "the server does not answer")

    @property
    def _has_ended(self) -> bool:
        closed = self.remote.closed
        if self._reopener:
            return is_final(closed) or self.is_closing or self._actor.stopped
        return closed is not None

    def _check_open(self) -> None:
        if self._has_ended:
            self.remote.check_open()

    def _restart(self) -> None:
        self._feed.restart()
        self._actor.call_at(self._actor.now, self._poll)

    def _attach(self, remote: RemoteSession, reset: Reset | None) -> None:
        remote.errors = self._errors
        record = self.recorder.add if self.recorder else lambda _: None
        remote.playback = self._feed = Feed(self._actor, remote, self._buffer, record, reset)
        self.remote = remote

    def _poll(self) -> None:
        actor = self._actor
        if self._has_ended:
            self._finish()
            return
        if self._reopener:
            actor.waiters.add(self._poll)  # which tell of the client's end
            if remote := self._reopener.poll(old := self.remote):
                self._attach(remote, "reopen")
                self.on_reopen(remote)
                actor.close(old)
                old.waiters.wake()
        remote, wait_s = self.remote, _LONGEST_SLEEP_S
        is_heard = remote.attached and self._silent_s() < _LINK_DOWN_SILENCE_S
        self._buffer.connected = is_heard and not self._feed.misfit
        if remote.closed:
            self._feed.idle()
        else:
            wait_s = min(wait_s, self._feed.poll())
            remote.waiters.add(self._poll)
        actor.call_at(actor.now + wait_s, self._poll)

    def _finish(self) -> None:
        self._buffer.connected, self._buffer.copy_at = False, math.inf
        self._buffer.observed.clear()
        if self._reopener:
            self._reopener.cancel()
            self._actor.close(self.remote)
            self.remote.waiters.wake()
        if self.recorder:
            self.recorder.finish(wait=False)


def open_controller(
    actor: ClientActor,
    spec: client.Open,
    options: ControlOptions,
    silent_s: Callable[[], float] = lambda: 0.0,
) -> Operation[Controller]:
    """`silent_s` says how long ago the hub was last heard."""
    remote = yield from operations.open_session(actor, spec)
    try:
        return Controller(actor, remote, options, silent_s)
    except Error:
        actor.close(remote)
        raise
