"""What the blocking and the asyncio sessions have in common: all that never waits."""

from msgspec.structs import replace

from tempoact.actors.messages import client
from tempoact.sdk import operations
from tempoact.sdk.connection import Connection
from tempoact.sdk.remote import RemoteSession


class SessionBase:
    def __init__(self, connection: Connection, remote: RemoteSession) -> None:
        self._connection = connection
        self._actor = connection.actor
        self._remote = remote

    @property
    def id(self) -> str:
        return self._remote.id

    @property
    def worker(self) -> str:
        """The worker that owns the session, as last heard."""
        return self._assigned.worker

    @property
    def epoch(self) -> int:
        """Grows with every change of owner."""
        return self._assigned.epoch

    @property
    def rate(self) -> float:
        return self._assigned.rate

    @property
    def chunk_items(self) -> int:
        return self._assigned.chunk_items

    @property
    def dropped_chunks(self) -> int:
        """Chunks that `latest` delivery dropped because the consumer fell behind."""
        return self._remote.playback.dropped_chunks

    @property
    def close_reason(self) -> client.CloseReason | None:
        return self._remote.closed.reason if self._remote.closed else None

    @property
    def _assigned(self) -> client.Assigned:
        assert self._remote.assigned is not None
        return self._remote.assigned

    def _fork(self) -> operations.Operation[RemoteSession]:
        self._remote.check_open()
        spec = replace(operations.renamed(self._remote.spec), parent=self.id, snapshot_bytes=0)
        return operations.open_session(self._actor, spec)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.id!r}, worker={self.worker!r}, epoch={self.epoch})"
