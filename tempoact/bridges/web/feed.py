"""What one page is sent of a seat: its status, its chunks and its refused inputs."""

import asyncio
from collections import deque
from concurrent.futures import Executor
from typing import Any

from tempoact.bridges.web import pictures
from tempoact.bridges.web.recording import Entry
from tempoact.bridges.web.seats import Refusal, Seat
from tempoact.bridges.web.wire import Page
from tempoact.errors import Error
from tempoact.transport.wire import h264

_MOST_REFUSALS = 8  # that wait to be sent; older ones are dropped
_TRAILER_S = 0.01  # a packet behind a chunk lets TCP notice a lost tail without a timeout


class Feed:
    """At most `window` chunks are on their way, so a slow page's backlog is in the recording."""

    def __init__(self, page: Page, window: int, transcoder: Executor | None) -> None:
        """`transcoder` is for a page that cannot decode H.264."""
        self.seat: Seat | None = None
        self._page = page
        self._window = window
        self._transcoder = transcoder
        self._decoder = h264.Decoder()
        self._woken = asyncio.Event()
        self._dismissal: Error | None = None
        self._refusals: deque[Refusal] = deque(maxlen=_MOST_REFUSALS)
        self._told: dict[str, Any] = {}
        self._ends_with_chunk = False
        self._next_number = 0
        self._live_number = 0  # earlier chunks were made before the page came
        self._unreported: deque[tuple[int, str | None, int]] = deque()  # number, session, index

    def follow(self, seat: Seat | None) -> None:
        self.seat = seat
        if seat:
            self._next_number = seat.recording.latest_key_number
            self._live_number = seat.recording.next_number
            self.wake()

    def wake(self) -> None:
        self._woken.set()

    def refuse(self, refusal: Refusal) -> None:
        self._refusals.append(refusal)
        self.wake()

    def dismiss(self, error: Error) -> None:
        self._dismissal = error
        self.wake()

    def take_report(self, number: int, credit_s: float) -> None:
        """Only the player's reports pace the world."""
        seat, reported = self.seat, None
        if len(self._unreported) >= self._window:
            self.wake()
        while self._unreported and self._unreported[0][0] <= number:
            reported = self._unreported.popleft()
        if reported and seat and seat.player is self and seat.session:
            _, session_id, chunk_index = reported
            if session_id == seat.session.id:
                seat.session.report(chunk_index, credit_s)

    async def run(self) -> None:
        while True:
            await self._woken.wait()
            self._woken.clear()
            while await self._send_next():
                pass
            if self._ends_with_chunk:
                self._ends_with_chunk = False
                await asyncio.sleep(_TRAILER_S)
                await self._page.send("beat")

    async def _send_next(self) -> bool:
        if self._dismissal:
            raise self._dismissal
        if (seat := self.seat) is None:
            return False
        status = seat.describe()
        if seat.player is self:
            status |= {"key": seat.key, "watch": seat.watch_id, "prompt": seat.prompt}
        has_chunk = self._next_number < seat.recording.next_number and not seat.recording.is_empty
        # A world's last chunks come before the news of its end.
        if has_chunk and status["state"] == "ended":
            status["state"] = "live"
        if status != self._told:
            self._told = status
            await self._page.send("world", **status)
        elif self._refusals:
            error, input_id = self._refusals.popleft()
            await self._page.send("refused", code=error.code, message=error.message, input=input_id)
        elif has_chunk and len(self._unreported) < self._window:
            await self._send_chunk(seat)
            self._ends_with_chunk = True
        else:
            return False
        return True

    async def _send_chunk(self, seat: Seat) -> None:
        recording = seat.recording
        if recording.next_number - self._next_number > self._window:  # it has fallen behind
            self._next_number = max(self._next_number, recording.latest_key_number)
        run = recording.run_until(self._next_number)
        entry = run[-1]
        self._next_number = entry.number + 1
        self._unreported.append((entry.number, self._told.get("session"), entry.chunk_index))
        video, shown = entry.video, self._count_shown(entry)
        codec, frames = video.codec, video.frames
        if self._transcoder and codec != "jpeg":
            videos = [each.video for each in run]
            work = self._transcoder.submit(pictures.as_jpeg, self._decoder, videos, shown)
            codec, frames = "jpeg", await asyncio.wrap_future(work)
        await self._page.send_parts(
            "chunk",
            frames,
            number=entry.number,
            index=entry.chunk_index,
            input=entry.page_input_id if entry.number >= self._live_number else 0,
            codec=codec,
            key=video.key,
            width=video.width,
            height=video.height,
            shown=shown,
            compute_s=entry.timing.compute_s,
            batch_size=entry.timing.batch_size,
        )

    def _count_shown(self, entry: Entry) -> int:
        """A newcomer decodes from the latest key chunk on, but sees only the latest frame."""
        if entry.number >= self._live_number:
            return len(entry.video.frames)
        return int(entry.number == self._live_number - 1)
