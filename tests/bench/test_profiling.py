"""A profile says how its model recovers, and what that costs."""

import fcntl
import os
from pathlib import Path

import numpy as np
import pytest

import tempoact
from tempoact.bench import profiling
from tempoact.bench.profiling import measure_profile
from tempoact.cli import main
from tempoact.config import Config
from tempoact.kernels.profile import read_profile


class Tally(tempoact.Model):
    recovery, kept_records = "rebuild", (0, 1)
    example_inputs = (1,)

    def open(self, init, seed):
        return np.zeros(4)

    def step(self, states, inputs):
        return [(state + value, {}) for state, value in zip(states, inputs, strict=True)]

    def record(self, state):
        return state

    def redo(self, states, records):
        return records


class LargeTally(Tally):
    """Only one fits at a time, as on a small GPU."""

    def __init__(self, lock):
        self.lock = Path(lock)

    def load(self, device):
        self.held = self.lock.open("w")
        try:
            fcntl.flock(self.held, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise MemoryError("the GPU is full") from None


class LargeTallyWithoutRecords(LargeTally):
    recovery, kept_records = "replay", None
    record, redo = tempoact.Model.record, tempoact.Model.redo


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    monkeypatch.setattr("os.environ", dict(os.environ))  # profiling sets thread limits there


@pytest.fixture
def one_gpu(monkeypatch):
    monkeypatch.setattr(profiling, "pair_shares_a_gpu", lambda _: True)


def test_a_model_with_records_has_its_redo_and_its_snapshot_measured(tmp_path):
    profile = measure_profile(Config(model=f"{__file__}:Tally", max_batch=2))
    assert (profile.recovery, profile.kept_records) == ("rebuild", (0, 1))
    assert profile.redo_share > 0 and profile.snapshot_s > 0
    profile.write(tmp_path / "profile.json")
    assert read_profile(tmp_path / "profile.json") == profile


@pytest.mark.parametrize(
    ("model", "path"), [("LargeTally", "rebuild"), ("LargeTallyWithoutRecords", "pieces")]
)
def test_with_room_for_one_worker_a_handoff_is_estimated_and_labelled(
    model, path, one_gpu, tmp_path, capsys
):
    file, lock = tmp_path / "profile.json", f"model_options.lock={tmp_path / 'lock'}"
    main(["profile", f"--model={__file__}:{model}", f"--set={lock}", f"--out={file}"])
    profile = read_profile(file)
    assert (profile.handoff_estimated, profile.handoff_path) == (True, path)
    assert profile.handoff_s > 0
    assert "handoff time is an estimate" in capsys.readouterr().out


def test_with_room_for_two_workers_on_one_gpu_a_handoff_is_measured(one_gpu):
    assert not measure_profile(Config(model=f"{__file__}:Tally", max_batch=1)).handoff_estimated


def test_workers_that_share_no_gpu_must_both_start(tmp_path):
    options = {"lock": str(tmp_path / "lock")}
    config = Config(model=f"{__file__}:LargeTally", model_options=options, isolation="process")
    with pytest.raises(tempoact.Error, match="the GPU is full"):
        measure_profile(config)


@pytest.mark.parametrize(
    ("device", "gpus", "shares"),
    [("cpu", 1, False), ("cuda", 1, True), ("cuda", 2, False), ("cuda:1", 2, True)],
)
def test_two_workers_share_a_gpu_unless_each_can_take_its_own(device, gpus, shares, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
    assert profiling.pair_shares_a_gpu(device) is shares
