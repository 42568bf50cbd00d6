"""The model's half of the GPU check, here on a CPU: it runs, and it fails when it should."""

import json
from pathlib import Path

import pytest
import torch
from PIL import Image

from tempoact.bench.checks.golden import read_golden
from tempoact.bench.checks.gpu import (
    encoder_steps,
    full_size_check,
    gpu_check,
    model_steps,
    plan,
    random_checkpoint,
    runner,
)
from tempoact.bench.speed import kernel_speed
from tempoact.bench.speed.kernel_speed import parse_options
from tempoact.kernels.device import emulated_graph
from tempoact.kernels.wan import cache, dit, encoders

pytestmark = pytest.mark.timeout(900)  # many processes, each of which imports torch

SMALL = ["--device=cpu", "--small", "--no-compile"]


def small(config=plan.TUNED, **changes):
    common = {"weights": "random", "compile": False}
    return kernel_speed.config_options(config) | plan.SMALL_OPTIONS | common | changes


def outcome(findings):
    return runner._merge(list(findings))


@pytest.fixture
def abot_extra():
    for package in ("tokenizers", "transformers", "diffusers"):
        pytest.importorskip(package)


def test_every_step_passes_with_weights_and_no_golden_folder(tmp_path, monkeypatch, abot_extra):
    monkeypatch.chdir(tmp_path)
    (weights := Path("weights")).mkdir()
    options = parse_options(small())
    random_checkpoint.write_world(weights, options, torch.bfloat16)
    random_checkpoint.write_encoders(weights, options.dims, **plan.SMALL_ENCODERS)
    random_checkpoint.write_tokenizer(weights)
    assert gpu_check.main(["absent", *SMALL, "--weights=weights", "--out=."], half="model") == 0
    steps = json.loads(Path("model.json").read_text())["steps"]
    assert "no golden data" in steps.pop("golden")["not_run"]
    assert Path("model.md").read_text().count("| ok |") == len(steps) == 8
    assert steps["tuned"]["b1_equals_eager"] and steps["tuned"]["b3_equals_eager"]
    assert steps["attention_gathered"]["fast_paths"]["attention"] == "gathered"
    assert steps["encoders"]["text_error"] > 0
    assert "_scaled_mm" in Path("kernels.txt").read_text()
    with Image.open("clip.gif") as clip:
        assert (clip.size, clip.n_frames) == ((64, 32), 93)


def test_golden_data_is_used_if_it_is_there(shared, monkeypatch):
    golden = read_golden(shared / "abot-world" / "golden")
    golden.cases = ["refs"]  # the parity tests take the rest
    monkeypatch.setattr(model_steps, "read_golden", lambda *_: golden)
    found = outcome(model_steps.golden(str(golden.folder), "cpu"))
    assert not {"error", "not_run"} & set(found)
    assert found["bfloat16"] > found["refs"] > 0


@pytest.mark.parametrize("config", plan.CONFIGS.values())
def test_anchors_that_stay_behind_fail_the_comparison(config, monkeypatch):
    monkeypatch.setattr(cache.Cache, "move_anchors", lambda *_: None)
    found = outcome(model_steps.beside_plain(small(config), "cpu"))
    assert "plain differs" in found["error"]


@pytest.mark.parametrize("factor", [0.8, torch.nan])
def test_a_wrong_flow_fails_the_comparison(factor, monkeypatch):
    flow = dit.Dit.flow
    monkeypatch.setattr(dit.Dit, "flow", lambda *arguments: factor * flow(*arguments))
    assert "plain differs" in outcome(model_steps.beside_plain(small(), "cpu"))["error"]


def test_graphs_that_go_stale_after_their_rehearsal_fail(monkeypatch):
    warm_up = model_steps.AbotWorld.warm_up

    def spoil(*arguments, **keywords):
        warm_up(*arguments, **keywords)
        monkeypatch.setattr(emulated_graph.Recording, "replay", lambda _: None)

    monkeypatch.setattr(model_steps.AbotWorld, "warm_up", spoil)
    assert "differ from eager" in outcome(model_steps.speed(small(), "cpu", [1]))["error"]


def test_an_encoder_that_is_wrong_on_the_device_fails(tmp_path, monkeypatch, abot_extra):
    load = encoders.load_umt5

    def spoil(*arguments):
        encode, is_tested = load(*arguments), arguments[-1] == torch.bfloat16
        return lambda *text: encode(*text).roll(int(is_tested), 1)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(encoders, "load_umt5", spoil)
    found = outcome(encoder_steps.encoders(small(), "cpu", plan.SMALL_ENCODERS))
    assert found["error"] == "the text encoder is off by more than 0.1"


def test_a_fallback_from_what_was_asked_for_is_a_failure():
    options = parse_options({"dtype": "fp8", "compile": True})
    assert not model_steps.judge_paths(options, {"linear": "fp8", "elementwise": "compiled"})
    slow = {"linear": "fp8-widened", "elementwise": "eager"}
    assert "fp8 and compiled" in model_steps.judge_paths(options, slow)["error"]
    assert not model_steps.judge_paths(parse_options({}), slow)


def test_a_kernel_that_the_model_refuses_is_not_timed():
    found = outcome(model_steps.attention_speed(small(attention="flash2"), "cpu"))
    assert "refused" in found["not_run"]
    assert "chunk_ms" not in found


def test_the_full_size_check_passes_at_a_small_size(tmp_path):
    options = full_size_check.OPTIONS | plan.SMALL_OPTIONS | {"compile": False}
    steps = {
        step.name: outcome(step.function(**step.arguments))
        for step in full_size_check._steps(str(tmp_path), options)
    }
    assert not any("error" in findings for findings in steps.values())
    errors = [steps[f"fp8_beside_{name}"]["latent_error"] for name in ("plain_fp8", "plain")]
    assert errors[0] < errors[1] / 2


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["--only", "tuned", "speed"], "no step speed"),
        (["--attention=flash9"], "must be one of"),
        (["--weights=/no/such/folder"], "there is no folder"),
        (["--weights=acvlab/ABot-World-0-5-5B-Iris"], "is ABot-World Iris"),
        (["--picture=absent.png"], "takes a file"),
    ],
)
def test_bad_arguments_are_refused_before_any_step(arguments, named, tmp_path, capsys):
    with pytest.raises(SystemExit):
        gpu_check.main([*SMALL, f"--out={tmp_path}", *arguments])
    assert named in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


def test_what_does_not_fit_is_reported_as_not_run(tmp_path):
    assert gpu_check.main([*SMALL, f"--out={tmp_path}", "--seconds=1"]) == 0
    for report in ("model", "runtime"):
        steps = json.loads((tmp_path / f"{report}.json").read_text())["steps"]
        assert {each["not_run"] for each in steps.values()} == {"there was no time left"}
