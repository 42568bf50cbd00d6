"""A seat is one tab's place and connection to the hub. It outlasts sockets and sessions.

Another world puts another session in it, which on a full server takes the old one's place at the
hub too. The old world stays on the shelf.
"""

import asyncio
import secrets
from collections.abc import Callable, Coroutine, Sequence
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
from tempoact.bridges.web.stays import Stay
from tempoact.bridges.web.tickets import Visitor
from tempoact.errors import Error
from tempoact.sdk.paced import Attachment, PacedClient, PacedSession
from tempoact.sdk.results import Chunk
from tempoact.sdk.saves import Saved
from tempoact.store.worlds import World

GONE = "the server no longer has that world"

_REMEMBERED_INPUTS = 1024  # a chunk that applied an older one names no input
_HARMLESS_ENDS = ("taken_over", "store_failed", "parked", "lost")  # the world itself can go on
_NO_VIDEO = "the model's output has no uint8 array [n, height, width, 3]"

_Opening = asyncio.Task[Error | None]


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
        on_entered: Callable[[str], object],
    ) -> None:
        """`on_entered` hears of each world, with the name of the one that it was rewound from."""
        self.visitor = visitor
        self.relay_secret = secrets.token_urlsafe()
        self.player: Viewer | None = None
        self.watchers: set[Viewer] = set()
        self.recording = Recording()
        self.session: PacedSession | None = None
        self.attachment = Attachment()
        self.paused = True
        self.options: dict[str, Any] = {}  # how its next session is served
        self._context = context
        self._shelf = shelf
        self._recorder = recorder
        self._on_entered = on_entered
        self._client = PacedClient(context.hub)
        self._opening: _Opening | None = None
        self._tasks = Tasks()
        self._inputs: dict[int, PageInput] = {}  # by the ids that the session gave them
        self._stay: Stay | None = None
        self._rewound_name = ""  # of the world that its own was rewound from
        self._is_closed = False
        # The hub may be some chunks ahead, and counts back from there.
        config = context.pools[visitor.model]
        self._reach_chunks = max(1, config.rewind_chunks - config.buffer_chunks)

    @property
    def world(self) -> World | None:
        return self._stay.world if self._stay else None

    @property
    def is_kept(self) -> bool:
        return bool(self._stay and self._stay.is_kept)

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
        if self._stay:
            about |= {"kept": self.is_kept, "resumed": not self._stay.is_new}
        if assigned:
            cause = "rebuilt" if assigned.rebuilt else assigned.cause
            about |= {"session": assigned.session, "worker": assigned.worker, "cause": cause}
            about |= {"epoch": assigned.epoch, "rate": assigned.rate}
        if closed and not self._opening:
            return about | {"state": "ended", "code": closed.code, "message": closed.message}
        if self._opening or not attached:
            return about | {"state": "queued" if queued else "opening"}
        return about | {"state": "live"}

    async def enter(self, entrance: Entrance) -> None:
        if self._opening or (self.attachment.queued and not self.attachment.closed):
            raise Error("busy", "the last world is still waiting to open")
        if error := await asyncio.shield(self._begin_opening(self._change_world(entrance))):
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
        if self._stay and not self.attachment.closed:
            self._stay.note_news()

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
        old = self.session if self.session and not self.attachment.closed else None
        stay = Stay(self._shelf, entrance.world, self.recording, is_new=entrance.origin is not None)
        is_rewind = "parent" in (entrance.origin or ())
        try:
            await stay.prepare(
                self.world, is_rewind=is_rewind and self.is_kept, is_guest=self.visitor.is_guest
            )
            session = await self._open_next(entrance, stay, old)
            self._sit(session, stay, is_rewind=is_rewind)
        except Error as error:
            await stay.give_up()
            closed = old.attachment.closed if old and not self._is_closed else None
            if old and closed and closed.reason == "closed":
                await self._go_back(old, plainly(error))
            return plainly(error)
        return None

    async def _open_next(
        self, entrance: Entrance, stay: Stay, old: PacedSession | None
    ) -> PacedSession:
        """Beside the old world if there is room, so that a refusal does not even interrupt that."""
        if old:
            try:
                beside = await self._open(entrance, stay, None)
                if not beside.attachment.queued:
                    return beside
                beside.close(undo=True)
            except Error as error:
                if error.code != "at_capacity":
                    raise
        return await self._open(entrance, stay, old)

    async def _open(
        self, entrance: Entrance, stay: Stay, replaced: PacedSession | None
    ) -> PacedSession:
        world, origin, saved = entrance
        more = {"name": world.name if stay.is_kept else None, "replaces": replaced and replaced.id}
        session = await self._client.open_paced(saved, **self.options, **(origin or {}), **more)
        assigned = session.attachment.assigned
        if origin is None and assigned and not assigned.resumed:  # it was deleted just now
            session.close(undo=True)
            raise Error("unknown_session", GONE)
        return session

    async def _go_back(self, old: PacedSession, error: Error) -> None:
        """The hub has ended the old session, to make room for one that was then refused."""
        if self.world and self.is_kept:
            stay = Stay(self._shelf, self.world, self.recording, is_new=False)
            try:
                self._sit(await self._open(Entrance(self.world), stay, old), stay, is_rewind=False)
            except Error as failure:
                self._end(old, "parked", plainly(failure))
        else:
            self._end(old, "closed", error)

    def _sit(self, session: PacedSession, stay: Stay, *, is_rewind: bool) -> None:
        self._rewound_name = ""
        if self.world and is_rewind and stay.is_kept:
            self.world.is_spare, self._rewound_name = True, self.world.name
        if stay.world is not self.world:
            self._put_away(for_good=False)
        if stay.world.watch_id != self.watch_id:
            self._dismiss_watchers()
        self.session, self._stay = session, stay
        self.attachment, self.paused = Attachment(), True
        self.recording.clear()
        self._inputs.clear()
        if self._recorder:
            self._recorder.record(session, stay.world.id)
        stay.note()
        self._attach(session, session.attachment._replace(closed=None))
        self._tasks.spawn(self._follow(session))

    def _put_away(self, *, for_good: bool) -> None:
        if not (self.session and self._stay):
            return
        assigned, closed = self.attachment.assigned, self.attachment.closed
        self.session.close(undo=not assigned)
        if self._stay.is_new and not assigned:
            self._tasks.spawn(self._stay.give_up())
        elif not (closed and closed.reason == "taken_over"):  # and so is another seat's to note
            self._stay.end(for_good=for_good)

    def _begin_opening(self, opening: Coroutine[Any, Any, Error | None]) -> _Opening:
        """In a task of the seat's, since the page may go meanwhile and come back."""

        async def run() -> Error | None:
            try:
                return await opening
            finally:
                self._opening = None
                self._wake()

        self._opening = self._tasks.spawn(run())
        self._wake()
        return self._opening

    # The stream.

    async def _follow(self, session: PacedSession) -> None:
        screen = self._context.screens[session.id] = Screen("browser")
        try:
            async for news in session.news():
                if session is not self.session or self.attachment.closed:
                    return
                if isinstance(news, Attachment):
                    self._attach(session, news)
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
        if attachment.assigned and not self.attachment.assigned and self.is_kept:
            self._on_entered(self._rewound_name)
        self.attachment = attachment
        if (closed := attachment.closed) is None:
            return
        error = plainly(Error(closed.code, closed.message))
        if closed.reason != "closed":
            self._end(session, "parked" if closed.code == "at_capacity" else closed.reason, error)
        elif not self._opening:  # it was replaced, and has taken longer to park than that to fail
            self._begin_opening(self._go_back(session, error))

    def _end(self, session: PacedSession, reason: client.CloseReason, error: Error) -> None:
        assert self._stay is not None
        closed = client.Closed(session.id, reason, error.code, error.message)
        self.attachment = self.attachment._replace(attached=False, closed=closed)
        session.close()
        if self.is_kept and reason in _HARMLESS_ENDS:
            self._dismiss_watchers()
        else:
            self._stay.end(for_good=True)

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
        assert self._stay is not None
        is_steered = applied.is_steering or bool(chunk.event_id)
        self._stay.remember(chunk, applied.prompt, is_steered, self._reach_chunks)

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
