"""Sessions that their caller paces, for a gateway whose players are somewhere else.

The SDK's other sessions either pace frames themselves or take chunks as fast as they come. Here
the playback only keeps track of the far player's buffer, from what the caller reports of it.
"""

import math
from collections import deque
from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

from tempoact.actors.messages import client
from tempoact.sdk import arguments, operations
from tempoact.sdk.aio import AsyncClient
from tempoact.sdk.connection import Connection
from tempoact.sdk.operations import Operation, Wait
from tempoact.sdk.playback import Playback
from tempoact.sdk.recording.sessions import SessionWriter
from tempoact.sdk.remote import InputError, RemoteSession
from tempoact.sdk.results import Chunk
from tempoact.sdk.saves import Saved
from tempoact.transport.wire.payload import Payload, pack

_MAX_LEAD_S = 3.0  # how far ahead of real time a player can get by understating its credit


class _Unreported(NamedTuple):
    chunk_index: int
    arrived_at: float
    duration_s: float


class FarPlayback(Playback):
    """A chunk takes up room until it is reported, so a silent player stops its own stream."""

    def __init__(self, rate: float, buffer_chunks: int) -> None:
        super().__init__(rate, "lossless", buffer_chunks)
        self._unreported: deque[_Unreported] = deque()
        self._reported_dry_at = -math.inf
        self._paced_dry_at = -math.inf  # for a player that shows every frame at the rate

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
    spent_id: int = 0  # here, since the chunk that paused may be empty, and so no news


class PacedSession:
    """Its plain methods never wait for the server, and do nothing once the session has ended."""

    def __init__(self, connection: Connection, remote: RemoteSession) -> None:
        """Call it in the actor's turn, before any chunk has come."""
        self.id = remote.id
        self._connection = connection
        self._actor = connection.actor
        self._remote = remote
        self._playback = remote.playback = FarPlayback(1, remote.playback.room)
        self._told = Attachment()

    @property
    def attachment(self) -> Attachment:
        """As it is now, which may be ahead of `news`."""
        return self._connection.invoke(self._attachment)

    async def news(self) -> AsyncIterator[Attachment | Chunk | InputError]:
        """All that happens to the session. Its end comes last."""
        while not self._told.closed:
            yield await self._connection.run_async(self._next_news(), math.inf)

    def send(self, value: Any, events: Sequence[Any] = ()) -> int:
        """Hold an input, and return its id. Events that find no room are refused in `news`."""
        return self._connection.invoke(partial(self._send, pack(value), list(map(pack, events))))

    def pause(self) -> None:
        self._connection.invoke(lambda: self._remote.closed or self._remote.submit("pause"))

    def report(self, index: float, credit_s: float) -> None:
        """The player has the chunks up to this one, and had so much to play when that arrived."""

        def report() -> None:
            self._playback.take_report(index, credit_s)
            self._remote.report(credit_s=self._playback.credit_s(self._actor.now))

        self._connection.invoke(report)

    async def save(self) -> Saved:
        """A compact one."""
        saving = operations.save(self._actor, self._remote, None, True)
        return await self._connection.run_async(saving)

    def record(self, writer: SessionWriter) -> None:
        """Call it before the first input."""
        self._connection.invoke(partial(writer.attach, self._actor, self._remote))

    def stop_recording(self) -> None:
        """Its writer must then be told to finish."""
        self._connection.invoke(partial(setattr, self._remote, "recording", None))

    def close(self, *, undo: bool = False) -> None:
        """With `undo`, a name that its opening has begun is deleted."""
        self._connection.invoke(partial(self._actor.close, self._remote, undo=undo))

    # In the actor's turn.

    def _attachment(self) -> Attachment:
        remote = self._remote
        return Attachment(
            remote.assigned, remote.queued, remote.attached, remote.closed, remote.spent_id
        )

    def _next_news(self) -> Operation[Attachment | Chunk | InputError]:
        remote = self._remote
        while True:
            attachment = self._attachment()
            if remote.errors or remote.playback:
                attachment = attachment._replace(closed=None)
            if attachment != self._told:
                self._told = attachment
                return attachment
            if remote.errors:
                return cast(InputError, remote.errors.popleft())
            if remote.playback:
                return remote.playback.take_chunk(self._actor.now)
            yield Wait(remote.waiters)

    def _send(self, value: Payload, events: Sequence[Payload]) -> int:
        remote = self._remote
        if remote.closed:
            return 0
        input_id = remote.submit("hold", value)  # first, or an event could make a chunk without it
        for event in events:
            if not remote.can_queue_event(event):
                remote.errors.append(InputError("busy", "too many events are waiting for a chunk"))
                remote.waiters.wake()
                break
            remote.submit("event", event)
        return input_id


class PacedClient(AsyncClient):
    """A connection for one player, since the hub limits the messages and bytes of each."""

    def __init__(self, parent: AsyncClient) -> None:
        super().__init__(parent._connection.branch())

    async def open_paced(self, saved: Saved | None = None, **options: Any) -> PacedSession:
        """`options` are the fields of an Open. It returns once the session is queued, or open."""
        fields, pieces = saved or Saved({}, ())
        if saved:
            await self._run(operations.greet(self._actor))
            operations.check_compact(self._actor, saved)
        spec = arguments.new_spec(**fields, **options)
        return await self._run(self._begin(spec, pieces), math.inf)

    def _begin(self, spec: client.Open, pieces: Sequence[Payload]) -> Operation[PacedSession]:
        yield from operations.wait_to_open(self._actor)
        session = PacedSession(self._connection, remote := self._actor.open(spec, pieces))
        while not (remote.assigned or remote.queued):
            remote.check_open()
            yield Wait(remote.waiters)
        return session
