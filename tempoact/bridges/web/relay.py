"""A session that is played on the far side of a WebSocket.

The SDK's sessions either pace frames themselves or take chunks as fast as they come. Here the page
does the pacing, so the session's playback only keeps track of the page's buffer.
"""

import asyncio
import math
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from tempoact.actors.messages import client
from tempoact.errors import Error
from tempoact.sdk.connection import Connection
from tempoact.sdk.playback import Playback
from tempoact.sdk.remote import MakePlayback, RemoteSession
from tempoact.sdk.results import Chunk
from tempoact.transport.wire.payload import Payload

_REMEMBERED_INPUTS = 1024  # a chunk that applied an older one names no input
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
    assigned: client.Assigned | None = None
    queued: bool = False
    attached: bool = False
    closed: client.Closed | None = None


class PageInput(NamedTuple):
    id: int = 0  # for an event, or an input that is forgotten
    prompt: str | None = None


class Played(NamedTuple):
    chunk: Chunk
    applied: PageInput


class Refusal(NamedTuple):
    error: Error
    page_input_id: int = 0


Event = Attachment | Played | Refusal


class RelayedSession:
    """It lives in the client actor's turns, and the bridge's event loop never waits for it."""

    def __init__(
        self,
        connection: Connection,
        start: Callable[[MakePlayback], RemoteSession],
        listener: Callable[["RelayedSession", Event], None],
    ) -> None:
        self._actor = connection.actor
        self._post = connection._post
        self._loop = asyncio.get_running_loop()
        self._listener = listener
        self._told = Attachment()
        self._inputs: deque[tuple[int, PageInput]] = deque(maxlen=_REMEMBERED_INPUTS)
        self.remote = connection.invoke(lambda: start(_page_playback))
        self.id = self.remote.id
        self._post(self._pass_events_on)

    def send(self, origin: PageInput, value: Payload, events: Sequence[Payload]) -> None:
        self._post(partial(self._send, origin, value, events))

    def pause(self) -> None:
        self._post(lambda: None if self.remote.closed else self.remote.submit("pause"))

    def report(self, index: float, credit_s: float) -> None:
        self._post(partial(self._report, index, credit_s))

    def close(self) -> None:
        self._post(partial(self._actor.close, self.remote))

    # In the actor's turn.

    def _send(self, origin: PageInput, value: Payload, events: Sequence[Payload]) -> None:
        remote = self.remote
        if remote.closed:
            return
        try:
            # The held input goes first, or an event could make a chunk that has none.
            self._inputs.append((remote.submit("hold", value), origin))
            for event in events:
                if not remote.can_queue_event(event):
                    raise Error("busy", "too many events are waiting for a chunk")
                remote.submit("event", event)
        except Error as error:
            self._emit(Refusal(error))

    def _report(self, index: float, credit_s: float) -> None:
        if isinstance(playback := self.remote.playback, PagePlayback):
            playback.take_report(index, credit_s)
            self.remote.report(credit_s=playback.credit_s(self._actor.now))

    def _pass_events_on(self) -> None:
        remote = self.remote
        attachment = Attachment(remote.assigned, remote.queued, remote.attached)
        if attachment != self._told:
            self._told = attachment
            self._emit(attachment)
        while remote.errors:
            input_id = remote.refused_ids[-len(remote.errors)]  # each refusal adds to both
            self._emit(Refusal(remote.errors.popleft(), self._origin(input_id).id))
        while remote.playback:
            chunk = remote.playback.take_chunk(self._actor.now)
            self._emit(Played(chunk, self._origin(chunk.input_id)))
        if remote.closed:
            self._emit(attachment._replace(closed=remote.closed))
        else:
            remote.waiters.add(self._pass_events_on)

    def _origin(self, input_id: int) -> PageInput:
        return next((each for own, each in reversed(self._inputs) if own == input_id), PageInput())

    def _emit(self, event: Event) -> None:
        with suppress(RuntimeError):  # the bridge's event loop has closed
            self._loop.call_soon_threadsafe(self._listener, self, event)


def _page_playback(session: RemoteSession) -> PagePlayback:
    return PagePlayback(session.rate, session.playback.room)
