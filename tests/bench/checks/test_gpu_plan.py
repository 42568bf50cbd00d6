"""Which steps the GPU check takes, the time that they get, and its verdict. No step runs here."""

import json
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tempoact.bench.checks.gpu import gpu_check, plan, runner
from tempoact.bench.checks.gpu.wheels import CHECKOUT
from tempoact.kernels.wan.attention import Kernel

SMALL = ["--device=cpu", "--small", "--no-compile"]


@pytest.fixture
def steps(monkeypatch, tmp_path):
    """Stand-ins that take `takes_s` of a virtual clock, or else all their limit and fail."""
    fake = SimpleNamespace(now=0.0, takes_s={}, limits_s={})

    def run(step):
        fake.limits_s[step.name], takes_s = step.limit_s, fake.takes_s.get(step.name, 0)
        fake.now += min(takes_s, step.limit_s)
        return {"passed": takes_s <= step.limit_s}

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(runner, "run", run)
    monkeypatch.setattr(gpu_check, "time", SimpleNamespace(monotonic=lambda: fake.now))
    return fake


def groups_on(monkeypatch, capability=(9, 0), gib=80, gpus=1, has_packages=True, compile=True):
    card = SimpleNamespace(total_memory=gib * 2**30)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(Kernel, "is_installed", lambda each: has_packages or each.module == "torch")
    return plan.Plan(Path(), "cuda", False, compile, "auto", ["a"], "0", ["b"], None).groups()


def left_out(groups):
    return dict(x for group in groups.values() for x in group if isinstance(x, plan.LeftOut))


@pytest.mark.parametrize("capability", [(8, 9), (9, 0), (10, 0), (12, 0)])
def test_the_limits_of_each_group_fit_the_budget(capability, monkeypatch):
    for name, group in groups_on(monkeypatch, capability).items():
        assert sum(step.limit_s for step in group) <= plan.BUDGET_S, name


def test_attention_packages_that_are_missing_are_left_out(monkeypatch):
    assert left_out(groups_on(monkeypatch, has_packages=False)) == {
        "attention_flash3": "flash_attn_interface is not installed",
        "attention_flash4": "flash_attn.cute is not installed",
    }


def test_the_handoff_is_left_out_where_two_workers_do_not_fit(monkeypatch):
    why = "it needs two workers, and a GPU of 24 GiB cannot hold both"
    assert left_out(groups_on(monkeypatch, gib=24, compile=False)) == {"handoff": why}
    assert not left_out(groups_on(monkeypatch, gib=24, compile=False, gpus=2))


def test_steps_that_hang_fail_within_the_budget_and_leave_the_others_their_time(steps):
    steps.takes_s = dict.fromkeys(["profile", "trace", "handoff"], 1e9)
    assert gpu_check.main([*SMALL, "--out=.", "--only=runtime", "--seconds=540"]) == 1
    assert (steps.limits_s, steps.now) == ({"profile": 240, "trace": 140, "handoff": 160}, 540)


def test_time_that_a_step_does_not_need_goes_to_the_next(steps):
    steps.takes_s = {"profile": 40, "trace": 300}
    assert gpu_check.main([*SMALL, "--out=.", "--only=runtime", "--seconds=540"]) == 0
    assert steps.limits_s == {"profile": 240, "trace": 340, "handoff": 200}


def test_one_failure_fails_the_check_and_the_other_groups_still_run(steps, capsys):
    steps.takes_s = {"tuned": 1e9}
    assert gpu_check.main([*SMALL, "--out=.", "--only=all", "--seconds=100"]) == 1
    assert "families, configs, attention, in at most 500 s" in capsys.readouterr().out
    assert {"encoders", "handoff", "dreamx_beside_plain", "attention_gathered"} < {*steps.limits_s}
    assert "| clip | left out | no weights were given |" in Path("weights.md").read_text()


def test_by_default_one_group_runs_and_the_others_are_named(steps, capsys):
    assert gpu_check.main([*SMALL, "--out=."]) == 0
    assert [*steps.limits_s] == ["tuned", "tuned_beside_plain", "encoders", "golden"]
    assert "not chosen: runtime, families, configs, attention." in capsys.readouterr().out


def test_an_interrupted_check_leaves_no_earlier_result_standing(steps, monkeypatch):
    def interrupt(step):
        raise KeyboardInterrupt

    arguments = [*SMALL, "--out=.", "--only", "tuned", "trace"]
    assert gpu_check.main(arguments) == 0
    monkeypatch.setattr(runner, "run", interrupt)
    with pytest.raises(KeyboardInterrupt):
        gpu_check.main(arguments)
    assert json.loads(Path("runtime.json").read_text())["steps"] == {"trace": {"passed": None}}


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["--only", "tuned", "speed"], "no step speed"),
        (["--only=weights"], "weights cannot run here: no weights"),
        (["absent"], "no golden data in"),
        (["--seconds=0"], "more than 0"),
        (["--attention=flash9"], "must be one of"),
        (["--weights=/no/such/folder"], "there is no folder"),
        (["--weights=acvlab/ABot-World-0-5-5B-Iris"], "is ABot-World Iris"),
        (["--picture=absent.png"], "takes a file"),
    ],
)
def test_bad_arguments_are_refused_before_any_step(arguments, named, steps, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        gpu_check.main([*SMALL, "--out=.", *arguments])
    assert named in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


def test_make_installs_nothing_if_there_are_wheels_and_passes_on_what_was_named(tmp_path):
    command = ["make", "--dry-run", "--always-make", "gpu-check", "GOLDEN=no such:folders"]

    def recipe(wheels):
        return subprocess.check_output([*command, f"WHEELS={wheels}"], cwd=CHECKOUT, text=True)

    offline, online = recipe(tmp_path), recipe(tmp_path / "absent")
    assert "wheels.py" in offline and "pip install" not in offline
    assert "wheels.py" not in online and "pip install" in online
    assert all('gpu_check "no such" "folders"' in each for each in (offline, online))


def test_another_config_gives_the_steps_its_options_and_its_choice_of_graphs():
    groups = plan.Plan(Path(), "cpu", True, False, "auto", [], "0", [], None, "abot-24gb").groups()
    tuned, served = groups["model"][0].arguments, groups["runtime"][0].arguments["overrides"]
    assert (
        tuned["options"]["text_encoder_on"] == served["model_options"]["text_encoder_on"] == "host"
    )
    assert not tuned["graphs"] and not served["cuda_graphs"]
