"""What a control loop can send and hand back, through a real server."""

import asyncio
import math
import threading

import numpy as np
import pytest
from robot_support import HORIZON, Tracer, connected, tick_until
from support import PATIENCE_S, wait_for

import tempoact
from tempoact.sdk.control import hook as hooks

RAMP = np.linspace(0, 255, 480 * 640 * 3).reshape(3, 480, 640).astype(np.uint8)
IMAGE = RAMP.transpose(1, 2, 0)


@pytest.fixture
def model():
    return Tracer()


@pytest.fixture
def client(model):
    with connected(model, max_message_bytes=2**19) as client:  # less than one raw image
        yield client


def test_images_travel_as_jpeg_and_reach_the_model_as_arrays(client, model):
    images = {"front": IMAGE, "bgr": IMAGE[..., ::-1], "channels_first": RAMP}
    exact = {"mask": RAMP[0, :64], "table": IMAGE[:4, :4], "floats": IMAGE[:32, :32] / 255}
    client.control(encoding="jpeg").prime({"x": 1.0, "cameras": images, **exact})
    [[seen]] = model.batches
    for name, image in images.items():
        got = seen["cameras"][name]
        assert (got.shape, got.dtype) == (image.shape, np.uint8)
        assert np.abs(got.astype(int) - image).mean() < 2
    for name, array in exact.items():
        np.testing.assert_array_equal(seen[name], array)


def test_an_image_that_outgrows_a_message_once_decoded_is_journalled_and_harms_no_worker():
    class Adaptive(tempoact.Model):
        rate, chunk_items = 20, 4
        forms = (tempoact.Form(4, 2), tempoact.Form(4, 1))

        def open(self, init, seed):
            return 0

        def step(self, states, inputs, form=None):
            return [(0, {"actions": np.full((4, 1), each["front"].size)}) for each in inputs]

    image = np.zeros((1024, 1024, 3), np.uint8)
    with (
        tempoact.serve(model=Adaptive(), max_message_bytes=2**20) as runtime,
        tempoact.connect(runtime.address) as client,
    ):
        with client.control(encoding="jpeg", max_age=math.inf) as loop:
            loop.prime({"front": image})
            assert loop.tick({"front": image}).action == [image.size]
        assert client.open().step({"front": np.zeros(3)}).data["actions"][0] == [3]
        assert "worker_failures" not in client.status()["counters"]


def test_a_history_of_images_is_compressed_too(client, model):
    loop = client.control(encoding="jpeg", history=2, prefetch=HORIZON, max_age=math.inf)
    model.output = lambda value: {"actions": np.zeros((HORIZON, 1))}
    loop.prime({"front": IMAGE})
    loop.tick({"front": IMAGE})
    loop.prime({"front": 255 - IMAGE})
    front = model.batches[-1][0]["front"].astype(int)
    assert np.abs(front - [IMAGE, 255 - IMAGE]).mean() < 2


@pytest.mark.parametrize("history", [3, 16])
def test_no_stack_of_steps_passes_for_a_picture(client, model, history):
    mask = RAMP[0, :16, :20] * 7
    exact = {"mask": mask, "masks": [mask] * 3, "table": mask[:, :3], "deep": {"mask": mask}}
    model.output = lambda value: {"actions": np.zeros((HORIZON, 1))}
    client.control(encoding="jpeg", history=history).prime(exact | {"pair": [IMAGE[:120]] * 2})
    [[seen]] = model.batches
    for name in ("mask", "masks", "table"):
        np.testing.assert_array_equal(seen[name], [exact[name]] * history)
    np.testing.assert_array_equal(seen["deep"]["mask"], [mask] * history)
    assert seen["pair"].shape == (history, 2, 120, 640, 3)  # which fits a message only as JPEG


def test_each_output_has_its_own_columns_and_bounds(client, model):
    rows = Tracer.chunk_items
    model.output = lambda _: {"yaw": np.resize([3.0, -3], rows), "grip": np.resize([0.0, 1], rows)}
    options = {"action_key": None, "speed": 1 / Tracer.rate, "servo_rate": 2, "max_age": math.inf}
    loop = client.control(actions={"yaw": "angle", "grip": "discrete"}, **options)
    loop.prime({})
    between = [loop.tick({}).action for _ in range(2)][1]
    assert (abs(between["yaw"]), between["grip"]) == (pytest.approx(math.pi), 0)
    with pytest.raises(tempoact.Error, match="what the columns of 'grip' are"):
        client.control(actions={"yaw": "angle"}, **options).prime({})
    with pytest.raises(tempoact.Error, match=r"'grip' has 1\.0 in column 0"):
        client.control(actions="linear", bounds={"grip": (0, 0.5)}, **options).prime({})


def test_a_fallback_function_gets_no_nan_to_the_robot_either(client):
    loop = client.control(fallback=lambda seen: seen["q"])
    with pytest.raises(tempoact.Error, match="the fallback has a NaN"):
        loop.tick({"x": 1.0, "q": np.array([0, math.nan])})


@pytest.mark.parametrize("kind", [np.array, list])
@pytest.mark.parametrize("by_function", [False, True])
def test_changing_a_ticks_fallback_does_not_change_the_next(client, model, kind, by_function):
    model.hold()
    stop = kind([0.0, 0.0])
    loop = client.control(fallback=(lambda _: stop) if by_function else stop)
    loop.tick({"x": 1.0}).action[0] += 1
    assert list(loop.tick({"x": 1.0}).action) == list(stop) == [0, 0]


def test_a_held_action_is_the_policys_whatever_the_robot_made_of_it(client, model):
    loop = client.control(action_key=None, fallback="hold", max_age=math.inf)
    loop.prime({"x": 1.0})
    model.hold()
    for _ in range(HORIZON + 2):
        tick = loop.tick({"x": 1.0})
        assert tick.action["actions"][0] == 1
        tick.action["actions"] = np.degrees(tick.action["actions"])
    assert tick.starved


def test_only_the_named_keys_may_hold_nan_and_infinity(client, model):
    loop, scan = client.control(allow_nonfinite=["depth", "lidar.far"]), [1, math.nan, math.inf]
    loop.prime({"x": 1.0, "head": {"depth": np.array(scan)}, "lidar": {"far": scan}})
    np.testing.assert_array_equal(model.batches[0][0]["head"]["depth"], scan)
    with pytest.raises(tempoact.Error, match=r"\['lidar'\]\['near'\]\[1\] has a NaN"):
        loop.prime({"x": 1.0, "lidar": {"near": scan}})


@pytest.mark.parametrize(
    ("history", "words"), [({"q": 2}, "history names 'q'"), (2, r"\['arm'\] changes its shape")]
)
def test_a_history_that_cannot_be_made_names_its_key(client, history, words):
    loop = client.control(history=history)
    with client._connection.loop:  # so that the tick's observation is not sent alone
        loop.tick({"x": 1.0, "arm": np.zeros(2)})
    with pytest.raises(tempoact.Error, match=words):
        loop.prime({"x": 1.0, "arm": np.zeros(3)})


def test_the_hook_gets_every_chunk_whole_and_a_tick_names_its_own(client):
    chunks = []
    with client.control(horizon=5, on_chunk=chunks.append, max_age=math.inf) as loop:
        tick = tick_until(loop, {"x": 1.0}, lambda tick: tick.chunk and tick.chunk.index >= 3)
    assert [each.index for each in chunks] == list(range(loop.counters.chunks))
    assert tick.chunk is chunks[tick.chunk.index] and tick.version == loop.version != ""
    for chunk in chunks:
        assert chunk.data["actions"][:, 1].tolist() == list(range(chunk.step, chunk.step + HORIZON))
        assert chunk.data["note"] == "text" and chunk.timing.upload_s > 0


def test_a_hook_that_fails_or_falls_behind_costs_no_action(client, monkeypatch):
    def hook(chunk):
        assert gate.wait(PATIENCE_S)
        raise OSError("the disk is full")

    monkeypatch.setattr(hooks, "_MAX_WAITING_BYTES", 1)
    gate = threading.Event()
    with client.control(on_chunk=hook, speed=1e-4) as loop:
        loop.prime({"x": 1.0})
        loop.prime({"x": 2.0})
        behind = loop.tick({"x": 2.0})
        gate.set()
        wait_for(lambda: loop._controller._errors)
        failed = loop.tick({"x": 2.0})
    assert "not given chunk 1" in behind.error.message and "disk is full" in failed.error.message
    assert [behind.action.tolist(), failed.action.tolist()] == [[2, 0], [2, 1]]


def test_a_servos_whole_numbers_are_held_and_its_floats_interpolated(client):
    loop = client.control(
        speed=0.01 / Tracer.rate, servo_rate=0.04, action_key=None, actions="linear"
    )
    loop.prime({"x": 3.0})
    ticks = [loop.tick({"x": 3.0}) for _ in range(4 * HORIZON + 1)]
    assert loop.rate == 0.04 and [tick.step for tick in ticks[:5]] == [0, 0, 0, 0, 1]
    assert [tick.action["actions"][1] for tick in ticks[:5]] == [0, 0.25, 0.5, 0.75, 1]
    assert ticks[1].action["gear"] == 3 and ticks[1].action["gear"].dtype.kind == "i"


def test_a_loop_picks_its_pool_and_is_known_by_its_label():
    async def control():
        async with await tempoact.connect_async(runtime.address) as client:
            with pytest.raises(tempoact.Error, match=r"sums.*arm|arm.*sums"):
                await client.control(model="leg")
            async with await client.control(model="arm", label="<b>left</b>", reopen=True) as loop:
                await loop.prime({"x": 1.0})
                [session] = (await client.status())["sessions"]
            with pytest.raises(tempoact.Error, match="closed"):
                loop.tick({"x": 1.0})
            assert (await client.status())["sessions"] == []
        return loop.model, session["label"]

    models = {"sums": {"model": "support:Adder"}, "arm": {"model": "robot_support:Tracer"}}
    with tempoact.serve(models=models) as runtime:
        assert asyncio.run(control()) == ("arm", "<b>left</b>")
