"""The robot's half of a control loop. It has no clock or thread, so the simulator can run it too.

`tick` may be called from any one thread. All else belongs in the client actor's turn.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from tempoact.actors.messages import client
from tempoact.errors import Error, describe
from tempoact.sdk import operations
from tempoact.sdk.actor import ClientActor
from tempoact.sdk.control.buffer import ActionBuffer, Episode
from tempoact.sdk.control.observations import freeze
from tempoact.sdk.control.options import Cadence, ControlOptions
from tempoact.sdk.control.plan import ActionChunk, ActionPlan, ActionPlanner
from tempoact.sdk.control.stalls import STALLED, STARTING, Reason, Stall
from tempoact.sdk.control.uplink import Uplink
from tempoact.sdk.operations import Operation, Wait
from tempoact.sdk.remote import Action, RemoteSession

_PACE_WINDOW_S = 2.0
_PACE_TICKS = 30  # fewer may be a burst
_TOO_FAST = 1.5


@dataclass(slots=True)
class Tick:
    """What one tick of a control loop returns."""

    action: Any
    """This step's action, as a read-only array, or else the fallback."""
    starved: bool
    """Whether the action is the fallback."""
    step: int
    """The policy's step in this episode."""
    age_s: float
    """The age of the observation that the action was made from. It is infinite if starved."""
    error: Error | None
    """Why it starved, or what was wrong with a recent observation or chunk, or else `None`."""
    chunk: ActionChunk | None = None
    """The `ActionChunk` that the action comes from, or `None` if starved."""
    connected: bool = True
    """False once the server has been silent for 0.75 s, does not have the session, or has come back
    with actions of another shape."""
    reason: Reason | None = None
    """Why it starved, or else `None`. See docs/robots.md#when-there-is-no-action."""

    @property
    def version(self) -> str | None:
        """The fingerprint of the model that made the action, or `None` if starved."""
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
        waiter: Waiter | None,
    ) -> None:
        assert remote.assigned is not None and actor.limits is not None
        if options.speed != 1 and actor.limits.revision < client.ROBOTS_REVISION:
            raise Error("unsupported_version", "the server is too old to take a `speed`")
        cadence = self.cadence = Cadence(options, remote.assigned)
        self._waiter = waiter if options.wait_s else None
        self._actor = actor
        self._options = options
        self._planner = ActionPlanner(options, cadence, remote.assigned.actions or {})
        self._buffer = ActionBuffer(options, cadence, actor.limits.input_window)
        self.counters = self._buffer.counters
        self._errors = self._buffer.errors
        self._waits = options.waits
        self._last_action: Any = None
        self._latched: tuple[Stall, float] | None = None  # and since when
        self._ticked_at = self._stalled_at = -math.inf
        self._pace = (-math.inf, 0)  # a time, and the ticks that had been played by then
        wake_tick = self._waiter.ring if self._waiter else None
        self.uplink = Uplink(actor, remote, self._buffer, self._planner, silent_s, wake_tick)

    def tick(self, observation: Any, now: float, frozen: Any = None) -> Tick:
        """`frozen` spares it a second copy of the observation."""
        buffer, cadence, counters = self._buffer, self.cadence, self.counters
        episode, connected, uplink = buffer.episode, buffer.connected, self.uplink
        number = episode.next_tick
        step = cadence.step_of(number)
        error = lost = None if connected and not uplink.remote.closed else uplink.explain()
        if number == cadence.first_tick_of(step) or (self._waits and self._starves(step, now)):
            try:
                now = self._observe(observation, frozen, step, now)
            except Exception as failure:
                error = error or describe(failure, "bad_input")
                uplink.feed.diagnosis.note_fault(error, now)
        if self._waiter and connected and not buffer.connected:  # since it began to wait
            connected, error = False, (lost := uplink.explain())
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
        if self._waiter:
            counters.late += plan.observed_at < buffer.awaited_at
        else:
            counters.late += (len(plan.actions) - row) * cadence.steps_per_tick < cadence.prefetch
            if now > self._pace[0] + _PACE_WINDOW_S:
                error = error or self._check_pace(now)
        action = self._last_action = plan.actions[row]
        if type(action) is dict:  # its arrays are read-only, but the robot could replace them
            action = dict(action)
        return Tick(action, False, step, now - plan.observed_at, error, plan.chunk, connected)

    def reset(self) -> int:
        """Return the new episode's number."""
        self.uplink.check_open()
        self._buffer.episode = Episode(self._buffer.episode.number + 1)
        self._last_action = self._latched = None
        self.uplink.restart()
        return self._buffer.episode.number

    def clear(self) -> None:
        """The robot has not followed the plan, so it may not join it in the middle."""
        self.uplink.check_open()
        if self._latched:
            self._forget_plan()
            self._latched = None
            self.uplink.restart()

    def prime(self, frozen: Any) -> Operation[None]:
        uplink, episode, asked, asked_at = self.uplink, self._buffer.episode, None, math.inf
        if self._latched:
            self._forget_plan()
        while episode.plan.observed_at < asked_at:
            uplink.check_open()
            if asked is not uplink.remote:  # at first, and after reopening
                asked, asked_at = uplink.remote, self._actor.now
                uplink.restart()
                step = self.cadence.step_of(episode.next_tick)
                self._buffer.observe(episode, step, asked_at, frozen)
            uplink.feed.take_refusals()
            if self._errors:
                raise self._errors.popleft()
            if uplink.feed.misfit:
                raise Error(*uplink.feed.misfit.args)
            yield Wait(uplink.remote.waiters)
        self._latched = None

    def _forget_plan(self) -> None:
        episode = self._buffer.episode
        episode.plan, episode.cleared_at = ActionPlan(), self._actor.now

    def _observe(self, observation: Any, frozen: Any, step: int, now: float) -> float:
        """Return the time, which is later if the tick has waited."""
        buffer, waiter = self._buffer, self._waiter
        if waiter:
            buffer.awaited_at = now
        elif now < buffer.copy_at or buffer.left_s(now) > buffer.copy_below_s:
            buffer.passed_over_at = now
            return now
        buffer.observe(buffer.episode, step, now, freeze(observation) if frozen is None else frozen)
        if not waiter:
            return now
        wait_s = self._options.wait_s if buffer.connected and not self._latched else None
        return waiter.wait(self.uplink.poll, buffer.is_answered, now + (wait_s or 0.0))

    def _starves(self, step: int, now: float, plan: ActionPlan | None = None) -> bool:
        """With `wait_s`, an earlier observation of the same step gives it no action."""
        episode = self._buffer.episode
        plan = plan or episode.plan
        if self._latched or plan.chunk is None or now > plan.expires_at:
            return True
        is_replaced = plan.observed_at < self._buffer.awaited_at and plan.chunk.step == step
        return is_replaced or episode.next_tick >= plan.first_tick + len(plan.actions)

    def _explain(self, lost: Error | None, away_s: float, now: float) -> Stall:
        plan, diagnosis = self._buffer.episode.plan, self.uplink.feed.diagnosis
        if not self._waiter and away_s > self.cadence.step_s + self.cadence.prefetch_s:
            self._stalled_at = now
        has_stalled = plan.observed_at < self._stalled_at
        excuse = STARTING if plan.chunk is None else STALLED if has_stalled else None
        stall = Stall.of(lost) if lost else diagnosis.explain(now, excuse, self.uplink.silent_s())
        if self._latched:
            first, at = self._latched
            is_same_outage = diagnosis.well_at <= at and stall is not excuse
            self._latched = (stall if is_same_outage and stall.explains(first) else first, at)
        elif self._options.latch and stall is not STARTING:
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
        fallback = self._options.fallback
        if isinstance(fallback, str):
            return _copy_numbers(self._last_action)
        action = _copy_numbers(fallback(observation) if callable(fallback) else fallback)
        if action is not None:  # also an array, which its owner may have changed since
            self._planner.check_fallback(action)
        return action


def _copy_numbers(action: Any) -> Any:
    """So that what the robot does to one tick's fallback cannot change the next tick's.

    Any other object may be the robot's own sign that it has no action, and keeps its identity.
    """
    if isinstance(action, dict):
        copied = copy.copy(action)
        copied.update({name: _copy_numbers(each) for name, each in action.items()})
        return copied
    if type(action) is list:
        return list(map(_copy_numbers, action))
    if isinstance(action, np.ndarray):
        return action.copy()
    return action.clone() if hasattr(type(action), "detach") else action  # a torch tensor


def open_controller(
    actor: ClientActor,
    spec: client.Open,
    options: ControlOptions,
    silent_s: Callable[[], float] = lambda: 0.0,
    waiter: Waiter | None = None,
) -> Operation[Controller]:
    """`silent_s` says how long ago the hub was last heard. `wait_s` needs a `waiter`."""
    remote = yield from operations.open_session(actor, spec)
    try:
        return Controller(actor, remote, options, silent_s, waiter)
    except Error:
        actor.close(remote)
        raise
