"""A world's latest seconds of video, as the worker compressed them.

Every viewer reads from here at its own pace, so none of them can hold up another.
"""

from collections import deque
from typing import NamedTuple

from tempoact.sdk.results import Timing
from tempoact.transport.wire.video import Video

CLIP_S = 10.0
_MAX_BYTES = 16 * 2**20  # but never less than the run since the latest key chunk


class Entry(NamedTuple):
    number: int  # counts on when a world replaces another, whereas the chunk's index does not
    chunk_index: int
    page_input_id: int
    timing: Timing
    video: Video


class Recording:
    def __init__(self) -> None:
        self.next_number = 0
        self._runs: deque[list[Entry]] = deque()  # each begins with a key chunk

    @property
    def is_empty(self) -> bool:
        return not self._runs

    @property
    def videos(self) -> list[Video]:
        return [entry.video for run in self._runs for entry in run]

    @property
    def latest_run(self) -> list[Video]:
        return [entry.video for entry in self._runs[-1]] if self._runs else []

    @property
    def latest_key_number(self) -> int:
        return self._runs[-1][0].number if self._runs else self.next_number

    def add(self, entry: Entry, rate: float) -> bool:
        """Return whether it was kept, which needs a key chunk before it."""
        if entry.video.key:
            self._runs.append([])
        elif not self._runs:
            return False
        self._runs[-1].append(entry)
        self.next_number += 1
        while len(self._runs) > 1 and self._can_spare_oldest(rate):
            self._runs.popleft()
        return True

    def run_until(self, number: int) -> list[Entry]:
        """That entry, after those that it needs. If it is gone, the latest key chunk."""
        for run in reversed(self._runs):
            if run[0].number <= number:
                return run[: number - run[0].number + 1]
        return self._runs[-1][:1]

    def clear(self) -> None:
        self._runs.clear()

    def _can_spare_oldest(self, rate: float) -> bool:
        frames = [frame for video in self.videos for frame in video.frames]
        later = len(frames) - sum(len(each.video.frames) for each in self._runs[0])
        return later >= CLIP_S * rate or sum(map(len, frames)) > _MAX_BYTES
