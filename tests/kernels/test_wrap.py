import math
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from robot_support import connected, tick_until
from support import PATIENCE_S, wait_for

import tempoact
from tempoact.config import Config
from tempoact.kernels.device.backends import Device
from tempoact.runtime.loading import bring_up

EXAMPLE = {"arm": {"q": np.zeros(2, "f4")}, "image": np.zeros((2, 2), "u1"), "prompt": "wave"}


def repeat_q(batch):
    return np.repeat(batch["arm"]["q"][:, None], 10, axis=1)


def chunks(batch, width=7, horizon=10):
    return np.zeros((len(batch), horizon, width))


def start(model, device=None, **config):
    return bring_up(model, device or Device(), Config(model="", **config), None).ready


def observation(q, **others):
    return {**EXAMPLE, "arm": {"q": q}, **others}


def test_a_function_gets_one_batch_in_the_examples_form():
    batches = []
    model = tempoact.wrap(lambda batch: batches.append(batch) or repeat_q(batch), EXAMPLE, rate=50)
    inputs = [observation([1, 2], extra=1), observation(np.array([3.0, 4.0]), prompt="point")]
    results = model.step([model.open(None, 0)] * 2, inputs)
    assert [output["actions"][9].tolist() for _, output in results] == [[1, 2], [3, 4]]
    [batch] = batches
    assert batch.keys() == EXAMPLE.keys() and batch["prompt"] == ["wave", "point"]
    assert (batch["arm"]["q"].dtype, batch["image"].shape) == (np.float32, (2, 2, 2))


def test_lists_of_text_stay_text():
    batches = []
    model = tempoact.wrap(
        lambda batch: batches.append(batch) or np.zeros((1, 4)), {"task": ["wave"]}, rate=50
    )
    model.step([model.open(None, 0)], [{"task": ["pick up the cup"]}])
    assert batches == [{"task": [["pick up the cup"]]}]


def test_text_is_neither_made_of_numbers_nor_padded():
    model = tempoact.wrap(len, {"task": ["wave", "point"]}, rate=50)
    with pytest.raises(ValueError, match="must hold text"):
        model.check_input({"task": ["wave", 3]})
    lopsided = ["x" * 10_000, *[""] * 1000]  # 40 MB as an array of text
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="must have the shape"):
            model.check_input({"task": lopsided})
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


def test_a_module_is_served_without_gradients_or_dropout():
    module = torch.nn.Sequential(
        torch.nn.Linear(3, 12), torch.nn.Dropout(0.9), torch.nn.Unflatten(1, (6, 2))
    )
    state = np.array([0.1, 0.2, 0.3])  # float64, as Gymnasium's often are
    expected = module[0](torch.tensor(state).float()).reshape(6, 2).detach()
    with connected(tempoact.wrap(module, np.zeros(3), rate=50)) as client:
        loop = client.control(max_age=math.inf)
        loop.prime(torch.tensor(state))
        assert (loop.rate, loop.chunk_items) == (50, 6)
        np.testing.assert_allclose(loop.tick(state).action, expected[0], atol=1e-6)
        chunk = client.open().step(state)
        np.testing.assert_allclose(chunk.data["actions"], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        ({"image": EXAMPLE["image"], "prompt": ""}, "observation lacks the key 'arm'"),
        (observation(np.zeros(3)), "observation['arm']['q'] must have the shape (2,), not (3,)"),
        (observation([[1.0], [1.0, 2.0]]), "rows of different lengths"),
        (observation([0, math.nan]), "NaN or infinite"),
        (observation([0, 1e300]), "does not fit float32"),
        (observation(["a", "b"]), "must hold float32"),
        (observation([0, 0], image=np.full((2, 2), 0.5)), "does not fit uint8"),
        (observation([0, 0], image=[[0, 1], [2, -1]]), "does not fit uint8"),
        (observation([0, 0], image=np.full((2, 2), 256, "u2")), "does not fit uint8"),
        (observation([0, 0], prompt=3), "observation['prompt'] must hold text"),
        (observation([0, 0], arm=3), "observation['arm'] must be a dict"),
    ],
)
def test_a_bad_observation_is_its_robots_error_and_joins_no_batch(bad, words):
    seen = []

    def policy(batch):
        seen.extend(batch["arm"]["q"].tolist())
        return repeat_q(batch)

    with connected(tempoact.wrap(policy, EXAMPLE, rate=50)) as client:
        seen.clear()
        faulty, sound = client.control(), client.control()
        errors = [tick_until(faulty, bad, lambda tick: tick.reason == "bad_observation").error]
        with pytest.raises(tempoact.Error) as caught:
            client.open().step(bad)
        tick = tick_until(sound, observation([1, 2]), lambda tick: not tick.starved)
    for error in (*errors, caught.value):
        assert error.code == "bad_input" and words in error.message
    assert tick.error is None and {tuple(q) for q in seen} == {(1, 2)}


def test_the_policy_gets_the_rest_of_its_previous_chunk_in_this_episode():
    controls = []

    def policy(batch, control):
        controls.append(control)
        return np.where(batch[:, None] < 0, np.nan, batch[:, None] + np.arange(4))

    model = tempoact.wrap(policy, 0.0, rate=50, with_control=True)
    state = model.open(None, 0)
    for episode, step, x in [(0, 0, 10), (0, 3, 20), (1, 4, 30), (1, 5, -1), (1, 6, 40)]:
        control = {"episode": episode, "step": step, "delay": 2}
        [(state, _)] = model.step([state], [{"observation": x, "control": control}])
    previous = [each["previous"][0] for each in controls]
    as_lists = [each if each is None else each.tolist() for each in previous]
    assert as_lists == [None, [13], None, [31, 32, 33], [32, 33]]
    assert (controls[1]["step"].tolist(), controls[1]["delay"].tolist()) == ([3], [2])


def test_a_wrapped_state_survives_a_handoff():
    def count_on(batch, control):
        starts = [0 if each is None else each["count"][0] + 1 for each in control["previous"]]
        return {"count": np.repeat(np.array(starts)[:, None], 4, axis=1)}

    model = tempoact.wrap(count_on, 0.0, rate=50, with_control=True)
    with connected(model, workers=2) as client:
        loop = client.control(action_key="count", max_age=math.inf)
        loop.prime(0.0)
        other = next(each for each in client.status()["workers"] if each["id"] != loop.worker)
        client.migrate(loop.id, other["id"])
        loop.prime(0.0)
        assert (loop.tick(0.0).action, loop.worker) == (1, other["id"])


@pytest.mark.parametrize(
    ("policy", "example", "rate", "words"),
    [
        (3, 0.0, 50, "must be callable"),
        (abs, 0.0, 0, "rate must be a positive number"),
        (abs, {"q": None}, 50, r"example\['q'\] must hold numbers or text"),
        (abs, [math.nan], 50, "NaN"),
        (abs, {0: 1.0}, 50, "keys must be text"),
        (abs, {"task": ["wave", 3]}, 50, r"example\['task'\] must hold text"),
        (lambda batch: {}, 0.0, 50, "hold actions"),
        (lambda batch: np.zeros((len(batch), 0, 7)), 0.0, 50, "hold actions"),
        (lambda batch: {"a": chunks(batch), "b": chunks(batch)[:, 1:]}, 0.0, 50, "one horizon"),
        (lambda batch: chunks(batch).astype(object), 0.0, 50, "cannot be sent as object"),
        (lambda batch: chunks(batch).astype(np.longdouble), 0.0, 50, "cannot be sent as float"),
        (lambda batch: chunks(batch, 7 + (len(batch) == 5)), 0.0, 50, "in a batch of 5"),
        (abs, 0.0, 50, r"must have the shape \[1, horizon, ...\], not \[1\]"),
    ],
)
def test_a_policy_that_cannot_work_does_not_start(policy, example, rate, words):
    with pytest.raises(tempoact.Error, match=words):
        tempoact.serve(model=tempoact.wrap(policy, example, rate=rate))


def takes_a_first_row(batch, control):
    return chunks([each if each is None else each[0] for each in control["previous"]])


def test_one_action_without_a_horizon_axis_is_not_played_as_one_number_a_step():
    def serve(**options):
        return connected(tempoact.wrap(lambda batch: batch + 1, np.zeros(7), rate=0.1, **options))

    with serve() as client, pytest.raises(tempoact.Error, match=r"return \[batch, 1, 7\]"):
        assert client.open().step(np.ones(7)).data["actions"].tolist() == [2] * 7
        client.control().prime(np.ones(7))
    with serve(actions=[("linear", 1)]) as client:
        client.control().prime(np.ones(7))


SPOILT = {
    "NaN or infinite": [0, 0, 0, 1, math.nan],
    "2.0 in column 4, outside its bounds -1.0 to 1.0": [0, 0, 0, 1, 2],
    "quaternion of length 0": [0, 0, 0, 0, 0],
}


def test_a_spoilt_chunk_fails_its_own_step_and_costs_its_batch_nothing():
    def policy(batch):
        sizes.append(len(batch["a"]))
        assert gate.wait(PATIENCE_S)
        return batch["a"][:, None, :width]

    sizes, gate, good = [], threading.Event(), {"a": [0.0, 0, 0, 1, 0]}
    width = 5
    options = {"actions": [("quaternion", 4), ("linear", 1)], "bounds": (-1, 1), "version": 1}
    model = tempoact.wrap(policy, good, rate=0.1, allow_nonfinite=["a"], **options)
    gate.set()
    with connected(model) as client, ThreadPoolExecutor(5) as pool:
        first, sound, *others = (client.open() for _ in range(5))
        gate.clear(), sizes.clear()
        pool.submit(first.step, good)
        wait_for(lambda: sizes)
        inputs = [good, *(good | {"a": each} for each in SPOILT.values())]
        steps = [pool.submit(x.step, y) for x, y in zip([sound, *others], inputs, strict=True)]
        wait_for(lambda: all(x["unacknowledged_inputs"] for x in client.status()["sessions"]))
        gate.set()
        assert steps[0].result().data["actions"].tolist() == [good["a"]]
        for step, words in zip(steps[1:], SPOILT, strict=True):
            assert step.exception().code == "model_error" and words in step.exception().message
        assert sum(sizes) == 5
        rows = {"a": np.array([good["a"], [0, 0, 0, 1, 2]])}
        assert list(client.open_vector(2).step(rows).errors) == [1]
        width = 1
        with pytest.raises(tempoact.Error, match="now have the shapes"):
            sound.step(good)


@pytest.mark.parametrize(
    ("policy", "example", "options", "words"),
    [
        (lambda batch: batch, np.zeros(7), {}, "lacks the horizon axis: return [batch, 1, 7]"),
        (lambda batch: {"arm": batch}, np.zeros(7), {}, "lacks the horizon axis"),
        (lambda batch: chunks(batch) + np.nan, 0.0, {}, "NaN or infinite"),
        (lambda batch: time.sleep(0.002) or chunks(batch), 0.0, {"rate": 1e4}, "will starve"),
        (lambda batch: chunks(batch["control"]), {"control": 0.0}, {}, "control loops reserve"),
        (takes_a_first_row, 0.0, {"with_control": True}, "has 0 rows"),
        (chunks, np.zeros(2000), {}, "examples have 16"),
        (lambda batch: chunks(batch, 200), 0.0, {}, "output for its example has 16"),
        (lambda batch: {"arm": chunks(batch), "grip": chunks(batch)[..., 0]}, 0.0, {}, None),
    ],
)
def test_what_would_fail_in_traffic_is_warned_of_at_start(policy, example, options, words, caplog):
    start(tempoact.wrap(policy, example, **{"rate": 0.1} | options), max_message_bytes=10_000)
    assert words in caplog.text if words else not caplog.text


@pytest.mark.parametrize(
    ("example", "options", "words"),
    [
        ({"control": 0.0}, {"with_control": True}, "control loops reserve"),
        ({"depth": 0.0}, {"allow_nonfinite": ["detph"]}, r"names 'detph', but it has \['depth'\]"),
        (0.0, {"allow_nonfinite": True}, "must be a list of keys"),
        (0.0, {"actions": [("quaternion", 3)]}, "a multiple of 4"),
        (0.0, {"bounds": (1, 0)}, "no low above its high"),
        (0.0, {"version": 1.10}, "version must be text"),
    ],
)
def test_a_bad_option_is_named(example, options, words):
    with pytest.raises(tempoact.Error, match=words):
        tempoact.wrap(chunks, example, rate=50, **options)


def test_every_batch_size_is_called_at_start():
    sizes = set()
    start(tempoact.wrap(lambda x: sizes.add(len(x)) or chunks(x), 0.0, rate=1), max_batch=6)
    assert sizes == {1, 2, 3, 4, 5, 6}


@pytest.mark.parametrize(
    ("dtype", "given"),
    [("u1", [0, 255]), ("u1", [1.0, 2.0]), ("?", [0, 1]), ("i4", np.array([1, 2], "u8"))],
)
def test_a_value_that_fits_is_cast(dtype, given):
    model = tempoact.wrap(lambda batch: batch[:, None], np.zeros(2, dtype), rate=50)
    [(_, output)] = model.step([model.open(None, 0)], [given])
    assert (output["actions"].dtype, output["actions"][0].tolist()) == (dtype, list(given))


@pytest.mark.parametrize("name", ["depth", "sensors.depth", "sensors.depth.wrist"])
def test_only_named_keys_may_hold_nan_and_infinity(name):
    holes = np.array([np.nan, np.inf])
    example = {"sensors": {"depth": {"wrist": holes}}, "q": np.zeros(2)}
    model = tempoact.wrap(len, example, rate=50, allow_nonfinite=[name])
    model.check_input(example)
    with pytest.raises(ValueError, match=r"observation\['q'\] has a NaN"):
        model.check_input(example | {"q": holes})
    tempoact.wrap(len, holes, rate=50, allow_nonfinite="observation").check_input(holes)


def test_a_policy_gets_its_device_and_a_seed_for_each_chunk():
    devices = set()

    def policy(batch, *, device, seed):
        devices.add(device)
        return seed[:, None, None]

    def seeds(*states):
        results = model.step(list(states), [0.0] * len(states))
        return [state for state, _ in results], [out["actions"].item() for _, out in results]

    model = tempoact.wrap(policy, 0.0, rate=0.1, with_device=True, with_seed=True)
    model.load("cuda:3")
    states, first = seeds(model.open(None, 1), model.open(None, -1))
    _, second = seeds(*states)
    assert devices == {"cuda:3"} and len({*first, *second}) == 4
    assert seeds(model.restore(states[1]))[1] == second[1:]  # whatever its batch


def test_a_released_state_restores_unless_its_actions_are_of_another_width():
    previous = []

    def policy(batch, control, seed):
        previous[:] = control["previous"]
        return chunks(batch)

    model = tempoact.wrap(policy, 0.0, rate=0.1, with_control=True, with_seed=True)
    model.load("cpu")
    released = {"episode": np.array(0), "step": np.array(0), "chunk": np.ones((10, 7))}
    control = {"episode": 0, "step": 4, "delay": 0}
    model.step([model.restore(released)], [{"observation": 0.0, "control": control}])
    assert previous[0].tolist() == [[1] * 7] * 6
    with pytest.raises(ValueError, match=r"\(10, 6\)"):
        model.restore(released | {"chunk": np.ones((10, 6))})


def test_a_given_version_replaces_the_derived_one():
    models = (tempoact.wrap(chunks, 0.0, rate=50, version=each) for each in (None, 2, "v3"))
    derived, *given = (model.fingerprint() for model in models)
    assert derived.startswith("chunks") and given == ["chunks@2", "chunks@v3"]


def test_a_key_that_may_be_infinite_takes_no_overflow():
    example = {"q": np.zeros(2, np.float32)}
    model = tempoact.wrap(lambda _: np.zeros((1, 4, 7)), example, rate=1, allow_nonfinite=["q"])
    model.check_input({"q": np.array([math.inf, math.nan])})
    with pytest.raises(ValueError, match="does not fit float32"):
        model.check_input({"q": np.array([1e300, 0])})


def test_a_worker_reports_its_shapes_and_leaves_out_examples_that_the_hub_would_not_take():
    example = {"q": np.zeros(2000, np.float32), "task": "fold"}
    model = tempoact.wrap(lambda batch: chunks(batch["q"]), example, rate=0.1)
    info = start(model, max_message_bytes=10_000).model
    assert info.shapes == {
        "input['q']": "float32[2000]",
        "input['task']": "str",
        "an item of output['actions']": "float64[7]",
    }
    assert info.about.nbytes < 10_000
