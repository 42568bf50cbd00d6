"""Programs written for the release: `released_programs.py NAME ADDRESS`, against a Tally.

They run with its SDK and with today's, so they use only its public names, and never change.
"""

import asyncio
import os
import signal
import sys
import time
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import numpy as np
from contract_models import fold

import tempoact

PATIENCE_S = 30


@contextmanager
def refused(code):
    try:
        yield
    except tempoact.Error as error:
        assert error.code == code and error.message, error
    else:
        raise AssertionError(f"nothing raised {code}")


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


def advance(session, total, index, steps=3):
    """Check some lock-step chunks, and return the next total and index."""
    for add in range(1, steps + 1):
        chunk, total = session.step({"add": add}), fold(total, add)
        assert (chunk.index, chunk.data["total"], chunk.reset) == (index, total, None)
        index += 1
    return total, index


def workers(client):
    """Each worker's process id, once both are ready."""

    def ready():
        found = {x["id"]: x["pid"] for x in client.status()["workers"] if x["state"] == "ready"}
        return len(found) == 2 and found

    return wait_for(ready)


def other_worker(client, session):
    return next(name for name in workers(client) if name != session.worker)


def lock_step(client):
    image = np.arange(200_000, dtype=np.float32).reshape(400, 500)
    plain = {"text": "é世", "bytes": b"\0" * 5000, "list": [1, 2.5, None, True]}
    with client.open(seed=5, delivery="lossless", priority="bulk", rate=100) as session:
        assert (session.rate, session.chunk_items, session.close_reason) == (100, 8, None)
        advance(session, 5, 0)
        chunk = session.step({"add": 1, "echo": {"image": image, **plain}})
        assert np.array_equal(chunk.data["echo"].pop("image"), image)
        assert chunk.data["echo"] == plain
        assert (chunk.input_id, chunk.items, chunk.final) == (4, 8, False)
        assert chunk.timing.batch_size == 1 and chunk.timing.compute_s > 0 <= chunk.timing.queue_s
    assert session.close_reason == "closed"
    assert client.describe()["example_inputs"] == [{"add": 1}]


def streams(client):
    with client.open(delivery="lossless") as session:
        adds, total = {session.send({"add": 1}): 1}, 0
        for index, chunk in enumerate(session.chunks(timeout=PATIENCE_S)):
            total = fold(total, adds[chunk.input_id])
            assert (chunk.index, chunk.data["total"]) == (index, total)
            if index == 5:
                session.pause()
                adds[session.send({"add": 2})] = 2
            if index == 20:
                adds[session.send({"add": 3, "end": True})] = 3
        assert chunk.final and index > 20
        assert wait_for(lambda: session.close_reason) == "end_of_stream"
        assert session.dropped_chunks == 0
    with client.open(encoding="jpeg") as session:
        sent = session.send({"add": 7})
        for number, frame in enumerate(islice(session.frames(timeout=PATIENCE_S), 24)):
            assert (frame.offset, frame.input_id) == (number % 8, sent)
            assert frame["frames"].shape == (16, 16, 3)
            assert np.allclose(frame["frames"], frame.data["total"] % 256, atol=2)


def control(client):
    options = {"seed": 1, "rate": 100, "priority": "normal", "prefetch": 2, "blend": 0.0}
    with client.control(fallback="hold", max_age=600, action_key="actions", **options) as loop:
        for episode in (1, 2):
            loop.prime({"add": episode})
            tick = loop.tick({"add": episode})
            assert (tick.step, tick.starved, tick.error) == (0, False, None) and tick.age_s >= 0
            assert tick.action.tolist() == [episode, episode]
            loop.reset()
        wait_for(lambda: loop.tick({"add": 3}) and loop.counters.chunks > 5)
        assert wait_for(lambda: loop.tick({}).error).code == "bad_input"


def save_restore_and_fork(client):
    with client.open("large", seed=9) as session:
        saved = advance(session, 9, 0)
        session.save("saved.safetensors")
        with session.fork() as branch:
            advance(branch, *saved)
        advance(session, *saved)
    with client.restore(Path("saved.safetensors"), delivery="lossless", rate=50) as copy:
        advance(copy, *saved)
    Path("cut.safetensors").write_bytes(Path("saved.safetensors").read_bytes()[:-1] + b"x")
    with refused("bad_snapshot"):
        client.restore("cut.safetensors")


def migrate_and_drain(client):
    with client.open("large", delivery="lossless") as session:
        progress, epoch = advance(session, 0, 0), session.epoch
        target = other_worker(client, session)
        client.migrate(session.id, target)
        total, index = advance(session, *progress)
        assert session.worker == target and session.epoch > epoch

        session.send({"add": 4})
        client.drain(target)
        for chunk in islice(session.chunks(timeout=PATIENCE_S), 12):
            total, index = fold(total, 4), index + 1
            assert (chunk.index + 1, chunk.data["total"]) == (index, total)
        assert session.worker != target
        client.drain(target, undo=True)
    assert client.status()["counters"]["handoffs"] >= 2


def errors(client):
    with refused("bad_input"):
        client.open("bad")
    with client.open() as session:
        with refused("bad_input"):
            session.step({})
        with refused("model_error"):
            session.step({"add": 1, "raise": "no"})
        with refused("too_large"):
            session.step({"add": 1, "echo": np.zeros(2**26 + 1, np.uint8)})
        with refused("unknown_worker"):
            client.migrate(session.id, "nobody")
        with refused("unknown_session"):
            client.migrate("nothing", session.worker)
        advance(session, 0, 0)
        with refused("timeout"):
            next(session.chunks(timeout=0.05))
    with refused("closed"):
        session.step({"add": 1})
    with refused("at_capacity"):
        for _ in range(100):
            client.open()


def with_asyncio(client):
    async def play(twin, seed):
        async with await twin.open(seed=seed, delivery="lossless") as session:
            assert (await session.step({"add": 1})).data["total"] == fold(seed, 1)
            await session.send({"add": 2, "end": True})
            return [chunk.data["total"] async for chunk in session.chunks(timeout=PATIENCE_S)]

    async def main():
        async with tempoact.connect_async(sys.argv[2]) as twin:
            return await asyncio.gather(*(play(twin, seed) for seed in range(3)))

    assert asyncio.run(main()) == [[fold(fold(seed, 1), 2)] for seed in range(3)]


def worker_death(client):
    pids = workers(client)
    with client.open("large") as session:
        progress = advance(session, 0, 0, steps=20)
        os.kill(pids[session.worker], signal.SIGKILL)
        advance(session, *progress)
        workers(client)
        with refused("model_error"):
            session.step({"add": 1, "crash": True})
        assert session.close_reason == "poisoned"
    counters = client.status()["counters"]
    assert counters["recoveries"] and counters["worker_failures"] and counters["closed_poisoned"]


def worker_death_with_reopening(client):
    pids = workers(client)
    with client.open(seed=2) as session:
        _, index = advance(session, 2, 0)
        os.kill(pids[session.worker], signal.SIGKILL)
        chunk = session.step({"add": 1})
        assert (chunk.index, chunk.reset, chunk.data["total"]) == (index, "reopen", fold(2, 1))


def worker_death_with_rebuilding(client):
    pids = workers(client)
    with client.open(seed=2) as session:
        total, index = advance(session, 2, 0)
        os.kill(pids[session.worker], signal.SIGKILL)
        chunk, total = session.step({"add": 1}), fold(total, 1)
        reset = "snapshot" if "--released" in sys.argv else "rebuilt"
        assert (chunk.index, chunk.reset, chunk.data["total"]) == (index, reset, total)
        with session.fork() as branch:
            advance(branch, total, index + 1)


def notice_unreadable_messages():
    """The SDK would pass over a message, cause or code that it does not know."""
    from tempoact.transport import codec

    class Noticed(codec.Unreadable):
        def __init__(self, code, message):
            print(f"unreadable: {message}", flush=True)
            super().__init__(code, message)

    codec.Unreadable = Noticed


if __name__ == "__main__":
    print(tempoact.__file__)
    if "--released" in sys.argv:
        notice_unreadable_messages()
    with tempoact.connect(sys.argv[2], timeout=PATIENCE_S) as connected:
        globals()[sys.argv[1]](connected)
