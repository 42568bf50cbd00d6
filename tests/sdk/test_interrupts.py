"""Ctrl-C, or a cancellation, at any point of a call loses nothing and harms nothing."""

import asyncio
import signal
import sys
from contextlib import suppress
from itertools import count

import numpy as np
import pytest
from support import Adder, wait_for

import tempoact
from tempoact.sdk.wakeups import Waker


@pytest.fixture(scope="module")
def runtime():
    with tempoact.serve(model=Adder(), buffer_chunks=8) as runtime:
        yield runtime


@pytest.fixture
def client(runtime):
    with tempoact.connect(runtime.address) as client:
        yield client


def at_every_point(call, results):
    """Interrupt the call where CPython could, at each place in turn, and yield after each."""

    def hook(frame, event, argument):
        nonlocal left
        if event in ("call", "c_return") and frame.f_code is not here and not (left := left - 1):
            raise KeyboardInterrupt

    here, uninterrupted = sys._getframe().f_code, 0
    for point in count(1):
        left = point
        sys.setprofile(hook)
        try:
            results.append(call())
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        uninterrupted = uninterrupted + 1 if left > 0 else 0
        if uninterrupted == 8:  # a call that must wait has more points than one that need not
            assert point > 20
            return
        yield point


def total(chunk):
    return int(chunk.data["values"][0])


def buffered(session):
    chunks = []
    with pytest.raises(tempoact.Error, match="timeout"):
        chunks.extend(session.chunks(timeout=0))
    return chunks


def test_an_interrupted_step_applies_whole_or_not_at_all_and_its_chunk_is_kept(client):
    session, neighbour, chunks = client.open(), client.open(), []
    value = {"add": 1, "image": np.zeros(100_000, np.uint8)}
    for point in at_every_point(lambda: session.step(value), chunks):
        chunks += [session.step({"add": 1}), *buffered(session)]
        assert total(neighbour.step({"add": 1})) == point
    assert sorted(map(total, chunks)) == list(range(1, len(chunks) + 1))


def test_an_interrupted_send_leaves_the_session_usable(client):
    session = client.open()
    for point in at_every_point(lambda: session.send({"add": 0, "image": np.zeros(9)}), []):
        assert total(session.step({"add": 1})) == point
        buffered(session)


@pytest.mark.parametrize("unit", ["chunks", "frames"])
def test_an_interrupted_reader_misses_nothing(client, unit):
    def read():
        for each in streams[-1]:  # after `next` has returned, an interrupt is the caller's loss
            return each
        raise AssertionError("the stream ended")

    session, taken, streams = client.open(delivery="lossless"), [], []
    session.send({"add": 1})
    streams.append(getattr(session, unit)())
    for _ in at_every_point(read, taken):
        streams.append(getattr(session, unit)())  # an exception ends a generator
        taken.append(read())
    if unit == "frames":
        taken = [4 * frame.chunk.index + frame.offset for frame in taken]
    assert [getattr(each, "index", each) for each in taken] == list(range(len(taken)))


def test_an_interrupted_control_loop_goes_on(client):
    def cycle():
        loop.reset()
        loop.prime({"add": 1})

    with client.control(action_key="values", max_age=np.inf) as loop:
        for _ in at_every_point(cycle, []):
            cycle()
            assert not loop.tick({"add": 1}).starved


def test_an_interrupted_close_can_be_repeated(runtime, client):
    def connected():
        other = tempoact.connect(runtime.address)
        other.open()
        return other

    others = [connected()]
    for _ in at_every_point(lambda: others[-1].close(), []):
        others[-1].close()
        assert client.status()["sessions"] == []
        others.append(connected())
    others[-1].close()


def test_real_signals_at_random_moments_harm_nothing(client):
    def interrupt(*_):
        if armed:
            raise KeyboardInterrupt

    session, neighbour, armed = client.open(), client.open(), False
    before = signal.signal(signal.SIGPROF, interrupt)
    signal.setitimer(signal.ITIMER_PROF, 0.001, 0.001)
    try:
        interrupts = 0
        while interrupts < 50:
            try:
                armed = True
                session.send({"add": 0, "image": np.zeros(100_000, np.uint8)})
                armed = False
            except KeyboardInterrupt:
                armed = False
                interrupts += 1
                assert total(session.step({"add": 1})) == interrupts
                assert total(neighbour.step({"add": 1})) == interrupts
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)


def test_what_a_cancelled_task_had_been_given_goes_to_the_next(runtime):
    async def main():
        async with tempoact.connect_async(runtime.address) as client:
            session = await client.open(delivery="lossless")
            reader = asyncio.ensure_future(anext(session.chunks()))
            await asyncio.sleep(0)
            tempoact.Session(client._connection, session._remote).send({"add": 1})
            wait_for(lambda: session._remote.received > 1)
            reader.cancel()
            return [(await anext(session.chunks())).index for _ in range(3)]

    assert asyncio.run(main()) == [0, 1, 2]


def test_a_wake_up_that_a_signal_cut_short_leaves_no_later_call_asleep(runtime, monkeypatch):
    wake_all = Waker.wake_all

    def lose_one(waker):
        if waker._due and asyncio.current_task() is None:
            monkeypatch.undo()
        else:
            wake_all(waker)

    async def main():
        async with tempoact.connect_async(runtime.address) as client:
            session = await client.open()
            monkeypatch.setattr(Waker, "wake_all", lose_one)
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(session.step({"add": 1}), 0.3)
            return await asyncio.wait_for(session.step({"add": 1}), 20)

    assert asyncio.run(main()).index == 1
