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
    """Connect to a hub, and return a `Client`.

    - `address` is `HOST:PORT`, `tcp://HOST:PORT` or `ipc://PATH`, or a list of hubs that share a
      store.
    - `timeout` is in seconds. It is also the default for the client's calls.
    - `key` is a file from `tempoact keygen`. An address other than loopback needs it, unless
      `insecure` allows plain text.
    """
    connection = Connection(address, key, insecure, timeout)
    connection.greet()
    return Client(connection)


class Client:
    """A connection that carries any number of sessions. See docs/clients.md.

    Share one client among your threads, because each client takes about 9 file descriptors. It
    works only in the process that made it, so a forked child must connect again.
    """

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
        """Open a session. `init` and `seed` go to the model's `open`.

        This waits while the model loads, and in the admission queue if the server has one.

        - `name` keeps the session in the store. If that name exists, this goes on with its session,
          and ignores `init` and `seed`. See docs/sessions.md#named-sessions.
        - `model` chooses among the server's models. The default is the first.
        - `delivery` decides what happens when you fall `buffer_chunks` behind. `"latest"` drops the
          oldest chunk, and `"lossless"` makes the session wait for you.
        - `encoding` may be `"jpeg"` or `"h264"`, to compress frames on the worker. Their `quality`
          is from 1 to 100, and 85 by default.
        - `priority` is `"high"`, `"normal"` or `"bulk"`. A lower class runs in the time that the
          higher ones leave.
        - `rate` is this session's items a second, in place of the model's.
        - `adaptive` lets the server choose each streamed chunk's form, if the model has forms.
        - `label` is up to 128 characters by which the status and the log show the session.
        - `reopen` lets the server start the session afresh on a new version, or if its state cannot
          be rebuilt.
        - `record` is a new file that gets the session's inputs and chunks.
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
        """Open a session for a robot's control loop. See
        docs/reference/python.md#control-options."""
        return self._run(open_loop(ControlLoop, self._connection, init, options), timeout)

    def restore(
        self,
        path: str | os.PathLike[str],
        *,
        record: str | os.PathLike[str] | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> "Session":
        """Continue a saved session as a new one.

        `record` and the other options are those of `open`, except for `seed` and `reopen`. A file
        that is damaged, too new or from another model is refused.
        """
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
        """Open one session that holds `rows` states. Row i has the seed `seed + i`.

        `seed`, `name`, `model`, `priority` and `label` are as for `open`.
        """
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
        """Continue a saved vector as a new one.

        `name`, `model`, `priority` and `label` are as for `open`.
        """
        options = {"name": name, "model": model, "priority": priority, "label": label}
        opening = operations.restore(self._actor, saves.read(path), options, is_vector=True)
        return Vector(self._connection, self._run(opening, timeout))

    def status(self, *, session: str | None = None, timeout: float | None = None) -> dict[str, Any]:
        """Return the server's status, as plain data. See docs/reference/metrics.md.

        With an id or a label as `session`, it also lists those sessions' late chunks.
        """
        return self._run(operations.status(self._actor, session), timeout)

    def describe(self, *, model: str | None = None, timeout: float | None = None) -> dict[str, Any]:
        """Return what the server's first model, or the one called `model`, says of itself.

        The keys are `example_init`, `example_inputs` and `init_fields`, and also
        `required_init_fields` and `controls` if the model declares them.
        """
        return self._run(operations.describe(self._actor, model), timeout)

    def names(self, *, timeout: float | None = None) -> list[str]:
        """Return the names of this client's stored sessions. An operator gets everyone's."""
        return self._run(operations.names(self._actor), timeout)

    def delete(self, name: str, *, owner: str | None = None, timeout: float | None = None) -> None:
        """Delete a named session for good. `owner` says whose, if an operator finds several."""
        self._run(operations.delete(self._actor, name, owner), timeout)

    def migrate(self, session_id: str, worker_id: str, *, timeout: float | None = None) -> None:
        """Move any session to a worker, and return once it has moved. This is for operators."""
        self._run(operations.migrate(self._actor, session_id, worker_id), timeout)

    def drain(self, worker_id: str, *, undo: bool = False, timeout: float | None = None) -> None:
        """Move every session off a worker, and give it no new ones. This is for operators.

        With `undo`, the worker takes sessions again.
        """
        self._run(operations.drain(self._actor, worker_id, undo), timeout)

    def close(self) -> None:
        """Close the client and its sessions, as leaving its `with` block does."""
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
    """One model state on the server, with its inputs and its stream of chunks.

    `Client.open`, `Client.restore` and `fork` return one.
    """

    def step(
        self, value: Any, *, form: tuple[int, int] | None = None, timeout: float | None = None
    ) -> Chunk:
        """Apply an input exactly once, and return its chunk. This ends any streaming.

        After a timeout the input still applies, and its chunk goes to `chunks()`. If the time runs
        out before there is room to queue it, it is not sent, and the error is `busy`.

        `form` is the `(items, effort)` of one of the model's forms. A first chunk can have only the
        usual one.
        """
        return self._connection.run(operations.step(self._remote, pack(value), form), timeout)

    def send(self, value: Any, *, timeout: float | None = None) -> int:
        """Stream with this input until the next `send`, `step` or `pause`, and return its id.

        Each chunk uses the newest input. If a dict is replaced before any chunk has used it, the
        keys that the newer one lacks still go into the next chunk.

        This waits only while too many inputs are unacknowledged. If the input fails, its error is
        raised once, by `frames()`, `chunks()` or the next `send`, which still sends its own. After
        a refused input, the stream goes on with the one before. After an error in the model's
        `step`, it stops until the next input.
        """
        return self._connection.run(operations.send(self._remote, "hold", pack(value)), timeout)

    def emit(self, value: Any, *, timeout: float | None = None) -> int:
        """Add an event to the list `"events"` of exactly one chunk's input, and return its id.

        Events keep their order, and a `step` never passes an earlier one. A paused session makes
        one chunk for them. This waits only while too many events are unapplied, and an error from
        it means that the event was not sent. The error of an event that the model refuses is raised
        like a streamed input's.
        """
        return self._connection.run(operations.emit(self._remote, pack(value)), timeout)

    def pause(self, *, timeout: float | None = None) -> None:
        """Make no more chunks until the next input or event. Those already made still arrive."""
        self._connection.run(operations.send(self._remote, "pause", NOTHING), timeout)

    def frames(self, *, timeout: float | None = None) -> Iterator[Frame]:
        """Yield each `Frame` when it is due, at the session's rate, until the session ends.

        This waits without limit, even through a pause, unless `timeout` bounds each wait. It stops
        normally if the close reason is `closed` or `end_of_stream`, and raises otherwise.
        """
        run, wait_s = self._connection.run, math.inf if timeout is None else timeout
        while frame := run(operations.next_frame(self._actor, self._remote), wait_s):
            yield frame

    def chunks(self, *, timeout: float | None = None) -> Iterator[Chunk]:
        """Yield whole chunks as fast as you take them. It waits and ends as `frames` does."""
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
        """Write the state to a file on this host, for `Client.restore`.

        With `at`, it is the state as it was before that chunk, as for `fork`. A `compact` save
        holds `init`, the seed and the model's kept records in place of the state, so it is small,
        but restores a state that is close and not exact. See docs/sessions.md#saves-and-forks.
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
        """Open a session that starts from this one's state, with the same options.

        - `at` takes the state as it was before that chunk, up to `rewind_chunks` back. The model
          must have records.
        - `seed` gives the fork a future of its own, through the model's `reseed`.
        - `name` keeps the fork in the store.
        """
        forking = operations.fork(self._actor, self._remote, at, name, seed)
        return Session(self._connection, self._connection.run(forking, timeout))

    @property
    def unrecorded(self) -> int:
        """The number of chunks that its recording had to drop."""
        return self._remote.recording.dropped if self._remote.recording else 0
