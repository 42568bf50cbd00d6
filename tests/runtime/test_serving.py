"""What a user of `serve` and `connect` can rely on."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice

import numpy as np
import pytest
from support import Adder, Gated, wait_for

import tempoact


@contextmanager
def serving(model, **overrides):
    with (
        tempoact.serve(model=model, **overrides) as runtime,
        tempoact.connect(runtime.address) as c,
    ):
        yield c


@pytest.fixture(scope="module", params=["thread", "process"])
def runtime(request):
    with tempoact.serve(model="support:Adder", workers=2, isolation=request.param) as runtime:
        yield runtime


@pytest.fixture
def client(runtime):
    with tempoact.connect(runtime.address) as client:
        yield client


def total(chunk):
    return int(chunk.data["values"].flat[0])


def record(client, session):
    return next(each for each in client.status()["sessions"] if each["id"] == session.id)


def test_a_step_applies_one_input_and_names_it(client):
    with client.open(seed=7) as session:
        chunks = [session.step({"add": n}) for n in (1, 2, 3)]
    assert [(c.index, c.input_id, total(c)) for c in chunks] == [(0, 1, 8), (1, 2, 10), (2, 3, 13)]
    assert all(c.timing.compute_s > 0 and c.timing.queue_s >= 0 for c in chunks)
    assert session.close_reason == "closed"


def test_a_streamed_input_holds_until_it_is_replaced(client):
    session = client.open(delivery="lossless")
    first = session.send({"add": 1})
    frames = list(islice(session.frames(), 12))
    assert [int(frame["values"]) for frame in frames] == [1] * 4 + [2] * 4 + [3] * 4
    assert {frame.input_id for frame in frames} == {first}
    second = session.send({"add": 1000})
    chunk = next(chunk for chunk in session.chunks() if chunk.input_id == second)
    assert total(chunk) == 1000 + chunk.index


def test_a_paused_session_makes_nothing_and_resumes_where_it_was(client):
    session, clock = client.open(delivery="lossless"), client.open()
    session.send({"add": 1})
    next(session.chunks())
    session.pause()
    marker = session.step({"add": 0})  # answered after whatever was under way
    clock.send({"add": 1})
    assert len(list(islice(clock.frames(), 20))) == 20
    assert session.step({"add": 0}).index == marker.index + 1


def test_latest_drops_the_oldest_whole_chunks_and_counts_them(client):
    session = client.open(delivery="latest")
    session.send({"add": 1})
    wait_for(lambda: session.dropped_chunks >= 3)
    session.pause()
    end = session.step({"add": 0}).index
    assert [chunk.index for chunk in islice(session.chunks(), 4)] == list(range(end - 4, end))
    assert session.dropped_chunks == end - 4


def test_lossless_holds_back_that_session_alone(client):
    slow, neighbour = client.open(delivery="lossless"), client.open()
    slow.send({"add": 1})
    wait_for(lambda: record(client, slow)["next_index"] == 4)
    neighbour.send({"add": 1})
    assert len(list(islice(neighbour.frames(), 40))) == 40
    assert record(client, slow)["next_index"] == 4
    assert [chunk.index for chunk in islice(slow.chunks(), 30)] == list(range(30))


def test_the_model_can_end_a_stream(client):
    session = client.open()
    session.send({"add": 5, "end": True})
    assert [int(frame["values"]) for frame in session.frames()] == [5] * 4
    assert session.close_reason == "end_of_stream"
    assert client.status()["closed"][-1]["reason"] == "end_of_stream"
    with pytest.raises(tempoact.Error, match="ended the stream"):
        session.step({"add": 1})


@pytest.mark.parametrize(
    ("value", "code", "named"),
    [
        ({"sub": 1}, "bad_input", "needs the key 'add'"),
        ({"add": 1, "raise": "oops"}, "model_error", "RuntimeError: oops"),
        ({"add": 1, "output": 3}, "model_error", "must be a dict"),
        ({"add": 1, "output": {"a": np.ones(2), "b": np.ones(3)}}, "model_error", "first axis"),
        ({"add": object()}, "bad_input", "cannot be sent"),
        ({"add": np.zeros(65 * 2**20, np.uint8)}, "too_large", "the limit is"),
    ],
    ids=range(6),
)
def test_a_bad_step_names_its_cause_and_changes_nothing(client, value, code, named):
    session = client.open(seed=1)
    with pytest.raises(tempoact.Error, match=named) as caught:
        session.step(value)
    assert caught.value.code == code
    chunk = session.step({"add": 1})
    assert (chunk.index, total(chunk)) == (0, 2)


def test_a_refused_streamed_input_is_raised_and_the_last_good_one_holds(client):
    session = client.open()
    good = session.send({"add": 1})
    session.send({"sub": 1})
    with pytest.raises(tempoact.Error, match="needs the key"):
        list(session.frames())
    assert {chunk.input_id for chunk in islice(session.chunks(), 8)} == {good}


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"init": "bad"}, "init is bad"),
        ({"seed": "x"}, "'seed'"),
        ({"seed": 2**80}, "range"),
        ({"delivery": "sometimes"}, "'delivery'"),
        ({"rate": 0}, "rate"),
    ],
)
def test_a_bad_open_names_its_cause(client, arguments, named):
    with pytest.raises(tempoact.Error, match=named) as caught:
        client.open(**arguments)
    assert caught.value.code == "bad_input"
    assert client.status()["sessions"] == []


def test_threads_can_share_a_client_and_a_session(client):
    shared = client.open()

    def work(seed):
        with client.open(seed=seed) as own:
            totals = [total(own.step({"add": 1})) for _ in range(20)]
        assert totals == list(range(seed + 1, seed + 21))
        return [total(shared.step({"add": 1})) for _ in range(20)]

    with ThreadPoolExecutor(12) as pool:
        totals = [each for some in pool.map(work, range(12)) for each in some]
    assert sorted(totals) == list(range(1, 241))


def test_closing_a_client_wakes_its_waiters_and_frees_its_sessions(runtime, client):
    other = tempoact.connect(runtime.address)
    session = other.open()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(list, session.frames())
        other.close()
        assert waiting.result() == []
    assert client.status()["sessions"] == []
    with pytest.raises(tempoact.Error, match="closed"):
        other.status()


def test_the_asyncio_twin(runtime, tmp_path):
    async def play(client, seed):
        async with await client.open(seed=seed) as session:
            assert total(await session.step({"add": 1})) == seed + 1
            await client.migrate(session.id, "w1")
            await session.save(tmp_path / str(seed))
            for copy in (await session.fork(), await client.restore(tmp_path / str(seed))):
                assert total(await copy.step({"add": 10})) == seed + 11
            await session.send({"add": 1})
            async for frame in session.frames():
                if frame["values"] >= seed + 3:
                    break
            await session.pause()
            return session.worker

    async def main():
        async with tempoact.connect_async(runtime.address) as client:
            workers = await asyncio.gather(*(play(client, seed) for seed in range(6)))
            idle = await client.open()
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(anext(idle.chunks()), 0.01)
            assert total(await idle.step({"add": 3})) == 3
            return workers

    assert asyncio.run(main()) == ["w1"] * 6


def test_jpeg_frames_are_decoded_by_the_client(client):
    video = np.broadcast_to(np.linspace(0, 255, 32, dtype=np.uint8)[:, None], (3, 24, 32, 3))
    chunk = client.open(encoding="jpeg").step({"add": 0, "output": {"frames": video, "n": 3}})
    assert chunk.data["n"] == 3
    assert 0 < np.abs(chunk.data["frames"].astype(int) - video).max() < 8


def queue_behind_a_step(model, client, pool, sessions, inputs):
    """Hold the executor in one step until all of `sessions` have offered theirs."""
    blocker = client.open("blocker")
    model.gate.clear()
    blocked = pool.submit(blocker.step, {"add": 0})
    wait_for(lambda: model.batches)
    steps = [pool.submit(s.step, value) for s, value in zip(sessions, inputs, strict=True)]
    wait_for(lambda: all(record(client, s)["unacknowledged_inputs"] for s in sessions))
    with pytest.raises(tempoact.Error):  # refused on the worker's loop, after the others arrived
        blocker.step("not an input")
    model.gate.set()
    blocked.result()
    return steps


def test_compatible_sessions_share_a_batch():
    model = Gated()
    with serving(model, max_batch=3) as client, ThreadPoolExecutor(8) as pool:
        sessions = [client.open(kind) for kind in "aabaab"]
        inputs = [{"add": 1 if kind == "a" else 2} for kind in "aabaab"]
        steps = queue_behind_a_step(model, client, pool, sessions, inputs)
        assert [total(step.result()) for step in steps] == [1, 1, 2, 1, 1, 2]
    assert all(len(set(batch)) == 1 and len(batch) <= 3 for batch in model.batches)
    assert len(model.batches) < 7


class Leisurely(Gated):
    rate = 0.01  # so that no deadline ever shrinks a batch


def test_a_failed_batch_is_retried_one_by_one():
    model = Leisurely()
    with serving(model) as client, ThreadPoolExecutor(8) as pool:
        sessions = [client.open() for _ in range(3)]
        inputs = [{"add": 1}, {"add": 2, "raise": "oops"}, {"add": 3}]
        good, bad, other = queue_behind_a_step(model, client, pool, sessions, inputs)
        assert (total(good.result()), bad.exception().code, total(other.result())) == (
            1,
            "model_error",
            3,
        )
    assert sorted(map(len, model.batches)) == [1, 1, 1, 1, 3]


def test_running_out_of_memory_shrinks_the_batch_and_loses_nobody():
    class Cramped(Leisurely):
        def step(self, states, inputs):
            if len(states) > 2:
                raise MemoryError
            return super().step(states, inputs)

    model = Cramped()
    with serving(model) as client, ThreadPoolExecutor(8) as pool:
        sessions = [client.open() for _ in range(3)]
        steps = queue_behind_a_step(model, client, pool, sessions, [{"add": 1}] * 3)
        assert [total(step.result()) for step in steps] == [1, 1, 1]
        wait_for(lambda: client.status()["workers"][0]["max_batch"] == 2)


def test_status_and_connecting_never_wait_for_the_model():
    model = Gated()
    with tempoact.serve(model=model) as runtime, tempoact.connect(runtime.address) as client:
        session = client.open()
        model.gate.clear()
        with pytest.raises(tempoact.Error) as caught:
            session.step({"add": 1}, timeout=0.05)
        assert caught.value.code == "timeout"
        with tempoact.connect(runtime.address) as other:
            assert other.status()["sessions"][0]["id"] == session.id
        model.gate.set()
        assert total(next(session.chunks())) == 1  # the input that timed out is not lost


def test_the_newest_input_is_read_at_dispatch():
    model = Gated()
    with serving(model) as client, ThreadPoolExecutor(2) as pool:
        session, blocker = client.open(), client.open("blocker")
        model.gate.clear()
        pool.submit(blocker.step, {"add": 0})
        wait_for(lambda: model.batches)
        newest = [session.send({"add": n}) for n in (1, 2, 3)][-1]
        with pytest.raises(tempoact.Error):
            blocker.step("not an input")
        model.gate.set()
        chunk = next(session.chunks())
        assert (chunk.input_id, total(chunk)) == (newest, 3)


def test_commit_runs_after_the_outputs_have_left():
    class Committing(Gated):
        def step(self, states, inputs):
            return Adder.step(self, states, inputs)

        def commit(self, states):
            assert self.gate.wait(30)
            states[0]["total"] = states[0]["total"] * 10

    model = Committing()
    with serving(model) as client:
        session = client.open()
        model.gate.clear()
        assert total(session.step({"add": 1})) == 1
        model.gate.set()
        assert total(session.step({"add": 1})) == 11


def test_a_model_may_reuse_its_output_buffer():
    class Reusing(Adder):
        buffer = np.zeros((4, 25_000))

        def step(self, states, inputs):
            self.buffer[:] = inputs[0]["add"]
            return [(states[0], {"values": self.buffer})]

    with serving(Reusing()) as client:
        session = client.open()
        chunks = [session.step({"add": n}) for n in range(3)]
        assert [total(chunk) for chunk in chunks] == [0, 1, 2]


def test_at_capacity_a_client_is_refused_or_queued():
    with (
        serving(Adder(), max_sessions=1, admission_queue=1) as client,
        ThreadPoolExecutor(1) as pool,
    ):
        first = client.open()
        with pytest.raises(tempoact.Error, match="admission queue") as caught:
            client.open(timeout=0.3)
        assert caught.value.code == "timeout"
        waiting = pool.submit(client.open, seed=5)
        wait_for(lambda: [s["state"] for s in client.status()["sessions"]] == ["idle", "queued"])
        with pytest.raises(tempoact.Error, match="queue is full") as caught:
            client.open()
        assert caught.value.code == "at_capacity"
        first.close()
        assert total(waiting.result().step({"add": 1})) == 6


def test_sessions_end_with_a_reason_when_the_server_shuts_down():
    runtime = tempoact.serve(model=Adder())
    with tempoact.connect(runtime.address) as client:
        session = client.open()
        runtime.close()
        with pytest.raises(tempoact.Error, match="shut down"):
            next(session.frames())
        assert session.close_reason == "shutdown"
        with pytest.raises(tempoact.Error) as caught:
            client.status(timeout=0.1)
        assert caught.value.code == "timeout"


def test_a_chunk_without_items_is_delivered_but_plays_no_frame(client):
    value = {"add": 0, "end": True, "output": {"items": np.zeros(0), "score": 3}}
    for_chunks, for_frames = client.open(), client.open()
    for_chunks.send(value)
    for_frames.send(value)
    assert [chunk.data["score"] for chunk in for_chunks.chunks()] == [3]
    assert list(for_frames.frames()) == []


def test_the_answer_to_a_cancelled_step_is_not_lost(runtime):
    async def main():
        async with tempoact.connect_async(runtime.address) as client:
            session = await client.open()
            step = asyncio.ensure_future(session.step({"add": 1}))
            await asyncio.sleep(0)
            wait_for(lambda: session._remote.received)  # it has arrived, but the task has not run
            step.cancel()
            await asyncio.wait([step])
            return await anext(session.chunks(timeout=5))

    assert total(asyncio.run(main())) == 1


def test_a_model_may_describe_itself_in_numpy_numbers():
    class Numeric(Adder):
        rate, chunk_items = np.float32(10), np.int64(4)

        def state_bytes(self):
            return np.prod([2, 4])

    with serving(Numeric()) as client:
        assert client.open().step({"add": 1, "output": {}}).items == 4


def test_a_large_session_takes_room_only_while_it_is_open():
    class Sized(Adder):
        def open(self, init, seed):
            return super().open(None, seed) | {"ballast": np.zeros(init, np.uint8)}

    def slots():
        return client.status()["workers"][0]["slots"]

    with serving(Sized(), memory_bytes=10**6) as client:
        with client.open(600_000):
            wait_for(lambda: slots() == 1)
        wait_for(lambda: slots() == 64)
