"""Under the virtual clock: whatever happens, a reader of H.264 can decode all that it is handed."""

import random
from dataclasses import replace

import pytest
from simulated_rig import FAST, Rig
from video_fixtures import Pan, Viewer

from tempoact.actors.messages import client

PROFILE = replace(FAST, rate=Pan.rate, chunk_items=Pan.chunk_items, batch_s=[0.01, 0.015, 0.02])


class TimedPan(Pan):
    def __init__(self, profile, chance, spend):
        self._spend = spend

    def step(self, states, inputs, *form):
        self._spend(0.01)
        return super().step(states, inputs, *form)


@pytest.fixture
def rig():
    rig = Rig(PROFILE, TimedPan, workers=0)
    rig.start_workers("w0", "w1")
    return rig


def take(rig, session, duration_s):
    """Read for a while, as fast as chunks come."""

    def take_all():
        chunks = [session.playback.take_chunk(rig.world.now) for _ in range(len(session.playback))]
        session.note_taken()
        return chunks

    taken = []
    for _ in range(round(duration_s / 0.05)):
        rig.run(0.05)
        taken += rig.invoke(take_all)
    return taken


def test_a_request_brings_one_key_chunk_however_often_it_is_made(rig):
    session = rig.open(encoding="h264")
    assert [chunk.index for chunk in take(rig, session, 0.5) if chunk.key] == [0]
    for _ in range(3):
        rig.invoke(session.request_key_frame)
    [key] = [chunk for chunk in take(rig, session, 1) if chunk.key]
    Viewer().check(key)


def test_the_buffer_of_a_reader_that_has_stopped_stays_small_and_fresh(rig):
    session = rig.open(encoding="h264")
    for _ in range(100):
        rig.run(0.05)
        assert len(session.playback) <= 2 * rig.actor.limits.buffer_chunks + 1
    assert session.playback.dropped_chunks > 30
    viewer, chunks = Viewer(), take(rig, session, 0.5)
    assert chunks[0].index == session.playback.dropped_chunks
    for chunk in chunks:
        viewer.check(chunk)


@pytest.mark.parametrize("seed", range(4))
def test_the_picture_stays_right_through_any_mix_of_faults(rig, seed):
    chance, viewer = random.Random(seed), Viewer()
    session = rig.open(encoding="h264", adaptive=True, delivery=["latest", "lossless"][seed % 2])
    taken = take(rig, session, 0.5)
    for number, fault in enumerate(chance.sample(["move", "kill", "restart", "stall"] * 2, 8)):
        owner, epoch = session.assigned.worker, session.epoch
        if fault == "move":
            rig.ask(client.Migrate(100 + number, session.id, {"w0": "w1", "w1": "w0"}[owner]))
        elif fault == "kill":
            rig.cluster.workers[owner].kill()
        elif fault == "restart":
            rig.restart_hub()
        rig.run(chance.uniform(1, 2) if fault == "stall" else 0)
        while fault != "stall" and session.epoch == epoch:
            assert not session.closed and rig.world.now < 120
            taken += take(rig, session, 0.05)
        taken += take(rig, session, chance.uniform(0.7, 1))
        if fault == "kill":
            rig.cluster.start_worker(owner)
        taken += take(rig, session, 1)
    for chunk in taken:
        viewer.check(chunk)
    sent = rig.actor.chunks[session.id]
    assert {chunk.epoch for chunk in sent if not chunk.delta} == {chunk.epoch for chunk in sent}
    assert session.epoch >= 7 and bool(session.playback.dropped_chunks) == (not seed % 2)
