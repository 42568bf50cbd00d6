"""The client's buffer: it paces items, and knows how much credit is left."""

import math
from collections import deque
from itertools import islice

from tempoact.actors.messages.client import Delivery
from tempoact.sdk.results import Chunk, Frame, Reset


class Playback:
    def __init__(self, rate: float, delivery: Delivery, buffer_chunks: int) -> None:
        self.dropped_chunks = 0
        self.period_s = 1 / rate
        self._lossless = delivery == "lossless"
        self._buffer_chunks = buffer_chunks
        self._chunks: deque[tuple[Chunk, float]] = deque()  # with the times of their arrival
        self._played = 0  # items of the first chunk
        self._free_at = -math.inf  # when the item that is showing ends
        self._live_until = -math.inf  # when a consumer that kept up would run dry
        self._unreported_reset: Reset | None = None  # of a discarded chunk that none followed
        self._latest_reset: Reset | None = None  # the latest since a step was answered

    def __len__(self) -> int:
        return len(self._chunks)

    @property
    def room(self) -> int:
        """How many more chunks the server may make."""
        return self._buffer_chunks - (len(self._chunks) if self._lossless else 0)

    @property
    def is_overfull(self) -> bool:
        """Whether it holds chunks that it would drop, if only a key chunk followed them."""
        return not self._lossless and len(self._chunks) - bool(self._played) > self._buffer_chunks

    @property
    def due_at(self) -> float:
        """When the next item should be shown."""
        return max(self._free_at, self._chunks[0][1]) if self._chunks else math.inf

    def add(self, chunk: Chunk, now: float) -> None:
        self._latest_reset = chunk.reset or self._latest_reset
        chunk.reset, self._unreported_reset = chunk.reset or self._unreported_reset, None
        self._chunks.append((chunk, now))
        self._live_until = max(self._live_until, now) + max(1, chunk.items) * self.period_s
        oldest_whole = int(self._played > 0)
        while self.is_overfull and (count := self._count_until_key(oldest_whole)):
            for _ in range(count):
                self._discard(oldest_whole)
            self.dropped_chunks += count

    def pass_on_reset(self, answer: Chunk) -> None:
        """A program that only steps reads nothing from here, and must hear of a reset too."""
        if self._unreported_reset or any(chunk.reset for chunk, _ in self._chunks):
            answer.reset = answer.reset or self._latest_reset
        self._latest_reset = None

    def credit_s(self, now: float) -> float:
        """A `latest` stream is live, and goes on at its rate however slow the consumer is."""
        if not self._lossless:
            return max(0.0, self._live_until - now)
        unplayed = sum(max(1, chunk.items) for chunk, _ in self._chunks) - self._played
        return max(0.0, self._free_at - now) + unplayed * self.period_s

    def skip_empty(self) -> bool:
        """Pass over the first chunk if it has no items, and say whether it had none."""
        empty = bool(self._chunks) and not self._chunks[0][0].items
        if empty:
            self._discard(0)
        return empty

    def take_frame(self, now: float) -> Frame:
        """Call at `due_at` or later, and not for an empty chunk."""
        # Timer jitter must not add up, but a consumer that fell behind gets no burst either.
        shown_at = self.due_at if now < self.due_at + self.period_s else now
        self._free_at = shown_at + self.period_s
        frame = Frame(self._chunks[0][0], self._played)
        self._played += 1
        if self._played == frame.chunk.items:
            self._chunks.popleft()
            self._played = 0
        return frame

    def take_chunk(self, now: float) -> Chunk:
        """Hand over the first chunk whole, which counts as playing it."""
        chunk, _ = self._chunks.popleft()
        self._played = 0
        self._live_until = now + sum(each.items for each, _ in self._chunks) * self.period_s
        return chunk

    def put_back(self, chunk: Chunk, offset: int = 0) -> None:
        """Undo the last take, from this item on."""
        if not self._chunks or self._chunks[0][0] is not chunk:
            self._chunks.appendleft((chunk, 0.0))
        self._played = offset

    def _count_until_key(self, position: int) -> int:
        """How many chunks from here on can go without harm to those that stay."""
        later = islice(self._chunks, position + 1, None)
        return next((n for n, (chunk, _) in enumerate(later, 1) if chunk.key), 0)

    def _discard(self, position: int) -> None:
        """The reader must still hear that the state went back, so the next chunk says it."""
        reset = self._chunks[position][0].reset
        del self._chunks[position]
        if position < len(self._chunks):
            following, _ = self._chunks[position]
            following.reset = following.reset or reset
        else:
            self._unreported_reset = reset
