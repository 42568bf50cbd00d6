"""The part of the client actor that sends a control loop's observations, and takes its chunks.

It runs on the client's I/O thread and fetches each observation by a timer. For a tick to send it,
or even to wake this thread, would take a system call, which gives up the GIL in mid-tick.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from tempoact.actors.messages import client
from tempoact.errors import Error
from tempoact.sdk.actor import ClientActor
from tempoact.sdk.control.buffer import ActionBuffer, Moment
from tempoact.sdk.control.intake import Intake
from tempoact.sdk.control.pacing import Pacing
from tempoact.sdk.control.plan import ActionChunk, ActionPlan, ActionPlanner, LoopTiming
from tempoact.sdk.playback import Playback
from tempoact.sdk.remote import RemoteSession
from tempoact.sdk.results import Chunk, Reset
from tempoact.transport.wire.payload import pack

_REMEMBERED_OBSERVATIONS = 4096  # a chunk that answers an older one is dropped
_TICK_JITTER_S = 0.0005
_MISFIT_RETRY_S = 2.0


@dataclass(slots=True)
class _Sent:
    id: int
    moment: Moment | None  # None for the pause that measures the round trip
    at: float
    epoch: int
    stale_at: float = math.inf
    confirmed_at: float | None = None


class Feed(Playback):
    """One session's. A loop that reopens gets another."""

    def __init__(
        self,
        actor: ClientActor,
        remote: RemoteSession,
        buffer: ActionBuffer,
        record: Callable[[ActionChunk], None],
        reset: Reset | None,
    ) -> None:
        super().__init__(remote.rate, "latest", remote.playback.room)
        self._actor = actor
        self._remote = remote
        self._buffer = buffer
        self._record = record
        self._reset = reset  # what its first chunk reports
        self._earlier_shapes = buffer.shapes  # a restarted server may have another robot's model
        self.misfit: Error | None = None  # for as long as it has
        self._intake = Intake(buffer, remote)
        self._pacing = Pacing(buffer.options, buffer.cadence)
        self._planner = ActionPlanner(buffer.options, buffer.cadence)
        self._last: _Sent | None = None
        self._unanswered: dict[int, _Sent] = {}
        self._is_offered = False  # the server may still hold an observation
        self._round_trip_s = math.inf
        self._wanted_at = -math.inf

    def restart(self) -> None:
        """Forget all that was observed, and want a new chunk however many actions are left."""
        self._wanted_at = self._actor.now
        self._intake.clear()
        self._remote.errors.clear()
        self._remote.obsolete_id = self._last.id if self._last else 0
        self._withdraw()
        self._buffer.copy_at = -math.inf

    def poll(self) -> float:
        """Send what is due, and return how long the next poll can wait."""
        now, buffer, remote = self._actor.now, self._buffer, self._remote
        self._intake.collect()
        self._follow_last(now)
        urgent = buffer.episode.plan.observed_at < self._wanted_at
        quiet_s = 0.0 if urgent else buffer.left_s(now) - self._pacing.send_below_s
        if quiet_s > 0:
            self._withdraw()
        else:
            if self._intake.moment and now >= self._next_send_at():
                self._send(self._intake.moment)
            if self._is_offered and (urgent or not buffer.cadence.prefetch):
                remote.report(hungry=True)  # whatever credit the server knows of is void
        send_at = self._next_send_at()
        self._intake.ask_for(send_at, self._pacing.send_below_s)
        if quiet_s > 0:
            return quiet_s
        return send_at - now if send_at > now else self._until_next_tick_s(now)

    def idle(self) -> None:
        """In place of `poll`, while the loop has no session."""
        self._intake.clear()
        self._intake.ask_for(math.inf, 0.0)

    def credit_s(self, now: float) -> float:
        return max(0.0, self._buffer.left_s(now) - self._buffer.cadence.prefetch_s)

    def add(self, chunk: Chunk, now: float) -> None:
        sent, counters = self._unanswered.get(chunk.input_id), self._buffer.counters
        self._unanswered = {
            key: each for key, each in self._unanswered.items() if key > chunk.input_id
        }
        chunk.reset, self._reset = chunk.reset or self._reset, None
        passed = chunk.items
        if sent and (moment := sent.moment):
            self._adopt(chunk, moment, self._time(chunk, moment, sent.confirmed_at, now), now)
            passed = self._buffer.cadence.step_of(moment.episode.next_tick) - moment.step
        counters.skipped += min(chunk.items, self._buffer.options.horizon or chunk.items, passed)
        counters.state_losses += chunk.reset is not None
        counters.chunks += 1

    # Observations.

    def _follow_last(self, now: float) -> None:
        remote, last = self._remote, self._last
        self._buffer.counters.stale += remote.stale_inputs
        remote.stale_inputs = 0
        if last is None:
            self._last = _Sent(remote.submit("pause"), None, now, remote.epoch)
        elif last.confirmed_at is None:
            if remote.has_delivered_all:
                last.confirmed_at = now
                if last.epoch == remote.epoch:  # or it has waited for a worker too
                    self._round_trip_s = min(self._round_trip_s, now - last.at)
                    self._pacing.upload.add(now - last.at)
            elif now > last.stale_at:
                self._withdraw()  # or a new owner would be sent it again

    def _next_send_at(self) -> float:
        last, moment = self._last, self._intake.moment
        if not self._remote.has_delivered_all:
            return math.inf
        if not (last and last.moment):
            return -math.inf
        if self.misfit:  # a starving robot would ask without a pause, for chunks that it drops
            return last.at + _MISFIT_RETRY_S
        replaces = self._is_offered and last.id in self._unanswered
        has_moved = moment is None or moment.step != last.moment.step
        return last.at + self._pacing.gap_s(replaces=replaces, has_moved=has_moved)

    def _send(self, moment: Moment) -> None:
        remote, now, options = self._remote, self._actor.now, self._buffer.options
        if self._last and not remote.is_sent(self._last.id):
            self._withdraw()  # the worker may be gone, and the next must not get a stale input
        left = self._steps_left(moment)
        delay = math.ceil(self._pacing.delay_s / self.period_s)
        control = {"episode": moment.episode.number, "step": moment.step}
        control["delay"] = min(delay, left) if options.waits else delay
        if options.horizon:
            control["horizon"] = options.horizon
        stale_s = math.inf if moment.at <= self._wanted_at else self._pacing.stale_s  # prime waits
        observed = client.Observed(
            moment.at, moment.step, left, stale_s if math.isfinite(stale_s) else None
        )
        try:
            value = pack({**self._intake.take(), "control": control}, borrow_read_only=True)
            input_id = remote.submit("once", value, observed=observed)
        except Error as error:
            self._intake.refuse(moment.step, error)
            return
        self._is_offered = True
        self._last = _Sent(input_id, moment, now, remote.epoch, moment.at + stale_s)
        self._unanswered[input_id] = self._last
        if len(self._unanswered) > _REMEMBERED_OBSERVATIONS:
            del self._unanswered[next(iter(self._unanswered))]

    def _steps_left(self, moment: Moment) -> int:
        plan = moment.episode.plan
        end = self._buffer.cadence.step_of(plan.first_tick + len(plan.actions))
        return int(max(0, min(end - moment.step, (plan.expires_at - moment.at) / self.period_s)))

    def _withdraw(self) -> None:
        """An observation that arrived during a step would be stale by the next one."""
        if self._is_offered and not self._remote.closed:
            self._is_offered = False
            self._remote.submit("pause")

    def _until_next_tick_s(self, now: float) -> float:
        """Poll just after the next tick is due, and less often the longer it stays away."""
        wait_s = self._intake.ticked_at + self.period_s + _TICK_JITTER_S - now
        return wait_s if wait_s > 0 else _TICK_JITTER_S - wait_s / 4

    # Chunks.

    def _time(
        self, chunk: Chunk, moment: Moment, confirmed_at: float | None, now: float
    ) -> LoopTiming:
        """No clocks are compared. A confirmation takes half of the shortest round trip."""
        server = chunk.timing
        network_s = max(0.0, now - moment.at - server.queue_s - server.compute_s)
        upload_s = network_s / 2
        if confirmed_at is not None:
            upload_s = max(0.0, min(confirmed_at - self._round_trip_s / 2 - moment.at, network_s))
        self._pacing.delay.add(now - moment.at)
        self._pacing.service.add(server.compute_s + network_s - upload_s)
        return LoopTiming(
            server.queue_s, server.compute_s, server.batch_size, upload_s, network_s - upload_s
        )

    def _adopt(self, chunk: Chunk, moment: Moment, timing: LoopTiming, now: float) -> None:
        episode, index = moment.episode, self._buffer.counters.chunks
        old = episode.plan if now <= episode.plan.expires_at else ActionPlan()
        try:
            whole = ActionChunk(
                index, episode.number, moment.step, chunk.version, chunk.reset, timing, chunk.data
            )
            self._record(whole)
            expires_at = moment.at + self._pacing.max_age_s
            plan = self._planner.make(whole, old, moment.at, expires_at)
            if self._earlier_shapes not in (None, plan.shapes):
                text = f"the server's actions are now {plan.shapes}, not {self._earlier_shapes}"
                self.misfit = Error("bad_config", text)
                return
            episode.plan, self._buffer.shapes = plan, plan.shapes
            self._earlier_shapes = self.misfit = None
        except Error as error:
            if chunk.input_id > self._remote.obsolete_id:
                self._remote.errors.append(error)
