"""Whether a session's chunk was late. This is the only definition of that.

A chunk is due when its client runs out of items, which only the client knows. Its reports are
judged at the hub, because they outlast any one worker. A report comes as late as the next one
will, so its delay cancels out.

The worker says what a chunk lost there. The hub adds the way to the client, moves and recoveries.
"""

import math
from collections import deque
from typing import NamedTuple

from msgspec import Struct

from tempoact.actors.messages import client
from tempoact.actors.messages.cluster import Delay, LateCause, Made
from tempoact.actors.messages.local import Delivered

_SLACK_ITEMS = 0.25  # which nobody sees
_CLIENT: LateCause = "client"


class Late(NamedTuple):
    chunk_index: int
    at: float
    late_s: float
    cause: LateCause
    worker: str
    batch_size: int


class _Sent(Struct):
    chunk_index: int
    at: float
    worker: str
    batch_size: int
    plays_s: float
    slack_s: float
    asked_at: float  # -inf within a stream, and inf if it is never due
    allowed_s: float  # from then on
    input_at: float | None  # if it is the first with that streamed input
    delay: Delay
    held_by: LateCause


class Timeline:
    def __init__(self, buffer_chunks: int) -> None:
        self.dry_at = -math.inf  # by the client's last report
        self.held_by: LateCause = "queue"  # what to blame if the next chunk's worker cannot say
        self._mode: client.InputMode = "pause"
        self._input_id = 0
        self._asked_at = -math.inf
        self._unapplied = deque[tuple[int, float]](maxlen=4)  # inputs' ids and arrivals
        self._unreported: list[_Sent] = []
        self._buffer_chunks = buffer_chunks
        self._usual_delivery_s = math.inf  # of the last chunk that was on time

    def note_input(self, message: client.Input, now: float) -> None:
        if message.id <= self._input_id or message.mode == "event":
            return
        starts = self._mode != "hold" or message.mode == "step"
        self._input_id, self._mode = message.id, message.mode
        if message.mode == "pause":
            self._asked_at = -math.inf
        elif starts and self._asked_at == -math.inf:
            self._asked_at = now
        if message.mode in ("hold", "once"):
            self._unapplied.append((message.id, now))

    def note_stop(self) -> None:
        self._mode, self._asked_at = "pause", -math.inf

    def note_refusal(self) -> None:
        if self._mode != "hold":
            self._asked_at = -math.inf

    def note_chunk(
        self, made: Made, worker: str, rate: float, chunk_s: float, now: float
    ) -> list[Late]:
        """Nobody reports the answer to a step, so it is judged here."""
        chunk, asked_at, input_at = made.chunk, self._asked_at, None
        if asked_at == -math.inf and self._mode != "hold":
            asked_at = math.inf  # an event's chunk, or one of many steps at once
        while self._unapplied and self._unapplied[0][0] <= chunk.input_id:
            input_at = self._unapplied.popleft()[1]
        sent = _Sent(
            chunk.index,
            now,
            worker,
            chunk.batch_size,
            plays_s=max(1, chunk.items) / rate,
            slack_s=_SLACK_ITEMS / rate,
            asked_at=asked_at,
            allowed_s=chunk_s,
            input_at=input_at,
            delay=made.delay,
            held_by=self.held_by,
        )
        self._asked_at, self.held_by = -math.inf, "queue"
        if self._mode == "step":
            self.dry_at = -math.inf
            return self._judge(sent, now)
        self._unreported = [*self._unreported, sent][-self._buffer_chunks :]
        return []

    def note_report(self, report: client.Report, now: float) -> tuple[list[Late], Delivered | None]:
        arrived = [sent for sent in self._unreported if sent.chunk_index < report.received]
        del self._unreported[: len(arrived)]
        late: list[Late] = []
        if report.credit_s is None:  # so each is taken to arrive at once, and to play at its rate
            for sent in arrived:
                late += self._judge(sent, sent.at)
                self.dry_at = max(self.dry_at, sent.at) + sent.plays_s
        if report.credit_s is None or not arrived:
            return late, None
        sent = arrived[-1]
        left_s = max(0.0, report.credit_s - sent.plays_s)  # just before it arrived
        if left_s <= sent.slack_s:  # or else the report alone was delayed
            late = self._judge(sent, now)
        if not late:
            self._usual_delivery_s = now - sent.at
        self.dry_at = now + report.credit_s
        action_s = None if sent.input_at is None else sent.at - sent.input_at + left_s
        return late, Delivered(left_s, action_s)

    def _judge(self, sent: _Sent, now: float) -> list[Late]:
        # A stream's first chunk is allowed as long as a step.
        due_at = sent.asked_at + sent.allowed_s if sent.asked_at > self.dry_at else self.dry_at
        if not sent.slack_s < (late_s := now - due_at) < math.inf:
            return []
        delivery_s = max(0.0, now - sent.at - self._usual_delivery_s)
        _, cause = max(
            (sent.delay.cause_s, sent.delay.cause),
            (delivery_s, _CLIENT),
            (late_s - sent.delay.total_s - delivery_s, sent.held_by),
        )
        return [Late(sent.chunk_index, now, late_s, cause, sent.worker, sent.batch_size)]
