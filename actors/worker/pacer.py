"""When a session's client runs dry, and so by when its next work is due.

Every deadline is computed here. So is the worker's account of a chunk that overran its own.
"""

import math
from typing import get_args

from tempoact.actors.actor import Outbox
from tempoact.actors.messages.client import Input, Open, Priority, Report
from tempoact.actors.messages.cluster import Activate, Delay, LateCause, ModelInfo
from tempoact.actors.messages.local import Need, Offer, Playback, Stepped, Task, Work
from tempoact.actors.policies.costs import Costs
from tempoact.actors.settings import Settings
from tempoact.actors.worker.jitter import NOISE_S, TRAILER_S, Jitter
from tempoact.actors.worker.robot import Robot, RobotClock
from tempoact.actors.worker.stream import Stream

_RANKS = get_args(Priority)
_EFFORT_GAIN = 0.05  # so a newcomer soon counts as having had its share
_LEAST_CREDIT_SHARE = 0.1  # a client may claim little credit, but not jump the queue at will
_MOST_CREDIT_S = 1e9  # nor so much that sums of times overflow
_MOST_CHUNKS_AHEAD = 16  # so that a copy cannot be put off for ever
_OPEN_PATIENCE = 4  # an open waits this many times its own length for running streams to get ahead


class Pacer:
    """It only reads `stream`, apart from the client's reports, and `costs`."""

    def __init__(
        self,
        out: Outbox,
        spec: Open,
        model: ModelInfo,
        settings: Settings,
        costs: Costs,
        stream: Stream,
    ) -> None:
        self._out = out
        self._model = model
        self._settings = settings
        self._costs = costs
        self._stream = stream
        self._rate = spec.rate or model.rate
        self._chunk_s = model.chunk_items / self._rate
        self._rank = _RANKS.index(spec.priority)
        self._adaptive = spec.adaptive and len(model.forms) > 1
        self._clock = RobotClock()
        self._robot = Robot(spec.control, model.chunk_items, self._rate) if spec.control else None

        self.jitter = Jitter()
        self._playback = Playback()
        self._settled_index = math.inf  # from which on reports compare chunks of a running stream
        self._lengths_s: list[float] = []  # of the last chunks, if they can differ
        self._hungry_for = -1
        self._chunks_ahead = 0  # that it may still make early, to last through a copy
        self._lost_effort = 0.0
        self._compute_s = self._encode_s = 0.0  # of its last chunk, the latter for all its batch

        self._activated_at = -math.inf
        self._asked_at = -math.inf  # when the session last went from nothing to do to something
        self._woken_at = -math.inf  # the same, or when its client last made room or was hungry
        self._input_at = -math.inf  # when the input to be applied next arrived
        self._made_at = -math.inf
        self._running_input_at = self._running_woken_at = self._running_due_at = -math.inf

    @property
    def credit_s(self) -> float:
        return max(0.0, self._playback.dry_at - self._out.now)

    # What the session hears.

    def wake(self) -> None:
        self._asked_at = self._woken_at = self._out.now

    def note_input(self) -> None:
        """Another input is now the next to be applied."""
        self._input_at = self._out.now

    def is_stale(self, message: Input) -> bool:
        """Call this once, as the input arrives."""
        return self._clock.is_stale(message, self._out.now)

    def take_report(self, report: Report) -> None:
        """A report gives the credit at the moment when the last chunk arrived.

        A chunk that leaves that long after that one left meets the same delay on its way, and so
        arrives just as the credit runs out. No clocks are compared.
        """
        stream, now = self._stream, self._out.now
        if report.clock_s is not None:
            self._clock.note(report.clock_s, now)
        if report.hungry:
            self._hungry_for = report.received
        if report.hungry or not stream.has_room or stream.next_index >= stream.limit:
            self._woken_at = now  # time that the client cost itself buys no urgency
        last = stream.take_report(report)
        if report.credit_s is None:
            return
        if last:
            sent_at, least_s = last.at, _LEAST_CREDIT_SHARE * last.duration_s
        else:  # a gateway has heard from its player since
            sent_at, least_s = now - self.jitter.round_trip_s, 0.0
        expected_at = self._playback.dry_at
        self._playback = Playback(sent_at + min(max(report.credit_s, least_s), _MOST_CREDIT_S))
        for sent in stream.unreceived:
            self._playback = self._playback.after(sent.at, sent.duration_s)
        if self._robot:
            return
        # A first chunk is often large, and meets a client that is busy with other things.
        is_settled = report.received > self._settled_index
        gain_s = max(self._playback.dry_at, now) - max(expected_at, now)
        self.jitter.note_report(gain_s * is_settled, now - last.at if last else None)

    def activate(self, order: Activate) -> None:
        self._activated_at = self._asked_at = self._woken_at = now = self._out.now
        self._settled_index, self.jitter.round_trip_s = self._stream.next_index + 2, 0.0
        if order.pending:
            self._playback = Playback(now + order.pending.credit_s)
            self.jitter.worst_s = order.pending.jitter_s
            if order.pending.held:
                self._input_at = self._made_at = now  # it is not starting afresh

    def expect_copy(self) -> None:
        self._chunks_ahead = _MOST_CHUNKS_AHEAD

    # What it offers.

    def offer_setup(self, task: Task, work: Work) -> Offer:
        """For an open, a restore or a rebuild."""
        chunk_s, rank = self._share()
        patience_s = 0.0 if work == "redo" else _OPEN_PATIENCE * self._costs.open_s
        return Offer(task, work, self._woken_at + chunk_s + patience_s, chunk_s, True, rank=rank)

    def offer_chunk(self, task: Task, head: Input, *, is_first: bool) -> Offer:
        (chunk_s, rank), dry_at = self._share(), self._playback.dry_at
        lockstep, index = head.mode == "step", self._stream.next_index
        reserve_s = self._reserve_s()
        deadline = dry_at - reserve_s
        unpaced = lockstep or self._hungry_for == index
        # A stream that starts, or starts again, is given as long as a lock-step request.
        starting = self._woken_at > self._made_at and head.mode in ("hold", "event")
        is_behind = deadline <= (self._woken_at + chunk_s if starting else self._made_at - chunk_s)
        eager = unpaced or is_behind or chunk_s != self._chunk_s
        if eager:
            deadline = max(self._woken_at, self._made_at) + chunk_s
        if unpaced and self._woken_at < self._made_at + chunk_s / 4:
            rank = max(rank, 1)  # a high priority covers real time, not all that the device has
        eager |= not self._costs.expected_s(1)  # "just in time" needs a step's length
        adaptive = self._adaptive and not lockstep
        return Offer(
            task,
            "step",
            deadline,
            chunk_s,
            eager,
            earliest=0 if eager else self._room_at(),
            playback=Playback(max(dry_at, self._woken_at), reserve_s),
            index=index,
            rank=rank,
            adaptive=adaptive and not is_first,
            adapts_later=adaptive and is_first,
            lost_effort=self._lost_effort,
            need=self._need(head),
        )

    def get_ahead(self, offer: Offer, head: Input, hold_s: float) -> bool:
        """Hurry this chunk if the client needs it to play through a copy, and say whether."""
        is_played = head.mode == "hold" and self._hungry_for != offer.index
        # After the copy, its next chunk may have to wait for another session's.
        is_short = self._settings.reserve_s < hold_s > self.credit_s - 2 * self._compute_s
        may_run = self._chunks_ahead > 0 and offer.earliest <= self._out.now
        if offer.work == "step" and is_played and is_short and may_run:
            offer.eager = offer.wants_credit = True
        return offer.wants_credit

    def _share(self) -> tuple[float, int]:
        """A rate of its own that would take most of the device earns only what others leave.

        Return the duration of a chunk, and the rank, that the session is scheduled by.
        """
        if self._chunk_s < min(self._model.chunk_s, 2 * self._costs.expected_s(1)):
            return self._model.chunk_s, max(self._rank, 1)
        return self._chunk_s, self._rank

    def _room_at(self) -> float:
        """When the client's buffer will have room, with half a chunk to spare."""
        if not self._lengths_s:
            return self._playback.dry_at - (self._settings.buffer_chunks - 0.5) * self._chunk_s
        return self._playback.dry_at - sum(self._lengths_s) + self._lengths_s[0] / 2

    def _need(self, head: Input) -> Need | None:
        if not (self._robot and head.observed):
            return None
        at = min(self._clock.observed_at(head) or self._input_at, self._out.now)
        crossed = head.received < self._stream.next_index != self._hungry_for
        return self._robot.need(head.observed, at, self._woken_at, crossed=crossed)

    # What it makes.

    def note_dispatch(self) -> None:
        self._running_input_at, self._running_woken_at = self._input_at, self._woken_at
        dry_at = self._playback.dry_at
        self._running_due_at = self._asked_at + self._chunk_s if self._asked_at > dry_at else dry_at

    def queue_s(self, result: Stepped) -> float:
        since = max(self._made_at, min(self._input_at, result.started_at))
        # A control loop takes the rest of its delay for the network's.
        return max(0.0, result.started_at - (self._running_input_at if self._robot else since))

    def explain(self, result: Stepped) -> Delay:
        """The stage that most overran what the deadline allowed it.

        A stream waits on purpose until shortly before it is due, so the longest stage says little.
        """
        encode_s = result.encoder_wait_s + result.encode_s
        model_s, plays_s = result.compute_s - encode_s, max(1, result.items) / self._rate
        # However usual it is, no stream survives if these two take longer than a chunk plays.
        usual_s = self._costs.forms[result.form].safe_s(result.batch_size)
        usual_model_s = min(usual_s, model_s, plays_s)
        usual_encode_s = min(self._encode_s, encode_s, plays_s - usual_model_s)
        start_by = max(self._running_due_at - usual_model_s - usual_encode_s, self._activated_at)
        ready_at = max(self._running_woken_at, start_by)
        overruns_s: dict[LateCause, float] = {
            "queue": result.started_at - ready_at,
            "model": model_s - usual_model_s,
            "encoding": encode_s - usual_encode_s,
            "client": ready_at - start_by,
        }
        cause = max(overruns_s, key=overruns_s.__getitem__)
        return Delay(cause, overruns_s[cause], max(0.0, sum(overruns_s.values())))

    def note_chunk(self, applied: Input, result: Stepped) -> float:
        """Return how long the chunk plays, which is 0 for the answer to a step."""
        now, forms = self._out.now, self._model.forms
        # A device that makes its early chunks no faster than they play has no credit to give.
        since = result.started_at if self._chunks_ahead == _MOST_CHUNKS_AHEAD else self._made_at
        self._chunks_ahead = self._chunks_ahead - 1 if now - since < self._chunk_s else 0
        self._compute_s, self._made_at = result.compute_s, now
        if result.encode_s:
            self._encode_s = result.encode_s * result.batch_size
        duration_s = 0 if applied.mode == "step" else max(1, result.items) / self._rate
        if self._robot:
            self._robot.note_chunk(applied.observed, now)
            duration_s = min(duration_s, self._robot.horizon / self._rate)
        if self._adaptive and duration_s:
            known_s = self._lengths_s or [self._chunk_s] * self._settings.buffer_chunks
            self._lengths_s = [*known_s[1:], duration_s]
            lost = forms[0][1] - forms[result.form][1]
            self._lost_effort += _EFFORT_GAIN * (lost - self._lost_effort)
        if now > self._playback.dry_at:
            self._settled_index = self._stream.next_index + 2
        if duration_s:
            self.jitter.note_play(duration_s)
            if self.jitter.worst_s > NOISE_S:
                self._out.wake_at(now + TRAILER_S)
        self._playback = self._playback.after(now, duration_s)
        return duration_s

    def _reserve_s(self) -> float:
        """Jitter makes no chunk more urgent than a client could by claiming little credit."""
        chunk_s = self._chunk_s
        reserve_s = min(self._settings.reserve_s, chunk_s / 4)
        if self.jitter.worst_s > reserve_s:
            most_s = self._playback.dry_at - self._made_at - _LEAST_CREDIT_SHARE * chunk_s
            reserve_s = max(reserve_s, min(self.jitter.reserve_s, most_s))
        return reserve_s + min(self._encode_s, chunk_s / 2)
