"""A profile says how its model recovers, and what that costs."""

import os

import numpy as np

import tempoact
from tempoact.bench.profiling import measure_profile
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


def test_a_model_with_records_has_its_redo_and_its_snapshot_measured(tmp_path, monkeypatch):
    monkeypatch.setattr("os.environ", dict(os.environ))  # profiling sets thread limits there
    profile = measure_profile(Config(model=f"{__file__}:Tally", max_batch=2))
    assert (profile.recovery, profile.kept_records) == ("rebuild", (0, 1))
    assert profile.redo_share > 0 and profile.snapshot_s > 0
    profile.write(tmp_path / "profile.json")
    assert read_profile(tmp_path / "profile.json") == profile
