"""`model = "lerobot"` against LeRobot's own ways of running a policy."""

import json
import shutil

import huggingface_hub.constants
import numpy as np
import pytest
import safetensors.torch
import torch
from lerobot.inference import ObservationSnapshot
from lerobot_policies import (
    CAMERAS,
    SIZE,
    STATE,
    lerobots_own_runner,
    observe,
    save,
    save_pi0_fast,
    select_actions,
)
from robot_support import tick_until

import tempoact
from tempoact.kernels.lerobot import chunking
from tempoact.kernels.lerobot.model import LeRobot

TASKS = ["pick the cube", "drop", "drop the cube"]


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=2e-4, rtol=0)


def loaded(folder, **options):
    model = LeRobot(weights=folder, rate=30, **options)
    model.load("cpu")
    return model


def served(folder, **options):
    return tempoact.serve(
        model="lerobot", model_options={"weights": folder, "rate": 30, **options}, max_batch=2
    )


def with_history(observations, step, history):
    if history == 1:
        return observations[step]
    frames = [observations[max(0, step - age)] for age in reversed(range(history))]
    return {name: np.stack([frame[name] for frame in frames]) for name in frames[0]}


@pytest.mark.parametrize(("name", "history"), [("act", 1), ("diffusion", 2)])
def test_a_served_policy_does_what_select_action_does(checkpoint, name, history):
    with (
        served(checkpoint(name)) as runtime,
        tempoact.connect(runtime.address) as client,
        client.open(seed=7) as session,
    ):
        observations = [observe(step) for step in range(3 * session.chunk_items)]
        steps = range(0, len(observations), session.chunk_items)
        chunks = [session.step(with_history(observations, step, history)) for step in steps]
    actions = np.concatenate([chunk.data["actions"] for chunk in chunks])
    assert_close(actions, select_actions(checkpoint(name), observations, seed=7))
    assert np.abs(chunks[1].data["actions"] - chunks[2].data["actions"]).max() > 0.01


@pytest.mark.filterwarnings("ignore:To evaluate in the environment")
@pytest.mark.parametrize(
    ("name", "history"), [("act", 1), ("diffusion", 2), ("vqbet", 2), ("smolvla", 1)]
)
def test_each_robot_of_a_batch_gets_what_it_would_alone(checkpoint, name, history):
    model = loaded(checkpoint(name), rtc="off")
    length = 2 * model.chunk_items
    robots = [[observe(1000 * robot + step) for step in range(length)] for robot in range(3)]
    states, chunks = [model.open({"task": task}, seed) for seed, task in enumerate(TASKS)], []
    for step in (0, model.chunk_items):
        inputs = [with_history(observations, step, history) for observations in robots]
        states, outputs = zip(*model.step(states, inputs), strict=True)
        chunks.append([output["actions"] for output in outputs])
    for seed, actions in enumerate(np.concatenate(chunks, axis=1)):
        alone = select_actions(checkpoint(name), robots[seed], seed=seed, task=TASKS[seed])
        assert_close(actions, alone)


@pytest.mark.parametrize("name", ["act", "diffusion", "smolvla"])
def test_it_is_found_sound(checkpoint, name):
    assert tempoact.check("lerobot", model_options={"weights": checkpoint(name), "rate": 30}) == []


def test_a_control_loop_sends_the_history_that_diffusion_reads(checkpoint):
    observations, chunks = [observe(step) for step in range(8)], []
    with served(checkpoint("diffusion")) as runtime, tempoact.connect(runtime.address) as client:
        with client.control() as loop, pytest.raises(tempoact.Error, match=r"history=2"):
            loop.prime(observations[0])
        # It asks for nothing by itself before its actions have run out.
        with client.control(history=2, seed=3, prefetch=0, max_age=600, speed=0.001) as loop:
            for step, observation in enumerate(observations):
                if step % loop.chunk_items == 0:
                    loop.prime(observation)
                chunks.append(loop.tick(observation).action)
    assert_close(chunks[:4], select_actions(checkpoint("diffusion"), observations[:4], seed=3))


@pytest.mark.parametrize("by_row", [True, False])
@pytest.mark.parametrize("name", ["smolvla", "smolvla-relative"])
def test_real_time_chunking_in_a_batch_is_that_of_lerobots_server(
    checkpoint, monkeypatch, name, by_row
):
    if not by_row:  # as for the policies whose guidance cannot be split
        monkeypatch.setattr(chunking, "FLOW_POLICIES", ())
    model, runner = loaded(checkpoint(name)), lerobots_own_runner(checkpoint(name))
    # A long rest, one shorter than the guidance's horizon, the same delay again, and a reset.
    controls = [(0, 5, 2), (0, 26, 3), (0, 9, 2), (1, 0, 4)]
    states = [model.open({"task": TASKS[0]}, seed) for seed in range(len(controls))]
    start = {"control": {"episode": 0, "step": 0, "delay": 0}}
    stepped = model.step(states, [observe(seed) | start for seed in range(len(controls))])
    inputs = [
        observe(10 + seed) | {"control": {"episode": episode, "step": step, "delay": delay}}
        for seed, (episode, step, delay) in enumerate(controls)
    ]
    states = [state for state, _ in stepped]
    outputs = model.step(states, inputs)
    unguided = model.step(states, [value | {"previous": None} for value in inputs])

    for seed, (episode, step, delay) in enumerate(controls):
        torch.manual_seed(seed)
        first = runner.predict(ObservationSnapshot(observe(seed), 0, TASKS[0]), mode="rtc_guided")
        rest = {
            "inference_delay": delay,
            "model_continuation": first.model_actions[step:],
            "canonical_continuation": first.canonical_actions[step:],
        }
        snapshot = ObservationSnapshot(observe(10 + seed), 0, TASKS[0])
        second = runner.predict(snapshot, mode="rtc_guided", **({} if episode else rest))
        actions = outputs[seed][1]["actions"]
        assert_close(actions, second.canonical_actions)
        assert (np.abs(actions - unguided[seed][1]["actions"]).max() > 0.01) == (episode == 0)


def test_a_control_loop_plays_guided_chunks(checkpoint):
    with (
        served(checkpoint("smolvla"), cameras={CAMERAS[0]: (480, 640)}) as runtime,
        tempoact.connect(runtime.address) as client,
        client.control({"task": TASKS[0]}, encoding="jpeg") as loop,
    ):
        observation = observe(0, (480, 640))
        del observation[CAMERAS[1]]
        loop.prime(observation)

        def has_played(tick):  # it ticks so fast that it may starve meanwhile
            assert tick.error is None or tick.error.code == "timeout", tick.error
            return not tick.starved and tick.chunk.index > 1

        assert tick_until(loop, observation, has_played).action.shape == (3,)
        assert loop.chunk_items == 30


def test_a_hugging_face_name_is_the_same_policy_as_its_folder(checkpoint, tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--tests--act", "0" * 40
    shutil.copytree(checkpoint("act"), repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "v1").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    by_name = loaded("tests/act", revision="v1")
    assert by_name.fingerprint() == loaded(checkpoint("act")).fingerprint()
    assert by_name.fingerprint() != loaded(save("act", tmp_path / "other", seed=1)).fingerprint()


def changed_copy(folder, destination, **changes):
    config = shutil.copytree(folder, destination) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    return destination


def test_a_pretrained_backbone_is_not_fetched_again(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.hub, "download_url_to_file", lambda *_, **__: pytest.fail("fetched"))
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("read a pickle"))
    backbone = {"pretrained_backbone_weights": "ResNet18_Weights.IMAGENET1K_V1"}
    assert loaded(changed_copy(checkpoint("act"), tmp_path / "act", **backbone)).chunk_items == 30


def test_weights_that_are_missing_do_not_stay_random(checkpoint, tmp_path):
    path = changed_copy(checkpoint("act"), tmp_path / "act") / "model.safetensors"
    weights = safetensors.torch.load_file(path)
    del weights["model.action_head.bias"]
    safetensors.torch.save_file(weights, path)
    with pytest.raises(tempoact.Error, match=r"(?s)action_head.bias.*bad_checkpoint"):
        served(path.parent)


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("act", {"rtc": "guided"}, "act has no real-time chunking"),
        ("act", {"action_steps": 41}, "n_action_steps"),
        ("act", {"cameras": {CAMERAS[0]: SIZE}}, "must exactly match"),
        ("act-ensemble", {}, "temporal ensembling.*action_steps"),
        ("smolvla", {"rtc": "trained"}, "rtc_training_max_delay"),
        ("smolvla", {"rtc_horizon": 31}, "exceeds the 30 steps"),
    ],
)
def test_options_that_the_policy_cannot_follow_are_refused(checkpoint, name, options, reason):
    with pytest.raises(tempoact.Error, match=reason):
        loaded(checkpoint(name), **options)


def test_the_rate_is_never_guessed(checkpoint):
    with pytest.raises(tempoact.Error, match=r"'rate' is missing.*fps.*bad_config"):
        tempoact.serve(model="lerobot", model_options={"weights": checkpoint("act")})


def with_statistics(folder, destination, change):
    """A copy, in which `change` has made a new name and value of each statistic, or None."""
    for path in shutil.copytree(folder, destination).glob("policy_*.safetensors"):
        changed = [change(*each) for each in safetensors.torch.load_file(path).items()]
        safetensors.torch.save_file(dict(filter(None, changed)), path)
    return destination


def without(prefix):
    return lambda name, value: None if name.startswith(prefix) else (name, value)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (without("action"), "no mean and std of 'action'. To supply them, set `statistics`"),
        (without(STATE), "no mean and std of 'observation.state'"),
        (without(CAMERAS[1]), "no mean and std of 'observation.images.wrist'"),
        (without("action.std"), "no mean and std of 'action'"),
        (lambda name, value: (f"so100.buffer.{name}", value), r"own, \['so100.buffer'\]"),
        (lambda name, value: (name, value * np.inf), "'action' are not finite"),
        (lambda name, value: (name, -value), "'action' are not finite, or not possible"),
    ],
)
def test_statistics_must_cover_what_is_normalised(checkpoint, tmp_path, change, reason):
    with pytest.raises(tempoact.Error, match=rf"{reason}.*bad_checkpoint"):
        loaded(with_statistics(checkpoint("act"), tmp_path / "act", change))


@pytest.mark.parametrize("name", ["policy_preprocessor.json", "policy_postprocessor.json"])
def test_a_processor_must_have_the_step_that_normalises(checkpoint, tmp_path, name):
    path = changed_copy(checkpoint("act"), tmp_path / "act") / name
    steps = [each for each in json.loads(path.read_text())["steps"] if "state_file" not in each]
    path.write_text(json.dumps(json.loads(path.read_text()) | {"steps": steps}))
    with pytest.raises(tempoact.Error, match="has no step for that"):
        loaded(path.parent)


def test_supplied_statistics_give_the_actions_of_the_checkpoint_that_had_them(checkpoint, tmp_path):
    statistics = {}

    def move(name, value):  # as in lerobot/smolvla_base
        feature, _, key = name.rpartition(".")
        if feature == "action":
            return f"so100.buffer.{name}", value
        statistics.setdefault(feature, {"count": [9]})[key] = value.tolist()
        return None

    folder = with_statistics(checkpoint("act"), tmp_path / "act", move)
    path = tmp_path / "data" / "meta" / "stats.json"
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps(statistics))
    model = loaded(folder, statistics=tmp_path / "data", statistics_prefix="so100.buffer")
    [(_, output)] = model.step([model.open(None, 0)], [observe(0)])
    assert_close(output["actions"], select_actions(checkpoint("act"), [observe(0)] * 30))

    for text, prefix, reason in [
        (json.dumps(statistics), "so101", "begins none of the statistics"),
        (
            json.dumps({"action": {"mean": [0], "std": [1]}}),
            "",
            "1 numbers, but the policy needs 3",
        ),
        (json.dumps({"action": {"mean": "zero"}}), "", "is not numbers"),
        (json.dumps({"actions": {}}), "", "the policy reads none"),
        ("[]", "", "statistics by feature"),
        ("{", "", "cannot read the statistics"),
    ]:
        path.write_text(text)
        with pytest.raises(tempoact.Error, match=rf"{reason}.*bad_config"):
            loaded(folder, statistics=path, statistics_prefix=prefix)


@pytest.fixture
def pi0_fast(tmp_path, monkeypatch):
    monkeypatch.setenv("RAN_MARK", str(tmp_path / "ran"))
    folder = save_pi0_fast(tmp_path / "pi0_fast", monkeypatch)
    (tmp_path / "ran").unlink()
    return folder


def test_a_checkpoints_code_runs_only_if_it_is_trusted(pi0_fast, tmp_path):
    changed_copy(pi0_fast, tmp_path / "eager", trust_remote_code=True)
    for folder in (pi0_fast, tmp_path / "eager"):
        with pytest.raises(tempoact.Error, match="set trust_remote_code = true in model_options"):
            loaded(folder)
    assert not (tmp_path / "ran").exists()
    model = loaded(pi0_fast, trust_remote_code=True)
    [(_, output)] = model.step([model.open({"task": TASKS[0]}, 0)], [observe(0)])
    expected = select_actions(pi0_fast, [observe(0)] * 4, task=TASKS[0], trust_remote_code=True)
    assert_close(output["actions"], expected)
    model._policy._policy.action_tokenizer.bpe_tokenizer = None
    with pytest.raises(tempoact.Error, match="cannot be decoded"):
        model.step([model.open(None, 0)], [observe(0)])


@pytest.mark.parametrize("damage", ["cut", "missing", "reshaped"])
def test_weights_do_not_stay_random_where_lerobot_only_prints_that(pi0_fast, damage):
    path = pi0_fast / "model.safetensors"
    weights = safetensors.torch.load(path.read_bytes())
    name = next(each for each in weights if each.endswith("q_proj.weight"))
    value = weights.pop(name)
    safetensors.torch.save_file(weights | ({} if damage == "missing" else {name: value[:1]}), path)
    if damage == "cut":
        path.write_bytes(path.read_bytes()[:-1])
    reason = "cannot be read" if damage == "cut" else name
    with pytest.raises(tempoact.Error, match=rf"(?s){reason}.*bad_checkpoint"):
        loaded(pi0_fast, trust_remote_code=True)


def test_action_steps_replaces_temporal_ensembling(checkpoint):
    assert loaded(checkpoint("act-ensemble"), action_steps=25).chunk_items == 25


@pytest.fixture(scope="module")
def smolvla(checkpoint):
    return loaded(checkpoint("smolvla"))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({STATE: np.zeros(4)}, r"observation.state.*\(3,\)"),
        ({STATE: np.full(3, np.nan)}, "NaN"),
        ({CAMERAS[0]: np.zeros((3, *SIZE), np.uint8)}, r"front.*\(64, 96, 3\)"),
        ({CAMERAS[0]: np.full((*SIZE, 3), 0.5)}, "uint8"),
        ({"task": 7}, "'task' must be text"),
        ({"control": {"delay": -1}}, "whole numbers"),
        ({"previous": {"actions": np.zeros((31, 3))}}, "1 to 30 rows"),
        ({"previous": {"actions": np.zeros((2, 3)), "model_actions": np.zeros((3, 3))}}, "shape"),
    ],
)
def test_a_bad_input_is_refused_before_it_joins_a_batch(smolvla, change, reason):
    smolvla.check_input(observe(0))
    with pytest.raises(ValueError, match=reason):
        smolvla.check_input(observe(0) | change)
