"""A seat's time in one world, and what the shelf is told of it."""

import math
import time
from contextlib import suppress

from tempoact.bridges.web.recording import Recording
from tempoact.bridges.web.shelf import Shelf
from tempoact.errors import Error
from tempoact.sdk.results import Chunk
from tempoact.store.worlds import Moment, World

_NOTE_EVERY_S = 10.0  # so that a server that is killed leaves a recent picture


class Stay:
    def __init__(self, shelf: Shelf, world: World, recording: Recording, *, is_new: bool) -> None:
        self.world = world
        self.is_new = is_new
        self.is_kept = not is_new
        self._shelf = shelf
        self._recording = recording
        self._noted_at = -math.inf
        self._has_news = False  # since its picture was made

    async def prepare(self, before: World | None, *, is_rewind: bool, is_guest: bool) -> None:
        """Before its session opens, or a crash could leave a session that nothing would find."""
        self.world.played_at = time.time()
        if self.is_new:
            self.is_kept = await self._shelf.add(
                self.world, before, is_rewind=is_rewind, is_guest=is_guest
            )

    async def give_up(self) -> None:
        """Its session has not opened."""
        if self.is_new and self.is_kept:
            with suppress(Error):  # then it expires
                await self._shelf.delete(self.world.name)

    def remember(
        self, chunk: Chunk, prompt: str | None, is_steered: bool, reach_chunks: int
    ) -> None:
        world, self._has_news = self.world, True
        reach = range(chunk.index + 1 - reach_chunks, chunk.index)
        world.past = [each for each in world.past if each.chunk_index in reach]
        world.past.append(Moment(chunk.index, chunk.items, is_steered))
        before = world.prompt, world.is_spare
        if prompt is not None:
            world.prompt = prompt
        if is_steered or world.prompt != before[0]:
            world.is_spare, world.played_at = False, time.time()
        if chunk.key and time.monotonic() >= self._noted_at + _NOTE_EVERY_S:
            self.note()  # at a key chunk, whose picture is quick to make
        elif (world.prompt, world.is_spare) != before and self.is_kept:
            self._shelf.note(world)

    def note_news(self) -> None:
        if self._has_news:
            self.note()

    def note(self) -> None:
        if self.is_kept:
            self._shelf.note(self.world, self._recording.latest_run if self._has_news else ())
        if self._has_news:
            self._noted_at, self._has_news = time.monotonic(), False

    def end(self, *, for_good: bool) -> None:
        self.world.relay = None
        self.world.is_closed |= for_good
        self.note()
