"""A client's process. It reports each input before it sends it, and each chunk that it gets.

It has no code for faults. A report is one write to a pipe, so a kill cannot tear it.
"""

import asyncio
import json
import os
import random
import sys
import time
import traceback

from tempoact.errors import Error
from tempoact.sdk.aio import AsyncClient, AsyncSession, connect_async
from tempoact.sdk.results import Chunk

_PATIENCE_S = 90.0  # less than the run has, since its error may name the cause
_MOST_TURNS = 40  # before it parks a session, and opens it again
_RESTING_SHARE = 0.5  # of the turns. The others follow at once, so that kills meet calls
_MOST_REST_S = 1.5
_STREAMING_SHARE = 0.1


def play(addresses: list[str], numbers: list[int], seed: int) -> None:
    async def play_all() -> None:
        async with connect_async(addresses, timeout=_PATIENCE_S) as client:
            await asyncio.gather(*(_Player(each, seed).play(client) for each in numbers))

    asyncio.run(play_all())


class _Player:
    def __init__(self, number: int, seed: int) -> None:
        self._number = number
        self._chance = random.Random(f"{number} {seed}")
        self._next_index = 0

    async def play(self, client: AsyncClient) -> None:
        name = f"chain {self._number}"
        try:
            while True:
                session = await client.open(name=name, seed=self._number, delivery="lossless")
                self._next_index = session.next_index
                self._report("opened", session.next_index)
                await self._step(session)
                for _ in range(self._chance.randrange(_MOST_TURNS)):
                    await self._take_turn(session)
                await session.close()
        except Error as error:
            traceback.print_exc()
            self._report("failed", f"{error.code}: {error.message:.1000}")

    async def _take_turn(self, session: AsyncSession) -> None:
        chance = self._chance
        if chance.random() < _RESTING_SHARE:
            await asyncio.sleep(chance.uniform(0, _MOST_REST_S))
        if is_streaming := chance.random() < _STREAMING_SHARE:
            await session.send({"values": [self._draw("held")]})
        for _ in range(chance.choice((0, 0, 1, 2))):
            await session.emit(self._draw("sent"))
        await self._take_chunks(session, self._next_index + 2 * is_streaming)
        await self._step(session)

    async def _step(self, session: AsyncSession) -> None:
        chunk = await session.step({"values": [self._draw("sent")]})
        await self._take_chunks(session, chunk.index)
        self._take(chunk)

    async def _take_chunks(self, session: AsyncSession, until_index: int) -> None:
        while self._next_index < until_index:
            self._take(await anext(session.chunks(timeout=_PATIENCE_S)))

    def _take(self, chunk: Chunk) -> None:
        self._next_index += 1
        self._report(
            "received", chunk.index, chunk.reset, *map(chunk.data.get, ("digest", "recent"))
        )

    def _draw(self, kind: str) -> int:
        """A value above all that any client has drawn."""
        self._report(kind, value := time.monotonic_ns())
        return value

    def _report(self, kind: str, *facts: object) -> None:
        os.write(sys.stdout.fileno(), f"{json.dumps([self._number, kind, *facts])}\n".encode())
