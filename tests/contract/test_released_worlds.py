"""ABot-World keeps its fingerprints, and goes on from what the release saved."""

import json
from pathlib import Path

import numpy as np
import pytest
from demo_release import KEYS, SAVED_AFTER, SEED, last_frame, random_fingerprints, serve_demo

import tempoact

FOLDER = Path(__file__).parents[1] / "fixtures/release-0.1.0"
RELEASED = dict(np.load(FOLDER / "demo.npz"))


@pytest.fixture(scope="module")
def client():
    with serve_demo() as runtime, tempoact.connect(runtime.address) as client:
        yield client


def check_frames(session, first):
    frames = [last_frame(session, index) for index in range(first, len(KEYS))]
    error = np.abs(np.array(frames, int) - RELEASED["frames"][first:])
    assert error.max() <= 2 and error.mean() < 0.05  # another CPU rounds some pixels the other way


def test_the_demo_has_its_released_fingerprint(client):
    assert client.status()["model"]["fingerprint"] == RELEASED["fingerprint"].item()


def test_a_seed_gives_the_released_frames(client):
    with client.open(seed=SEED) as session:
        check_frames(session, 0)


@pytest.mark.parametrize("chunks", SAVED_AFTER)
def test_a_released_snapshot_goes_on_with_the_released_frames(client, chunks):
    with client.restore(FOLDER / f"demo-after-{chunks}.safetensors") as session:
        check_frames(session, chunks)


def test_random_weights_have_their_released_fingerprints(run_released):
    released = json.loads(run_released("demo_release.py"))
    assert len(set(released.values())) == 6
    assert random_fingerprints() == released
