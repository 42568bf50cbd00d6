import random
from collections import deque

import pytest

from tempoact.actors.messages.client import Close, Piece, Reply
from tempoact.transport.link import MAX_BACKLOG_BYTES, Link
from tempoact.transport.payload import Payload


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
    reply = Reply(1, Payload(bytes(MAX_BACKLOG_BYTES // 4)))
    for _ in range(3):
        left.send(reply)
    assert left.failure is None
    left.send(reply)
    assert "unread" in left.failure
