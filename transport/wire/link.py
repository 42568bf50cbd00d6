"""One end of a link: messages arrive once and in order, or the link fails as a whole.

ZeroMQ loses messages when it reconnects or a peer's queue is full, but never reorders them. So a
gap in the numbering proves a loss, and nothing is resent on a guess. Beats carry the last number
sent, which exposes a lost tail.
"""

from collections import OrderedDict, deque
from collections.abc import Callable
from itertools import filterfalse

from msgspec import Struct

from tempoact.transport.wire.codec import Beat, Message, Packet

TICK_S = 0.25
MAX_BACKLOG_BYTES = 32 * 2**20
REPLY_WINDOW_BYTES = 8 * 2**20
_BULK_WINDOW = 4  # bulk messages in flight: all that can stand in front of an urgent one


def next_tick(now: float) -> float:
    """All timers of a host tick together, since waking costs more than a tick's work."""
    return (now // TICK_S + 1) * TICK_S


class _Sent(Struct, gc=False):
    message: Message
    tick: int


class Link:
    def __init__(self, token: bytes, transmit: Callable[[Packet], None]) -> None:
        self.token = token
        self.silent_s = 0.0  # counted in ticks, so that our own stall is not the peer's silence
        self.failure: str | None = None
        self.unacked_chunk_bytes = 0
        self.sent = 0
        self._transmit = transmit
        self._received = 0
        self._unacked: deque[_Sent] = deque()
        self._ticks = 0
        self._backlog_bytes = 0
        self._reply_bytes = 0
        self.requests: deque[Message] = deque()  # received, and waiting for room to be answered
        self._bulk_waiting = OrderedDict[str, deque[Message]]()  # by session; they take turns
        self._bulk_in_flight = 0
        self._asked_this_tick = False
        self._resent_this_tick = False
        self._may_bundle = False

    @property
    def unacked_s(self) -> float:
        """The age of the oldest message that the peer has not acknowledged."""
        return (self._ticks - self._unacked[0].tick) * TICK_S if self._unacked else 0.0

    @property
    def unacked(self) -> list[Message]:
        return [sent.message for sent in self._unacked]

    def send(self, message: Message) -> None:
        if message.bulk:
            self._bulk_waiting.setdefault(getattr(message, "session", ""), deque()).append(message)
            self._release_bulk()
        else:
            self._number(message)

    def cancel_bulk(self, is_obsolete: Callable[[Message], bool]) -> None:
        """Forget bulk messages that have not left yet."""
        for session, waiting in list(self._bulk_waiting.items()):
            self._bulk_waiting[session] = deque(filterfalse(is_obsolete, waiting))
            if not self._bulk_waiting[session]:
                del self._bulk_waiting[session]

    def receive(self, packet: Packet) -> Message | None:
        """Return the packet's message if it is the next one, unless `next_request` will."""
        self.silent_s = 0.0
        message = packet.message
        self._acknowledge(packet.ack)
        if type(message) is Beat:
            self._may_bundle = message.bundles
            if message.resend:
                self._resend(packet.ack)
        elif packet.seq == self._received + 1:
            self._received += 1
            if message.bulk:
                self._beat()
            if not message.large_reply:
                return message
            self.requests.append(message)
            self._add_to_backlog(message)
        if packet.seq > self._received and not self._asked_this_tick:
            self._asked_this_tick = True
            self._beat(resend=True)
        return None

    def next_request(self) -> Message | None:
        """Return a request for which there is room. Send its reply before asking for another."""
        if not self.requests or self._reply_bytes >= REPLY_WINDOW_BYTES:
            return None
        self._backlog_bytes -= self.requests[0].backlog_bytes
        return self.requests.popleft()

    def tick(self) -> None:
        """Call every TICK_S."""
        self.silent_s += TICK_S
        self._ticks += 1
        self._asked_this_tick = self._resent_this_tick = False
        self._beat()

    def _number(self, message: Message) -> None:
        self.sent += 1
        self._unacked.append(_Sent(message, self._ticks))
        self._add_to_backlog(message)
        self._reply_bytes += message.reply_bytes
        self.unacked_chunk_bytes += message.chunk_bytes
        self._transmit(Packet(self.token, self.sent, self._received, message, self._may_bundle))

    def _add_to_backlog(self, message: Message) -> None:
        self._backlog_bytes += message.backlog_bytes
        if self._backlog_bytes > MAX_BACKLOG_BYTES:
            self.failure = f"it left more than {MAX_BACKLOG_BYTES} bytes of messages unread"

    def _acknowledge(self, ack: int) -> None:
        while self._unacked and self.sent - len(self._unacked) < ack:
            message = self._unacked.popleft().message
            self._backlog_bytes -= message.backlog_bytes
            self._reply_bytes -= message.reply_bytes
            self.unacked_chunk_bytes -= message.chunk_bytes
            self._bulk_in_flight -= message.bulk
        if self._bulk_waiting:
            self._release_bulk()

    def _release_bulk(self) -> None:
        while self._bulk_waiting and self._bulk_in_flight < _BULK_WINDOW:
            session, waiting = self._bulk_waiting.popitem(last=False)
            message = waiting.popleft()
            if waiting:
                self._bulk_waiting[session] = waiting
            self._bulk_in_flight += 1
            self._number(message)

    def _resend(self, ack: int) -> None:
        if ack < self.sent - len(self._unacked):
            self.failure = "it forgot messages that it had acknowledged"
        elif not self._resent_this_tick:
            self._resent_this_tick = True
            for seq, sent in enumerate(self._unacked, start=ack + 1):
                self._transmit(Packet(self.token, seq, self._received, sent.message))

    def _beat(self, resend: bool = False) -> None:
        beat = Beat(resend, bundles=True)
        self._transmit(Packet(self.token, self.sent, self._received, beat, self._may_bundle))
