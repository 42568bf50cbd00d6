"""Clients' views of streams: when each frame was played, and how long the picture stood."""

import os
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import pairwise
from typing import Any, NamedTuple

import tempoact
from tempoact.bench.scripting import wait_for
from tempoact.kernels.model import Tree

SETTLING_CHUNKS = 3
LATE_FRAMES = 0.25  # the slack that the trace benchmark allows too

Row = dict[str, Any]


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

    def first_frame_after(self, epoch: int) -> float:
        """Or 0, until there is one."""
        return next((each.at for each in self.shown[:] if each.epoch > epoch), 0)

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


@contextmanager
def watching(
    client: tempoact.Client,
    streams: int,
    value: Tree,
    *,
    in_step: bool = False,
    named: bool = False,
) -> Iterator[list[Viewer]]:
    """Users seldom start in step, so some deadline is always near."""
    with ExitStack() as cleanup:
        viewers = []
        names = [f"stream {seed}" if named else None for seed in range(streams)]
        for session in [client.open(seed=seed, name=name) for seed, name in enumerate(names)]:
            viewers.append(cleanup.enter_context(closing(Viewer(session, value))))
            time.sleep(0 if in_step else viewers[0].chunk_s / streams)
        yield viewers


def kill(pid: int, displaced: Sequence[Viewer]) -> tuple[float, list[float]]:
    """Return when it was killed, and how long each viewer took to play again from a new epoch."""
    epochs, killed_at = [each.session.epoch for each in displaced], time.monotonic()
    os.kill(pid, signal.SIGKILL)
    wait_for("frames", lambda: all(map(Viewer.first_frame_after, displaced, epochs)))
    return killed_at, [at - killed_at for at in map(Viewer.first_frame_after, displaced, epochs)]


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
