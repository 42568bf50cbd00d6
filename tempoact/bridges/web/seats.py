"""Seats. A seat is one player's place on the server, and outlasts both sockets and sessions.

A reload or a dropped connection leaves it vacant for a lease. A new world, a rewind or an opened
save puts another session in it, which on a full server takes the old one's place at the hub too.
"""

import asyncio
import hashlib
import math
import re
import secrets
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

from msgspec.structs import replace

from tempoact.actors.messages import client
from tempoact.bridges.web.context import Context
from tempoact.bridges.web.previews import Screen
from tempoact.bridges.web.recording import Entry, Recording
from tempoact.bridges.web.relay import Attachment, Event, PageInput, Played, Refusal, RelayedSession
from tempoact.bridges.web.tickets import Visitor
from tempoact.errors import Error
from tempoact.sdk import operations
from tempoact.sdk.remote import MakePlayback, RemoteSession
from tempoact.sdk.saves import Saved
from tempoact.transport.wire.payload import Payload

_KEY = re.compile(r"(?P<secret>[\w-]{22})(\.(?P<session>[0-9a-f]{16})\.(?P<token>[0-9a-f]{32}))?")
_OWN_WORKER = re.compile(r"w\d+")  # which ends with its hub, whereas a joined one outlives it
_ADOPTION_LEASES = 3  # after its start, in which a hub may be taking sessions over from the last
_NO_VIDEO = "the model's output has no uint8 array [n, height, width, 3]"


class Viewer(Protocol):
    def wake(self) -> None: ...

    def refuse(self, refusal: Refusal) -> None: ...

    def dismiss(self, error: Error) -> None: ...


class _Successor(NamedTuple):
    """A session that takes the seat once the hub has accepted it."""

    session: RelayedSession
    prompt: str | None
    may_queue: bool
    refusal: asyncio.Future[Error | None]


class Seat:
    def __init__(self, context: Context, visitor: Visitor, secret: str) -> None:
        self.name = visitor.name
        self.model = visitor.model
        self.watch_id = _watch_id(secret)
        self.player: Viewer | None = None
        self.watchers: set[Viewer] = set()
        self.recording = Recording()
        self.session: RelayedSession | None = None
        self.attachment = Attachment()
        self.prompt: str | None = None  # never one that a chunk has yet to apply: it may be refused
        self.paused = True
        self._context = context
        self._secret = secret
        self._successor: _Successor | None = None
        # The hub may be some chunks ahead, and counts back from there.
        config = context.pools[visitor.model]
        reach = max(1, config.rewind_chunks - config.buffer_chunks)
        self._past: deque[tuple[int, int]] = deque(maxlen=reach)  # chunks' indices and items

    @property
    def key(self) -> str:
        """What gets the seat back. With a session's token, it does so from the next hub too."""
        assigned = self.attachment.assigned
        if self.session and assigned and not _OWN_WORKER.fullmatch(assigned.worker):
            return f"{self._secret}.{self.session.id}.{self.session.remote.spec.token.hex()}"
        return self._secret

    @property
    def rate(self) -> float:
        return self.attachment.assigned.rate if self.attachment.assigned else 1.0

    @property
    def is_empty(self) -> bool:
        return not (self.session or self._successor)

    @property
    def has_world(self) -> bool:
        return bool(self._successor or (self.session and not self.attachment.closed))

    def describe(self) -> dict[str, Any]:
        """What both the player and watchers are told."""
        assigned, queued, attached, closed = self.attachment
        about: dict[str, Any] = {"name": self.name, "paused": self.paused}
        if assigned:
            cause = "rebuilt" if assigned.rebuilt else assigned.cause
            about |= {"session": assigned.session, "worker": assigned.worker, "cause": cause}
            about |= {"epoch": assigned.epoch, "rate": assigned.rate}
        if closed and not self._successor:
            return about | {"state": "ended", "code": closed.code, "message": closed.message}
        if self._successor or not attached:
            return about | {"state": "queued" if queued else "opening"}
        return about | {"state": "live"}

    async def open(self, spec: client.Open, pieces: Sequence[Payload], prompt: str | None) -> None:
        """The old world outlasts a refusal, unless the model refuses where only one has room."""
        if self._successor or (self.attachment.queued and not self.attachment.closed):
            raise Error("busy", "the last world is still waiting to open")
        actor = self._context.connection.actor
        if self.has_world:
            try:
                return await self._start(partial(actor.open, spec, pieces), prompt, may_queue=False)
            except Error as error:
                if error.code != "at_capacity":
                    raise
        # The hub ends the replaced session at once, before the model has seen the new one.
        spec = replace(operations.renamed(spec), replaces=self.session and self.session.id)
        return await self._start(partial(actor.open, spec, pieces), prompt)

    async def adopt(self, spec: client.Open) -> None:
        actor = self._context.connection.actor
        last_input_id = time.time_ns() // 1000  # more than any earlier bridge can have reached
        await self._start(lambda playback: actor.adopt(spec, playback, last_input_id), None)

    async def rewind(self, seconds: float, spec: client.Open) -> None:
        session, past = self._live_session(), list(self._past)
        if not past:
            raise Error("bad_input", "this world has no past to go back to yet")
        frames = 0
        while past and frames < seconds * self.rate:
            at, items = past.pop()
            frames += items
        await self.open(replace(spec, parent=session.id, at=at), (), self.prompt)
        self._past.extendleft(reversed(past))

    async def save(self) -> Saved:
        connection, remote = self._context.connection, self._live_session().remote
        return await connection.run_async(operations.save(connection.actor, remote, None, True))

    def send(self, origin: PageInput, value: Payload, events: Sequence[Payload]) -> None:
        if self.session:
            self.session.send(origin, value, events)
            self._set_paused(False)

    def pause(self) -> None:
        if self.session:
            self.session.pause()
            self._set_paused(True)

    def close(self) -> None:
        if self.session:
            self._drop(self.session)
        if self._successor:
            self._drop(self._successor.session)
        self.session = self._successor = None
        for watcher in self.watchers:
            watcher.dismiss(Error("closed", "the player has left"))

    def _live_session(self) -> RelayedSession:
        if not (self.session and self.attachment.attached):
            raise Error("bad_input", "no world is open")
        return self.session

    async def _start(
        self,
        start: Callable[[MakePlayback], RemoteSession],
        prompt: str | None,
        *,
        may_queue: bool = True,
    ) -> None:
        session = RelayedSession(self._context.connection, start, self._hear)
        refusal = asyncio.get_running_loop().create_future()
        self._successor = _Successor(session, prompt, may_queue, refusal)
        self._wake()
        if error := await asyncio.shield(refusal):  # its page may go meanwhile
            raise error

    def _hear(self, session: RelayedSession, event: Event) -> None:
        successor = self._successor
        if successor and session is successor.session and isinstance(event, Attachment):
            self._successor = None
            successor.refusal.set_result(self._settle(successor, event))
        if session is self.session:
            match event:
                case Attachment() if not self.attachment.closed:
                    self.attachment = event
                case Played():
                    self._record(session, event)
                case Refusal() if self.player:
                    self.player.refuse(event)
        self._wake()

    def _settle(self, successor: _Successor, answer: Attachment) -> Error | None:
        if closed := answer.closed:
            if self.attachment.closed:  # "replaced" would not say why there is no world
                self.attachment = self.attachment._replace(closed=closed)
            return Error(closed.code, closed.message)
        if answer.queued and not successor.may_queue:
            successor.session.close()
            return Error("at_capacity", "there is no room for both worlds")
        self._seat(successor.session, successor.prompt)
        return None

    def _seat(self, session: RelayedSession, prompt: str | None) -> None:
        if self.session:
            self._drop(self.session)
        self.session, self.prompt = session, prompt
        self.attachment, self.paused = Attachment(), True
        self.recording.clear()
        self._past.clear()
        self._context.screens[session.id] = Screen("browser")

    def _drop(self, session: RelayedSession) -> None:
        self._context.screens.pop(session.id, None)
        session.close()

    def _record(self, session: RelayedSession, played: Played) -> None:
        chunk, applied = played
        if applied.prompt is not None:
            self.prompt = applied.prompt
        if (video := next(iter(chunk.videos.values()), None)) is None:
            closed = client.Closed(session.id, "closed", "model_error", _NO_VIDEO)
            self.attachment = self.attachment._replace(attached=False, closed=closed)
            self._drop(session)
            return
        if screen := self._context.screens.get(session.id):
            screen.play(chunk, self.rate)
        self._past.append((chunk.index, chunk.items))
        number = self.recording.next_number
        entry = Entry(number, chunk.index, applied.id, chunk.timing, video)
        if not (self.recording.add(entry, self.rate) and self.player):
            session.report(chunk.index, 0.0)  # since no page will

    def _set_paused(self, paused: bool) -> None:
        if paused != self.paused:
            self.paused = paused
            self._wake()

    def _wake(self) -> None:
        for viewer in (self.player, *self.watchers):
            if viewer:
                viewer.wake()


class Seats:
    """The hub's admission and the limit on connections bound their number."""

    def __init__(self, context: Context, max_watchers: int) -> None:
        self._context = context
        self._max_watchers = max_watchers
        self._seats: dict[str, Seat] = {}  # by watch id
        self._vacancies: dict[Seat, asyncio.TimerHandle] = {}  # oldest first
        self._adopts_until = time.monotonic() + _ADOPTION_LEASES * context.config.lease_s

    def create(self, visitor: Visitor, player: Viewer, secret: str = "") -> Seat:
        taken = [seat for seat in self._seats.values() if seat.name == visitor.name]
        if len(taken) >= visitor.max_sessions:
            # A tab that was closed must not keep its own player out.
            vacant = [seat for seat in self._vacancies if seat in taken]
            if len(taken) - len(vacant) >= visitor.max_sessions:
                text = f"the player {visitor.name} is already playing as many worlds as the ticket"
                raise Error("forbidden", f"{text} allows ({visitor.max_sessions:g})")
            for seat in vacant[: len(taken) + 1 - int(visitor.max_sessions)]:
                self._release(seat)
        seat = Seat(self._context, visitor, secret or secrets.token_urlsafe(16))
        self._seats[seat.watch_id] = seat
        seat.player = player
        return seat

    def take_back(self, key: str, visitor: Visitor, player: Viewer) -> Seat:
        """An empty seat is one that the last hub's bridge had: see `to_adopt`."""
        found = _KEY.fullmatch(key)
        seat = found and self._seats.get(_watch_id(found["secret"]))
        if found and not seat and found["token"] and time.monotonic() < self._adopts_until:
            return self.create(visitor, player, found["secret"])
        if not seat or (seat.name, seat.model) != (visitor.name, visitor.model) or seat.is_empty:
            raise Error("unknown_session", "the server no longer has that world")
        if timer := self._vacancies.pop(seat, None):
            timer.cancel()
        if seat.player:  # a browser may also notice a dead socket before we do
            seat.player.dismiss(Error("closed", "this world is being played in another tab"))
        seat.player = player
        if seat.session:
            seat.session.report(math.inf, 0.0)  # what the last socket had not delivered is gone
        return seat

    def join(self, watch_id: str, watcher: Viewer, only_model: str) -> Seat:
        if (seat := self._seats.get(watch_id)) is None:
            raise Error("unknown_session", "nobody is playing at this link")
        if only_model and only_model != seat.model:
            raise Error("forbidden", "the ticket is for another model than this world's")
        if len(seat.watchers) >= self._max_watchers:
            raise Error("at_capacity", f"this world has its limit of {self._max_watchers} watchers")
        seat.watchers.add(watcher)
        return seat

    def leave(self, seat: Seat, viewer: Viewer, *, may_return: bool) -> None:
        seat.watchers.discard(viewer)
        if seat.player is not viewer:
            return
        seat.player = None
        if may_return and seat.has_world:
            seat.pause()
            lease_s, loop = self._context.config.lease_s, asyncio.get_running_loop()
            self._vacancies[seat] = loop.call_later(lease_s, self._release, seat)
        else:
            self._release(seat)

    def _release(self, seat: Seat) -> None:
        if timer := self._vacancies.pop(seat, None):
            timer.cancel()
        del self._seats[seat.watch_id]
        seat.close()


def to_adopt(key: str, spec: client.Open) -> client.Open:
    """The spec with the id and the token of the session that a key names."""
    _, session, token = key.split(".")
    return replace(spec, session=session, token=bytes.fromhex(token))


def _watch_id(secret: str) -> str:
    """Derived, so that a link to watch outlives the bridge as the seat does."""
    return hashlib.sha256(secret.encode()).hexdigest()[:24]
