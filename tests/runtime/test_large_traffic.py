"""Bytes are counted rightly: much traffic wedges nothing, and what is left is freed at once."""

import asyncio
import gc
import weakref

import numpy as np
import pytest
from support import RawClient, wait_for

import tempoact
from tempoact.actors.actor import CLIENT
from tempoact.actors.messages import client as wire
from tempoact.actors.node import Dialler
from tempoact.sdk.actor import ClientActor, Invoke
from tempoact.transport import sockets
from tempoact.transport.wire.codec import Beat, Packet, Reset
from tempoact.transport.wire.payload import pack, unpack

MIB = 2**20


class Sized(tempoact.Model):
    """`init` is the state, or its size. An input gives the size of its output."""

    def open(self, init, seed):
        return {"ballast": np.full(init, seed, np.uint8) if isinstance(init, int) else init}

    def step(self, states, inputs):
        return [
            (state, {"pixels": np.full((1, each["bytes"]), state["ballast"][-1])})
            for state, each in zip(states, inputs, strict=True)
        ]


@pytest.fixture
def small_queues(monkeypatch):
    monkeypatch.setattr(sockets, "_PEER_QUEUE_BYTES", 8 * MIB)


@pytest.mark.usefixtures("small_queues")
def test_buffers_that_a_thread_keeps_do_not_count_as_queued():
    with tempoact.serve(model=Sized) as runtime, tempoact.connect(runtime.address) as client:
        # The caller keeps every chunk, the journal every input, and the worker the init.
        session = client.open(np.full(MIB, 7, np.uint8))
        value = {"bytes": MIB, "image": np.zeros(MIB, np.uint8)}
        kept = [session.step(value) for _ in range(24)]
        assert {chunk.data["pixels"].min() for chunk in kept} == {7}


@pytest.mark.usefixtures("small_queues")
def test_what_a_full_socket_queue_drops_is_sent_again():
    async def open_all(address):
        async with tempoact.connect_async(address) as client:
            inits = (np.full(2 * MIB, n, np.uint8) for n in range(24))
            sessions = await asyncio.gather(*map(client.open, inits))
            return await asyncio.gather(*(each.step({"bytes": 2 * MIB}) for each in sessions))

    with tempoact.serve(model=Sized) as runtime:
        by_tcp = runtime.address.replace("127.0.0.1", "localhost")
        chunks = asyncio.run(open_all(by_tcp))
    assert [chunk.data["pixels"].min() for chunk in chunks] == list(range(24))


def test_large_opens_wait_their_turn_and_a_closed_one_never_leaves():
    actor = ClientActor()
    actor.limits = wire.Welcome(8, 4, 64 * MIB, 10.0)
    node = Dialler({CLIENT: actor}, CLIENT, {}, lambda: bytes(16))
    node.advance(0.0)
    specs = [wire.Open(f"s{n}", b"t" * 16, pack(np.zeros(MIB, np.uint8))) for n in range(6)]
    node.tell(CLIENT, Invoke(lambda: [actor.open(spec) for spec in specs]))
    node.tell(CLIENT, Invoke(lambda: actor.close(actor.sessions["s4"])))
    node.advance(0.0)
    node.receive(b"", None, Packet(bytes(16), 0, 6, Beat()), 0.0)
    sent = [each.message for _, each in node.outgoing if hasattr(each.message, "session")]
    assert sent == [*specs[:4], wire.Close("s4"), specs[5]]


@pytest.mark.parametrize("isolation", ["thread", "process"])
def test_many_saves_restores_and_forks_at_once_end_no_session(isolation, tmp_path):
    async def work(client):
        sessions = await asyncio.gather(*(client.open(3 * MIB, seed=n) for n in range(64)))
        paths = [tmp_path / each.id for each in sessions]
        await asyncio.gather(*map(tempoact.AsyncSession.save, sessions, paths))
        copies = await asyncio.gather(
            *map(client.restore, paths), *(each.fork() for each in sessions)
        )
        chunks = await asyncio.gather(*(each.step({"bytes": 1}) for each in sessions + copies))
        return [chunk.data["pixels"].item() for chunk in chunks]

    async def main(address):
        async with tempoact.connect_async(address) as client:
            return await work(client)

    with tempoact.serve(model=Sized, isolation=isolation, workers=2, max_sessions=192) as runtime:
        assert asyncio.run(main(runtime.address)) == list(range(64)) * 3


def test_a_client_may_ask_for_more_pieces_than_its_link_holds():
    with tempoact.serve(model=Sized) as runtime, RawClient(runtime.address) as raw:
        raw.greet()
        raw.send(wire.Open("raw", b"t" * 16, pack(48 * MIB)))
        raw.receive(wire.Assigned)
        raw.send(wire.Save(0, "raw"))
        saved = unpack(raw.receive(wire.Reply).value)
        for piece in range(saved["pieces"]):
            raw.send(wire.Fetch(piece, "raw", saved["save"], piece))
        for _ in range(3):  # it acknowledges nothing for some of the link's ticks
            raw.send(Beat())
            while type(raw.codec.decode(raw.socket.recv_multipart()).message) not in (Beat, Reset):
                pass
        raw.send(Beat(resend=True))
        replies = [raw.receive(wire.Reply) for _ in range(saved["pieces"])]
    assert sum(reply.value.nbytes for reply in replies) > 48 * MIB


def test_closed_sessions_cannot_pile_up_unread_chunks():
    def open_step_and_close(name):
        """It reads, but acknowledges nothing, so the hub must keep what it has sent."""
        raw.send(wire.Open(name, b"t" * 16, pack(1)))
        answer = raw.receive((wire.Assigned, wire.Closed))
        if isinstance(answer, wire.Assigned):
            raw.send(wire.Input(name, 1, 1, "step", pack({"bytes": 60_000})))
            raw.receive(wire.Chunk)
            raw.send(wire.Close(name))
            answer = raw.receive(wire.Closed)
        return answer.code

    limits = {"max_message_bytes": 62_000, "max_connection_bytes": 62_000, "lease_s": 60}
    with tempoact.serve(model=Sized, **limits) as runtime, RawClient(runtime.address) as raw:
        raw.greet()
        raw.acknowledges = False
        codes = [open_step_and_close(f"s{n}") for n in range(20)]
        assert codes == ["closed"] * 18 + ["busy"] * 2
        raw.acknowledges = True
        assert open_step_and_close("again") == "closed"


def test_a_large_description_costs_no_session():
    class Exemplary(Sized):
        example_init = np.ones(40 * MIB, np.uint8)

    with tempoact.serve(model=Exemplary) as runtime, tempoact.connect(runtime.address) as client:
        session = client.open(1)
        assert client.describe()["example_init"].shape == (40 * MIB,)
        session.send({"bytes": 1})
        assert next(each for each in session.frames() if each.chunk.index == 2)


def test_a_vanished_clients_chunks_are_freed_without_the_collector():
    def chunks():
        return sum(type(each) is wire.Chunk for each in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        before = chunks()
        with tempoact.serve(model=Sized, lease_s=2) as runtime:
            with RawClient(runtime.address) as raw:
                raw.greet()
                raw.send(wire.Open("raw", b"t" * 16, pack(1)))
                raw.receive(wire.Assigned)
                raw.send(wire.Input("raw", 1, 1, "step", pack({"bytes": MIB})))
                raw.receive(wire.Chunk)  # and never acknowledges it
            wait_for(lambda: chunks() == before)
    finally:
        gc.enable()


def test_a_failed_call_keeps_its_input_in_no_cycle(monkeypatch):
    def pack_and_watch(value):
        payload = pack(value)
        packed.append(weakref.ref(payload.parts[0].obj))
        return payload

    packed = []
    monkeypatch.setattr("tempoact.sdk.blocking.pack", pack_and_watch)
    gc.disable()
    try:
        with (
            tempoact.serve(model=Sized, isolation="process") as runtime,
            tempoact.connect(runtime.address) as client,
        ):
            session = client.open(1)
            try:
                session.step({"image": np.zeros(MIB, np.uint8)})
            except tempoact.Error as error:
                assert error.code == "model_error"
            session.step({"bytes": 1, "image": np.zeros(MIB, np.uint8)})
            wait_for(lambda: packed[0]() is None)
    finally:
        gc.enable()
