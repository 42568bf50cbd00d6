"""A node: the actors that share one loop, and their links to other nodes.

It does no I/O either. A driver feeds it packets and the time, and sends what it leaves in
`outgoing`. What is addressed to one of its `handlers` goes to the driver's code.
"""

import math
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from tempoact.actors.actor import DRIVER, HUB, Actor, Alarm, Send, Spawn, Wake
from tempoact.actors.messages.client import Open
from tempoact.transport.wire.codec import Fault, Message, Packet, Reset
from tempoact.transport.wire.link import Link, next_tick

MAX_LINKS = 4096
_MAX_LINKS_PER_CONNECTION = 4  # a dialler needs one, beside those that have yet to time out
_GREETING_TIMEOUT_S = 10.0
_PATIENCE_S = 1.0  # with a silent hub, if there are others
_MOST_PATIENCE = 4  # times that

Handlers = Mapping[str, Callable[[Message], None]]


class LinkUp(Message):
    """To the node's entry actor, from a new link."""

    key: str | None = None  # None: the server's own user, without a key


class LinkDown(Message):
    cause: str
    silent: bool = False
    moves: bool = False  # the next link is to another hub


class Unread(Message):
    """To the entry actor, ahead of each Open: what the link still holds, of closed sessions too."""

    nbytes: int


class Expect(Message):
    """To a link: fail after this much silence, or never."""

    timeout_s: float | None


class HangUp(Message):
    """To a link: fail now."""

    cause: str


class MoveOn(Message):
    """To a dialler's link: give this hub up for the next. One address may stand for several."""

    cause: str


class CancelBulk(Message):
    """To a link: do not send the bulk messages of this session that still wait."""

    session: str


class Salvage(Message):
    """To a link: send what `choose` makes of the messages that an earlier one has not delivered."""

    earlier: str
    choose: Callable[[list[Message]], list[Message]]


class Receipt(Message):
    """To a link, which passes it to the entry actor once the peer has all that was sent before."""


_LINK_COMMANDS = frozenset({Expect, HangUp, MoveOn, CancelBulk, Salvage, Receipt})


@dataclass(slots=True)
class _Sender:
    """Where a link's packets go. It refers to no link, so a dropped one is freed at once."""

    node: "Node"
    route: bytes

    def transmit(self, packet: Packet) -> None:
        self.node.outgoing.append((self.route, packet))


class _Peer:
    def __init__(self, node: "Node", token: bytes, route: bytes, key: str | None) -> None:
        self.key = key
        self.timeout_s: float | None = None
        self.sender = _Sender(node, route)
        self.link = Link(token, self.sender.transmit)
        self.receipts: deque[int] = deque()  # the acknowledgements that they wait for


class Node:
    def __init__(self, actors: Mapping[str, Actor], entry: str, handlers: Handlers) -> None:
        self.actors = dict(actors)
        self.outgoing: list[tuple[bytes, Packet]] = []
        # Tests pass local messages through the codec too, to show that none needs sharing.
        self.transcode: Callable[[Message], Message] | None = None
        self.tick_phase_s = 0.0  # the simulator's hosts differ in it, as real ones' clocks do
        self._entry = entry
        self._handlers = handlers
        self._peers: dict[str, _Peer] = {}
        self._inbox: deque[tuple[str, Message, str]] = deque()
        self._alarms: dict[str, float] = {}
        self._tick_at = -math.inf
        for address in actors:
            self.tell(address, Wake())

    def tell(self, to: str, message: Message, sender: str = DRIVER) -> None:
        if to in self._peers:
            if type(message) in _LINK_COMMANDS:
                self._command_link(to, message)
            else:
                self._peers[to].link.send(message)
            return
        if self.transcode:
            message = self.transcode(message)
        if to in self._handlers:
            self._handlers[to](message)
        else:
            self._inbox.append((to, message, sender))

    def advance(self, now: float) -> float:
        """Deliver all messages, then fire due alarms. Return when the next is due."""
        if now >= self._tick_at:
            self._tick_at = next_tick(now - self.tick_phase_s) + self.tick_phase_s
            self._tick()
        while True:
            self._deliver(now)
            wake_at = self._tick_at
            for address, at in self._alarms.items():
                if at <= now:
                    del self._alarms[address]
                    self._inbox.append((address, Wake(), address))
                    break
                wake_at = min(wake_at, at)
            else:
                return wake_at

    def _deliver(self, now: float) -> None:
        inbox = self._inbox
        while inbox:
            address, message, sender = inbox.popleft()
            if address not in self.actors:
                continue
            for effect in self.actors[address].handle(message, sender, now):
                if type(effect) is Send:
                    self.tell(effect.to, effect.message, effect.on_behalf_of or address)
                elif type(effect) is Alarm:
                    self._alarms[address] = effect.at
                elif type(effect) is Spawn:
                    self.actors[effect.address] = effect.actor
                    self.tell(effect.address, Wake())
                else:
                    del self.actors[address]

    def _command_link(self, address: str, command: Message) -> None:
        peer = self._peers[address]
        match command:
            case Expect():
                peer.timeout_s = command.timeout_s
            case HangUp():
                self._drop(address, LinkDown(command.cause))
            case MoveOn():
                self._drop(address, LinkDown(command.cause, moves=True))
            case CancelBulk(session):
                peer.link.cancel_bulk(lambda bulk: getattr(bulk, "session", None) == session)
            case Salvage(earlier, choose):
                old = self._peers.get(earlier)
                for message in choose(old.link.unacked if old else []):
                    peer.link.send(message)
            case Receipt():
                peer.receipts.append(peer.link.sent)

    def _tick(self) -> None:
        for address, peer in list(self._peers.items()):
            if peer.link.failure:
                self._drop(address, LinkDown(peer.link.failure))
            elif peer.timeout_s is not None and peer.link.silent_s >= peer.timeout_s:
                self._drop(address, LinkDown(f"it was silent for {peer.timeout_s:g} s", True))
            elif peer.timeout_s is not None and peer.link.unacked_s >= 2 * peer.timeout_s:
                self._drop(address, LinkDown("it stopped acknowledging messages"))
            else:
                peer.link.tick()

    def _add(self, address: str, peer: _Peer) -> None:
        self._peers[address] = peer
        self.tell(self._entry, LinkUp(peer.key), address)

    def _drop(self, address: str, notice: LinkDown) -> None:
        del self._peers[address]
        self.tell(self._entry, notice, address)

    def _admit(self, address: str, packet: Packet, now: float) -> None:
        peer = self._peers[address]
        link, receipts = peer.link, peer.receipts
        while receipts and receipts[0] <= packet.ack:
            receipts.popleft()
            self._inbox.append((self._entry, Receipt(), address))
        if message := link.receive(packet):
            if type(message) is Open:
                self._inbox.append((self._entry, Unread(link.unacked_chunk_bytes), address))
            self._inbox.append((self._entry, message, address))
        while link.requests and address in self._peers and (request := link.next_request()):
            self._inbox.append((self._entry, request, address))
            self._deliver(now)


class Listener(Node):
    """The hub's node. It knows a peer by its link's token, whichever connection that comes by."""

    def __init__(self, actors: Mapping[str, Actor], entry: str, handlers: Handlers) -> None:
        super().__init__(actors, entry, handlers)
        self._addresses: dict[bytes, str] = {}
        self._numbers = count()

    def start_over(self, actors: Mapping[str, Actor]) -> None:
        """Be to every peer as a hub that has restarted."""
        for table in (self._peers, self._addresses, self._alarms, self._inbox):
            table.clear()
        self.actors = dict(actors)
        for address in actors:
            self.tell(address, Wake())

    def receive(self, route: bytes, key: str | None, packet: Packet, now: float) -> None:
        if packet.link not in self._addresses and packet.ack == 0:
            on_route = sum(peer.sender.route == route for peer in self._peers.values())
            if len(self._peers) >= MAX_LINKS or on_route >= _MAX_LINKS_PER_CONNECTION:
                refusal = Fault("at_capacity", "the server, or this connection, has too many links")
                self.outgoing.append((route, Packet(packet.link, 0, 0, refusal)))
                return
            newcomer = _Peer(self, packet.link, route, key)
            newcomer.timeout_s = _GREETING_TIMEOUT_S
            self._addresses[packet.link] = f"link {next(self._numbers)}"
            self._add(self._addresses[packet.link], newcomer)
        address = self._addresses.get(packet.link)
        if address is None or self._peers[address].key != key:
            self.outgoing.append((route, Packet(packet.link, 0, 0, Reset())))
            return
        self._peers[address].sender.route = route
        self._admit(address, packet, now)

    def _drop(self, address: str, notice: LinkDown) -> None:
        del self._addresses[self._peers[address].link.token]
        super()._drop(address, notice)


class Hubs(NamedTuple):
    """Those that a dialler may choose from."""

    number: int
    dial_next: Callable[[], None]
    loyalty_s: Callable[[], float]  # how long its sessions make a silent hub worth waiting for


class Dialler(Node):
    """A client's or a worker's node. Its one link is replaced whenever it fails."""

    def __init__(
        self,
        actors: Mapping[str, Actor],
        entry: str,
        handlers: Handlers,
        new_token: Callable[[], bytes],
        hubs: Hubs | None = None,
    ) -> None:
        super().__init__(actors, entry, handlers)
        self._new_token = new_token
        self._hubs = hubs
        self._unanswered = 0  # hubs in a row
        self._dial()

    @property
    def silent_s(self) -> float:
        return self._peers[HUB].link.silent_s if HUB in self._peers else 0.0

    def receive(self, route: bytes, key: str | None, packet: Packet, now: float) -> None:
        if packet.seq == 0 and type(packet.message) is Fault:
            self._inbox.append((self._entry, packet.message, HUB))
        elif HUB in self._peers and packet.link == self._peers[HUB].link.token:
            if type(packet.message) is Reset:
                self._drop(HUB, LinkDown("the hub restarted, or gave up on this link"))
            else:
                self._unanswered = 0
                self._admit(HUB, packet, now)

    def advance(self, now: float) -> float:
        wake_at = super().advance(now)
        if HUB in self._peers:
            return wake_at
        # Only now, so that nothing meant for the old link can precede the new one's greeting.
        self._dial()
        return super().advance(now)

    def _tick(self) -> None:
        if (hubs := self._hubs) and hubs.number > 1 and self.silent_s >= _PATIENCE_S:
            # Longer with each round, or no greeting would ever finish on a slow network.
            patience_s = _PATIENCE_S * min(1 + self._unanswered // hubs.number, _MOST_PATIENCE)
            if self.silent_s >= max(patience_s, hubs.loyalty_s()):
                self._unanswered += 1
                self._drop(HUB, LinkDown(f"it was silent for {self.silent_s:g} s", True, True))
        super()._tick()

    def _drop(self, address: str, notice: LinkDown) -> None:
        if self._hubs and (notice.silent or notice.moves):
            self._hubs.dial_next()
        super()._drop(address, notice)

    def _dial(self) -> None:
        self._add(HUB, _Peer(self, self._new_token(), b"", None))
