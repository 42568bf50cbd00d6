"""The batcher: feeds one executor with what the scheduler plans, and learns what that costs."""

import math
from collections import deque

from msgspec.structs import replace

from tempoact.actors.actor import EXECUTOR, HUB, Actor, Wake
from tempoact.actors.messages.cluster import (
    Allowance,
    Call,
    CallName,
    Stats,
    Suspect,
    SuspectCall,
)
from tempoact.actors.messages.local import (
    CopyOut,
    Dispatched,
    Encoded,
    Finished,
    Free,
    Gauges,
    Offer,
    Prepared,
    Run,
    Slice,
    Unreported,
    Withdraw,
)
from tempoact.actors.node import LinkUp
from tempoact.actors.policies.costs import Costs
from tempoact.actors.policies.policy import Policy
from tempoact.actors.settings import Settings
from tempoact.actors.worker.backlog import Backlog
from tempoact.actors.worker.scheduler import Scheduler
from tempoact.actors.worker.suspects import SuspectReporter
from tempoact.actors.worker.watchdog import Watchdog
from tempoact.transport.wire.codec import Message
from tempoact.transport.wire.link import TICK_S

_ACTIVATION_S = 0.002  # for the hub to activate a new state, which would else miss a whole batch
_ENCODE_GAIN = 0.05
_REGROW_S = 60.0
_CHUNKS_PER_STATS = 256
_ROWS_PER_CHUNK = 4  # in that count, or each step of a vector would send a report


class Batcher(Actor):
    def __init__(self, settings: Settings, policy: Policy, costs: Costs, chunk_s: float) -> None:
        super().__init__()
        self._settings = settings
        self._chunk_s = chunk_s
        self._costs = costs
        self._scheduler = Scheduler(policy, costs, chunk_s)
        self._encode_s = 0.0  # for each chunk, on average
        self._state_jobs: deque[CopyOut | Free] = deque()  # which go before any offer
        self._state_job: CopyOut | Free | None = None  # the last to start
        self._is_offers_turn = False  # between two slices of a vector's copy
        self._backlog = Backlog(settings.max_connection_bytes)
        self._suspects = SuspectReporter(self.out)
        self._busy = False
        self._batch: list[Offer] = []  # that is running; none for a state job
        self._watchdog = Watchdog(self.out, settings.step_timeout_s)
        self._preparing = 0  # below 0 while a preparation has ended before its job
        self._preparation_watchdog = Watchdog(self.out, settings.step_timeout_s)
        self._plan_at = math.inf
        self._hold_until = -math.inf
        self._regrow_at = math.inf
        self._calls: list[Call] = []
        self._unreported_chunks = 0
        self._gauges = Gauges()
        self._stats_at = -math.inf

    def receive(self, message: Message, sender: str) -> None:
        match message:
            case Offer():
                self._take_offer(message)
            case Wake():
                self._wake()
            case Finished():
                self._finish(message)
            case Prepared():
                self._preparation_watchdog.stop()
                self._count_preparations(-1)
                self.out.send(message.address, message)
            case Withdraw():
                self._scheduler.remove(sender)
                self._backlog.parked.pop(sender, None)
            case CopyOut() | Free():
                self._state_jobs.append(message)
                self._plan_at = self.out.now
            case Unreported():
                self._backlog.note(sender, message)
                self._unpark()
            case Allowance():
                self._backlog.limit_bytes = message.nbytes
                self._unpark()
            case Gauges():
                self._gauges = message
                self._report_soon()
            case Encoded():
                self._encode_s += _ENCODE_GAIN * message.elapsed_s
            case Suspect():
                self._suspects.confirm(message)
                self._plan_at = self.out.now
            case LinkUp():
                self._suspects.reset()
                self._plan_at = self._stats_at = self.out.now
        next_at = self._watchdog.look_at if self._busy else self._plan_at
        self.out.wake_at(min(self._stats_at, self._preparation_watchdog.look_at, next_at))

    def _take_offer(self, offer: Offer) -> None:
        if offer.work == "step" and not offer.is_rebuild:
            self._hold_until = -math.inf
        self._backlog.parked.pop(offer.task.address, None)
        if self._scheduler.add(offer):
            # The alarm fires after the waiting messages, so the plan sees all of their offers.
            self._plan_at = self.out.now

    def _unpark(self) -> None:
        for offer in self._backlog.release():
            self._scheduler.add(offer)
            self._plan_at = self.out.now

    def _wake(self) -> None:
        now = self.out.now
        if now >= self._stats_at:
            self._send_stats()
        for watchdog in (self._watchdog, self._preparation_watchdog):
            if now >= watchdog.look_at:
                watchdog.look()
        if not self._busy and now >= self._plan_at:
            self._plan_at = math.inf
            if self._is_offers_turn or not self._state_jobs:
                self._is_offers_turn = False
                self._start_batch()
            if self._state_jobs and not self._busy:
                self._start_state_job()

    def _start_state_job(self) -> None:
        job = self._state_jobs[0]
        call: CallName = "close" if isinstance(job, Free) else "export"
        if self._suspects.announce(SuspectCall(job.suspect, call) if job.suspect else None):
            self._state_job = self._state_jobs.popleft()
            self._start(job)

    def _continue_copy(self) -> None:
        """After other sessions' jobs, but before any later one of its own."""
        job, jobs, self._is_offers_turn = self._state_job, self._state_jobs, True
        assert job is not None
        own = (at for at, each in enumerate(jobs) if each.address == job.address)
        jobs.insert(next(own, len(jobs)), job)

    def _start_batch(self) -> None:
        batch, self._plan_at = self._scheduler.plan(self.out.now)
        if stopped := [offer for offer in batch if self._backlog.stops(offer)]:
            for offer in stopped:
                self._scheduler.remove(offer.task.address)
                self._backlog.parked[offer.task.address] = offer
            self._plan_at = self.out.now
        elif batch and batch[0].work == "step" and self.out.now < self._hold_until:
            self._plan_at = self._hold_until
        elif self._suspects.announce(_suspect_call(batch[0]) if batch else None) and batch:
            self._batch = list(batch)
            self._start(self._job_for(self._batch))
            self._scheduler.start(batch)
            for offer in () if batch[0].is_continued else batch:
                self.out.send(offer.task.address, Dispatched())

    def _job_for(self, batch: list[Offer]) -> Run:
        head, tasks = batch[0], [offer.task for offer in batch]
        if not head.task.rows:
            return Run(head.work, tasks, head.form)
        size = self._costs.batch_of(head.task.rows)
        return Slice(head.work, tasks, 0, size, head.on_probation, head.is_continued)

    def _start(self, job: Message) -> None:
        self._busy = True
        self._watchdog.start()
        self.out.send(EXECUTOR, job)

    def _count_preparations(self, change: int) -> None:
        """They run one after another, so it is the first whose time counts."""
        self._preparing += change
        if self._preparing > 0 and self._preparation_watchdog.look_at == math.inf:
            self._preparation_watchdog.start()

    def _finish(self, finished: Finished) -> None:
        batch, self._batch, self._busy = self._batch, [], False
        self._watchdog.stop()
        if finished.put_off:
            self._count_preparations(len(finished.put_off))
            batch = [offer for offer in batch if offer.task.address not in finished.put_off]
        if finished.is_partial and batch:
            self._scheduler.add(_next_slice(batch[0], self.out.now))
        elif finished.is_partial:
            self._continue_copy()
        else:
            self._suspects.announce(None, survived=True)
        if self._state_jobs or self._backlog.parked or self._scheduler:
            self._plan_at = self.out.now
        if not batch:
            return
        sizes, count = [len(batch)], len(batch)
        if batch[0].task.rows:  # only its steps say what other sessions' calls will cost
            if batch[0].work != "step" or not finished.calls:
                return
            sizes = [len(call.sessions) for call in finished.calls]
            count = sum(math.ceil(size / _ROWS_PER_CHUNK) for size in sizes)
        if batch[0].work == "redo":
            self._costs.observe_redo(len(batch), finished.elapsed_s)
            return
        if batch[0].work != "step":
            self._costs.observe_open(finished.elapsed_s)
            self._hold_until = self.out.now + _ACTIVATION_S
            return
        self._fit_memory(max(sizes), finished)
        for call in finished.calls:
            if call.outcome == "ok":
                self._costs.forms[batch[0].form].observe(len(call.sessions), call.end - call.start)
        self._calls += finished.calls
        self._encode_s *= (1 - _ENCODE_GAIN) ** len(batch)
        self._unreported_chunks += count
        self._report_soon()
        if self._unreported_chunks >= _CHUNKS_PER_STATS:
            self._send_stats()

    def _fit_memory(self, size: int, finished: Finished) -> None:
        """Shrink batches if it was their size that took too much memory; later, try again."""
        costs, now = self._costs, self.out.now
        alone_ok = all(call.outcome == "ok" for call in finished.calls if len(call.sessions) == 1)
        if finished.out_of_memory and size > 1 and alone_ok:
            costs.max_batch, self._regrow_at = size - 1, now + _REGROW_S
        elif now >= self._regrow_at and costs.max_batch < self._settings.max_batch:
            costs.max_batch, self._regrow_at = costs.max_batch + 1, now + _REGROW_S

    def _report_soon(self) -> None:
        self._stats_at = min(self._stats_at, self.out.now + TICK_S)

    def _send_stats(self) -> None:
        capacity = self._costs.capacity(self._chunk_s)
        if self._encode_s * capacity > self._chunk_s:  # one thread compresses all frames
            capacity = self._chunk_s / self._encode_s
        stats = Stats(
            sent_at=self.out.now,
            calls=self._calls,
            step_s=self._costs.safe_s(1),
            capacity=capacity,
            max_batch=self._costs.max_batch,
            waiting=len(self._scheduler),
            states=self._gauges.states,
            graph_fallbacks=self._gauges.graph_fallbacks,
            memory_bytes=self._gauges.memory_bytes,
        )
        self.out.send(HUB, stats)
        self._calls, self._unreported_chunks, self._stats_at = [], 0, math.inf


def _next_slice(offer: Offer, now: float) -> Offer:
    """It queues like a new lock-step request, so that streams and other requests get their turn."""
    deadline, rank = now + offer.chunk_s, max(offer.rank, 1)
    return replace(offer, deadline=deadline, rank=rank, backlog_share=None, is_continued=True)


def _suspect_call(offer: Offer) -> SuspectCall | None:
    if not offer.on_probation:
        return None
    call: CallName = "replay" if offer.work == "redo" else offer.work
    return SuspectCall(offer.task.session, call)
