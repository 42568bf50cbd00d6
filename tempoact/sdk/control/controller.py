"""A control loop without a clock or a thread, so that the simulator can run it too.

`tick` may be called from any one thread. All else belongs in the client actor's turn.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from tempoact.actors.messages import client
from tempoact.errors import Error, describe
from tempoact.sdk import operations
from tempoact.sdk.actor import ClientActor
from tempoact.sdk.control.buffer import ActionBuffer, Episode
from tempoact.sdk.control.feed import Feed
from tempoact.sdk.control.hook import Hook
from tempoact.sdk.control.observations import freeze
from tempoact.sdk.control.options import Cadence, ControlOptions
from tempoact.sdk.control.plan import ActionChunk, ActionPlan, ActionPlanner
from tempoact.sdk.control.reopening import Reopener, is_final
from tempoact.sdk.control.stalls import STALLED, STARTING, Reason, Stall
from tempoact.sdk.operations import Operation, Wait
from tempoact.sdk.remote import Action, RemoteSession
from tempoact.sdk.results import Reset

_LINK_DOWN_SILENCE_S = 0.75  # the hub's beats are a quarter of a second apart
_LONGEST_SLEEP_S = 0.02
_PACE_WINDOW_S = 2.0
_PACE_TICKS = 30  # fewer may be a burst
_TOO_FAST = 1.5


@dataclass(slots=True)
class Tick:
    action: Any  # the fallback, if starved
    starved: bool
    step: int  # of the policy, in this episode
    age_s: float  # of the observation that the action was made from; infinite if starved
    error: Error | None  # why it starved, or what was wrong with a recent observation or chunk
    chunk: ActionChunk | None = None  # that the action comes from
    connected: bool = True
    reason: Reason | None = None  # if starved

    @property
    def version(self) -> str | None:
        """Of the model that made the action."""
        return self.chunk.version if self.chunk else None


class Waiter(Protocol):
    def wait(self, send: Action, is_answered: Callable[[], bool], until: float) -> float:
        """Have the actor call `send`, wait for the answer, and return the time."""

    def ring(self) -> None:
        """In the actor's turn, once the answer is there."""


class Controller:
    def __init__(
        self,
        actor: ClientActor,
        remote: RemoteSession,
        options: ControlOptions,
        silent_s: Callable[[], float],
    ) -> None:
        assert remote.assigned is not None and actor.limits is not None
        if options.speed != 1 and actor.limits.revision < client.ROBOTS_REVISION:
            raise Error("unsupported_version", "the server is too old to take a `speed`")
        cadence = self.cadence = Cadence(options, remote.assigned)
        self.on_reopen: Callable[[RemoteSession], object] = lambda _: None
        self.is_closing = False  # its owner's thread sets this before it closes `remote`
        self.waiter: Waiter | None = None  # which a loop with `wait_s` needs
        self._actor = actor
        self.options = options
        self._silent_s = silent_s
        self._planner = ActionPlanner(options, cadence, remote.assigned.actions or {})
        self._buffer = ActionBuffer(options, cadence, actor.limits.input_window)
        self.counters = self._buffer.counters
        self._errors = self._buffer.errors
        self.hook = Hook(options.on_chunk, self._errors) if options.on_chunk else None
        self._reopener = Reopener(actor) if options.reopen else None
        self._waits = options.waits
        self._last_action: Any = None
        self._latched: tuple[Stall, float] | None = None  # and since when
        self._ticked_at = self._stalled_at = -math.inf
        self._own_from = -math.inf  # with `wait_s`, when this step's observation was made
        self._pace = (-math.inf, 0)  # a time, and the ticks that had been played by then
        self._attach(remote, None)
        self._poll()

    def tick(self, observation: Any, now: float, frozen: Any = None) -> Tick:
        """`frozen` spares it a second copy of the observation."""
        buffer, cadence, counters = self._buffer, self.cadence, self.counters
        episode, connected = buffer.episode, buffer.connected
        number = episode.next_tick
        step = cadence.step_of(number)
        error = lost = None if connected and not self.remote.closed else self._link_error()
        if number == cadence.first_tick_of(step) or (self._waits and self._starves(step, now)):
            try:
                now = self._observe(observation, frozen, step, now)
            except Exception as failure:
                error = error or describe(failure, "bad_input")
                self._feed.diagnosis.note_fault(error, now)
        if self.waiter and connected and not buffer.connected:  # since it began to wait
            connected, error = False, (lost := self._link_error())
        plan = episode.plan
        starved = self._starves(step, now, plan)
        if error is None and self._errors and not self._latched:
            error = self._errors.popleft()
        episode.next_tick = number + (not (starved and self._waits))
        counters.ticks += 1
        away_s, self._ticked_at = now - self._ticked_at, now

        if starved:
            counters.starved += 1
            stall = self._explain(lost, away_s, now)
            error = stall.error if self._latched else error or stall.error
            action = self._fall_back(observation)
            return Tick(action, True, step, math.inf, error, None, connected, stall.reason)
        row = number - plan.first_tick
        if self.waiter:
            counters.late += plan.observed_at < self._own_from
        else:
            counters.late += (len(plan.actions) - row) * cadence.steps_per_tick < cadence.prefetch
            if now > self._pace[0] + _PACE_WINDOW_S:
                error = error or self._check_pace(now)
        action = self._last_action = plan.actions[row]
        return Tick(action, False, step, now - plan.observed_at, error, plan.chunk, connected)

    def reset(self) -> int:
        """Return the new episode's number."""
        self._check_open()
        self._buffer.episode = Episode(self._buffer.episode.number + 1)
        self._last_action = self._latched = None
        self._restart()
        return self._buffer.episode.number

    def clear(self) -> None:
        """The robot has not followed the plan, so it may not join it in the middle."""
        self._check_open()
        if self._latched:
            self._forget_plan()
            self._latched = None
            self._restart()

    def prime(self, frozen: Any) -> Operation[None]:
        episode, asked, asked_at = self._buffer.episode, None, math.inf
        if self._latched:
            self._forget_plan()
        while episode.plan.observed_at < asked_at:
            self._check_open()
            if asked is not self.remote:  # at first, and after reopening
                asked, asked_at = self.remote, self._actor.now
                self._restart()
                step = self.cadence.step_of(episode.next_tick)
                self._buffer.observe(episode, step, asked_at, frozen)
            self._feed.take_refusals()
            if self._errors:
                raise self._errors.popleft()
            if self._feed.misfit:
                raise Error(*self._feed.misfit.args)
            yield Wait(self.remote.waiters)
        self._latched = None

    def _forget_plan(self) -> None:
        episode = self._buffer.episode
        episode.plan, episode.cleared_at = ActionPlan(), self._actor.now

    def _observe(self, observation: Any, frozen: Any, step: int, now: float) -> float:
        """Return the time, which is later if the tick has waited."""
        buffer, waiter = self._buffer, self.waiter
        if waiter:
            self._own_from = now
        elif now < buffer.copy_at or buffer.left_s(now) > buffer.copy_below_s:
            buffer.passed_over_at = now
            return now
        buffer.observe(buffer.episode, step, now, freeze(observation) if frozen is None else frozen)
        if not waiter:
            return now
        wait_s = self.options.wait_s if buffer.connected and not self._latched else None
        return waiter.wait(self._poll, self._is_answered, now + (wait_s or 0.0))

    def _is_answered(self) -> bool:
        return self._buffer.answered_at >= self._own_from or not self._buffer.connected

    def _starves(self, step: int, now: float, plan: ActionPlan | None = None) -> bool:
        """With `wait_s`, an earlier observation of the same step gives it no action."""
        episode = self._buffer.episode
        plan = plan or episode.plan
        if self._latched or plan.chunk is None or now > plan.expires_at:
            return True
        is_replaced = plan.observed_at < self._own_from and plan.chunk.step == step
        return is_replaced or episode.next_tick >= plan.first_tick + len(plan.actions)

    def _explain(self, lost: Error | None, away_s: float, now: float) -> Stall:
        plan, diagnosis = self._buffer.episode.plan, self._feed.diagnosis
        if not self.waiter and away_s > self.cadence.step_s + self.cadence.prefetch_s:
            self._stalled_at = now
        has_stalled = plan.observed_at < self._stalled_at
        excuse = STARTING if plan.chunk is None else STALLED if has_stalled else None
        stall = Stall.of(lost) if lost else diagnosis.explain(now, excuse, self._silent_s())
        if self._latched:
            first, at = self._latched
            is_same_outage = diagnosis.well_at <= at and stall is not excuse
            self._latched = (stall if is_same_outage and stall.explains(first) else first, at)
        elif self.options.latch and stall is not STARTING:
            self._latched = (stall, now)
        return self._latched[0] if self._latched else stall

    def _check_pace(self, now: float) -> Error | None:
        """The loop counts steps, so a robot that ticks too often moves too fast."""
        played = self.counters.ticks - self.counters.starved
        (since, before), self._pace = self._pace, (now, played)
        rate, meant = (played - before) / (now - since), self.cadence.tick_rate
        if played - before < _PACE_TICKS or rate < _TOO_FAST * meant:
            return None
        text = f"the loop ticks {rate:.3g} times a second and not {meant:g}, so the robot moves too"
        return Error("bad_input", f"{text} fast: give servo_rate, speed, or in a simulation wait_s")

    def _fall_back(self, observation: Any) -> Any:
        fallback = self.options.fallback
        if isinstance(fallback, str):
            return self._last_action
        action = fallback(observation) if callable(fallback) else fallback
        if action is not None:  # also an array, which its owner may have changed since
            self._planner.check_fallback(action)
        return action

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
        hook = self.hook.add if self.hook else lambda _: None
        self._feed = Feed(self._actor, remote, self._buffer, self._planner, hook, reset)
        remote.playback = self._feed
        self.remote = remote

    def _poll(self) -> None:
        actor = self._actor
        if self._has_ended:
            self._finish()
            return
        if self._reopener:
            actor.waiters.add(self._poll)  # which tell of the client's end
            if remote := self._reopener.poll(old := self.remote):
                self._feed.idle()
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
        if self.waiter and self._is_answered():
            self.waiter.ring()

    def _finish(self) -> None:
        self._feed.idle()
        self._buffer.connected, self._buffer.copy_at = False, math.inf
        if self.waiter:
            self.waiter.ring()
        if self._reopener:
            self._reopener.cancel()
            self._actor.close(self.remote)
            self.remote.waiters.wake()
        if self.hook:
            self.hook.finish(wait=False)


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
