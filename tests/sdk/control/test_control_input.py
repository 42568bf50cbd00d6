import math

import numpy as np
import pytest
import torch
from robot_support import HORIZON, Tracer, connected
from support import wait_for

import tempoact

CYCLE = {}
CYCLE["again"] = CYCLE


@pytest.fixture
def model():
    return Tracer()


@pytest.fixture
def client(model):
    with connected(model, max_message_bytes=2**20) as client:
        yield client


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ({"arm": {"q": np.array([0, np.nan], "f4")}}, "observation['arm']['q'] has a NaN"),
        ({"arm": [0.0, -math.inf]}, "observation['arm'][1] has a NaN or infinite"),
        ({"arm": np.float16("inf")}, "observation['arm'] has a NaN or infinite"),
        ({"arm": torch.tensor([math.nan])}, "observation['arm'] has a NaN"),
        ({"arm": np.array([None])}, "has dtype object"),
        ({"control": 1}, "reserved"),
        ({"arm": CYCLE}, "RecursionError"),
    ],
)
def test_one_bad_observation_is_reported_even_if_none_was_due(client, model, extra, words):
    loop = client.control(speed=1e-4)
    loop.prime({"x": 1.0})
    tick = loop.tick({"x": 2.0, **extra})
    error = tick.error or (
        wait_for(lambda: loop._controller._errors) and loop.tick({"x": 1.0}).error
    )
    assert error.code == "bad_input" and words in error.message
    assert tick.action.tolist() == [1, 0]
    assert [each["x"] for each in model.received] == [1.0]


@pytest.mark.parametrize(
    ("extra", "code"),
    [
        ({"arm": math.nan}, "bad_input"),
        ({"arm": {1, 2}}, "bad_input"),
        ({3: 1.0}, "bad_input"),
        ({"image": np.zeros(2**21, "u1")}, "too_large"),
        ({"gain": "text"}, "model_error"),
    ],
)
def test_prime_raises_the_cause_and_the_loop_stays_usable(client, extra, code):
    loop = client.control(max_age=math.inf)
    with pytest.raises(tempoact.Error) as caught:
        loop.prime({"x": 1.0, **extra})
    assert caught.value.code == code
    loop.prime({"x": 2.0})
    assert loop.tick({"x": 2.0}).action.tolist() == [2, 0]


def test_non_finite_actions_never_reach_the_loop(client):
    loop = client.control(prefetch=HORIZON, max_age=math.inf)
    loop.prime({"x": 1.0})
    overflowing = {"x": 1e10, "gain": 1e300}
    ticks = [loop.tick(overflowing)]
    wait_for(lambda: loop.counters.chunks == 2)
    ticks += [loop.tick(overflowing) for _ in range(HORIZON)]
    assert [tick.action[0] for tick in ticks[:-1]] == [1.0] * HORIZON and ticks[-1].starved
    error = ticks[-1].error
    assert error.code == "model_error" and "['actions'] has a NaN or infinite" in error.message


def test_an_empty_chunk_leaves_the_plan_as_it_was(client, model):
    loop = client.control(max_age=math.inf)
    loop.prime({"x": 1.0})
    model.output = lambda value: {"actions": np.zeros((0, 2))}
    with pytest.raises(tempoact.Error, match="has no actions"):
        loop.prime({"x": 2.0})
    assert loop.tick({"x": 2.0}).action.tolist() == [1, 0]


def test_any_array_is_accepted_and_its_buffer_may_be_reused_at_once(client, model):
    grid, tensor, raw = np.arange(12.0).reshape(3, 4), torch.ones(3), bytearray(b"ab")
    image = np.arange(30_000).reshape(100, 100, 3)
    observation = {
        "x": np.float32(1.5),
        "strided": grid.T[::2],
        "read_only": np.broadcast_to(grid[0], (2, 4)),
        "big_endian": grid.astype(">f4"),
        "image": image[..., ::-1],
        "tensor": tensor,
        "learned": torch.ones(2, dtype=torch.bfloat16, requires_grad=True),
        "pair": (np.int64(1), grid[1, 1, ...]),
        "raw": raw,
        "prompt": "wave",
    }
    expected = {key: np.array(observation[key]) for key in ("strided", "read_only", "image")}
    expected |= {"x": 1.5, "big_endian": grid.copy(), "tensor": [1] * 3, "learned": [1, 1]}
    expected |= {"pair": [1, 5], "raw": b"ab", "prompt": "wave"}
    loop = client.control()
    with client._connection.loop:  # so that the I/O thread cannot get there first
        loop.tick(observation)
        grid[:], image[:], tensor[:], raw[0] = -1, -1, -1, 0
    [received] = wait_for(lambda: model.received)
    for key, value in expected.items():
        np.testing.assert_array_equal(received[key], value, err_msg=key)


def test_an_action_has_the_shape_of_the_fallback_and_not_only_its_size(client):
    with pytest.raises(tempoact.Error, match=r"\(2,\), but the fallback has \(2, 1\)"):
        client.control(fallback=np.zeros((2, 1))).prime({"x": 1.0})


def test_a_missing_output_is_named(client):
    with pytest.raises(tempoact.Error, match=r"'torques', but the arrays are \['actions', 'gear'"):
        client.control(action_key="torques").prime({"x": 1.0})


@pytest.mark.parametrize(
    "option",
    [
        {"prefetch": -1},
        {"prefetch": 0.5},
        {"prefetch": True},
        {"blend": 1},
        {"blend": math.nan},
        {"max_age": 0},
        {"fallback": "zero"},
        {"action_key": 3},
        {"priority": "urgent"},
        {"rate": -1},
        {"rate": 100},
        {"speed": 0},
        {"wait_s": 0},
        {"wait_s": math.inf},
        {"latch": "yes"},
        {"actions": "straight"},
        {"actions": {"arm": "linear"}},
        {"bounds": (1, -1)},
        {"fallback": [0, math.nan]},
        {"blend": 0.5},
        {"servo_rate": 400},
        {"horizon": 1},
        {"servo_rate": 100},
        {"servo_rate": math.inf},
        {"horizon": 0},
        {"horizon": HORIZON + 1},
        {"weight": 1000},
        {"weight": math.inf},
        {"when_starved": "stop"},
        {"history": 65},
        {"history": {}},
        {"allow_nonfinite": True},
        {"encoding": "h264"},
        {"reopen": "yes"},
        {"on_chunk": "chunks.log"},
        {"label": "x" * 129},
    ],
)
def test_a_bad_option_is_named_and_opens_nothing(client, option):
    with pytest.raises(tempoact.Error, match=next(iter(option))):
        client.control(**option)
    assert client.status()["sessions"] == []
