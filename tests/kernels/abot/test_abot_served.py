"""ABot-World behind the runtime: emulated CUDA Graphs, handoffs and recovery."""

import os
import signal

import numpy as np
from abot_support import TINY, VARIANTS
from support import PATIENCE_S, wait_for

import tempoact
from tempoact.bench.speed.kernel_speed import config_options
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
    # Emulated graphs are slow to record, so this leaves out the forms that no call here has.
    usual = config_options("demo") | {"chunk_frames": [12], "denoising_steps": [4]}
    frames, worker = served("demo", cuda_graphs=True, model_options=usual)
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


def test_the_demo_is_rebuilt_closely_after_a_kill_and_from_a_compact_save(tmp_path):
    picture = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    settings = {"model_options": {"recovery": "rebuild"}, "isolation": "process", "max_batch": 1}

    def walk(session, count):
        return [session.step({"keys": "WJ"}) for _ in range(count)]

    def error(chunk, expected):
        return np.abs(chunk.data["frames"].astype(int) - expected.data["frames"]).mean()

    with (
        tempoact.serve("demo", **settings) as runtime,
        tempoact.connect(runtime.address, timeout=PATIENCE_S) as client,
    ):
        wait_for(lambda: [x["state"] for x in client.status()["workers"]] == ["ready"] * 2)
        session = client.open({"image": picture}, seed=3)
        shown = walk(session, 16)  # more than a rebuild uses
        session.save(tmp_path / "compact", compact=True)
        session.save(tmp_path / "full")
        with session.fork() as undisturbed:
            expected = walk(undisturbed, 2)
        [owner] = (x for x in client.status()["workers"] if x["id"] == session.worker)
        os.kill(owner["pid"], signal.SIGKILL)
        rebuilt, restored = walk(session, 2), walk(client.restore(tmp_path / "compact"), 2)
    assert [(chunk.index, chunk.reset) for chunk in rebuilt] == [(16, "rebuilt"), (17, None)]
    assert [(chunk.index, chunk.reset) for chunk in restored] == [(16, "rebuilt"), (17, None)]
    assert max(map(error, rebuilt + restored, expected * 2)) < 1 < error(shown[-1], expected[0])
    assert (tmp_path / "compact").stat().st_size < (tmp_path / "full").stat().st_size


def test_an_iris_session_in_fp8_is_the_same_after_a_fork_a_handoff_and_a_kill():
    options = TINY | VARIANTS["iris"] | {"dtype": "fp8"}
    picture = np.random.default_rng(0).integers(0, 256, (32, 64, 3), np.uint8)
    init, value = {"image": picture, "references": [None, picture]}, {"keys": "W", "event": "jump"}
    settings = {"workers": 2, "isolation": "process", "max_batch": 1, "snapshot_every_chunks": 3}
    with (
        tempoact.serve(model="abot-world", model_options=options, **settings) as runtime,
        tempoact.connect(runtime.address, timeout=PATIENCE_S) as client,
    ):
        wait_for(lambda: [x["state"] for x in client.status()["workers"]] == ["ready"] * 2)
        with client.open(init, seed=3) as session:
            expected = [session.step(value).data["frames"] for _ in range(8)]
        with client.open(init, seed=3) as first, first.fork() as session:
            got = [session.step(value).data["frames"] for _ in range(3)]
            client.migrate(session.id, "w1" if session.worker == "w0" else "w0")
            got += [session.step(value).data["frames"] for _ in range(2)]
            [owner] = (x for x in client.status()["workers"] if x["id"] == session.worker)
            os.kill(owner["pid"], signal.SIGKILL)
            got += [session.step(value).data["frames"] for _ in range(3)]
    assert owner["fast_paths"] == {"linear": "fp8", "elementwise": "eager", "attention": "sliced"}
    assert [len(frames) for frames in got] == [13] + [12] * 7
    np.testing.assert_array_equal(np.concatenate(got), np.concatenate(expected))
