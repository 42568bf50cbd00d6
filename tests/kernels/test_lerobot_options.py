"""What `model = "lerobot"` does without LeRobot. tests/integrations has the rest."""

import shutil
import sys
from dataclasses import replace
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
from robot_support import connected, tick_until

import tempoact
from tempoact.config import load_config
from tempoact.kernels.lerobot.options import Options, find_checkpoint, fingerprint

FILES = [
    "config.json",
    "model.safetensors",
    "policy_postprocessor.json",
    "policy_preprocessor.json",
    "policy_preprocessor_step_3_normalizer_processor.safetensors",
]


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "last" / "pretrained_model"
    folder.mkdir(parents=True)
    for name in FILES:
        (folder / name).write_text("a")
    return folder


def refusal(**options):
    with pytest.raises(tempoact.Error) as caught:
        tempoact.serve(model="lerobot", model_options=options)
    return str(caught.value)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({}, "'weights' is missing"),
        ({"weight": "x"}, "did you mean 'weights'"),
        ({"weights": "x", "rate": 0}, "'rate' must be positive"),
        ({"weights": "x", "rtc": True}, "one of auto, guided, trained, off"),
        ({"weights": "x", "cameras": {"front": [480, 640, 3]}}, "'cameras'"),
    ],
)
def test_bad_options_are_named(options, reason):
    assert reason in refusal(**options)


def test_a_missing_extra_is_named(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)  # the first of its imports
    assert "its 'lerobot' extra [missing_extra]" in refusal(weights=folder)


@pytest.mark.parametrize("name", FILES[:4])
def test_a_missing_file_is_named_and_no_pickle_stands_in(folder, name):
    (folder / name).rename(folder / "pytorch_model.bin")
    with pytest.raises(tempoact.Error, match=rf"it lacks {name} \[bad_checkpoint"):
        find_checkpoint(Options(weights=str(folder)))


def test_a_missing_folder_is_not_looked_for_on_hugging_face(tmp_path):
    with pytest.raises(tempoact.Error, match=r"no such folder \[bad_checkpoint"):
        find_checkpoint(Options(weights=str(tmp_path / "typo")))


def test_weights_may_name_a_training_checkpoint_beside_the_config(folder, tmp_path):
    path = tmp_path / "arm.toml"
    path.write_text('model = "lerobot"\n[model_options]\nweights = "last"\n')
    assert find_checkpoint(Options(**load_config(path).model_options)) == folder


def test_no_pickle_is_fetched_from_hugging_face(folder, monkeypatch):
    def download(name, revision, allow_patterns):
        assert (name, revision) == ("someone/arm", "v2")
        offered = [*FILES, "pytorch_model.bin", "optimizer.pt", "stats.pkl", "modeling.py"]
        wanted = huggingface_hub.utils.filter_repo_objects(offered, allow_patterns=allow_patterns)
        assert list(wanted) == FILES
        return str(folder)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert find_checkpoint(Options(weights="someone/arm", revision="v2")) == folder


def test_code_is_fetched_and_fingerprinted_only_if_it_is_trusted(folder, monkeypatch):
    def download(name, revision, allow_patterns):
        offered = ["action_tokenizer/fast.py", "stats.pkl"]
        wanted = huggingface_hub.utils.filter_repo_objects(offered, allow_patterns=allow_patterns)
        (folder / "action_tokenizer").mkdir()
        for name in wanted:
            (folder / name).write_text("code")
        return str(folder)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    options = Options(weights="someone/arm", trust_remote_code=True)
    before = fingerprint(folder, options)
    assert not (find_checkpoint(options) / "stats.pkl").exists()
    assert fingerprint(folder, options) != before == fingerprint(folder, Options(weights="x"))


def test_the_fingerprint_of_an_earlier_release_still_holds(folder):
    assert (
        fingerprint(folder, Options(weights="x", rate=30.0))
        == "lerobot-ba2a383099aae3cd69607fe3c692e126"
    )


def test_the_fingerprint_follows_the_files_and_options_but_not_their_place(folder, tmp_path):
    options = Options(weights=str(folder))
    copy = shutil.copytree(folder, tmp_path / "copy")
    (copy / "README.md").write_text("a model card")
    seen = [fingerprint(folder, options)]
    assert fingerprint(copy, Options(weights=str(copy))) == seen[0]
    seen += [
        fingerprint(folder, replace(options, **each))
        for each in (
            {"rate": 10},
            {"rtc": "off"},
            {"statistics_prefix": "so100"},
            {"statistics": str(copy / "README.md")},
        )
    ]
    for name in FILES:
        (folder / name).write_text("b")
        seen.append(fingerprint(folder, options))
    assert len(set(seen)) == len(seen)


class CountingPolicy:
    """In place of one with real-time chunking. Each chunk is one more than what it continues."""

    device, is_compiled, history, action_names = SimpleNamespace(type="cpu"), False, 1, ()
    chunking = SimpleNamespace(terms={})

    def __init__(self, *_):
        self.example = {"x": np.zeros(1)}

    def seed_noise(self, seed):
        return np.zeros(1)

    def predict(self, requests):
        counts = [x["previous"]["actions"][0, 0] + 1 if x["previous"] else 0 for x in requests]
        chunks = (np.full((4, 1), count, np.float32) for count in counts)
        return [({"actions": rows, "model_actions": rows}, np.zeros(1)) for rows in chunks]


def test_a_policy_does_not_continue_a_chunk_that_a_latch_held_back(folder, monkeypatch):
    module = SimpleNamespace(Policy=CountingPolicy)
    monkeypatch.setitem(sys.modules, "tempoact.kernels.lerobot.policy", module)
    seen, options = {"x": np.zeros(1)}, {"weights": folder, "rate": 0.01}
    with connected("lerobot", model_options=options) as client:
        loop = client.control(latch=True, when_starved="wait", horizon=2, prefetch=0)
        for count in (0, 1):
            loop.prime(seen)
            assert loop.tick(seen).action[0] == count
        tick_until(loop, {"x": np.full(1, np.nan)}, lambda tick: tick.starved)
        chunks = loop.counters.chunks  # the next is for this very step, and so has rows to continue
        assert tick_until(loop, seen, lambda _: loop.counters.chunks > chunks).starved
        loop.prime(seen)
        assert loop.tick(seen).action[0] == 0
