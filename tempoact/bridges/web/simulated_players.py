"""Simulated players: real sessions, which play the model's example inputs in real time."""

import asyncio
import logging
import random

from tempoact.bridges.web import pictures
from tempoact.bridges.web.context import Context
from tempoact.errors import Error
from tempoact.sdk.aio import AsyncSession

_log = logging.getLogger("tempoact.web")
_CHANGE_CHANCE = 0.4  # of another input, at each chunk


class SimulatedPlayers:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._players: dict[AsyncSession, asyncio.Task[None]] = {}

    def __len__(self) -> int:
        return len(self._players)

    async def add(self, count: int) -> None:
        """Stops with an Error when the server admits no more."""
        about = await self._context.hub.describe()
        for _ in range(count):
            seed = random.getrandbits(32)
            session = await self._context.hub.open(
                about["example_init"], seed=seed, encoding="jpeg"
            )
            inputs = about["example_inputs"] or [{"keys": "W"}]
            self._players[session] = asyncio.create_task(self._play(session, inputs))

    async def remove(self, count: int) -> None:
        """The newest leave first."""
        await asyncio.gather(*(session.close() for session in [*self._players][::-1][:count]))

    async def _play(self, session: AsyncSession, inputs: list[object]) -> None:
        screen = self._context.screens[session.id] = pictures.Screen("simulated")
        try:
            # People do not arrive in step, which would make batches that real players do not.
            await asyncio.sleep(random.uniform(0, session.chunk_items / session.rate))
            await session.send(random.choice(inputs))
            async for frame in session.frames():
                if frame.offset == 0:
                    screen.play(pictures.jpeg_files(frame.chunk), session.rate)
                    if random.random() < _CHANGE_CHANCE:
                        await session.send(random.choice(inputs))
        except Error as error:
            if error.code != "closed":
                _log.warning("a simulated player left: %r", error.message)
        finally:
            del self._players[session], self._context.screens[session.id]
            await session.close()
