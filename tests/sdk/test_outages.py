"""What a client keeps, sends and says when its calls run out of time."""

import asyncio
from itertools import accumulate

import numpy as np
import pytest
from proxy import Proxy
from support import PATIENCE_S, Adder, Gated, wait_for

import tempoact
from tempoact.sdk import actor


def code_of(call, *arguments, **options):
    with pytest.raises(tempoact.Error) as caught:
        call(*arguments, timeout=0.01, **options)
    return caught.value.code


def test_every_step_that_times_out_applies_and_the_others_say_that_they_were_not_sent():
    model = Gated()
    with (
        tempoact.serve(model=model, input_window=3) as runtime,
        tempoact.connect(runtime.address) as client,
    ):
        session = client.open()
        model.gate.clear()
        codes = [code_of(session.step, {"add": add}) for add in (1, 2, 4, 8, 16)]
        model.gate.set()
        assert codes == ["timeout"] * 3 + ["busy"] * 2
        assert session.step({"add": 0}).data["values"][0] == 7


def test_unread_answers_hold_back_further_steps_until_they_are_read():
    model = Gated()
    with (
        tempoact.serve(model=model, buffer_chunks=1) as runtime,
        tempoact.connect(runtime.address) as client,
    ):
        session = client.open(delivery="lossless")
        model.gate.clear()
        assert [code_of(session.step, {"add": add}) for add in (1, 2)] == ["timeout"] * 2
        model.gate.set()
        wait_for(lambda: len(session._remote.playback) == 2)
        assert code_of(session.step, {"add": 4}) == "busy"
        assert next(session.chunks()).index == 0
        assert session.step({"add": 0}).data["values"][0] == 3


@pytest.mark.parametrize("init_bytes", [1, 2**19, 2**21])
def test_abandoned_opens_are_bounded_in_bytes_while_the_server_is_silent(monkeypatch, init_bytes):
    monkeypatch.setattr(actor, "_MAX_CLOSING_BYTES", 4 * (init_bytes + 2**14))
    with (
        tempoact.serve(model=Adder, lease_s=10 * PATIENCE_S) as runtime,
        Proxy(runtime.address) as proxy,
        tempoact.connect(proxy.address) as client,
    ):
        proxy.swallow()
        for _ in range(20):
            assert code_of(client.open, np.zeros(init_bytes, np.uint8)) == "timeout"
        assert len(client._actor.sessions) == 4
        proxy.cut_and_mend()
        assert client.open().step({"add": 1}).index == 0
        assert len(client.status()["sessions"]) == 1


def test_calls_that_gave_up_on_a_lost_server_do_not_reach_the_next():
    with (
        tempoact.serve(model=Adder, lease_s=1) as runtime,
        Proxy(runtime.address) as proxy,
        tempoact.connect(proxy.address) as client,
    ):
        [worker] = client.status()["workers"]
        proxy.swallow()
        wait_for(lambda: not client._actor.is_welcome)
        assert [code_of(client.open), code_of(client.drain, worker["id"])] == ["timeout"] * 2
        proxy.cut_and_mend()
        status = client.status()
        assert status["workers"][0]["state"] == "ready" and "admitted" not in status["counters"]


def test_steps_that_wait_for_room_apply_in_the_order_of_their_calls():
    async def step_all(address):
        async with tempoact.connect_async(address, timeout=PATIENCE_S) as client:
            session = await client.open()
            return await asyncio.gather(*(session.step({"add": add}) for add in range(40)))

    with tempoact.serve(model=Adder, input_window=2) as runtime:
        chunks = asyncio.run(step_all(runtime.address))
    assert [chunk.data["values"][0] for chunk in chunks] == list(accumulate(range(40)))


@pytest.mark.parametrize("read", ["chunks", "frames"])
def test_a_step_that_unread_answers_hold_back_goes_out_once_they_are_read(read):
    async def step_and_read(address):
        async with tempoact.connect_async(address, timeout=10 * PATIENCE_S) as client:
            session = await client.open(delivery="lossless")
            model.gate.clear()
            for add in (1, 2):
                with pytest.raises(tempoact.Error, match="no answer"):
                    await session.step({"add": add}, timeout=0.01)
            model.gate.set()
            wait_for(lambda: len(session._remote.playback) == 2)
            await client.status()  # all that the server had to say has come by now
            stepping = asyncio.ensure_future(session.step({"add": 4}))
            await asyncio.sleep(0)
            reader = getattr(session, read)()
            for _ in range(1 if read == "chunks" else model.chunk_items):
                await anext(reader)
            return await asyncio.wait_for(stepping, PATIENCE_S)

    model = Gated()
    with tempoact.serve(model=model, buffer_chunks=1) as runtime:
        assert asyncio.run(step_and_read(runtime.address)).data["values"][0] == 7
