"""The thread that waits for the store, so that the hub's loop never does."""

import queue
from collections.abc import Callable

from tempoact.actors.messages.store import Answer, Ask
from tempoact.store.databases import Location
from tempoact.store.store import Store
from tempoact.transport.threads import start_thread
from tempoact.transport.wire.codec import Message

_LAST_REQUEST_TIMEOUT_S = 2.0


class StoreThread:
    def __init__(self, location: Location, deliver: Callable[[Answer], None]) -> None:
        self._store = Store(location)
        self._deliver = deliver
        self._asks = queue.SimpleQueue[Ask | None]()  # the hub sends at most two at a time
        self._thread = start_thread("store", self._serve)

    def ask(self, ask: Message) -> None:
        assert isinstance(ask, Ask)
        self._asks.put(ask)

    def close(self) -> None:
        self._asks.put(None)
        self._thread.join(_LAST_REQUEST_TIMEOUT_S)

    def _serve(self) -> None:
        while ask := self._asks.get():
            self._deliver(self._store.answer(ask))
            del ask  # it may hold megabytes
        self._store.close()
