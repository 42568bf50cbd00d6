"""Whatever happens to a demo session's worker, its frames are those of an undisturbed run."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice

import pytest
from durable_support import other_worker, ready_workers, record, refused, workers
from support import PATIENCE_S, wait_for

import tempoact

KEYS = ("W", "WJ", "WA", "L", "SD", "", "I")
SEED = 11
HANDOFFS = 100


@contextmanager
def demo_server(gates, **settings):
    with (
        tempoact.serve(
            "demo",
            model="gated_demo:GatedDemo",
            model_options={"gates": str(gates)},
            workers=2,
            isolation="process",
            max_batch=1,
            worker_timeout_s=3,
            snapshot_every_chunks=4,
            **settings,
        ) as runtime,
        tempoact.connect(runtime.address, timeout=PATIENCE_S) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def gates(tmp_path_factory):
    return tmp_path_factory.mktemp("gates")


@pytest.fixture(scope="module")
def server(gates):
    with demo_server(gates) as client:
        yield client


@pytest.fixture(scope="module")
def undisturbed(server):
    with server.open(seed=SEED) as session:
        chunks = [frames_at(session, index) for index in range(HANDOFFS + 1)]
        assert session.epoch == 1
    assert len(set(chunks)) == len(chunks)
    return chunks


@pytest.fixture
def client(server, undisturbed):
    ready_workers(server, 2)
    return server


@pytest.fixture
def session(client):
    with client.open(seed=SEED) as session:
        yield session


@pytest.fixture
def play(undisturbed):
    def play(session, start, stop):
        for index in range(start, stop):
            identical = frames_at(session, index) == undisturbed[index]
            assert identical, f"chunk {index} differs"

    return play


@pytest.fixture
def background():
    with ThreadPoolExecutor(1) as pool:
        yield pool.submit


@pytest.fixture
def shut_gate(client, gates, background):
    def shut_gate(worker, call):
        gate = gates / f"{workers(client)[worker]['pid']}-{call}"
        gate.touch()
        return gate

    yield shut_gate
    for gate in gates.iterdir():
        gate.unlink()


def frames_at(session, index):
    chunk = session.step({"keys": KEYS[index % len(KEYS)]})
    assert (chunk.index, chunk.reset) == (index, None)
    return chunk.data["frames"].tobytes()


def test_a_hundred_handoffs_over_gloo(client, session, play):
    for index in range(HANDOFFS):
        target = other_worker(client, session)
        client.migrate(session.id, target)
        assert (session.worker, record(client, session)["handoff_path"]) == (target, "gloo")
        play(session, index, index + 1)
    assert record(client, session)["handoffs"] == HANDOFFS


def test_handoffs_of_a_running_stream(client):
    def stream(disturb):
        with client.open(seed=SEED, delivery="lossless") as session:
            session.send({"keys": "WA"})
            frames = []
            for chunk in islice(session.chunks(timeout=PATIENCE_S), 12):
                frames.append((chunk.index, chunk.data["frames"].tobytes()))
                disturb(session)
            return frames

    moved = stream(lambda session: client.migrate(session.id, other_worker(client, session)))
    identical = moved == stream(lambda session: None)
    assert identical


def test_a_fork_of_the_past_repeats_the_frames_that_were_shown(client, session, play):
    play(session, 0, 6)
    wait_for(lambda: record(client, session)["snapshot_index"])
    play(session, 6, 9)
    for at in (0, 2, 7):  # from the start, from records alone, and from a snapshot
        with session.fork(at=at) as past:
            play(past, at, at + 3)
    play(session, 9, 10)


def test_suspension_then_save_restart_and_restore(client, gates, play, tmp_path):
    with demo_server(gates, suspend_after_s=0.2) as first:
        session = first.open(seed=SEED)
        for start in (0, 3):
            play(session, start, start + 3)
            wait_for(lambda: record(first, session)["state"] == "suspended")
            wait_for(lambda: not any(worker["states"] for worker in workers(first).values()))
        first.migrate(session.id, other_worker(first, session))
        play(session, 6, 8)
        session.save(tmp_path / "world.safetensors")
    with client.restore(tmp_path / "world.safetensors") as restored:
        play(restored, 8, 12)


@pytest.mark.parametrize(
    ("fault", "call"),
    [(signal.SIGKILL, "step"), (signal.SIGSTOP, "step"), (signal.SIGKILL, "commit")],
    ids=lambda value: getattr(value, "name", value),
)
def test_a_worker_struck_mid_step(client, session, play, shut_gate, background, fault, call):
    play(session, 0, 4)
    wait_for(lambda: record(client, session)["snapshot_index"])
    play(session, 4, 6)
    victim = workers(client)[session.worker]
    gate = shut_gate(victim["id"], call)
    playing = background(play, session, 6, 10)
    wait_for(gate.read_text)
    os.kill(victim["pid"], fault)
    playing.result()
    assert session.worker != victim["id"]
    assert record(client, session)["recoveries"] == 1
    assert ready_workers(client, 2)[victim["id"]]["pid"] != victim["pid"]


@pytest.mark.parametrize(
    ("fault", "end", "call"),
    [
        (signal.SIGKILL, "source", "export"),
        (signal.SIGSTOP, "source", "restore"),
        (signal.SIGKILL, "target", "restore"),
        (signal.SIGSTOP, "target", "export"),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_a_worker_struck_mid_handoff(
    client, session, play, shut_gate, background, fault, end, call
):
    """The source exports before the state has left, and the target restores once it has come."""
    play(session, 0, 3)
    ends = {"source": session.worker, "target": other_worker(client, session)}
    victim = workers(client)[ends[end]]
    gate = shut_gate(ends["source" if call == "export" else "target"], call)
    moving = background(client.migrate, session.id, ends["target"])
    wait_for(lambda: gate.read_text() and record(client, session)["state"] == "moving")
    os.kill(victim["pid"], fault)
    if (end, call) == ("target", "export"):
        gate.unlink()  # so the source sends to a peer that will never answer
    with refused("handoff_failed"):
        moving.result()
    gate.unlink(missing_ok=True)

    play(session, 3, 8)
    assert record(client, session)["recoveries"] == (end == "source")
    assert ready_workers(client, 2)[victim["id"]]["pid"] != victim["pid"]
    client.migrate(session.id, other_worker(client, session))
    assert record(client, session)["handoff_path"] == "gloo"
    play(session, 8, 10)
