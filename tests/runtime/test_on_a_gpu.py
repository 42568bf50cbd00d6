"""States on a real GPU, through all that a server does to them. It needs only pytest and torch."""

import os
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import tempoact
from tempoact.bench.scripting import status_of, time_handoff

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

WIDTH = 256


class Recurrent(tempoact.Model):
    """Its state of 16 MiB and its output of 128 KiB take the paths for large values."""

    example_inputs = ({"x": np.float32([1, 2, 3, 4])}, {"x": np.float32([0, -1, 0.5, 2])})

    def __init__(self, dtype="float32", repeats=2**14):
        self.dtype, self.repeats = getattr(torch, dtype), repeats

    def load(self, device):
        self.device, self.cell = device, torch.nn.GRUCell(4, WIDTH)
        generator = torch.Generator().manual_seed(0)
        for weight in self.cell.parameters():
            weight.data.normal_(0, 0.1, generator=generator)
        self.cell.to(device, self.dtype)
        self.graphs = tempoact.GraphRunner(device)

    def warm_up(self, max_batch, cuda_graphs):
        for size in range(max_batch * cuda_graphs, 0, -1):
            self.graphs.capture(partial(self.rehearse, size))

    def rehearse(self, size, trial):
        hidden = torch.zeros(size, WIDTH, dtype=self.dtype)
        for step in range(2):
            x = torch.full((size, 4), 1 + trial + step, dtype=self.dtype)
            yield (hidden := self.graphs.run(self.cell, x, hidden))

    def open(self, init, seed):
        hidden = torch.randn(WIDTH, generator=torch.Generator().manual_seed(seed))
        sums = torch.zeros(self.repeats * WIDTH, device=self.device)
        return {"hidden": hidden.to(self.device, self.dtype), "sums": sums}

    def step(self, states, inputs):
        x = torch.tensor(np.stack([each["x"] for each in inputs]), dtype=self.dtype)
        hidden = self.graphs.run(self.cell, x, torch.stack([each["hidden"] for each in states]))
        results = []
        for state, row in zip(states, hidden, strict=True):
            sums = state["sums"] + row.repeat(self.repeats)
            results.append(
                ({"hidden": row.clone(), "sums": sums}, {"sums": sums[None, -(2**15) :]})
            )
        return results


def reading(index):
    return {"x": np.float32([index, 1, -index, 0.5]) / 3}


def assert_same(chunk, expected):
    assert chunk.reset is None
    assert all(np.array_equal(chunk.data[key], value) for key, value in expected.data.items())


RECURRENT = {"model": f"{Path(__file__)}:Recurrent"}
SERVED = {
    "processes": (RECURRENT | {"isolation": "process", "cuda_graphs": True}, reading),
    "threads": (RECURRENT | {"model_options": {"dtype": "bfloat16"}}, reading),
    "demo": (
        {"config": "demo", "isolation": "process", "cuda_graphs": True},
        lambda index: {"keys": "WAJ"[index % 3]},
    ),
}


@pytest.mark.parametrize(("keys", "given"), SERVED.values(), ids=SERVED)
def test_a_session_is_the_same_after_moves_copies_a_crash_and_a_restart(keys, given, tmp_path):
    # Alone in its batch, since a GPU may round each size of batch differently.
    serve = partial(tempoact.serve, **keys, device="cuda", workers=2, max_batch=1, store=tmp_path)
    with serve() as server, tempoact.connect(server.address, timeout=60) as client:
        with client.open(seed=3) as undisturbed:
            expected = [undisturbed.step(given(index)) for index in range(12)]
        session = client.open(seed=3, name="ann")
        for index in range(10):
            if index in (2, 5):
                time_handoff(client, session)
            if index == 3:
                session.save(tmp_path / "saved.safetensors")
                for copy in (client.restore(tmp_path / "saved.safetensors"), session.fork()):
                    assert_same(copy.step(given(index)), expected[index])
            if index == 8 and "isolation" in keys:
                worker = status_of(client, "sessions", session.id)["worker"]
                os.kill(status_of(client, "workers", worker)["pid"], signal.SIGKILL)
            assert_same(session.step(given(index)), expected[index])
        assert not any(worker["graph_fallbacks"] for worker in client.status()["workers"])
    with serve() as server, tempoact.connect(server.address, timeout=60) as client:
        session = client.open(name="ann")
        for index in (10, 11):
            assert_same(session.step(given(index)), expected[index])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_sound_model_has_no_findings(dtype):
    assert tempoact.check(Recurrent, device="cuda", model_options={"dtype": dtype}) == []


def test_a_vectors_row_is_a_session():
    keys = {"model_options": {"repeats": 1}, "max_batch": 64, "device": "cuda"}
    with (
        tempoact.serve(model=Recurrent, **keys) as server,
        tempoact.connect(server.address) as client,
    ):
        vector, alone = client.open_vector(256), client.open(seed=7)
        for index in range(3):
            rows = vector.step({"x": np.tile(reading(index)["x"], (256, 1))}).data["sums"]
            np.testing.assert_allclose(rows[7], alone.step(reading(index)).data["sums"], atol=1e-5)


def test_a_wrapped_module_runs_on_the_device():
    policy, joints = torch.nn.Linear(7, 7), np.linspace(-1, 1, 16 * 7, dtype="f4").reshape(16, 7)
    expected = policy(torch.from_numpy(joints)).numpy(force=True)
    model = tempoact.wrap(policy, joints, rate=30)
    with (
        tempoact.serve(model=model, device="cuda") as server,
        tempoact.connect(server.address) as client,
    ):
        np.testing.assert_allclose(client.open().step(joints).data["actions"], expected, atol=1e-5)
    assert policy.weight.is_cuda
