import random
from collections import deque

import pytest

from tempoact.actors.messages.client import Close, Fetch, Open, Piece, Reply
from tempoact.transport.wire.link import MAX_BACKLOG_BYTES, REPLY_WINDOW_BYTES, Link
from tempoact.transport.wire.payload import Payload


def joined():
    wires = deque(), deque()
    return [Link(bytes(16), wire.append) for wire in wires], wires


@pytest.mark.parametrize("seed", range(20))
def test_messages_arrive_once_and_in_order_whatever_is_lost(seed):
    chance, ((left, right), (rightward, leftward)) = random.Random(seed), joined()
    sent, received = [], []
    for turn in range(3000):
        if turn < 300:
            sent.append(chance.choice((Close(str(turn)), Piece("s", turn, Payload(b"")))))
            left.send(sent[-1])
        if turn % 10 == 0:
            left.tick()
            right.tick()
        for wire, end in ((rightward, right), (leftward, left)):
            while wire:
                packet = wire.popleft()
                if chance.random() > 0.2 and (message := end.receive(packet)):
                    received.append(message)
    for kind in (Close, Piece):
        assert [m for m in received if type(m) is kind] == [m for m in sent if type(m) is kind]


def test_control_overtakes_bulk_that_is_backed_up():
    (left, _), (wire, _) = joined()
    for number in range(100):
        left.send(Piece("s", number, Payload(b"")))
    left.send(Close("s"))
    assert [type(packet.message) for packet in wire] == [Piece] * 4 + [Close]


def test_a_peer_that_never_acknowledges_loses_its_link():
    (left, _), _ = joined()
    for _ in range(MAX_BACKLOG_BYTES // Close("s").backlog_bytes):
        left.send(Close("s"))
    assert left.failure is None
    left.send(Close("s"))
    assert "unread" in left.failure


def test_requests_wait_while_large_replies_are_unacknowledged():
    (hub, client), (to_client, to_hub) = joined()
    quarter = Payload(b"", (bytes(REPLY_WINDOW_BYTES // 4),))

    def serve():
        others = [message for _ in range(len(to_hub)) if (message := hub.receive(to_hub.popleft()))]
        while request := hub.next_request():
            hub.send(Reply(request.request, quarter))
        return others

    def read():
        messages = [client.receive(to_client.popleft()) for _ in range(len(to_client))]
        client.tick()
        return [message.request for message in messages if message]

    for number in range(10):
        client.send(Fetch(number, "s", 1, 0))
    client.send(Close("s"))
    assert (serve(), read()) == ([Close("s")], [0, 1, 2, 3])
    assert (serve(), read()) == ([], [4, 5, 6, 7])
    assert (serve(), read(), hub.failure) == ([], [8, 9], None)


def test_requests_that_wait_are_bounded_in_bytes():
    (hub, client), (_, to_hub) = joined()
    hub.send(Reply(0, Payload(b"", (bytes(REPLY_WINDOW_BYTES),))))
    for number in range(32):
        assert hub.failure is None
        client.send(Fetch(number, "s" * 2**20, 1, 0))
        assert not (hub.receive(to_hub.pop()) or hub.next_request())
    assert "unread" in hub.failure


def test_a_cancelled_transfer_makes_way_for_the_next():
    (left, right), (rightward, leftward) = joined()
    for session in "aaaaaaaabb":
        left.send(Piece(session, 0, Payload(b"")))
    left.cancel_bulk(lambda piece: piece.session == "a")
    arrived = ""
    while rightward:
        arrived += right.receive(rightward.popleft()).session
        left.receive(leftward.popleft())
    assert arrived == "aaaabb"


def test_sessions_take_turns_with_bulk_and_each_keeps_its_order():
    (left, right), (rightward, leftward) = joined()
    large = [Piece("large", number, Payload(b"")) for number in range(20)]
    small = [Open("small", b"", Payload(b"", (bytes(2**20),))), Piece("small", 0, Payload(b""))]
    for message in large + small:
        left.send(message)
    arrived = []
    while rightward:
        arrived.append(right.receive(rightward.popleft()))
        left.receive(leftward.popleft())
    assert arrived == [*large[:5], small[0], large[5], small[1], *large[6:]]
