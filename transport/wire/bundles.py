"""What one turn sends, as few ZeroMQ messages: each of those costs more than a small packet."""

from collections.abc import Iterable, Iterator
from typing import Any

from tempoact.transport.wire.codec import MAX_BUNDLE_PACKETS, Bundle, Codec, Packet
from tempoact.transport.wire.payload import Part

_SMALL_BYTES = 8 * 1024
_MOST_BYTES = 48 * 1024  # with its framing, a bundle must fit in a header
_FRAMING_BYTES = 3


class _Pile:
    def __init__(self, link: bytes) -> None:
        self.link = link
        self.packets: list[Any] = []
        self.nbytes = 0

    def encode(self, codec: Codec) -> list[Part]:
        first, *others = self.packets
        return codec.encode(Packet(self.link, 0, 0, Bundle(self.packets))) if others else first


def encode_bundled(
    codec: Codec, outgoing: Iterable[tuple[bytes, Packet]]
) -> Iterator[tuple[bytes, list[Part]]]:
    """Yield each message with its route. The packets of one route keep their order."""
    piles: dict[bytes, _Pile] = {}
    for route, packet in outgoing:
        frames = codec.encode(packet)
        nbytes = sum(map(len, frames), _FRAMING_BYTES * len(frames))
        if not packet.may_bundle or nbytes > _SMALL_BYTES:
            if route in piles:
                yield route, piles.pop(route).encode(codec)
            yield route, frames
            continue
        pile = piles.get(route) or piles.setdefault(route, _Pile(packet.link))
        pile.packets.append(frames)
        pile.nbytes += nbytes
        if len(pile.packets) == MAX_BUNDLE_PACKETS or pile.nbytes >= _MOST_BYTES:
            yield route, piles.pop(route).encode(codec)
    for route, pile in piles.items():
        yield route, pile.encode(codec)
