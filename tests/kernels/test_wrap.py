import math
import tracemalloc

import numpy as np
import pytest
import torch
from robot_support import connected, tick_until

import tempoact

EXAMPLE = {"arm": {"q": np.zeros(2, "f4")}, "image": np.zeros((2, 2), "u1"), "prompt": "wave"}


def repeat_q(batch):
    return np.repeat(batch["arm"]["q"][:, None], 10, axis=1)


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
        (observation([0, 1e300]), "NaN or infinite as float32"),
        (observation(["a", "b"]), "must hold float32"),
        (observation([0, 0], image=np.ones((2, 2))), "must hold uint8, not float64"),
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
        errors = [tick_until(faulty, bad, lambda tick: tick.error).error]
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
    assert as_lists == [None, [13], None, [31, 32, 33], None]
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
        (abs, 0.0, 50, r"must have the shape \[1, horizon, ...\], not \[1\]"),
    ],
)
def test_a_policy_that_cannot_work_does_not_start(policy, example, rate, words):
    with pytest.raises(tempoact.Error, match=words):
        tempoact.serve(model=tempoact.wrap(policy, example, rate=rate))
