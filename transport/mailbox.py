"""A bounded mailbox, and the credit that keeps its sender from overfilling it."""

from collections import deque
from typing import Generic, Protocol, TypeVar

from tempoact.errors import Error


class _Numbered(Protocol):
    @property
    def id(self) -> int: ...


Item = TypeVar("Item", bound=_Numbered)


class Mailbox(Generic[Item]):
    """Items with growing ids: a queue where each counts, then a slot where the newest wins.

    The sender's `Credit` bounds the queue. An item in the slot returns its credit at once.
    """

    def __init__(self, capacity: int) -> None:
        self.queue: deque[Item] = deque()
        self.newest: Item | None = None
        self.last_id = 0
        self._capacity = capacity

    def is_repeat(self, item: Item) -> bool:
        return item.id <= self.last_id

    def enqueue(self, item: Item) -> None:
        """Queue an item, which also supersedes the one in the slot."""
        if len(self.queue) >= self._capacity:
            raise Error("busy", f"{self._capacity} inputs are already waiting")
        self.queue.append(item)
        self.replace(None, item.id)

    def replace(self, item: Item | None, item_id: int) -> None:
        self.newest = item
        self.last_id = item_id

    @property
    def head(self) -> Item | None:
        return self.queue[0] if self.queue else self.newest

    @property
    def ack(self) -> int:
        """Items up to this id no longer take up room."""
        return self.queue[0].id - 1 if self.queue else self.last_id


class Credit:
    """The sender's count of the items that may still be in a mailbox."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._unacked: deque[int] = deque()
        self.ack = 0

    def __len__(self) -> int:
        return len(self._unacked)

    @property
    def available(self) -> bool:
        return len(self._unacked) < self._capacity

    def spend(self, item_id: int) -> None:
        if item_id > self.ack:
            self._unacked.append(item_id)

    def refund(self, ack: int) -> None:
        self.ack = max(self.ack, ack)
        while self._unacked and self._unacked[0] <= ack:
            self._unacked.popleft()

    def cancel(self, item_id: int) -> None:
        """Refund one item that never reached the mailbox."""
        if item_id in self._unacked:
            self._unacked.remove(item_id)

    def reset(self) -> None:
        self._unacked.clear()
        self.ack = 0
