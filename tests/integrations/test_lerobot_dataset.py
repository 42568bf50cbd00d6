"""examples/lerobot_dataset.py, from a loop's recording to what LeRobot reads of it."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from lerobot.datasets import LeRobotDataset

import tempoact
from tempoact.kernels.lerobot.options import Options, find_statistics

EXAMPLE = Path(__file__).parents[2] / "examples" / "lerobot_dataset.py"
RATE = 10


def observe(number):
    picture = np.full((64, 96, 3), (10 * number, 90, 250 - 10 * number), np.uint8)
    return {"joints": np.array([number, -number]), "cameras": {"front": picture}, "force": 0.5}


def policy(batch):
    return batch["joints"][:, None] + np.arange(100.0)[:, None]


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """The folder, and each episode's ticks that LeRobot should have."""
    folder, episodes = tmp_path_factory.mktemp("episodes"), []
    with (
        tempoact.serve(model=tempoact.wrap(policy, {"joints": np.zeros(2)}, rate=RATE)) as runtime,
        tempoact.connect(runtime.address) as client,
        client.control({"task": "wave"}, record=folder, max_age=600) as loop,
    ):

        def play(*numbers):
            episodes.append([(each, loop.tick(observe(each)).action) for each in range(*numbers)])

        assert loop.tick(observe(0)).starved
        loop.prime(observe(0))
        play(0, 6)
        loop.tick(observe(0) | {"force": np.nan})
        play(6, 10)
        loop.reset()
        loop.prime(observe(10))
        play(10, 15)
    return folder, episodes


def export(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [str(each) for each in (EXAMPLE, *arguments)])
    runpy.run_path(str(EXAMPLE), run_name="__main__")


def test_lerobot_opens_the_exported_data_set(recorded, tmp_path, monkeypatch, capsys):
    folder, episodes = recorded
    export(monkeypatch, folder, tmp_path / "out", "--state", "joints", "--joints", "a", "b")
    assert "3 episodes of 15 frames in all; 2 ticks are left out" in capsys.readouterr().out
    dataset = LeRobotDataset("local/episodes", tmp_path / "out", video_backend="pyav")
    assert (dataset.fps, dataset.features["action"]["names"]) == (RATE, ["a", "b"])
    expected = [(n, *tick) for n, ticks in enumerate(episodes) for tick in ticks]
    assert len(dataset) == len(expected)
    for index, (episode, number, action) in enumerate(expected):
        frame = dataset[index]
        assert (frame["episode_index"], frame["task"]) == (episode, "wave")
        assert frame["observation.state"].tolist() == [number, -number]
        assert frame["action"].tolist() == action.tolist()
        picture = 255 * frame["observation.images.cameras.front"].permute(1, 2, 0).numpy()
        assert np.abs(picture - observe(number)["cameras"]["front"]).max() < 5
    assert find_statistics(Options(weights="", statistics=str(tmp_path / "out")))


@pytest.mark.parametrize(
    ("options", "reason"),
    [(["--state", "arm"], "--state must be one of"), (["--joints", "a"], "action's 2 values")],
)
def test_a_wrong_option_makes_no_data_set(recorded, tmp_path, monkeypatch, options, reason):
    with pytest.raises(SystemExit, match=reason):
        export(monkeypatch, recorded[0], tmp_path / "out", *options)
    assert not (tmp_path / "out").exists()
