"""The part of the client actor that sends a control loop's observations, and takes its chunks.

It runs on the client's I/O thread and fetches each observation by a timer. For a tick to send it,
or even to wake this thread, would take a system call, which gives up the GIL in mid-tick.
Only a tick that is going to wait for its own action does wake it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from tempoact.actors.messages import client
from tempoact.errors import Error
from tempoact.kernels.actions import ShapeError
from tempoact.sdk.actor import ClientActor
from tempoact.sdk.control.buffer import ActionBuffer, Moment
from tempoact.sdk.control.intake import Intake
from tempoact.sdk.control.pacing import Pacing
from tempoact.sdk.control.plan import ActionChunk, ActionPlan, ActionPlanner, LoopTiming
from tempoact.sdk.control.stalls import Diagnosis
from tempoact.sdk.playback import Playback
from tempoact.sdk.remote import RemoteSession
from tempoact.sdk.results import Chunk, Reset
from tempoact.transport.wire.payload import pack

_REMEMBERED_OBSERVATIONS = 4096  # a chunk that answers an older one is dropped
_TICK_JITTER_S = 0.0005
_MISFIT_RETRY_S = 2.0
_CONFIRMED_WAIT_S = 0.01  # for a shorter one, a Grant would be a large part of a tick's cost


@dataclass(slots=True)
class _Sent:
    id: int
    moment: Moment | None  # None for the pause that measures the round trip
    at: float
    epoch: int
    stale_at: float = math.inf
    gets_grant: bool = True  # as it arrives, so that its upload can be timed
    confirmed_at: float | None = None
    is_refused: bool = False


class Feed(Playback):
    """One session's. A loop that reopens gets another."""

    def __init__(
        self,
        actor: ClientActor,
        remote: RemoteSession,
        buffer: ActionBuffer,
        planner: ActionPlanner,
        hook: Callable[[ActionChunk], None],
        reset: Reset | None,
    ) -> None:
        super().__init__(remote.rate, "latest", remote.playback.room)
        self._actor = actor
        self._remote = remote
        self._buffer = buffer
        self._planner = planner
        self._hook = hook
        self._reset = reset  # what its first chunk reports
        self._may_misfit = reset is not None  # a restarted server may have another robot's model
        self.misfit: Error | None = None  # for as long as it has
        self.diagnosis = Diagnosis(actor, remote, buffer.cadence.allowed_s)
        self._intake = Intake(buffer, self._refuse)
        self._pacing = Pacing(buffer.options, buffer.cadence)
        self._last: _Sent | None = None
        self._last_id = 0  # also of a pause
        self._unanswered: dict[int, _Sent] = {}
        self._is_offered = False  # the server may still hold an observation
        self._round_trip_s = math.inf
        self._wanted_at = -math.inf

    def restart(self) -> None:
        """Forget all that was observed, and want a new chunk however many actions are left."""
        self._wanted_at = self._actor.now
        self._intake.clear()
        self._remote.errors.clear()
        self._buffer.errors.clear()
        self.diagnosis.restart()
        self._remote.obsolete_id = self._last.id if self._last else 0
        self._withdraw()
        self._buffer.copy_at = -math.inf

    def poll(self) -> float:
        """Send what is due, and return how long the next poll can wait."""
        now = self._actor.now
        self._intake.collect()
        self.take_refusals()
        self._follow_last(now)
        wait_s = self._send_at_once(now) if self._buffer.options.wait_s else self._send_ahead(now)
        self.diagnosis.follow(self._last_id, now)
        return wait_s

    def idle(self) -> None:
        """In place of `poll`, while the loop has no session."""
        self._intake.clear()
        self._intake.ask_for(math.inf, 0.0)
        self.diagnosis.forget_ping()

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
            self._adopt(chunk, moment, self._time(chunk, moment, sent, now), now)
            passed = self._buffer.cadence.step_of(moment.episode.next_tick) - moment.step
            self._buffer.answered_at = max(self._buffer.answered_at, moment.at)
        counters.skipped += min(chunk.items, self._buffer.options.horizon or chunk.items, passed)
        counters.state_losses += chunk.reset is not None
        counters.chunks += 1

    # Observations.

    def _send_at_once(self, now: float) -> float:
        """For ticks that wait. An observation is of use only until its tick has given up."""
        last, moment = self._last, self._intake.moment
        assert last is not None
        self._is_offered &= last.id in self._unanswered
        if moment and now >= moment.at + self._stale_s(moment):
            self._intake.moment = None
            self._buffer.counters.stale += 1
        elif moment and last.confirmed_at is not None and not self._rests(now):
            self._send(moment)
        assert self._last is not None
        if now >= self._last.stale_at:
            self._withdraw()
        return self._last.stale_at - now if self._is_offered else math.inf

    def _send_ahead(self, now: float) -> float:
        buffer, remote = self._buffer, self._remote
        urgent = buffer.episode.plan.observed_at < self._wanted_at
        quiet_s = 0.0 if urgent else buffer.left_s(now) - self._pacing.send_below_s
        if quiet_s > 0:
            self._withdraw()
            self.diagnosis.rest()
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

    def _follow_last(self, now: float) -> None:
        remote, last = self._remote, self._last
        if last is None:
            self._last_id = remote.submit("pause")
            self._last = _Sent(self._last_id, None, now, remote.epoch)
        elif last.confirmed_at is None:
            if remote.is_acknowledged(last.id) or remote.has_delivered_all:
                self._confirm(last, now)
            elif now > last.stale_at:
                self._withdraw()  # or a new owner would be sent it again

    def _confirm(self, sent: _Sent, now: float) -> None:
        sent.confirmed_at, upload_s = now, now - sent.at
        self.diagnosis.follow(self._last_id, now)
        if (sent.gets_grant or sent.is_refused) and sent.epoch == self._remote.epoch:
            self._round_trip_s = min(self._round_trip_s, upload_s)
            self._pacing.upload.add(upload_s)
            self.diagnosis.note_upload(upload_s)
        if sent.id in self._unanswered and not sent.is_refused:
            self.diagnosis.note_held(now)

    def _rests(self, now: float) -> bool:
        """A starving robot would ask a misfit without a pause, for chunks that it drops."""
        return bool(self.misfit and self._last and now < self._last.at + _MISFIT_RETRY_S)

    def _stale_s(self, moment: Moment) -> float:
        return math.inf if moment.at <= self._wanted_at else self._pacing.stale_s  # prime waits

    def _next_send_at(self) -> float:
        last, moment = self._last, self._intake.moment
        if not self._remote.has_delivered_all:
            return math.inf
        if not (last and last.moment):
            return -math.inf
        if self._rests(self._actor.now):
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
        control["delay"] = 0 if options.wait_s else min(delay, left) if options.waits else delay
        if moment.episode.plan.observed_at < moment.episode.cleared_at:
            control["stopped"] = True
        if options.horizon:
            control["horizon"] = options.horizon
        stale_s = self._stale_s(moment)
        confirm = not options.wait_s or stale_s >= _CONFIRMED_WAIT_S
        observed = client.Observed(
            moment.at, moment.step, left, stale_s if math.isfinite(stale_s) else None, confirm
        )
        mode: client.InputMode = "step" if options.wait_s else "once"
        try:
            value = pack({**self._intake.take(), "control": control}, borrow_read_only=True)
            input_id = self._last_id = remote.submit(mode, value, observed=observed)
        except Error as error:
            self._refuse(moment, error)
            return
        self._is_offered = True
        self._last = _Sent(input_id, moment, now, remote.epoch, moment.at + stale_s, confirm)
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
            self._last_id = self._remote.submit("pause")

    def _until_next_tick_s(self, now: float) -> float:
        """Poll just after the next tick is due, and less often the longer it stays away."""
        wait_s = self._intake.ticked_at + self.period_s + _TICK_JITTER_S - now
        return wait_s if wait_s > 0 else _TICK_JITTER_S - wait_s / 4

    # Errors.

    def _refuse(self, moment: Moment, error: Error) -> None:
        self._fail(Error(error.code, f"at step {moment.step}, {error.message}"), moment)
        self._remote.waiters.wake()

    def take_refusals(self) -> None:
        remote = self._remote
        if remote.stale_inputs and self._last:  # no other was on its way
            self._buffer.counters.stale += remote.stale_inputs
            remote.stale_inputs, self._last.is_refused = 0, True
            self.diagnosis.rest()
        while remote.errors:
            error = remote.errors.popleft()
            if sent := self._unanswered.get(getattr(error, "input_id", 0)):
                sent.is_refused = True
            self._fail(error, sent.moment if sent else None)

    def _fail(self, error: Error, moment: Moment | None) -> None:
        buffer = self._buffer
        self.diagnosis.note_fault(error, self._actor.now)
        buffer.errors.append(error)
        if moment:
            buffer.answered_at = max(buffer.answered_at, moment.at)

    # Chunks.

    def _time(self, chunk: Chunk, moment: Moment, sent: _Sent, now: float) -> LoopTiming:
        """No clocks are compared. A confirmation takes half of the shortest round trip."""
        server, confirmed_at = chunk.timing, sent.confirmed_at
        network_s = max(0.0, now - moment.at - server.queue_s - server.compute_s)
        upload_s = network_s / 2
        if confirmed_at is not None:
            upload_s = max(0.0, min(confirmed_at - self._round_trip_s / 2 - moment.at, network_s))
        if not self._buffer.options.wait_s:
            self._pacing.delay.add(now - moment.at)
            self._pacing.service.add(server.compute_s + network_s - upload_s)
        link_s = max(0.0, network_s - (sent.at - moment.at))  # it may have lain here for long
        self.diagnosis.note_chunk(link_s, server.queue_s + server.compute_s, moment.at)
        return LoopTiming(
            server.queue_s, server.compute_s, server.batch_size, upload_s, network_s - upload_s
        )

    def _check_length(self, chunk: Chunk, moment: Moment, now: float) -> None:
        """Nothing else would explain a chunk that comes in time, and yet has no row left."""
        cadence = self._buffer.cadence
        has_passed = cadence.step_of(moment.episode.next_tick) >= moment.step + chunk.items
        if has_passed and chunk.items < cadence.horizon and now - moment.at <= cadence.allowed_s:
            text = f"the model's chunk has only {chunk.items} actions, whose steps had passed"
            self.diagnosis.note_fault(Error("model_error", f"{text}: give more, or wait_s"), now)

    def _adopt(self, chunk: Chunk, moment: Moment, timing: LoopTiming, now: float) -> None:
        episode, index = moment.episode, self._buffer.counters.chunks
        old = episode.plan if now <= episode.plan.expires_at else ActionPlan()
        try:
            whole = ActionChunk(
                index, episode.number, moment.step, chunk.version, chunk.reset, timing, chunk.data
            )
            self._hook(whole)
            if moment.at < episode.cleared_at:
                return
            expires_at = moment.at + self._pacing.max_age_s
            episode.plan = self._planner.make(whole, old, moment.at, expires_at)
            self._may_misfit, self.misfit = False, None
            self._check_length(chunk, moment, now)
        except Error as error:
            if self._may_misfit and isinstance(error, ShapeError):
                self.misfit = Error("bad_config", error.message)
            elif chunk.input_id > self._remote.obsolete_id:
                self._fail(error.with_traceback(None), moment)
