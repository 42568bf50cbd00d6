"""A session that is played on the far side of a WebSocket.

The SDK's sessions either pace frames themselves or take chunks as fast as they come. Here the page
does the pacing, so the session's playback only keeps track of the page's buffer.
"""

import math
from collections import deque
from typing import Any, NamedTuple

from tempoact.actors.messages.client import Assigned
from tempoact.errors import Error
from tempoact.sdk.connection import Connection
from tempoact.sdk.operations import Operation, Wait, new_spec
from tempoact.sdk.playback import Playback
from tempoact.sdk.remote import RemoteSession
from tempoact.sdk.results import Chunk
from tempoact.transport.wire.payload import pack

_MAX_LEAD_S = 3.0  # how far ahead of real time a page can get by understating its credit


class _Unreported(NamedTuple):
    chunk_index: int
    arrived_at: float
    duration_s: float


class PagePlayback(Playback):
    """A chunk takes up room until the page reports it, so a silent page stops its own stream."""

    def __init__(self, rate: float, buffer_chunks: int) -> None:
        super().__init__(rate, "lossless", buffer_chunks)
        self._unreported: deque[_Unreported] = deque()
        self._reported_dry_at = -math.inf
        self._paced_dry_at = -math.inf  # for a page that plays every frame at the rate

    @property
    def room(self) -> int:
        return self._buffer_chunks - len(self._unreported)

    def add(self, chunk: Chunk, now: float) -> None:
        """An empty chunk stays here, but counts as a frame, or a run of them would be unpaced."""
        duration_s = max(1, chunk.items) * self.period_s
        self._paced_dry_at = max(self._paced_dry_at, now) + duration_s
        if chunk.items:
            super().add(chunk, now)
            self._unreported.append(_Unreported(chunk.index, now, duration_s))

    def credit_s(self, now: float) -> float:
        dry_at = self._reported_dry_at
        for each in self._unreported:
            dry_at = max(dry_at, each.arrived_at) + each.duration_s
        return max(0.0, dry_at - now, self._paced_dry_at - _MAX_LEAD_S - now)

    def take_report(self, index: float, credit_s: float) -> None:
        """Count from when the chunk passed here: the next will meet the same delay on its way."""
        while len(self._unreported) > len(self) and self._unreported[0].chunk_index <= index:
            self._reported_dry_at = self._unreported.popleft().arrived_at + credit_s


class Attachment(NamedTuple):
    assigned: Assigned | None
    queued: bool
    attached: bool


class RelayedSession:
    """Only `next_event` waits."""

    def __init__(self, connection: Connection, init: Any, seed: int) -> None:
        spec = new_spec(init, seed=seed, delivery="lossless", encoding="jpeg", adaptive=True)
        self.id = spec.session
        self._connection = connection
        self._actor = connection.actor
        self._invoke = connection.invoke
        self._remote = self._invoke(lambda: self._actor.open(spec, playback=_page_playback))

    @property
    def rate(self) -> float:
        return self._remote.rate

    def send(self, value: Any) -> int | None:
        """Return the input's id, or None if the session has ended, which an event will say."""
        self._check_started()
        remote = self._remote
        return self._invoke(lambda: None if remote.closed else remote.submit("hold", pack(value)))

    def pause(self) -> None:
        self._invoke(lambda: None if self._remote.closed else self._remote.submit("pause"))

    def report(self, index: float, credit_s: float) -> None:
        self._invoke(lambda: self._report(index, credit_s))

    def start_over(self) -> None:
        """The page is back on a new socket, without what was on its way through the old one."""
        if self._remote.assigned:
            self.report(math.inf, 0.0)

    def close(self) -> None:
        self._invoke(lambda: self._actor.close(self._remote))

    async def next_event(self, told: Attachment | None) -> Attachment | Chunk | Error:
        """An Error that is returned refused one input. One that is raised ended the session."""
        return await self._connection.run_async(self._next_event(told), math.inf)

    def _check_started(self) -> PagePlayback:
        if not isinstance(self._remote.playback, PagePlayback):
            raise Error("bad_message", "the session has not started yet")
        return self._remote.playback

    # In the actor's turn.

    def _report(self, index: float, credit_s: float) -> None:
        playback = self._check_started()
        playback.take_report(index, credit_s)
        self._remote.report(credit_s=playback.credit_s(self._actor.now))

    def _next_event(self, told: Attachment | None) -> Operation[Attachment | Chunk | Error]:
        remote = self._remote
        while True:
            attachment = Attachment(remote.assigned, remote.queued, remote.attached)
            if attachment != told and not remote.closed:
                return attachment
            if remote.errors:
                return remote.errors.popleft()
            if remote.playback:
                return remote.playback.take_chunk(self._actor.now)
            remote.check_open()
            yield Wait(remote.waiters)


def _page_playback(session: RemoteSession) -> PagePlayback:
    return PagePlayback(session.rate, session.playback.room)
