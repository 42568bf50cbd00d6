"""The asyncio client. Each method is documented at its blocking twin."""

import asyncio
import math
import os
import sys
from collections.abc import AsyncIterator, Generator
from typing import Any

from tempoact.actors.messages import client
from tempoact.sdk import arguments, operations, saves, vectors
from tempoact.sdk.base import AsyncSessionBase
from tempoact.sdk.blocking import Client
from tempoact.sdk.connection import Addresses, Connection, KeyPath, yielding_to
from tempoact.sdk.control.loop import AsyncControlLoop, open_loop
from tempoact.sdk.operations import Operation
from tempoact.sdk.recording.sessions import recording_to
from tempoact.sdk.recording.writer import close_all_async, writers_of
from tempoact.sdk.remote import NOTHING, RemoteSession
from tempoact.sdk.results import Chunk, Frame
from tempoact.sdk.vectors import AsyncVector
from tempoact.transport.wire.payload import pack


def connect_async(
    address: Addresses, *, timeout: float = 30.0, key: KeyPath = None, insecure: bool = False
) -> "AsyncClient":
    """Connect as `connect` does, with the same `timeout`, `key` and `insecure`.

    Await the result, or use it in `async with`.
    """
    return AsyncClient(Connection(address, key, insecure, timeout))


def as_async(client: Client, timeout_s: float) -> "AsyncClient":
    """For an event loop whose client another thread opens and closes. Both get this timeout."""
    client._connection.timeout_s = timeout_s
    return AsyncClient(client._connection)


def declared_actions(session: "AsyncSession") -> Any:
    """The `actions` of its model, for a bridge's guard."""
    return session._assigned.actions


class AsyncClient:
    """The asyncio form of `Client`.

    Cancelling `open` leaves no session behind. It leaves no new name either, unless the server or
    its store is away.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._actor = connection.actor
        self._run = connection.run_async

    async def open(
        self,
        init: Any = None,
        *,
        name: str | None = None,
        model: str | None = None,
        seed: int = 0,
        delivery: client.Delivery = "latest",
        encoding: client.Encoding = "raw",
        priority: client.Priority = "normal",
        rate: float | None = None,
        adaptive: bool = False,
        quality: int | None = None,
        label: str = "",
        reopen: bool = False,
        record: str | os.PathLike[str] | None = None,
        timeout: float | None = None,
    ) -> "AsyncSession":
        spec = arguments.new_spec(
            init,
            name=name,
            model=model,
            seed=seed,
            delivery=delivery,
            encoding=encoding,
            priority=priority,
            rate=rate,
            adaptive=adaptive,
            quality=quality,
            label=label,
            reopen=reopen,
        )
        opening = operations.open_session(self._actor, spec)
        return await self._open(opening, record, timeout)

    async def control(
        self, init: Any = None, *, timeout: float | None = None, **options: Any
    ) -> AsyncControlLoop:
        opening = open_loop(AsyncControlLoop, self._connection, init, options)
        return await self._run(opening, timeout)

    async def restore(
        self,
        path: str | os.PathLike[str],
        *,
        record: str | os.PathLike[str] | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> "AsyncSession":
        opening = operations.restore(
            self._actor, await asyncio.to_thread(saves.read, path), options
        )
        return await self._open(opening, record, timeout)

    async def open_vector(
        self,
        rows: int,
        init: Any = None,
        *,
        name: str | None = None,
        model: str | None = None,
        seed: int = 0,
        priority: client.Priority = "normal",
        label: str = "",
        timeout: float | None = None,
    ) -> AsyncVector:
        spec = vectors.new_spec(
            rows, init, name=name, model=model, seed=seed, priority=priority, label=label
        )
        opening = operations.open_session(self._actor, spec)
        return AsyncVector(self._connection, await self._run(opening, timeout))

    async def restore_vector(
        self,
        path: str | os.PathLike[str],
        *,
        name: str | None = None,
        model: str | None = None,
        priority: client.Priority = "normal",
        label: str = "",
        timeout: float | None = None,
    ) -> AsyncVector:
        saved = await asyncio.to_thread(saves.read, path)
        options = {"name": name, "model": model, "priority": priority, "label": label}
        opening = operations.restore(self._actor, saved, options, is_vector=True)
        return AsyncVector(self._connection, await self._run(opening, timeout))

    async def status(
        self, *, session: str | None = None, timeout: float | None = None
    ) -> dict[str, Any]:
        return await self._run(operations.status(self._actor, session), timeout)

    async def describe(
        self, *, model: str | None = None, timeout: float | None = None
    ) -> dict[str, Any]:
        return await self._run(operations.describe(self._actor, model), timeout)

    async def names(self, *, timeout: float | None = None) -> list[str]:
        return await self._run(operations.names(self._actor), timeout)

    async def delete(
        self, name: str, *, owner: str | None = None, timeout: float | None = None
    ) -> None:
        await self._run(operations.delete(self._actor, name, owner), timeout)

    async def migrate(
        self, session_id: str, worker_id: str, *, timeout: float | None = None
    ) -> None:
        await self._run(operations.migrate(self._actor, session_id, worker_id), timeout)

    async def drain(
        self, worker_id: str, *, undo: bool = False, timeout: float | None = None
    ) -> None:
        await self._run(operations.drain(self._actor, worker_id, undo), timeout)

    async def close(self) -> None:
        try:
            await self._connection.close_async()
        finally:
            with yielding_to(sys.exc_info()[1]):
                await close_all_async(writers_of(self._actor))

    async def _open(
        self, opening: Operation[RemoteSession], record: Any, timeout: float | None
    ) -> "AsyncSession":
        with recording_to(record) as writer:
            remote = await self._run(operations.recorded(self._actor, opening, writer), timeout)
        return AsyncSession(self._connection, remote)

    def __await__(self) -> Generator[Any, None, "AsyncClient"]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> "AsyncClient":
        try:
            await self._run(operations.greet(self._actor))
        except BaseException:
            self._connection.close()
            raise
        return self

    async def __aexit__(self, raised: object = None, *_: object) -> None:
        with yielding_to(raised):
            await self.close()


class AsyncSession(AsyncSessionBase):
    """The asyncio form of `Session`. Read `frames()` and `chunks()` with `async for`.

    A cancelled `step` still applies, unless it was waiting for room.
    """

    def __init__(self, connection: Connection, remote: RemoteSession) -> None:
        super().__init__(connection, remote)
        self._run = connection.run_async

    @property
    def unrecorded(self) -> int:
        return self._remote.recording.dropped if self._remote.recording else 0

    async def step(
        self, value: Any, *, form: tuple[int, int] | None = None, timeout: float | None = None
    ) -> Chunk:
        return await self._run(operations.step(self._remote, pack(value), form), timeout)

    async def send(self, value: Any, *, timeout: float | None = None) -> int:
        return await self._run(operations.send(self._remote, "hold", pack(value)), timeout)

    async def emit(self, value: Any, *, timeout: float | None = None) -> int:
        return await self._run(operations.emit(self._remote, pack(value)), timeout)

    async def pause(self, *, timeout: float | None = None) -> None:
        await self._run(operations.send(self._remote, "pause", NOTHING), timeout)

    async def frames(self, *, timeout: float | None = None) -> AsyncIterator[Frame]:
        wait_s = await _start_reading(timeout)
        while frame := await self._run(operations.next_frame(self._actor, self._remote), wait_s):
            yield frame

    async def chunks(self, *, timeout: float | None = None) -> AsyncIterator[Chunk]:
        wait_s = await _start_reading(timeout)
        while chunk := await self._run(operations.next_chunk(self._actor, self._remote), wait_s):
            yield chunk

    async def save(
        self,
        path: str | os.PathLike[str],
        *,
        at: int | None = None,
        compact: bool = False,
        timeout: float | None = None,
    ) -> None:
        saved = await self._run(operations.save(self._actor, self._remote, at, compact), timeout)
        await asyncio.to_thread(saves.write, path, saved)

    async def fork(
        self,
        *,
        at: int | None = None,
        seed: int | None = None,
        name: str | None = None,
        timeout: float | None = None,
    ) -> "AsyncSession":
        forking = operations.fork(self._actor, self._remote, at, name, seed)
        return AsyncSession(self._connection, await self._run(forking, timeout))


async def _start_reading(timeout: float | None) -> float:
    await asyncio.sleep(0)  # so that a reader that was just cancelled first gives back what it took
    return math.inf if timeout is None else timeout
