"""Works out the input that the model got for each chunk, by the rules of the worker's inbox."""

from collections import deque
from typing import Any, NamedTuple

from tempoact.actors.messages import client
from tempoact.sdk.recording.writer import MAX_WAITING_BYTES, OVERHEAD_BYTES
from tempoact.transport.wire.payload import Payload, pack, unpack


class Applied(NamedTuple):
    values: list[Payload]  # the last is the input, and the others lend it the keys that it lacks
    events: list[Payload]

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in (*self.values, *self.events))

    def join(self) -> Payload:
        if len(self.values) == 1 and not self.events:
            return self.values[0]
        joined: dict[str, Any] = {}
        for value in self.values:
            joined |= unpack(value) or {}
        if self.events:
            joined["events"] = [*joined.get("events", ()), *map(unpack, self.events)]
        return pack(joined)


class SentInputs:
    """Those that a chunk may yet apply. Beyond a bound, the oldest are forgotten."""

    def __init__(self) -> None:
        self._sent: deque[client.Input] = deque()
        self._refused_ids: set[int] = set()
        self._nbytes = 0
        self._last_id = self._used_id = self._event_id = 0
        self._forgotten_id = 0  # of the last one that could be part of another's chunk

    def add(self, sent: client.Input) -> None:
        if sent.id <= self._last_id:  # it is sent again to a new owner
            return
        self._last_id = sent.id
        self._sent.append(sent)
        self._nbytes += _size(sent)
        while self._nbytes > MAX_WAITING_BYTES and len(self._sent) > 1:
            oldest = self._sent.popleft()
            self._nbytes -= _size(oldest)
            self._refused_ids.discard(oldest.id)
            if "event" in (oldest.mode, sent.mode) or oldest.outlasts(sent):
                self._forgotten_id = oldest.id

    def refuse(self, input_id: int) -> None:
        """It is kept, since a held input can fail while its earlier chunks are on their way."""
        self._refused_ids.add(input_id)

    def take(self, chunk: client.Chunk) -> Applied | None:
        """None if it needs one that was forgotten, or that an earlier client sent."""
        by_id = {each.id: each for each in self._sent}
        taken = [each for each in self._sent if each.id not in self._refused_ids]
        events = [x.value for x in taken if x.mode == "event" and x.id <= chunk.event_id]
        head, values = by_id.get(chunk.input_id), []
        is_known = head is not None
        if chunk.event_id:
            is_known &= chunk.event_id in by_id and self._forgotten_id <= self._event_id
            self._event_id = chunk.event_id
        if chunk.input_id != chunk.event_id:
            if head and head.mode == "hold" and head.id > self._used_id:
                is_known &= self._forgotten_id <= self._used_id
                values = self._unused_before(head)
            values += [head.value] if head else []
            self._used_id = chunk.input_id
        self._forget_used()
        return Applied(values, events) if is_known else None

    def _unused_before(self, head: client.Input) -> list[Payload]:
        unused: list[client.Input] = []
        for each in self._sent:
            is_held = each.mode == "hold" and (each is head or each.id not in self._refused_ids)
            if self._used_id < each.id <= head.id and (is_held or each.mode in ("pause", "step")):
                unused = [*(earlier for earlier in unused if earlier.outlasts(each)), each]
        return [each.value for each in unused[:-1]]

    def _forget_used(self) -> None:
        def is_needed(each: client.Input) -> bool:
            if each.mode == "event":
                return each.id > self._event_id and each.id not in self._refused_ids
            return each.id >= self._used_id

        self._sent = deque(filter(is_needed, self._sent))
        self._refused_ids &= {each.id for each in self._sent}
        self._nbytes = sum(map(_size, self._sent))


def _size(sent: client.Input) -> int:
    return sent.value.nbytes + OVERHEAD_BYTES
