"""What sessions and control loops have in common, in their blocking and their asyncio form."""

import sys
from typing import TypeVar

from tempoact.actors.messages import client
from tempoact.sdk import operations
from tempoact.sdk.connection import Connection, yielding_to
from tempoact.sdk.remote import RemoteSession

_Self = TypeVar("_Self")


class SessionBase:
    def __init__(self, connection: Connection, remote: RemoteSession) -> None:
        self._connection = connection
        self._actor = connection.actor
        self._remote = remote

    @property
    def id(self) -> str:
        """The session's id, as the status shows it and `Client.migrate` takes it."""
        return self._remote.id

    @property
    def name(self) -> str | None:
        """The name under which the session is stored, or `None`."""
        return self._remote.spec.name

    @property
    def resumed(self) -> bool:
        """Whether `open` found its name in the store, and went on with it."""
        return self._remote.is_resumed

    @property
    def next_index(self) -> int:
        """The index of the next chunk to arrive."""
        return self._remote.received

    @property
    def worker(self) -> str:
        """The worker that owns the session, as last heard."""
        return self._assigned.worker

    @property
    def model(self) -> str:
        """The name under which the server offers the session's model."""
        return self._assigned.model

    @property
    def version(self) -> str:
        """The fingerprint of the model that serves the session, as last heard."""
        return self._assigned.version

    @property
    def epoch(self) -> int:
        """A number that grows with every change of the session's worker."""
        return self._assigned.epoch

    @property
    def rate(self) -> float:
        """The session's items a second."""
        return self._assigned.rate

    @property
    def chunk_items(self) -> int:
        """The number of items in a full chunk."""
        return self._assigned.chunk_items

    @property
    def dropped_chunks(self) -> int:
        """The number of chunks that `"latest"` delivery dropped because you fell behind."""
        return self._remote.playback.dropped_chunks

    @property
    def close_reason(self) -> client.CloseReason | None:
        """Why it ended, or `None` while it is open. See docs/reference/errors.md#close-reasons."""
        return self._remote.closed.reason if self._remote.closed else None

    def request_key_frame(self) -> None:
        """Have an H.264 session make a key chunk soon, at which a new viewer can start."""
        self._connection.invoke(self._remote.request_key_frame)

    @property
    def _assigned(self) -> client.Assigned:
        assert self._remote.assigned is not None
        return self._remote.assigned

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.id!r}, worker={self.worker!r}, epoch={self.epoch})"


class BlockingSessionBase(SessionBase):
    def close(self) -> None:
        """Free the session, as leaving its `with` block does.

        A named session first applies its waiting steps and events, and stays in the store.
        """
        closing = operations.close_session(self._actor, self._remote)
        try:
            self._connection.end([self._remote], closing)
        finally:
            if recording := self._remote.recording:
                with yielding_to(sys.exc_info()[1]):
                    recording.close()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, raised: object = None, *_: object) -> None:
        with yielding_to(raised):
            self.close()


class AsyncSessionBase(SessionBase):
    async def close(self) -> None:
        closing = operations.close_session(self._actor, self._remote)
        try:
            await self._connection.end_async([self._remote], closing)
        finally:
            if recording := self._remote.recording:
                with yielding_to(sys.exc_info()[1]):
                    await recording.close_async()

    async def __aenter__(self: _Self) -> _Self:
        return self

    async def __aexit__(self, raised: object = None, *_: object) -> None:
        with yielding_to(raised):
            await self.close()
