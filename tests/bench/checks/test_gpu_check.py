"""The GPU check's steps on a model, here on a CPU: they pass, and they fail when they should."""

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
from tempoact.bench.speed.kernel_speed import parse_options
from tempoact.errors import Error
from tempoact.kernels.device import emulated_graph
from tempoact.kernels.wan import cache, dit, encoders, paths, preflight

pytestmark = pytest.mark.timeout(900)  # many processes, each of which imports torch

SMALL = ["--device=cpu", "--small", "--no-compile"]


def small(config=plan.TUNED, **changes):
    """The model, its options and the device, as a step takes them."""
    given = {"golden": [], "version": "0", "weights": [], "picture": None, "attention": "auto"}
    subject = plan.Plan(Path(), "cpu", small=True, compile=False, **given).subject(config)
    return subject | {"options": subject["options"] | changes}


def report(group):
    return json.loads(Path(f"{group}.json").read_text())


def outcome(findings):
    return runner._merge(list(findings))


def test_the_groups_on_random_weights_pass_but_for_the_comparison_that_has_no_data(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    groups = {"model": 3, "families": 2, "configs": 1, "attention": 2}
    chosen = ["model", "families", "abot-official", "attention"]
    assert gpu_check.main([*SMALL, "--out=.", "--only", *chosen]) == 1
    assert {name: Path(f"{name}.md").read_text().count("| ok |") for name in groups} == groups
    assert "no golden folder was given" in report("model")["steps"]["golden"]["error"]
    steps = {name: each for group in groups for name, each in report(group)["steps"].items()}
    assert [name for name, each in steps.items() if not each["passed"]] == ["golden"]
    assert steps["tuned"]["b1_equals_eager"] and steps["tuned"]["b3_equals_eager"]
    assert steps["attention_gathered"]["fast_paths"]["attention"] == "gathered"
    assert steps["encoders"]["text_error"] > 0 and steps["encoders"]["streamed_equals_resident"]
    assert "_scaled_mm" in Path("kernels.txt").read_text()


@pytest.mark.parametrize("version", ["0", "dreamx"])
def test_a_checkpoint_in_two_folders_is_checked(version, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    subject, own, extra = small(plan.CONFIGS[version]), Path("own"), Path("extra")
    options = parse_options(subject["options"], subject["model"])
    for folder in (own, extra):
        folder.mkdir()
    random_checkpoint.write_world(own, options, torch.bfloat16)
    random_checkpoint.write_encoders(extra, options.dims, **plan.SMALL_ENCODERS)
    random_checkpoint.write_tokenizer(extra)
    arguments = ["--weights", "own", "extra", f"--version={version}", "--out=."]
    assert gpu_check.main([*SMALL, *arguments]) == 0
    assert [*report("weights")["steps"]] == ["clip", "weights_beside_plain", "weights_encoders"]
    with Image.open("clip.gif") as clip:
        assert (clip.size, clip.n_frames) == ((64, 32), 93)


def test_each_golden_folder_is_judged(shared, monkeypatch):
    def read(folder, device):
        golden = read_golden(folder, device)
        golden.cases, golden.planned_cases = golden.cases[:1], []  # the parity tests take the rest
        golden.tolerance *= golden.model == "abot-world"
        return golden

    monkeypatch.setattr(model_steps, "read_golden", read)
    folders = [str(shared / name / "golden") for name in ("dreamx", "abot-world")]
    found = outcome(model_steps.golden(folders, "cpu"))
    assert found["error"] == "dreamx-world is out of tolerance in float32"
    assert min(found["abot-world bfloat16"], found["dreamx-world bfloat16"]) > 1e-4


@pytest.mark.parametrize("config", plan.CONFIGS.values())
def test_anchors_that_stay_behind_fail_the_comparison(config, monkeypatch):
    monkeypatch.setattr(cache.Cache, "move_anchors", lambda *_: None)
    found = outcome(model_steps.beside_plain(**small(config)))
    assert "plain differs" in found["error"]


@pytest.mark.parametrize("factor", [0.8, torch.nan])
def test_a_wrong_flow_fails_the_comparison(factor, monkeypatch):
    flow = dit.Dit.flow
    monkeypatch.setattr(dit.Dit, "flow", lambda *arguments: factor * flow(*arguments))
    assert "plain differs" in outcome(model_steps.beside_plain(**small()))["error"]


def test_graphs_that_go_stale_after_their_rehearsal_fail(monkeypatch):
    warm_up = model_steps.WanWorld.warm_up

    def spoil(*arguments, **keywords):
        warm_up(*arguments, **keywords)
        monkeypatch.setattr(emulated_graph.Recording, "replay", lambda _: None)

    monkeypatch.setattr(model_steps.WanWorld, "warm_up", spoil)
    assert (
        "differ from eager"
        in outcome(model_steps.speed(**small(), graphs=True, batches=[1]))["error"]
    )


def test_settings_that_a_server_would_refuse_are_not_timed(monkeypatch):
    def check(options, device):
        raise Error("bad_config", "this GPU has no FP8 arithmetic")

    monkeypatch.setattr(preflight, "check", check)
    with pytest.raises(Error, match="no FP8"):
        outcome(model_steps.speed(**small(), graphs=True, batches=[1]))


@pytest.mark.parametrize(
    ("spoils_resident", "error"),
    [
        (True, "the text encoder is off by more than 0.1"),
        (False, "the streamed text encoder differs from the resident one"),
    ],
)
def test_a_wrong_text_encoder_fails(spoils_resident, error, tmp_path, monkeypatch):
    load = encoders.load_umt5

    def spoil(*arguments):
        encode, (dtype, streamed) = load(*arguments), arguments[-2:]
        is_wrong = dtype == torch.bfloat16 and (streamed or spoils_resident)
        return lambda *text: encode(*text).roll(int(is_wrong), 1)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(encoders, "load_umt5", spoil)
    assert outcome(encoder_steps.encoders(**small(), widths=plan.SMALL_ENCODERS))["error"] == error


def test_a_fallback_from_what_was_asked_for_is_a_failure():
    options = parse_options({"dtype": "fp8", "compile": True})
    best, second = paths._fused_ways(torch.device("cuda"))
    assert not model_steps.judge_paths(options, {"linear": "fp8", "elementwise": best})
    assert model_steps.judge_paths(options, {"linear": "fp8", "elementwise": second})
    slow = {"linear": "fp8-widened", "elementwise": "eager"}
    assert "fp8 and triton" in model_steps.judge_paths(options, slow)["error"]
    assert not model_steps.judge_paths(parse_options({}), slow)


def test_a_kernel_that_the_model_refuses_fails_and_is_not_timed():
    found = outcome(model_steps.attention_speed(**small(attention="flash2"), graphs=True))
    assert "refused" in found["error"]
    assert "chunk_ms" not in found


def test_the_full_size_check_passes_at_a_small_size(tmp_path):
    options = full_size_check.OPTIONS | plan.SMALL_OPTIONS | {"compile": False, "adapter_factor": 1}
    steps = {
        step.name: outcome(step.function(**step.arguments))
        for step in full_size_check._steps(str(tmp_path), options)
    }
    assert not any("error" in findings for findings in steps.values())
    errors = [steps[f"fp8_beside_{name}"]["latent_error"] for name in ("plain_fp8", "plain")]
    assert errors[0] < errors[1] / 2
