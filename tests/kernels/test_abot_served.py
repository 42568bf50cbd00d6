"""ABot-World behind the runtime, with emulated CUDA Graphs."""

import numpy as np
from abot_support import TINY
from support import wait_for

import tempoact
from tempoact.kernels.abot.model import AbotWorld

CHUNKS = 4


class Synchronising(AbotWorld):
    """Its attention reads a tensor on the host, so no graph of it can be captured."""

    def load(self, device):
        super().load(device)
        attend = self.engine.dit.attend
        self.engine.dit.attend = lambda q, *rest: attend(q + 0 * q.sum().item(), *rest)


def served(*config, **overrides):
    """One session's frames, and its worker's status once that has counted every call."""
    with (
        tempoact.serve(*config, workers=1, max_batch=2, max_sessions=3, **overrides) as runtime,
        tempoact.connect(runtime.address) as client,
        client.open(seed=7) as session,
    ):
        frames = [session.step({"keys": "WJ"}).data["frames"] for _ in range(CHUNKS)]
        wait_for(lambda: sum(client.status()["workers"][0]["modes"].values()) == CHUNKS)
        return np.concatenate(frames), client.status()["workers"][0]


def test_the_demo_runs_in_graphs_after_its_first_chunk_and_changes_no_bit():
    frames, worker = served("demo", cuda_graphs=True)
    assert (worker["modes"], worker["graph_fallbacks"]) == ({"eager": 1, "graph": CHUNKS - 1}, 0)
    expected, worker = served("demo")
    assert (worker["modes"], worker["graph_fallbacks"]) == ({"eager": CHUNKS}, 0)
    np.testing.assert_array_equal(frames, expected)


def test_a_model_that_cannot_be_captured_is_served_and_its_fallbacks_are_counted(caplog):
    frames, worker = served(model=Synchronising(**TINY), cuda_graphs=True)
    assert worker["modes"] == {"eager": 1, "fallback": CHUNKS - 1}
    assert worker["graph_fallbacks"] >= 2 * (CHUNKS - 1)  # the start-up trial adds its own
    assert "capture failed" in caplog.text
    np.testing.assert_array_equal(frames, served(model=AbotWorld(**TINY))[0])
