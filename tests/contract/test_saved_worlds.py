"""ABot-World keeps its fingerprints, and goes on from what its users have saved."""

from pathlib import Path

import numpy as np
import pytest
import torch

import tempoact
from tempoact.kernels.abot.model import AbotWorld
from tempoact.kernels.identity import name_of

FOLDER = Path(__file__).parents[1] / "fixtures/release-0.1.0"
RELEASED = dict(np.load(FOLDER / "demo.npz"))
SAVED_AFTER = (0, 3)  # chunks: a state that is only an opening, and one whose window has wrapped
SEED = 7
KEYS = ("W", "WJ", "SD", "", "WL", "A")

SMALL = {
    "weights": "random",
    "dim": 32,
    "ffn_dim": 48,
    "num_layers": 2,
    "num_heads": 2,
    "latent_channels": 4,
    "text_len": 12,
    "text_dim": 8,
    "freq_dim": 8,
    "adapter_factor": 1,
    "decoder_widths": [8, 8, 8, 8],
    "encoder_width": 4,
    "height": 32,
    "width": 64,
    "window": 9,
    "reference_height": 32,
    "reference_width": 32,
}
ARRANGEMENTS = {
    "ring": {},
    "sinks": {"sinks": 3, "positions": "window", "weights_seed": 1},
    "references": {"references": 2},
}
FINGERPRINTS = {
    ("ring", "float32"): "abot-world:e018dcafa5fcb8905f5ed5d28bcccefe",
    ("ring", "bfloat16"): "abot-world:8994ff29096e3b486d9972ad9ac47286",
    ("sinks", "float32"): "abot-world:aef753ec67857883c9665dc3da5c1eb1",
    ("sinks", "bfloat16"): "abot-world:62a21399294247afa663fb71e9545aa6",
    ("references", "float32"): "abot-world:2c81bd750a3e7f0ecfa845dc316b6e0b",
    ("references", "bfloat16"): "abot-world:4bc459730143f8538e2fe930733d4088",
}


@pytest.fixture(scope="module")
def client():
    with (
        tempoact.serve("demo", workers=1, max_batch=1, max_sessions=4) as runtime,
        tempoact.connect(runtime.address) as client,
    ):
        yield client


def last_frame(session, index):
    chunk = session.step({"keys": KEYS[index]})
    assert chunk.index == index and chunk.reset is None
    return chunk.data["frames"][-1]


def check_frames(session, first):
    frames = [last_frame(session, index) for index in range(first, len(KEYS))]
    error = np.abs(np.array(frames, int) - RELEASED["frames"][first:])
    assert error.max() <= 2 and error.mean() < 0.05  # another CPU rounds some pixels the other way


def test_the_demo_has_its_released_fingerprint(client):
    assert name_of(client.status()["model"]["fingerprint"]) == RELEASED["fingerprint"].item()


def test_a_seed_gives_the_released_frames(client):
    with client.open(seed=SEED) as session:
        check_frames(session, 0)


@pytest.mark.parametrize("chunks", SAVED_AFTER)
def test_a_released_snapshot_goes_on_with_the_released_frames(client, chunks):
    with client.restore(FOLDER / f"demo-after-{chunks}.safetensors") as session:
        check_frames(session, chunks)


def exact_draws(shape, **options):
    """The last bits of a normal draw depend on the CPU, whereas these are the same on all."""
    return torch.randint(-64, 64, shape, **options) / 32


@pytest.mark.parametrize(("arrangement", "dtype"), FINGERPRINTS)
def test_the_fingerprints_in_saved_files_still_name_their_models(monkeypatch, arrangement, dtype):
    monkeypatch.setattr(torch, "randn", exact_draws)
    model = AbotWorld(**SMALL | ARRANGEMENTS[arrangement], dtype=dtype)
    model.load("cpu")
    assert name_of(model.fingerprint()) == FINGERPRINTS[arrangement, dtype]
