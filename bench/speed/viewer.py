"""A client's view of one stream: when each frame was played, and how long the picture stood."""

import threading
import time
from itertools import pairwise
from typing import NamedTuple

import tempoact
from tempoact.kernels.model import Tree


class ShownFrame(NamedTuple):
    at: float
    offset: int
    epoch: int


class Viewer:
    """Streams one session, and notes when each frame is played."""

    def __init__(self, session: tempoact.Session, value: Tree) -> None:
        self.session = session
        self.shown: list[ShownFrame] = []
        session.send(value)
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    @property
    def chunk_s(self) -> float:
        return self.session.chunk_items / self.session.rate

    def chunk_delays_s(self, since: float) -> list[float]:
        """How long the picture stood still before each chunk, beyond one frame's time."""
        return [
            max(0.0, after.at - before.at - 1 / self.session.rate)
            for before, after in pairwise(self.shown[:])
            if after.at >= since and after.offset == 0
        ]

    def first_frame_after(self, epoch: int) -> float | None:
        return next((each.at for each in self.shown[:] if each.epoch > epoch), None)

    def freezes(self, since: float, until: float) -> "Freezes":
        return find_freezes([each.at for each in self.shown[:]], self.session.rate, since, until)

    def close(self) -> None:
        self.session.close()
        self._thread.join()

    def _watch(self) -> None:
        for frame in self.session.frames():
            self.shown.append(
                ShownFrame(time.monotonic(), frame.offset, frame.chunk._message.epoch)
            )


class Freezes(NamedTuple):
    total_s: float
    longest_s: float


def find_freezes(shown_at: list[float], rate: float, since: float, until: float) -> Freezes:
    """A frame shows for 1/rate s. A freeze that has not ended counts until `until`."""
    times = [max((at for at in shown_at if at <= since), default=since - 1 / rate)]
    times += [*(at for at in shown_at if since < at < until), until]
    total_s, due_at = 0.0, max(since, times[0] + 1 / rate)
    for at in times[1:]:
        total_s += max(0.0, at - due_at)
        due_at = max(due_at, at) + 1 / rate  # or the viewer's own jitter would add up
    longest_s = max(after - before for before, after in pairwise(times)) - 1 / rate
    return Freezes(total_s, max(0.0, longest_s))
