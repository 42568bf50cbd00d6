"""The demo's world under a name."""

import numpy as np
from store_support import refused

import tempoact

KEYS = {"keys": "W"}


def serve_demo(folder, **options):
    return tempoact.serve("demo", workers=1, store=folder, model_options=options)


def test_a_world_comes_back_exactly_and_other_weights_take_it_only_if_told_to(tmp_path):
    with serve_demo(tmp_path) as runtime, tempoact.connect(runtime.address) as client:
        twin = client.open(seed=3)
        for _ in range(3):
            with client.open(seed=3, name="ann") as session:
                chunk = session.step(KEYS)
            assert chunk.reset is None
            assert np.array_equal(chunk.data["frames"], twin.step(KEYS).data["frames"])
        expected = twin.step(KEYS)
    other = {"prompt_prefix": "other"}  # another version, which makes the same pictures
    with (
        serve_demo(tmp_path, **other) as runtime,
        tempoact.connect(runtime.address) as client,
        refused("unknown_model", "needs the version"),
    ):
        client.open(name="ann")
    with (
        serve_demo(tmp_path, **other, accepts="abot-world:*") as runtime,
        tempoact.connect(runtime.address) as client,
    ):
        chunk = client.open(name="ann").step(KEYS)
    assert (chunk.index, chunk.reset) == (3, "rebuilt") and chunk.version != expected.version
    assert np.abs(chunk.data["frames"].astype(int) - expected.data["frames"]).max() <= 1
