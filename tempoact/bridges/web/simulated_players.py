"""Simulated players: real sessions, which play the model's example inputs in real time."""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable

from tempoact.bridges.web.context import Context
from tempoact.bridges.web.previews import Screen
from tempoact.errors import Error
from tempoact.sdk.aio import AsyncSession

_log = logging.getLogger("tempoact.web")
_CHANGE_CHANCE = 0.4  # of another input, in the time of a full chunk

Refuse = Callable[[Error], Awaitable[None]]


class SimulatedPlayers:
    """They join one at a time, so that they take at most one place in the admission queue."""

    def __init__(self, context: Context, model: str) -> None:
        self.waiting = 0
        self._context = context
        self._model = model
        self._players: dict[AsyncSession, asyncio.Task[None]] = {}
        self._joining: asyncio.Task[None] | None = None

    def __len__(self) -> int:
        return len(self._players)

    def add(self, count: int, refuse: Refuse) -> None:
        """Once the server admits no more, the rest give up and `refuse` hears why."""
        if not self.waiting:
            self._joining = asyncio.create_task(self._join(refuse))
        self.waiting += count

    async def remove(self, count: int) -> None:
        """The newest leave first, beginning with those that are waiting."""
        waiting, self.waiting = self.waiting, max(0, self.waiting - count)
        if self._joining and not self.waiting:
            self._joining.cancel()
        leaving = [*self._players][::-1][: max(0, count - waiting)]
        for session in leaving:
            self._players.pop(session).cancel()
        await asyncio.gather(*(session.close() for session in leaving))

    async def _join(self, refuse: Refuse) -> None:
        hub = self._context.hub
        try:
            about = await hub.describe(model=self._model)
            inputs = about["example_inputs"] or [{"keys": "W"}]
            while self.waiting:
                seed = random.getrandbits(32)
                session = await hub.open(
                    about["example_init"],
                    seed=seed,
                    encoding="jpeg",
                    model=self._model,
                    adaptive=True,
                )
                self.waiting -= 1
                self._players[session] = asyncio.create_task(self._play(session, inputs))
        except Error as error:
            self.waiting = 0
            await refuse(error)

    async def _play(self, session: AsyncSession, inputs: list[object]) -> None:
        screen = self._context.screens[session.id] = Screen("simulated")
        try:
            # People do not arrive in step, which would make batches that real players do not.
            await asyncio.sleep(random.uniform(0, session.chunk_items / session.rate))
            await session.send(random.choice(inputs))
            async for frame in session.frames():
                if frame.offset == 0:
                    screen.play(frame.chunk, session.rate)
                    if random.random() < _CHANGE_CHANCE * frame.chunk.items / session.chunk_items:
                        await session.send(random.choice(inputs))
        except Error as error:
            if error.code != "closed":
                _log.warning("a simulated player left: %r", error.message)
        finally:
            del self._context.screens[session.id]
            if self._players.pop(session, None):
                await session.close()
