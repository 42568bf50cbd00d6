"""The bytes of the chunks that each connection has yet to report, and the offers that they stop.

The hub holds a chunk no longer than its worker does, so this bounds both.
"""

from collections import Counter

from tempoact.actors.messages.local import Offer, Unreported


class Backlog:
    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.parked: dict[str, Offer] = {}
        self._unreported: dict[str, Unreported] = {}
        self._held_bytes: Counter[str] = Counter()

    def note(self, address: str, unreported: Unreported) -> None:
        if old := self._unreported.pop(address, None):
            self._held_bytes[old.connection] -= old.nbytes
            if not self._held_bytes[old.connection]:
                del self._held_bytes[old.connection]
        if unreported.nbytes:
            self._unreported[address] = unreported
            self._held_bytes[unreported.connection] += unreported.nbytes

    def stops(self, offer: Offer) -> bool:
        share = offer.backlog_share
        return share is not None and self._held_bytes[offer.connection] >= share * self.limit_bytes

    def release(self) -> list[Offer]:
        """Take out the parked offers that have room again."""
        ready = [address for address, offer in self.parked.items() if not self.stops(offer)]
        return [self.parked.pop(address) for address in ready]
