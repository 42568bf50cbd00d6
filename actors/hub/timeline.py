"""One session's chunks against the times at which they were due, and why a late one was late.

A chunk is due when its client runs out of items. A stream waits on purpose until shortly before
that, so the longest stage says little. The cause is the stage that overran the most:

- The model, the encoder and the way to the client overrun what they take when chunks are on time.
- A move, a recovery or the client can hold a chunk back beyond the time when it had to start.
- What these do not explain was lost in the worker's queue.

All times are the hub's. A report comes as late as the next one will, so its delay cancels out.
"""

import math
from dataclasses import dataclass
from typing import Literal

from tempoact.actors.messages import client, cluster

Cause = Literal["queue", "model", "encoding", "move", "recovery", "client"]

_SLACK_ITEMS = 0.25  # which nobody sees
_GAIN = 0.1


@dataclass(frozen=True)
class Late:
    index: int
    at: float
    late_s: float
    cause: Cause
    worker: str
    batch_size: int


@dataclass
class _Sent:
    index: int
    at: float
    worker: str
    kind: tuple[int, tuple[int, int] | None]  # its batch's size and its form, which set its cost
    plays_s: float
    model_s: float
    encode_s: float
    asked_at: float  # -inf within a stream
    holds: dict[Cause, tuple[float, float]]  # from when until when


class Timeline:
    def __init__(self, rate: float, chunk_items: int, buffer_chunks: int) -> None:
        self._rate = rate
        self._chunk_s = chunk_items / rate
        self._slack_s = _SLACK_ITEMS / rate
        self._buffer_chunks = buffer_chunks
        self._mode: client.InputMode = "pause"
        self._input_id = 0
        self._next_index = 0
        self._room_below = 0
        self._asked_at = self._sent_at = self._dry_at = -math.inf
        self._holds: dict[Cause, tuple[float, float]] = {}
        self._unreported: dict[int, _Sent] = {}
        self._usual_model_s: dict[tuple[int, tuple[int, int] | None], float] = {}
        self._usual_encode_s = 0.0
        self._usual_delivery_s = math.inf

    def note_input(self, message: client.Input, now: float) -> None:
        if message.id <= self._input_id or message.mode == "event":
            return
        starts = self._mode != "hold" or message.mode == "step"
        self._input_id, self._mode = message.id, message.mode
        if message.mode == "pause":
            self._asked_at = -math.inf
        elif starts and self._asked_at == -math.inf:
            self._asked_at = now

    def note_refusal(self, refused: client.Refused) -> None:
        if refused.stopped:
            self._mode = "pause"
        if self._mode != "hold":
            self._asked_at = -math.inf

    def note_hold(self, cause: Cause, now: float, since: float = -math.inf) -> None:
        """Until now, the next chunk could not be made."""
        self._holds[cause] = (max(since, self._sent_at), now)

    def note_chunk(self, made: cluster.Made, worker: str, step_s: float, now: float) -> Late | None:
        """Nobody reports the answer to a step, so it is judged here."""
        chunk, asked_at, holds = made.chunk, self._asked_at, self._holds
        self._next_index, self._sent_at = chunk.index + 1, now
        self._asked_at, self._holds = -math.inf, {}
        self._unreported.pop(chunk.index - self._buffer_chunks, None)
        if asked_at == -math.inf and self._mode != "hold":
            asked_at = math.inf  # an event's chunk, or one of many steps at once, is never due
        kind, plays_s = (chunk.batch_size, chunk.form), max(1, chunk.items) / self._rate
        model_s = chunk.compute_s - made.encode_s
        self._usual_model_s.setdefault(kind, step_s * chunk.batch_size or math.inf)
        sent = _Sent(
            chunk.index, now, worker, kind, plays_s, model_s, made.encode_s, asked_at, holds
        )
        if self._mode != "step":
            self._unreported[chunk.index] = sent
            return None
        self._dry_at = -math.inf
        return self._judge(sent, now, ran_dry=True)

    def note_report(self, report: client.Report, now: float) -> Late | None:
        room_below = min(report.limit, report.received + self._buffer_chunks)
        if self._room_below <= self._next_index < room_below:
            self.note_hold("client", now)
        self._room_below = max(self._room_below, room_below)
        if report.credit_s is None or not (sent := self._unreported.pop(report.received - 1, None)):
            return None
        # Only the client knows whether it ran dry, or the report alone was delayed.
        late = self._judge(sent, now, ran_dry=report.credit_s <= sent.plays_s + self._slack_s)
        self._usual_delivery_s = _learn(self._usual_delivery_s, now - sent.at, late)
        self._dry_at = now + report.credit_s
        return late

    def _judge(self, sent: _Sent, now: float, *, ran_dry: bool) -> Late | None:
        # A stream's first chunk is allowed as long as a step.
        due_at = sent.asked_at + self._chunk_s if sent.asked_at > self._dry_at else self._dry_at
        late = None
        if ran_dry and self._slack_s < now - due_at < math.inf:
            cause = self._find_cause(sent, due_at, now)
            late = Late(sent.index, now, now - due_at, cause, sent.worker, sent.kind[0])
        self._usual_model_s[sent.kind] = _learn(self._usual_model_s[sent.kind], sent.model_s, late)
        self._usual_encode_s = _learn(self._usual_encode_s, sent.encode_s, late)
        return late

    def _find_cause(self, sent: _Sent, due_at: float, now: float) -> Cause:
        # However usual it is, no stream survives if these two take longer than a chunk plays.
        model_s = min(self._usual_model_s[sent.kind], sent.model_s, sent.plays_s)
        encode_s = min(self._usual_encode_s, sent.encode_s, sent.plays_s - model_s)
        delivery_s = min(self._usual_delivery_s, now - sent.at)
        start_by = due_at - model_s - encode_s - delivery_s
        overruns_s: dict[Cause, float] = {
            "model": sent.model_s - model_s,
            "encoding": sent.encode_s - encode_s,
            "client": now - sent.at - delivery_s,
        }
        for cause, (since, until) in sent.holds.items():
            overruns_s[cause] = overruns_s.get(cause, 0) + max(0, until - max(since, start_by))
        if sent.asked_at <= self._dry_at:
            overruns_s["client"] = max(overruns_s["client"], sent.asked_at - start_by)
        overruns_s["queue"] = now - due_at - sum(overruns_s.values())
        return max(overruns_s, key=overruns_s.__getitem__)


def _learn(usual_s: float, taken_s: float, late: Late | None) -> float:
    """It falls at once, and rises slowly, and only with chunks that were on time."""
    if taken_s <= usual_s:
        return taken_s
    return usual_s if late else usual_s + _GAIN * (taken_s - usual_s)
