"""The offers of one priority, by deadline."""

from bisect import bisect_left
from itertools import count, islice

from tempoact.actors.messages.local import Offer

# Equal deadlines go in order of arrival, so that the members of one late batch keep taking turns.
_Entry = tuple[float, int, Offer]


class DeadlineQueue:
    def __init__(self) -> None:
        self._order: list[_Entry] = []
        self._entries: dict[str, _Entry] = {}
        self._eager: dict[str, _Entry] = {}
        self._arrivals = count()

    def __len__(self) -> int:
        return len(self._order)

    def add(self, address: str, offer: Offer) -> int:
        """Return how many offers are more urgent."""
        entry = self._entries[address] = (offer.deadline, next(self._arrivals), offer)
        position = bisect_left(self._order, entry)
        self._order.insert(position, entry)
        if offer.eager:
            self._eager[address] = entry
        return position

    def remove(self, address: str) -> Offer:
        deadline, arrival, offer = self._entries.pop(address)
        del self._order[bisect_left(self._order, (deadline, arrival))]
        self._eager.pop(address, None)
        return offer

    def front(self, most: int) -> list[Offer]:
        """The most urgent offers, and the eager ones however far back they stand."""
        front = self._order[:most]
        if len(self._order) > most:
            eager = islice(self._eager.values(), most)
            front += sorted(entry for entry in eager if entry[:2] > front[-1][:2])
        return [offer for _, _, offer in front]
