import msgpack
import numpy as np
import pytest
import zmq
from hypothesis import given
from hypothesis import strategies as st

import tempoact
from tempoact.actors.messages.client import Piece
from tempoact.bench.speed.free_models import Free
from tempoact.transport.wire.bundles import encode_bundled
from tempoact.transport.wire.codec import Bundle, Codec, Packet
from tempoact.transport.wire.payload import Payload, pack

LINK = bytes(range(16))
CODEC = Codec([Piece])
RUNS = st.tuples(
    st.sampled_from([b"a", b"b"]),
    st.sampled_from([(), (0,) * 256, (7,), (4000, 4000), (70_000,)]),
    st.booleans(),
    st.sampled_from([1, 2, 70]),
)


@given(st.lists(RUNS, max_size=6))
def test_each_route_gets_its_packets_whole_and_in_order(runs):
    sent = []
    for route, sizes, may_bundle, count in runs:
        piece = Piece("s", 0, Payload(b"h", tuple(map(bytes, sizes))))
        sent += [(route, Packet(LINK, len(sent) + n, 0, piece, may_bundle)) for n in range(count)]
    received = []
    for route, frames in encode_bundled(CODEC, sent):
        packet = CODEC.decode(frames)
        is_bundle = type(packet.message) is Bundle
        for each in map(CODEC.decode, packet.message.packets) if is_bundle else [packet]:
            assert sent[each.seq][1].may_bundle or not is_bundle
            received.append((route, each.seq, each.message))
    expected = [(route, each.seq, each.message) for route, each in sent]
    assert sorted(received, key=lambda x: x[0]) == sorted(expected, key=lambda x: x[0])


def test_small_packets_share_a_message():
    packet = Packet(LINK, 1, 0, Piece("s", 0, pack(np.ones(8))), may_bundle=True)
    assert len(list(encode_bundled(CODEC, [(b"", packet)] * 100))) == 2


@pytest.mark.parametrize("reads_bundles", [False, True])
def test_only_a_client_that_asks_gets_bundles(reads_bundles):
    def header(seq, kind, fields):
        return msgpack.packb([1, LINK, seq, 0, kind, fields])

    packets = [[header(0, "Beat", {"bundles": reads_bundles})], [header(1, "Hello", {})]]
    packets += [[header(seq, "Describe", {"request": seq})] for seq in (2, 3)]
    with (
        tempoact.serve(model=Free) as server,
        zmq.Context() as context,
        context.socket(zmq.DEALER) as socket,
    ):
        socket.linger, socket.rcvtimeo = 0, 30_000
        socket.connect(server.address)
        socket.send(header(0, "Bundle", {"packets": packets}))
        kinds, bundled = [], False
        while kinds.count("Reply") < 2:
            *_, kind, fields = msgpack.unpackb(socket.recv_multipart()[0])
            bundled |= kind == "Bundle"
            inner = fields.get("packets", ())
            kinds += [kind, *(msgpack.unpackb(frames[0])[4] for frames in inner)]
    assert bundled == reads_bundles
