"""How two ranks find each other without a TCP store: their keys travel as our own messages."""

import threading
from collections.abc import Callable
from datetime import timedelta

from torch._C._distributed_c10d import Store  # torch.distributed's, whose stubs omit it


class RelayStore(Store):
    """One rank's copy of a channel's store. What one rank sets is delivered to the other."""

    def __init__(self, publish: Callable[[str, bytes], None]) -> None:
        super().__init__()
        self._publish = publish
        self._values: dict[str, bytes] = {}
        self._changed = threading.Condition()
        self._closed = False

    def deliver(self, key: str, value: bytes) -> None:
        with self._changed:
            self._values[key] = value
            self._changed.notify_all()

    def close(self) -> None:
        """End every wait. Waits have no other limit, so the owner must call this on a timeout."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    # torch calls the rest.

    def set(self, key: str, value: str | bytes) -> None:
        data = value.encode() if isinstance(value, str) else value
        self.deliver(key, data)
        if not self._closed:
            self._publish(key, data)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._values[key]

    def check(self, keys: list[str]) -> bool:
        return all(key in self._values for key in keys)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self.check(keys))
            if self._closed:
                raise ConnectionAbortedError("the rendezvous was abandoned")
