"""A seat is one tab's place and connection to the hub. It outlasts sockets and sessions.

Another world puts another session in it, which on a full server takes the old one's place at the
hub too. The old world stays on the shelf.
"""

import asyncio
import math
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from tempoact.actors.messages import client
from tempoact.bridges.tasks import Tasks
from tempoact.bridges.web import rewinding
from tempoact.bridges.web.context import Context
from tempoact.bridges.web.phrases import plainly
from tempoact.bridges.web.previews import Screen
from tempoact.bridges.web.recorder import Recorder
from tempoact.bridges.web.recording import Entry, Recording
from tempoact.bridges.web.shelf import Shelf
from tempoact.bridges.web.tickets import Visitor
from tempoact.errors import Error
from tempoact.sdk.paced import Attachment, PacedClient, PacedSession
from tempoact.sdk.results import Chunk
from tempoact.sdk.saves import Saved
from tempoact.store.worlds import Moment, World

GONE = "the server no longer has that world"

_REMEMBERED_INPUTS = 1024  # a chunk that applied an older one names no input
_NOTE_EVERY_S = 10.0  # so that a server that is killed leaves a recent picture
_HARMLESS_ENDS = ("taken_over", "store_failed", "parked")  # the world itself can go on
_NO_VIDEO = "the model's output has no uint8 array [n, height, width, 3]"


class PageInput(NamedTuple):
    id: int = 0  # for an event, or an input that is forgotten
    prompt: str | None = None
    is_steering: bool = False


class Refusal(NamedTuple):
    error: Error
    page_input_id: int = 0


class Viewer(Protocol):
    def wake(self) -> None: ...

    def refuse(self, refusal: Refusal) -> None: ...

    def dismiss(self, error: Error) -> None: ...


class Entrance(NamedTuple):
    """A world, and how its session is to be opened."""

    world: World
    origin: dict[str, Any] | None = None  # what a new world begins from. None if it is on the shelf
    saved: Saved | None = None


class Seat:
    def __init__(
        self,
        context: Context,
        shelf: Shelf,
        recorder: Recorder | None,
        visitor: Visitor,
        on_begun: Callable[[str], object],
    ) -> None:
        """`on_begun` hears of each new world, with the name of the one that it was rewound from."""
        self.visitor = visitor
        self.relay_secret = secrets.token_urlsafe()
        self.player: Viewer | None = None
        self.watchers: set[Viewer] = set()
        self.recording = Recording()
        self.world: World | None = None
        self.is_kept = False
        self.session: PacedSession | None = None
        self.attachment = Attachment()
        self.paused = True
        self.options: dict[str, Any] = {}  # how its next session is served
        self._context = context
        self._shelf = shelf
        self._recorder = recorder
        self._on_begun = on_begun
        self._client = PacedClient(context.hub)
        self._opening: asyncio.Task[Error | None] | None = None
        self._tasks = Tasks()
        self._inputs: dict[int, PageInput] = {}  # by the ids that the session gave them
        self._is_new = self._is_closed = False
        self._noted_at, self._pictured_number = -math.inf, 0
        # The hub may be some chunks ahead, and counts back from there.
        config = context.pools[visitor.model]
        self._reach_chunks = max(1, config.rewind_chunks - config.buffer_chunks)

    @property
    def key(self) -> str:
        """The world's id, for as long as a page may return to it."""
        return self.world.id if self.world and not self.world.is_closed else ""

    @property
    def watch_id(self) -> str:
        return self.world.watch_id if self.world else ""

    @property
    def prompt(self) -> str | None:
        return self.world.prompt if self.world else None

    @property
    def rate(self) -> float:
        return self.attachment.assigned.rate if self.attachment.assigned else 1.0

    @property
    def is_empty(self) -> bool:
        return not (self.session or self._opening)

    @property
    def has_world(self) -> bool:
        return bool(self._opening or (self.session and not self.attachment.closed))

    def holds(self, name: str) -> bool:
        return bool(self.world and self.world.name == name and self.has_world)

    def describe(self) -> dict[str, Any]:
        """What both the player and watchers are told."""
        assigned, queued, attached, closed, spent_id = self.attachment
        about: dict[str, Any] = {"name": self.visitor.name, "paused": self.paused}
        if spent_id == next(reversed(self._inputs), None):  # so the model has paused
            about |= {"paused": True, "spent": self._origin(spent_id).id}
        if assigned:
            cause = "rebuilt" if assigned.rebuilt else assigned.cause
            about |= {"session": assigned.session, "worker": assigned.worker, "cause": cause}
            about |= {"epoch": assigned.epoch, "rate": assigned.rate}
            about |= {"kept": self.is_kept, "resumed": not self._is_new}
        if closed and not self._opening:
            return about | {"state": "ended", "code": closed.code, "message": closed.message}
        if self._opening or not attached:
            return about | {"state": "queued" if queued else "opening"}
        return about | {"state": "live"}

    async def enter(self, entrance: Entrance) -> None:
        """In a task of the seat's, since the page may go meanwhile and come back."""
        if self._opening or (self.attachment.queued and not self.attachment.closed):
            raise Error("busy", "the last world is still waiting to open")
        self._opening = self._tasks.spawn(self._change_world(entrance))
        self._wake()
        if error := await asyncio.shield(self._opening):
            raise error

    async def settle(self) -> None:
        if self._opening:
            await asyncio.shield(self._opening)

    async def rewind(self, seconds: float, world: World) -> bool:
        """Return whether that was as far back as it can go."""
        session, before = self._live()
        if not before.past:
            raise Error("bad_input", "this world has no past to go back to")
        kept = rewinding.count_kept(before.past, seconds * self.rate)
        world.prompt, world.past, world.is_spare = self.prompt, before.past[:kept], before.is_spare
        origin = {"parent": session.id, "at": before.past[kept].chunk_index}
        await self.enter(Entrance(world, origin))
        return not kept

    async def save(self) -> Saved:
        session, _ = self._live()
        try:
            return await session.save()
        except Error as error:
            raise plainly(error) from None

    def send(self, origin: PageInput, value: Any, events: Sequence[Any]) -> None:
        if self.session and (input_id := self.session.send(value, events)):
            self._inputs[input_id] = origin
            if len(self._inputs) > _REMEMBERED_INPUTS:
                del self._inputs[next(iter(self._inputs))]
            self._set_paused(False)

    def pause(self) -> None:
        if self.session and not self.attachment.closed:
            self.session.pause()
            self._set_paused(True)
            self.note()

    def note(self) -> None:
        """Bring the shelf up to date, if anything has been shown since."""
        if self._pictured_number != self.recording.next_number and not self.attachment.closed:
            self._note(with_picture=True)

    def relink(self, watch_id: str) -> None:
        assert self.world is not None
        self.world.watch_id = watch_id
        self._dismiss_watchers()
        self._wake()

    def close(self, *, for_good: bool) -> None:
        self._is_closed = True
        self._put_away(for_good=for_good)
        self.session = None
        self._dismiss_watchers()
        self._tasks.spawn(self._leave_hub())

    async def _leave_hub(self) -> None:
        with suppress(Error):  # about the last taps, which nobody is there to see
            await self._client.close()  # which ends its other tasks

    def _live(self) -> tuple[PacedSession, World]:
        if not (self.session and self.world and self.attachment.attached):
            raise Error("bad_input", "no world is open")
        return self.session, self.world

    # Changing worlds.

    async def _change_world(self, entrance: Entrance) -> Error | None:
        world, is_new = entrance.world, entrance.origin is not None
        old = self.session if self.session and not self.attachment.closed else None
        world.played_at = time.time()
        is_kept = not is_new or await self._shelf.add(world, self.world)
        try:
            self._sit(await self._open_next(entrance, is_kept, old), entrance, is_kept)
        except Error as error:
            if is_new and is_kept:
                self._tasks.spawn(self._discard(world))
            if old and old.attachment.closed and not self._is_closed:
                await self._go_back(old, plainly(error))
            return plainly(error)
        finally:
            self._opening = None
            self._wake()
        return None

    async def _open_next(
        self, entrance: Entrance, is_kept: bool, old: PacedSession | None
    ) -> PacedSession:
        """Beside the old world if there is room, so that a refusal does not even interrupt that."""
        if old:
            try:
                beside = await self._open(entrance, is_kept, None)
                if not beside.attachment.queued:
                    return beside
                beside.close(undo=True)
            except Error as error:
                if error.code != "at_capacity":
                    raise
        return await self._open(entrance, is_kept, old)

    async def _open(
        self, entrance: Entrance, is_kept: bool, replaced: PacedSession | None
    ) -> PacedSession:
        world, origin, saved = entrance
        more = {"name": world.name if is_kept else None, "replaces": replaced and replaced.id}
        session = await self._client.open_paced(saved, **self.options, **(origin or {}), **more)
        assigned = session.attachment.assigned
        if origin is None and assigned and not assigned.resumed:  # it was deleted just now
            session.close(undo=True)
            raise Error("unknown_session", GONE)
        return session

    async def _go_back(self, old: PacedSession, error: Error) -> None:
        """The hub has ended the old session, to make room for one that was then refused."""
        if self.world and self.is_kept:
            try:
                entrance = Entrance(self.world)
                self._sit(await self._open(entrance, True, old), entrance, True)
            except Error as failure:
                self._end(old, "parked", plainly(failure))
        else:
            self._end(old, "closed", error)
        self._opening = None
        self._wake()

    def _sit(self, session: PacedSession, entrance: Entrance, is_kept: bool) -> None:
        rewound = self.world if "parent" in (entrance.origin or ()) else None
        if rewound:
            rewound.is_spare = True
        if entrance.world is not self.world:
            self._put_away(for_good=False, is_replaced=True)
        if entrance.world.watch_id != self.watch_id:
            self._dismiss_watchers()
        self.session, self.world = session, entrance.world
        self.attachment, self.paused = session.attachment._replace(closed=None), True
        self.is_kept, self._is_new = is_kept, entrance.origin is not None
        self.recording.clear()
        self._inputs.clear()
        if self._recorder:
            self._recorder.record(session, self.world.id)
        self._note()
        self._noted_at = -math.inf  # so that its first chunk is its picture
        self._tasks.spawn(self._follow(session, rewound.name if rewound else ""))

    def _put_away(self, *, for_good: bool, is_replaced: bool = False) -> None:
        if not (self.session and self.world):
            return
        is_unborn, closed = self._is_new and not self.attachment.assigned, self.attachment.closed
        self.session.close(undo=is_unborn)
        self.world.relay = None
        self.world.is_closed |= for_good
        if is_unborn and self.is_kept:
            self._tasks.spawn(self._discard(self.world))
        elif not closed or (is_replaced and closed.reason == "closed"):  # or it is another tab's
            self._note(with_picture=True)

    async def _discard(self, world: World) -> None:
        with suppress(Error):  # then it expires
            await self._shelf.delete(world.name)

    def _note(self, *, with_picture: bool = False) -> None:
        if self.world and self.is_kept:
            is_stale = with_picture and self._pictured_number != self.recording.next_number
            self._shelf.note(self.world, self.recording.latest_run if is_stale else ())
            if with_picture:
                self._noted_at, self._pictured_number = time.monotonic(), self.recording.next_number

    # The stream.

    async def _follow(self, session: PacedSession, rewound_name: str) -> None:
        screen = self._context.screens[session.id] = Screen("browser")
        is_beginning = self._is_new and self.is_kept
        try:
            async for news in session.news():
                if session is not self.session or self.attachment.closed:
                    return
                if isinstance(news, Attachment):
                    self._attach(session, news)
                    if is_beginning and news.assigned:
                        is_beginning = False
                        self._on_begun(rewound_name)
                elif isinstance(news, Chunk):
                    self._record(session, news, screen)
                elif self.player:
                    self.player.refuse(Refusal(plainly(news), self._origin(news.input_id).id))
                self._wake()
        finally:
            del self._context.screens[session.id]

    def _origin(self, input_id: int) -> PageInput:
        return self._inputs.get(input_id, PageInput())

    def _attach(self, session: PacedSession, attachment: Attachment) -> None:
        self.attachment = attachment
        if (closed := attachment.closed) is None:
            return
        error = plainly(Error(closed.code, closed.message))
        if closed.reason != "closed":
            self._end(session, "parked" if closed.code == "at_capacity" else closed.reason, error)
        elif not self._opening:  # it was replaced, and has taken longer to park than that to fail
            self._opening = self._tasks.spawn(self._go_back(session, error))

    def _end(self, session: PacedSession, reason: client.CloseReason, error: Error) -> None:
        assert self.world is not None
        closed = client.Closed(session.id, reason, error.code, error.message)
        self.attachment = self.attachment._replace(attached=False, closed=closed)
        session.close()
        if self.is_kept and reason in _HARMLESS_ENDS:
            self._dismiss_watchers()
        else:
            self.world.is_closed, self.world.relay = True, None
            self._note(with_picture=True)

    def _record(self, session: PacedSession, chunk: Chunk, screen: Screen) -> None:
        if (video := next(iter(chunk.videos.values()), None)) is None:
            self._end(session, "closed", Error("model_error", _NO_VIDEO))
            return
        applied = self._origin(chunk.input_id)
        screen.play(chunk, self.rate)
        number = self.recording.next_number
        entry = Entry(number, chunk.index, applied.id, chunk.timing, video)
        if not (self.recording.add(entry, self.rate) and self.player):
            session.report(chunk.index, 0.0)  # since no page will
        self._remember(chunk, applied)

    def _remember(self, chunk: Chunk, applied: PageInput) -> None:
        world, is_steered = self.world, applied.is_steering or bool(chunk.event_id)
        assert world is not None
        reach = range(chunk.index + 1 - self._reach_chunks, chunk.index)
        world.past = [each for each in world.past if each.chunk_index in reach]
        world.past.append(Moment(chunk.index, chunk.items, is_steered))
        before = world.prompt, world.is_spare
        if applied.prompt is not None:
            world.prompt = applied.prompt
        if is_steered or world.prompt != before[0]:
            world.is_spare, world.played_at = False, time.time()
        if chunk.key and time.monotonic() >= self._noted_at + _NOTE_EVERY_S:
            self._note(with_picture=True)  # of a key chunk, which is quick to decode
        elif (world.prompt, world.is_spare) != before:
            self._note()

    def _set_paused(self, paused: bool) -> None:
        if paused != self.paused:
            self.paused = paused
            self._wake()

    def _dismiss_watchers(self) -> None:
        """They ask for their link again, and so hear what has become of it."""
        for watcher in self.watchers:
            watcher.dismiss(Error("disconnected", "the player has left"))

    def _wake(self) -> None:
        for viewer in (self.player, *self.watchers):
            if viewer:
                viewer.wake()
