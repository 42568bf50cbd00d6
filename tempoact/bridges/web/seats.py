"""A seat is one player's place and connection to the hub. It outlasts sockets and sessions.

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
from collections.abc import Coroutine, Sequence
from typing import Any, NamedTuple, Protocol

from tempoact.actors.messages import client
from tempoact.bridges.tasks import Tasks
from tempoact.bridges.web.context import Context
from tempoact.bridges.web.previews import Screen
from tempoact.bridges.web.recording import Entry, Recording
from tempoact.bridges.web.tickets import Visitor
from tempoact.errors import Error
from tempoact.sdk.paced import Attachment, PacedClient, PacedSession
from tempoact.sdk.results import Chunk
from tempoact.sdk.saves import Saved

_KEY = re.compile(r"(?P<secret>[\w-]{22})(\.(?P<session>[0-9a-f]{16})\.[0-9a-f]{32})?")
_REMEMBERED_INPUTS = 1024  # a chunk that applied an older one names no input
_ADOPTION_LEASES = 3  # after its start, in which a hub may be taking sessions over from the last
_GONE = "the server no longer has that world"
_NO_VIDEO = "the model's output has no uint8 array [n, height, width, 3]"

_Opening = Coroutine[Any, Any, PacedSession]


class PageInput(NamedTuple):
    id: int = 0  # for an event, or an input that is forgotten
    prompt: str | None = None


class Refusal(NamedTuple):
    error: Error
    page_input_id: int = 0


class Viewer(Protocol):
    def wake(self) -> None: ...

    def refuse(self, refusal: Refusal) -> None: ...

    def dismiss(self, error: Error) -> None: ...


class Seat:
    def __init__(self, context: Context, visitor: Visitor, secret: str) -> None:
        self.name = visitor.name
        self.model = visitor.model
        self.watch_id = _watch_id(secret)
        self.key = secret  # gets the seat back. With its session's key, from the next bridge too
        self.player: Viewer | None = None
        self.watchers: set[Viewer] = set()
        self.recording = Recording()
        self.session: PacedSession | None = None
        self.attachment = Attachment()
        self.prompt: str | None = None  # never one that a chunk has yet to apply: it may be refused
        self.paused = True
        self._context = context
        self._secret = secret
        self._client = PacedClient(context.hub)
        self._opening: asyncio.Task[Error | None] | None = None
        self._tasks = Tasks()
        self._inputs: dict[int, PageInput] = {}  # by the ids that the session gave them
        # The hub may be some chunks ahead, and counts back from there.
        config = context.pools[visitor.model]
        reach = max(1, config.rewind_chunks - config.buffer_chunks)
        self._past: deque[tuple[int, int]] = deque(maxlen=reach)  # chunks' indices and items

    @property
    def rate(self) -> float:
        return self.attachment.assigned.rate if self.attachment.assigned else 1.0

    @property
    def is_empty(self) -> bool:
        return not (self.session or self._opening)

    @property
    def has_world(self) -> bool:
        return bool(self._opening or (self.session and not self.attachment.closed))

    def describe(self) -> dict[str, Any]:
        """What both the player and watchers are told."""
        assigned, queued, attached, closed, spent_id = self.attachment
        about: dict[str, Any] = {"name": self.name, "paused": self.paused}
        if spent_id == next(reversed(self._inputs), None):  # so the model has paused
            about |= {"paused": True, "spent": self._origin(spent_id).id}
        if assigned:
            cause = "rebuilt" if assigned.rebuilt else assigned.cause
            about |= {"session": assigned.session, "worker": assigned.worker, "cause": cause}
            about |= {"epoch": assigned.epoch, "rate": assigned.rate}
        if closed and not self._opening:
            return about | {"state": "ended", "code": closed.code, "message": closed.message}
        if self._opening or not attached:
            return about | {"state": "queued" if queued else "opening"}
        return about | {"state": "live"}

    async def open(
        self, options: dict[str, Any], prompt: str | None, saved: Saved | None = None
    ) -> None:
        if self._opening or (self.attachment.queued and not self.attachment.closed):
            raise Error("busy", "the last world is still waiting to open")
        opening = self._change_world(self._open_next(options, saved), prompt)
        if error := await asyncio.shield(opening):
            raise error

    async def resume(self, key: str, options: dict[str, Any]) -> None:
        """A seat that is empty was an earlier bridge's, whose session a worker may have kept."""
        if self.is_empty:
            self.key = key
            self._change_world(self._client.adopt(key.partition(".")[2], **options), None)
        if self._opening and (error := await asyncio.shield(self._opening)) and self.is_empty:
            raise Error("unknown_session", f"{_GONE}: {error.message}")

    async def rewind(self, seconds: float, options: dict[str, Any]) -> None:
        session, past = self._live_session(), list(self._past)
        if not past:
            raise Error("bad_input", "this world has no past to go back to yet")
        frames = 0
        while past and frames < seconds * self.rate:
            at, items = past.pop()
            frames += items
        await self.open(options | {"parent": session.id, "at": at}, self.prompt)
        self._past.extendleft(reversed(past))

    async def save(self) -> Saved:
        return await self._live_session().save()

    def send(self, origin: PageInput, value: Any, events: Sequence[Any]) -> None:
        if self.session and (input_id := self.session.send(value, events)):
            self._inputs[input_id] = origin
            if len(self._inputs) > _REMEMBERED_INPUTS:
                del self._inputs[next(iter(self._inputs))]
            self._set_paused(False)

    def pause(self) -> None:
        if self.session:
            self.session.pause()
            self._set_paused(True)

    def close(self) -> None:
        self.session = None
        self._tasks.spawn(self._client.close())  # which ends its sessions, and so its other tasks
        for watcher in self.watchers:
            watcher.dismiss(Error("closed", "the player has left"))

    def _live_session(self) -> PacedSession:
        if not (self.session and self.attachment.attached):
            raise Error("bad_input", "no world is open")
        return self.session

    async def _open_next(self, options: dict[str, Any], saved: Saved | None) -> PacedSession:
        """The old world outlasts a refusal, unless the model refuses where only one has room."""
        if self.session and not self.attachment.closed:
            try:
                beside = await self._client.open_paced(saved, **options)
                if not beside.attachment.queued:
                    return beside
                beside.close()
            except Error as error:
                if error.code != "at_capacity":
                    raise
        # The hub ends the replaced session at once, before the model has seen the new one.
        replaces = self.session and self.session.id
        return await self._client.open_paced(saved, replaces=replaces, **options)

    def _change_world(self, opening: _Opening, prompt: str | None) -> asyncio.Task[Error | None]:
        """In a task of the seat's, since the page may go meanwhile and come back."""
        self._opening = self._tasks.spawn(self._take_seat(opening, prompt))
        self._wake()
        return self._opening

    async def _take_seat(self, opening: _Opening, prompt: str | None) -> Error | None:
        try:
            session = await opening
        except Error as error:
            if self.session and self.session.attachment.closed:  # "replaced" would not say why
                self._end(self.session, error)
            return error
        finally:
            self._opening = None
            self._wake()
        if self.session:
            self.session.close()
        self.session, self.prompt, self.key = session, prompt, f"{self._secret}.{session.key}"
        self.attachment, self.paused = session.attachment._replace(closed=None), True
        self.recording.clear()
        self._past.clear()
        self._inputs.clear()
        self._tasks.spawn(self._follow(session))
        return None

    async def _follow(self, session: PacedSession) -> None:
        screen = self._context.screens[session.id] = Screen("browser")
        try:
            async for news in session.news():
                if session is not self.session or self.attachment.closed:
                    return
                if isinstance(news, Attachment):
                    self.attachment = news
                elif isinstance(news, Chunk):
                    self._record(session, news, screen)
                elif self.player:
                    self.player.refuse(Refusal(news, self._origin(news.input_id).id))
                self._wake()
        finally:
            del self._context.screens[session.id]

    def _origin(self, input_id: int) -> PageInput:
        return self._inputs.get(input_id, PageInput())

    def _end(self, session: PacedSession, error: Error) -> None:
        closed = client.Closed(session.id, "closed", error.code, error.message)
        self.attachment = self.attachment._replace(attached=False, closed=closed)
        session.close()

    def _record(self, session: PacedSession, chunk: Chunk, screen: Screen) -> None:
        applied = self._origin(chunk.input_id)
        if applied.prompt is not None:
            self.prompt = applied.prompt
        if (video := next(iter(chunk.videos.values()), None)) is None:
            self._end(session, Error("model_error", _NO_VIDEO))
            return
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
        found = _KEY.fullmatch(key)
        seat = found and self._seats.get(_watch_id(found["secret"]))
        if found and not seat and self._may_adopt(found["session"]):
            return self.create(visitor, player, found["secret"])
        if not seat or (seat.name, seat.model) != (visitor.name, visitor.model) or seat.is_empty:
            raise Error("unknown_session", _GONE)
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

    def _may_adopt(self, session_id: str | None) -> bool:
        is_elsewhere = session_id in self._context.screens
        return bool(session_id) and not is_elsewhere and time.monotonic() < self._adopts_until

    def _release(self, seat: Seat) -> None:
        if timer := self._vacancies.pop(seat, None):
            timer.cancel()
        del self._seats[seat.watch_id]
        seat.close()


def _watch_id(secret: str) -> str:
    """Derived, so that a link to watch outlives the bridge as the seat does."""
    return hashlib.sha256(secret.encode()).hexdigest()[:24]
