"""Clients that break the protocol, flood, never read or vanish cost only themselves."""

import gc
import tracemalloc
from itertools import islice

import msgpack
import numpy as np
import pytest
from support import Adder, Gated, RawClient, wait_for

import tempoact
from tempoact.actors.hub.core import members
from tempoact.actors.messages import client as wire
from tempoact.actors.worker.session import SessionActor
from tempoact.sdk.remote import RemoteSession
from tempoact.transport.wire.codec import Beat, Fault, Reset
from tempoact.transport.wire.payload import Payload, pack

ADD = pack({"add": 1})


@pytest.fixture(scope="module")
def runtime():
    with tempoact.serve(model=Adder(), max_message_bytes=2**20) as runtime:
        yield runtime


@pytest.fixture
def neighbour(runtime):
    """A session that must be none the worse afterwards."""
    with tempoact.connect(runtime.address) as client, client.open() as session:
        session.step({"add": 1})
        yield session
        chunk = session.step({"add": 1})
        assert (chunk.index, chunk.data["values"][0]) == (1, 2)


@pytest.fixture
def raw(runtime, neighbour):
    with RawClient(runtime.address) as raw:
        raw.greet()
        yield raw
        raw.send(wire.Goodbye(99))
        raw.receive(wire.Reply)  # so the link has stayed in step


@pytest.mark.parametrize(
    ("frames", "code"),
    [
        ([b""], "bad_message"),
        ([b"\xc1junk", b"more"], "bad_message"),
        ([b"\x91" * 5000], "bad_message"),
        ([msgpack.packb({"type": "Hello"})], "bad_message"),
        ([msgpack.packb([2, "anything"])], "unsupported_version"),
        ([bytes(200_000)], "too_large"),
    ],
    ids=range(6),
)
def test_junk_is_answered(raw, frames, code):
    raw.socket.send_multipart(frames)
    assert raw.receive(Fault).code == code


@pytest.mark.parametrize(
    ("name", "fields", "parts", "code", "named"),
    [
        ("Dance", {}, 0, "unknown_type", "Dance"),
        ("Close", {}, 0, "bad_message", "'session' is missing"),
        ("Close", {"session": 3}, 0, "bad_message", "'session' must be text"),
        ("Close", {"session": "s"}, 1, "bad_message", "no field names"),
        ("Close", {"session": "s"}, 2000, "too_large", "frames"),
        ("Drop", {"session": "s"}, 0, "forbidden", "Drop"),
        ("Shutdown", {}, 0, "unknown_type", "Shutdown"),
    ],
)
def test_a_bad_message_is_named(raw, name, fields, parts, code, named):
    raw.seq += 1
    header = msgpack.packb([1, raw.link, raw.seq, raw.ack, name, fields])
    raw.socket.send_multipart([header, *[b"x"] * parts])
    fault = raw.receive(Fault)
    assert fault.code == code
    assert named in fault.message


def test_another_clients_session_is_out_of_reach(raw, neighbour):
    raw.send(wire.Input(neighbour.id, 1, 50, "step", ADD))
    assert raw.receive(wire.Refused).code == "unknown_session"
    raw.send(wire.Close(neighbour.id))
    assert raw.receive(Fault).code == "unknown_session"
    raw.send(wire.Save(1, neighbour.id))
    assert raw.receive(wire.Reply).code == "unknown_session"
    for theft in (
        wire.Resume(neighbour.id, b"t" * 16, 1, 1),
        wire.Open("mine", b"t" * 16, pack(None), parent=neighbour.id),
    ):
        raw.send(theft)
        assert raw.receive(wire.Closed).code == "unknown_session"


@pytest.mark.parametrize(
    ("value", "code"),
    [(pack(np.zeros(2**20 + 1, np.uint8)), "too_large"), (Payload(b"\xc1"), "bad_message")],
    ids=range(2),
)
def test_a_bad_value_is_refused_and_the_session_goes_on(raw, value, code):
    raw.open()
    raw.send(wire.Input("raw", 1, 1, "step", value))
    assert raw.receive(wire.Refused).code == code
    raw.send(wire.Input("raw", 1, 2, "step", ADD))
    assert raw.receive(wire.Chunk).index == 0


def test_a_repeated_input_is_applied_once(raw):
    raw.open()
    for input_id in (1, 1, 2):
        raw.send(wire.Input("raw", 1, input_id, "step", ADD))
    assert [raw.receive(wire.Chunk).input_id for _ in range(2)] == [1, 2]


def test_a_session_can_be_resumed_on_a_new_link_by_its_token(runtime, raw):
    with RawClient(runtime.address) as old:
        old.greet()
        old.open()
        old.send(wire.Input("raw", 1, 1, "step", ADD))
        old.receive(wire.Chunk)
    raw.send(wire.Resume("raw", b"t" * 16, 1, 0))
    assert raw.receive(wire.Assigned).epoch == 2
    assert raw.receive(wire.Chunk).index == 0


def test_an_unknown_link_is_told_to_start_again(runtime):
    with RawClient(runtime.address) as raw:
        raw.seq = raw.ack = 5
        raw.send(wire.Status(1))
        assert raw.receive(Reset) == Reset()


def test_a_client_that_never_reads_is_held_at_its_window(runtime, raw):
    raw.open()
    raw.send(wire.Report("raw", 0, 10**9))
    raw.send(wire.Input("raw", 1, 1, "hold", ADD))
    with tempoact.connect(runtime.address) as client, client.open(delivery="lossless") as other:
        other.send({"add": 1})
        for _ in islice(other.frames(), 100):  # time for 25 chunks
            raw.send(Beat())
        made = {each["id"]: each["next_index"] for each in client.status()["sessions"]}
    assert made["raw"] == 4


def test_a_flood_of_steps_is_pushed_back_and_control_still_passes():
    model = Gated()
    with tempoact.serve(model=model) as runtime, RawClient(runtime.address) as raw:
        window = raw.greet().input_window
        raw.open()
        model.gate.clear()
        for input_id in range(1, 501):
            raw.send(wire.Input("raw", 1, input_id, "step", ADD))
        refusals = [raw.receive(wire.Refused) for _ in range(500 - window)]
        assert [each.input_id for each in refusals] == list(range(window + 1, 501))
        assert {each.code for each in refusals} == {"busy"}
        raw.send(wire.Close("raw"))
        assert raw.receive(wire.Closed).reason == "closed"
        model.gate.set()


def test_a_flood_through_the_sdk_leaves_memory_bounded(runtime, neighbour):
    with tempoact.connect(runtime.address) as client:
        session, value = client.open(), {"add": 1, "ballast": np.zeros(500_000, np.uint8)}
        tracemalloc.start()
        try:
            for _ in range(2000):  # a gigabyte
                newest = session.send(value)
            _, peak_bytes = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert any(chunk.input_id == newest for chunk in session.chunks())
    assert peak_bytes < 150e6


def test_messages_beyond_the_rate_limit_are_refused():
    with (
        tempoact.serve(model=Adder(), max_messages_per_s=2000) as runtime,
        RawClient(runtime.address) as raw,
    ):
        raw.greet()
        for number in range(1000):
            raw.send(wire.Status(number))
        codes = [raw.receive(wire.Reply).code for _ in range(1000)]
    assert codes[0] is None
    assert "rate_limited" in codes


def test_a_vanished_client_loses_its_lease():
    model = Gated()
    with tempoact.serve(model=model, lease_s=2) as runtime:
        with RawClient(runtime.address) as raw:
            raw.greet()
            raw.open()
        wait_for(lambda: model.open_states == 0)
        with tempoact.connect(runtime.address) as client:
            assert client.status()["closed"][0]["reason"] == "lease_expired"


def test_nothing_remains_after_a_thousand_sessions():
    def survivors():
        gc.collect()
        return sum(
            type(each) in (SessionActor, members.Session, RemoteSession)
            for each in gc.get_objects()
        )

    def cycle(client, seed):
        with client.open(seed=seed) as session:
            session.step({"add": 1})
            session.send({"add": 1})

    model, before = Gated(), survivors()
    with tempoact.serve(model=model) as runtime, tempoact.connect(runtime.address) as client:
        for seed in range(1000):
            cycle(client, seed)
        wait_for(lambda: model.open_states == 0 and survivors() <= before)
        status = client.status()
        assert (status["sessions"], status["workers"][0]["sessions"]) == ([], 0)
        assert status["counters"]["closed_closed"] == 1000
