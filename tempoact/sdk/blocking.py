"""The blocking client. Any number of threads may share one, and its sessions."""

import math
import os
import sys
from collections.abc import Iterator
from typing import Any

from tempoact.actors.messages import client
from tempoact.sdk import arguments, operations, saves, vectors
from tempoact.sdk.base import BlockingSessionBase
from tempoact.sdk.connection import Addresses, Connection, KeyPath, yielding_to
from tempoact.sdk.control.loop import ControlLoop, open_loop
from tempoact.sdk.operations import Operation
from tempoact.sdk.recording.sessions import recording_to
from tempoact.sdk.recording.writer import close_all, writers_of
from tempoact.sdk.remote import NOTHING, RemoteSession
from tempoact.sdk.results import Chunk, Frame
from tempoact.sdk.vectors import Vector
from tempoact.transport.wire.payload import pack


def connect(
    address: Addresses, *, timeout: float = 30.0, key: KeyPath = None, insecure: bool = False
) -> "Client":
    """Connect to a hub, or to one of several that share a store.

    `timeout`, in seconds, is also the default of the client's calls.
    """
    connection = Connection(address, key, insecure, timeout)
    connection.greet()
    return Client(connection)


class Client:
    """A connection that carries any number of sessions. Closing it closes them."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._actor = connection.actor
        self._run = connection.run

    def open(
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
    ) -> "Session":
        """Open a session, waiting in the admission queue if the server has one.

        With a `name`, it is kept in the store. If that name exists, this goes on with its session,
        and ignores `init` and `seed`. `record` is a new file for its inputs and its chunks.
        """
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
        return self._open(opening, record, timeout)

    def control(
        self, init: Any = None, *, timeout: float | None = None, **options: Any
    ) -> ControlLoop:
        """Open a session for a control loop, whose ticks never wait. See docs/robots.md."""
        return self._run(open_loop(ControlLoop, self._connection, init, options), timeout)

    def restore(
        self,
        path: str | os.PathLike[str],
        *,
        record: str | os.PathLike[str] | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> "Session":
        """Continue a saved session as a new one. The options are those of `open`."""
        opening = operations.restore(self._actor, saves.read(path), options)
        return self._open(opening, record, timeout)

    def open_vector(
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
    ) -> Vector:
        """Open one session that holds so many states. Row i has the seed `seed + i`."""
        spec = vectors.new_spec(
            rows, init, name=name, model=model, seed=seed, priority=priority, label=label
        )
        opening = operations.open_session(self._actor, spec)
        return Vector(self._connection, self._run(opening, timeout))

    def restore_vector(
        self,
        path: str | os.PathLike[str],
        *,
        name: str | None = None,
        model: str | None = None,
        priority: client.Priority = "normal",
        label: str = "",
        timeout: float | None = None,
    ) -> Vector:
        """Continue a saved vector as a new one."""
        options = {"name": name, "model": model, "priority": priority, "label": label}
        opening = operations.restore(self._actor, saves.read(path), options, is_vector=True)
        return Vector(self._connection, self._run(opening, timeout))

    def status(self, *, session: str | None = None, timeout: float | None = None) -> dict[str, Any]:
        return self._run(operations.status(self._actor, session), timeout)

    def describe(self, *, model: str | None = None, timeout: float | None = None) -> dict[str, Any]:
        """The served model's examples, the fields of its `init`, and any `controls`."""
        return self._run(operations.describe(self._actor, model), timeout)

    def names(self, *, timeout: float | None = None) -> list[str]:
        """The names of this client's sessions in the store. An operator gets everyone's."""
        return self._run(operations.names(self._actor), timeout)

    def delete(self, name: str, *, owner: str | None = None, timeout: float | None = None) -> None:
        """Delete a named session for good. `owner` says whose, if an operator finds several."""
        self._run(operations.delete(self._actor, name, owner), timeout)

    def migrate(self, session_id: str, worker_id: str, *, timeout: float | None = None) -> None:
        """Move a session to a worker. Returns once the move is committed."""
        self._run(operations.migrate(self._actor, session_id, worker_id), timeout)

    def drain(self, worker_id: str, *, undo: bool = False, timeout: float | None = None) -> None:
        """Move every session off a worker, which takes no more until this is undone."""
        self._run(operations.drain(self._actor, worker_id, undo), timeout)

    def close(self) -> None:
        try:
            self._connection.close()
        finally:
            with yielding_to(sys.exc_info()[1]):
                close_all(writers_of(self._actor))

    def _open(
        self, opening: Operation[RemoteSession], record: Any, timeout: float | None
    ) -> "Session":
        with recording_to(record) as writer:
            remote = self._run(operations.recorded(self._actor, opening, writer), timeout)
        return Session(self._connection, remote)

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, raised: object = None, *_: object) -> None:
        with yielding_to(raised):
            self.close()


class Session(BlockingSessionBase):
    """One model state on the server, with its inputs and its stream of chunks."""

    def step(
        self, value: Any, *, form: tuple[int, int] | None = None, timeout: float | None = None
    ) -> Chunk:
        """Apply an input exactly once, and return its chunk. This ends any streaming.

        After a timeout the input still applies, and its chunk goes to `chunks()`. If the time runs
        out before there is room to queue it, it is not sent, and the error is `busy`.
        """
        return self._connection.run(operations.step(self._remote, pack(value), form), timeout)

    def send(self, value: Any, *, timeout: float | None = None) -> int:
        """Stream with this input until it is replaced or paused, and return its id.

        This waits only while the server has too many of the session's inputs unacknowledged.
        """
        return self._connection.run(operations.send(self._remote, "hold", pack(value)), timeout)

    def emit(self, value: Any, *, timeout: float | None = None) -> int:
        """Add an event to the list "events" of exactly one chunk's input, and return its id.

        A paused session makes that chunk. This waits only while too many events are unapplied.
        """
        return self._connection.run(operations.emit(self._remote, pack(value)), timeout)

    def pause(self, *, timeout: float | None = None) -> None:
        """Make no more chunks until the next input. Those already made still arrive."""
        self._connection.run(operations.send(self._remote, "pause", NOTHING), timeout)

    def frames(self, *, timeout: float | None = None) -> Iterator[Frame]:
        """Yield items at the session's rate until it ends. `timeout` bounds each wait."""
        run, wait_s = self._connection.run, math.inf if timeout is None else timeout
        while frame := run(operations.next_frame(self._actor, self._remote), wait_s):
            yield frame

    def chunks(self, *, timeout: float | None = None) -> Iterator[Chunk]:
        """Yield whole chunks as fast as they are taken, until the session ends."""
        run, wait_s = self._connection.run, math.inf if timeout is None else timeout
        while chunk := run(operations.next_chunk(self._actor, self._remote), wait_s):
            yield chunk

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        at: int | None = None,
        compact: bool = False,
        timeout: float | None = None,
    ) -> None:
        """Write the state, as it is now or was before chunk `at`, to a file for `Client.restore`.

        A compact save holds the model's kept records in place of the state.
        """
        saving = operations.save(self._actor, self._remote, at, compact)
        saves.write(path, self._connection.run(saving, timeout))

    def fork(
        self,
        *,
        at: int | None = None,
        seed: int | None = None,
        name: str | None = None,
        timeout: float | None = None,
    ) -> "Session":
        """Open a session that starts from this one's state, as it is or was before chunk `at`.

        With a `seed`, the model's `reseed` gives it a future of its own.
        """
        forking = operations.fork(self._actor, self._remote, at, name, seed)
        return Session(self._connection, self._connection.run(forking, timeout))

    @property
    def unrecorded(self) -> int:
        """Chunks that its recording had to drop."""
        return self._remote.recording.dropped if self._remote.recording else 0
