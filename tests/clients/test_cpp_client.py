"""The C++ client against real servers, under the thread sanitiser.

These tests share one file so that they share one build. Those that take `robot` run Python's loop
too, so that the two cannot drift apart.
"""

import importlib
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from control_cases import CASES, RATE, Poser, Puppet, Reflex
from cpp_support import FREE, ROOT, Driver, build
from proxy import Proxy
from robot_support import HORIZON, Tracer, tick_until
from support import PATIENCE_S, Adder, Gated, wait_for

import tempoact
from tempoact.transport.curve import generate_key

X = {"x": 1.0}
CAMERA = np.arange(480 * 640 * 3).astype(np.uint8).reshape(480, 640, 3)


class Echo(tempoact.Model):
    rate = 100
    chunk_items = 1

    def open(self, init, seed):
        return {}

    def step(self, states, inputs):
        return [({}, {"echo": each}) for each in inputs]


class Arm(Tracer):
    """Slow enough that a busy machine does not make its observations stale."""

    rate = 20

    def output(self, value):
        if value["x"] == -1:
            raise ValueError("x is -1")
        actions = super().output(value)["actions"]
        spoilt = {-2: actions * np.nan, -3: actions[:, :1]}
        return {"actions": spoilt.get(value["x"], actions), "gear": np.arange(HORIZON)}


class ReplayedAdder(Adder):
    recovery = "replay"

    def step(self, states, inputs):
        results = zip(super().step(states, inputs), inputs, strict=True)
        return [
            (state, tempoact.Pause(out) if "pause" in x else out) for (state, out), x in results
        ]


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    return build(tmp_path_factory.mktemp("cpp"))


@pytest.fixture
def cpp(programs):
    driver = Driver(programs / "driver")
    yield driver
    assert driver.finish() == 0


@pytest.fixture(scope="module")
def server(programs, tmp_path_factory):
    """Three pools behind CURVE."""
    keys, arm = tmp_path_factory.mktemp("keys"), Arm()
    robot, operator = generate_key(keys, "client", "robot"), generate_key(keys, "operator", "me")
    models = {
        "arm": {"model": arm},
        "echo": {"model": Echo()},
        "adder": {"model": ReplayedAdder(), "workers": 2},
    }
    with (
        tempoact.serve(models=models, keys=keys, lease_s=PATIENCE_S) as runtime,
        tempoact.connect(runtime.address, key=operator) as client,
    ):
        yield SimpleNamespace(address=runtime.address, key=robot, client=client, arm=arm)


@pytest.fixture
def proxy(server):
    with Proxy(server.address) as proxy:
        yield proxy


@pytest.fixture
def client(proxy, cpp, server):
    server.arm.received.clear()
    return cpp.connect(proxy.address, server.key)


@contextmanager
def refused(code, text=""):
    with pytest.raises(tempoact.Error) as caught:
        yield
    assert caught.value.code == code and text in caught.value.message, caught.value


def record(operator, session):
    return next((each for each in operator.status()["sessions"] if each["id"] == session), None)


def lose_messages(proxy, send):
    proxy.swallow()
    send()
    wait_for(lambda: proxy.swallowed)
    proxy.cut_and_mend()


def tick_at_rate(loop, observation, condition):
    """Unlike `tick_until`, this does not outrun the plan."""
    return wait_for(
        lambda: time.sleep(1 / Arm.rate) or (condition(tick := loop.tick(observation)) and tick)
    )


def await_new_session(cpp):
    """The loop has had no tick since it could have reopened. Its steps must carry over."""
    old = cpp.loop.id
    tick = tick_at_rate(cpp, X, lambda tick: cpp.loop.state_losses and not tick.starved)
    assert (tick.connected, tick.error) == (True, None)
    assert tick.action[1] == tick.step == cpp.loop.ticks - 1
    assert cpp.loop.id != old


# The example plant.


def test_the_plant_stays_up_through_a_handoff_and_a_killed_worker(cpp, programs, monkeypatch):
    def await_chunks():
        chunks = seen.chunks
        wait_for(lambda: seen.chunks >= chunks + 2 or plant.fallen)

    def disturb():
        await_chunks()
        other = next(each for each in operator.status()["workers"] if each["id"] != seen.worker)
        operator.migrate(seen.id, other["id"])
        await_chunks()
        assert seen.worker == other["id"]
        os.kill(other["pid"], signal.SIGKILL)
        wait_for(lambda: seen.state_losses or plant.fallen)
        await_chunks()

    def look(*_):
        vars(seen).update(vars(cpp.loop))

    monkeypatch.syspath_prepend(ROOT / "examples")
    pendulum = importlib.import_module("pendulum")
    plant = pendulum.Plant()
    with (
        tempoact.serve(model="pendulum:model", **pendulum.CONFIG) as runtime,
        tempoact.connect(runtime.address) as operator,
        ThreadPoolExecutor(1) as pool,
    ):
        cpp.connect(runtime.address)
        cpp.call("control", plant.observation, prefetch=pendulum.HORIZON, fallback=[0])
        seen = cpp.loop
        disturbing = pool.submit(disturb)
        assert pendulum.balance(cpp, plant, lambda step: not disturbing.done(), look)
        disturbing.result()
        cpp.call("close")
        example = [programs / "pendulum", runtime.address, "2.5"]  # longer than its first chunk
        output = subprocess.check_output(example, text=True, timeout=PATIENCE_S)
    assert (seen.starved, seen.state_losses) == (0, 1)
    assert plant.angle == pytest.approx(pendulum.LEAN_RAD, abs=0.2)
    assert output == f"stayed up at {pendulum.LEAN_RAD:.2f} rad\n"


# What a tick costs.


def test_the_probes_see_allocations_locks_and_races(programs, server, capfd):
    driver = Driver(programs / "driver").connect(server.address, server.key)
    driver.call("control", X)
    driver.prime(X)
    assert driver.cost["allocations"] > 0 and driver.cost["locks"] > 0
    driver.call("race", X)
    assert driver.finish() == 66
    assert "data race" in capfd.readouterr().err


def test_ticks_copy_cameras_and_longer_text_without_allocating(client, server):
    def observe(x, task):
        return {"x": x, "task": task, "cameras": [CAMERA, CAMERA + int(x)], "raw": task.encode()}

    client.call("control", observe(1.0, ""), prefetch=HORIZON)
    for x, task in [(1.0, "fold"), (2.0, "fold the towel " * 60), (3.0, "stop")]:
        tick_at_rate(client, observe(x, task), lambda tick, x=x: x in tick.action[:1])
        got = next(each for each in server.arm.received if each["x"] == x)
        assert (got["task"], got["raw"]) == (task, task.encode())
        np.testing.assert_array_equal(got["cameras"], [CAMERA, CAMERA + int(x)])


def test_ticks_go_on_while_the_io_thread_hangs_with_the_lock(client):
    client.call("control", X, max_age=PATIENCE_S)
    client.prime(X)
    client.call("freeze", True)
    assert [client.tick(X).action[1] for _ in range(HORIZON)] == list(range(HORIZON))
    assert tick_until(client, X, lambda tick: not tick.connected).starved
    client.call("freeze", False)
    tick_at_rate(client, X, lambda tick: tick.connected and not tick.starved)


# Both loops.


@pytest.fixture(scope="module")
def stage():
    reflex = Reflex()
    models = {"puppet": Puppet(), "poser": Poser(), "reflex": reflex}
    pools = {name: {"model": model} for name, model in models.items()}
    with tempoact.serve(models=pools, lease_s=PATIENCE_S) as runtime:
        yield SimpleNamespace(address=runtime.address, reflex=reflex)


@pytest.fixture(params=["python", "cpp"])
def robot(request):
    """A function that opens a loop at an address."""

    def open_loop(address, **options):
        if request.param == "python":
            return stack.enter_context(tempoact.connect(address)).control(**options)
        driver = request.getfixturevalue("cpp").connect(address)
        driver.rate = driver.call("control", X, **options)
        return driver

    with ExitStack() as stack:
        yield open_loop


def reason_of(loop, wanted, observation=X):
    """Every starved tick on the way has a reason too."""

    def has_it(tick):
        assert tick.reason and tick.error if tick.starved else tick.reason is None
        return tick.reason == wanted

    return tick_until(loop, observation, has_it)


def test_both_loops_follow_the_table(robot, stage):
    for name, case in CASES.items():
        print(name)
        options = {"model": case.model, "prefetch": 0, "max_age": PATIENCE_S} | case.options
        if case.refusal:
            with refused("bad_input", case.refusal):
                robot(stage.address, **options)
            continue
        loop = robot(stage.address, init=list(map(np.asarray, case.chunks)), **options)
        assert loop.rate == options.get("servo_rate", RATE * options.get("speed", 1))
        *earlier, last = ({"x": float(x)} for x in range(len(case.chunks)))
        for each in earlier:
            loop.prime(each)
        with refused("model_error", case.fault) if case.fault else nullcontext():
            loop.prime(last)
        blind = last if case.fault else {"x": np.nan}  # either way, no other chunk comes
        for action in case.played:
            np.testing.assert_allclose(loop.tick(blind).action, action, atol=1e-7)
        assert loop.tick(blind).starved
        tick = reason_of(loop, "model_error" if case.fault else "bad_observation", blind)
        assert case.fault in tick.error.message


@pytest.mark.parametrize("way_out", ["clear", "reset", "prime"])
def test_a_latch_holds_the_fallback_and_the_first_reason(robot, stage, way_out):
    good, chunks = {"x": 0.0}, [np.ones((4, 1))]
    options = {"latch": True, "fallback": [0], "when_starved": "wait", "max_age": PATIENCE_S}
    loop = robot(stage.address, init=chunks, speed=0.001, prefetch=0, **options)
    tick_until(loop, good, lambda tick: not tick.starved)  # to be starting is no fault
    reason_of(loop, "bad_observation", {"x": np.nan})
    before = count_chunks(loop)
    while count_chunks(loop) == before:
        tick = loop.tick(good)
        assert (tick.reason, list(tick.action)) == ("bad_observation", [0])
        assert "NaN" in tick.error.message
    assert loop.tick(good).starved
    getattr(loop, way_out)(*[good] * (way_out == "prime"))
    assert tick_until(loop, good, lambda tick: not tick.starved).action[0] == 1


@pytest.mark.parametrize("way_out", ["clear", "prime"])
def test_a_policy_does_not_go_on_from_chunks_that_a_latch_held_back(robot, way_out):
    def count_on(batch, control):
        starts = [0 if each is None else each[0, 0] + 1 for each in control["previous"]]
        return np.array(starts, float)[:, None, None] + np.zeros((4, 1))

    with tempoact.serve(model=tempoact.wrap(count_on, X, rate=0.01, with_control=True)) as runtime:
        loop = robot(runtime.address, latch=True, when_starved="wait", horizon=2, prefetch=0)
        for start in (0, 1):
            loop.prime(X)
            assert loop.tick(X).action[0] == start
        reason_of(loop, "bad_observation", {"x": np.nan})
        getattr(loop, way_out)(*[X] * (way_out == "prime"))
        tick = tick_until(loop, X, lambda tick: not tick.starved)
        assert tick.action[0] < 2


@pytest.mark.parametrize(
    "pace", [{}, {"chunk_items": 16}]
)  # with none, a worker lets any array pass
def test_a_lone_action_is_not_played_as_steps_of_one_number(robot, pace):
    class Flat(tempoact.Model):
        def open(self, init, seed):
            return {}

        def step(self, states, inputs):
            return [({}, {"actions": np.ones(7)}) for _ in inputs]

    with tempoact.serve(model=type("Paced", (Flat,), pace)) as runtime:
        options = {} if pace else {"wait_s": PATIENCE_S}
        tick = reason_of(robot(runtime.address, **options), "model_error")
    assert "for one action" in tick.error.message


def count_chunks(loop):
    return (loop.loop if isinstance(loop, Driver) else loop.counters).chunks


def test_a_tick_that_waits_gets_its_own_action(robot, stage):
    loop = robot(stage.address, model="reflex", wait_s=PATIENCE_S)
    ticks = [loop.tick({"x": float(x)}) for x in range(50)]
    assert [list(tick.action) for tick in ticks] == [[x, x] for x in range(50)]
    assert loop.tick({"x": np.nan}).reason == "bad_observation"
    assert list(loop.tick(X).action) == [1, 51]


@pytest.mark.parametrize("when_starved", [{}, {"when_starved": "wait"}], ids=["advance", "wait"])
def test_a_late_observation_is_dropped_and_a_late_action_too(robot, stage, when_starved):
    def has_only_its_own(x):
        tick = loop.tick({"x": x})
        assert tick.starved or list(tick.action) == [x, tick.step]
        return not tick.starved

    def runs_none_that_came_during_a_stall():
        """A busy machine may be slow to withdraw one, and so gets another try."""
        model.seen.clear(), model.gate.clear()
        wait_for(lambda: -1 in model.seen or not loop.tick({"x": -1.0}))
        reason_of(loop, "slow_model", {"x": 2.0})
        other.status()
        model.gate.set()
        last.step({"x": 3.0, "control": {"step": 0}})
        return 2 not in model.seen

    model, numbers = stage.reflex, count(100.0)
    loop = robot(stage.address, model="reflex", wait_s=0.05, max_age=PATIENCE_S, **when_starved)
    with tempoact.connect(stage.address) as other:
        last = other.open(model="reflex", priority="bulk")
        wait_for(runs_none_that_came_during_a_stall)
    wait_for(lambda: has_only_its_own(next(numbers)))


@pytest.fixture(scope="module")
def mortal():
    """A worker in a process of its own, and a link that can be held up."""
    with (
        tempoact.serve(model="robot_support:Tracer", isolation="process") as runtime,
        tempoact.connect(runtime.address) as operator,
        Proxy(runtime.address) as proxy,
    ):
        yield operator.status()["workers"][0]["pid"], proxy


@pytest.mark.parametrize("options", [{}, {"wait_s": 0.002}], ids=["chunks", "waiting"])
def test_a_starved_tick_tells_a_frozen_worker_from_a_slow_link(robot, mortal, options):
    pid, proxy = mortal
    loop = robot(proxy.address, **options)
    loop.prime(X)
    os.kill(pid, signal.SIGSTOP)
    try:
        assert reason_of(loop, "dead_worker").error.code == "lost"
    finally:
        os.kill(pid, signal.SIGCONT)
    loop.prime(X)
    proxy.uplink.clear()
    try:
        assert reason_of(loop, "slow_link").connected
    finally:
        proxy.uplink.set()


def test_a_model_that_gives_one_action_of_the_many_that_it_declares_is_blamed(robot, stage):
    loop = robot(stage.address, init=[np.ones((1, 1))], speed=0.1, prefetch=0)
    assert "only 1 actions" in reason_of(loop, "model_error", {"x": 0.0}).error.message


def test_a_robot_that_ticks_too_often_is_told(robot, stage):
    loop = robot(stage.address, init=[np.ones((4, 1))], when_starved="wait", speed=0.1, prefetch=0)
    tick = tick_until(loop, {"x": 0.0}, lambda tick: tick.error and not tick.starved)
    assert "the robot moves too fast" in tick.error.message


# The loop's rules.


def test_each_action_is_for_its_step_and_names_its_chunk(client, server):
    client.call("control", X, horizon=10, label="arm 7")
    ticks = []
    tick_at_rate(client, X, lambda tick: ticks.append(tick) or client.loop.chunks >= 3)
    assert [tick.step for tick in ticks] == list(range(len(ticks)))
    assert ticks[0].starved and ticks[0].chunk is None and ticks[0].action.size == 0
    played = [tick for tick in ticks if not tick.starved]
    assert played and all(tick.action[1] == tick.step for tick in played)
    assert all(tick.step - tick.chunk["step"] < 10 for tick in played)
    assert played[0].chunk["version"] == server.arm.fingerprint()
    assert server.arm.received[0]["control"] == {"episode": 0, "step": 0, "delay": 1, "horizon": 10}
    assert record(server.client, client.loop.id)["label"] == "arm 7"


@pytest.mark.parametrize(
    ("key", "expected"), [("actions", np.arange(12) / 4), ("gear", np.arange(12) // 4)]
)
def test_a_faster_servo_gets_floats_interpolated_and_integers_held(client, key, expected):
    options = {
        "servo_rate": 4 * Arm.rate,
        "action_key": key,
        "max_age": PATIENCE_S,
        "actions": "linear",
    }
    assert client.call("control", X, prefetch=0, **options) == 4 * Arm.rate
    client.prime(X)
    assert [client.tick(X).action[-1] for _ in expected] == pytest.approx(expected)


def test_a_reset_drops_the_old_episodes_actions(client):
    client.call("control", X, fallback=[7, 7])
    client.prime(X)
    client.tick(X)
    client.call("reset")
    assert client.cost == FREE
    first = client.tick({"x": 2.0})
    assert (first.step, first.starved, list(first.action)) == (0, True, [7, 7])
    tick = tick_at_rate(client, {"x": 2.0}, lambda tick: not tick.starved)
    assert (tick.action[0], tick.chunk["episode"]) == (2, 1)


def test_a_waiting_robot_keeps_its_step_while_it_starves(client):
    client.call("control", X, when_starved="wait", horizon=3, prefetch=0, max_age=PATIENCE_S)
    steps = [tick_until(client, X, lambda tick: not tick.starved).action[1] for _ in range(9)]
    assert steps == list(range(9)) and client.loop.starved >= 3


def test_an_action_expires_when_the_loop_stalls(client):
    client.call("control", X, max_age=0.05)
    client.prime(X)
    time.sleep(0.05)
    assert client.tick(X).starved


def test_a_tick_names_what_differs_from_the_example(client):
    example = {"x": 1.0, "arm": {"joints": np.zeros(7, np.float32)}, "task": "", "pair": [1, 2]}
    client.call("control", example)
    for change, text in [
        ({"x": 1}, "observation['x'] must be a float"),
        ({"arm": {"joints": np.zeros(7)}}, "['arm']['joints'] must be a <f4 array of shape [7]"),
        ({"arm": {"joints": np.zeros(8, np.float32)}}, "['joints'] must be a <f4 array"),
        (
            {"arm": {"joint": np.zeros(7, np.float32)}},
            "['arm'] must be a map with the keys [joints]",
        ),
        ({"task": "x" * 1025}, "['task'] must be text of at most 1024 bytes"),
        ({"pair": [1, 2, 3]}, "['pair'] must be a list of 2"),
        ({"pair": [1, None]}, "['pair'][1] must be an integer"),
        ({"extra": 1}, "observation must be a map"),
    ]:
        error = client.tick(example | change).error
        assert error.code == "bad_input" and text in error.message
        with refused("bad_input", text):
            client.prime(example | change)
    client.prime(example)


def test_a_bad_observation_or_chunk_is_an_error_and_the_plan_plays_on(client):
    good = {"x": 1.0, "depth": np.array([np.nan, np.inf])}
    options = {"prefetch": HORIZON, "allow_nonfinite": "depth", "max_age": PATIENCE_S}
    client.call("control", good, **options)
    for x, code, text in [
        (np.nan, "bad_input", "'x' has a NaN or infinite value"),
        (-1.0, "model_error", "x is -1"),
        (-2.0, "model_error", "'actions' has a NaN"),
        (-3.0, "model_error", "actions of 1 numbers"),
    ]:
        client.prime(good)
        with refused(code, text):
            client.prime(good | {"x": x})
        assert client.tick(good).action[0] == 1
        tick = tick_at_rate(
            client, good | {"x": x}, lambda tick: tick.error and tick.error.code != "timeout"
        )
        assert tick.error.code == code and text in tick.error.message


def test_bad_options_are_refused_and_leave_no_session(client, server):
    for options, code, text in [
        ({"horizon": HORIZON + 1}, "bad_input", f"at most a chunk's {HORIZON} rows"),
        ({"horizon": 0}, "bad_input", "horizon"),
        ({"prefetch": -1}, "bad_input", "prefetch"),
        ({"servo_rate": 1}, "bad_input", "servo_rate"),
        ({"rate": np.nan}, "bad_input", "rate"),
        ({"weight": 1e6}, "bad_input", "weight"),
        ({"label": "x" * 129}, "bad_message", "label"),
        ({"model": "leg"}, "unknown_model", "leg"),
    ]:
        with refused(code, text):
            client.call("control", X, **options)
    with refused("bad_input", "reserved"):
        client.call("control", {"control": 1})
    client.call("control", X, action_key="torques")
    with refused("model_error", "'torques'"):
        client.prime(X)
    client.call("close")
    assert client.tick(X).error.code == "closed"
    wait_for(lambda: not server.client.status()["sessions"])


# Losing the server.


def test_a_cut_link_shows_and_holds_one_observation_at_most(client, server, proxy):
    client.call("control", X, prefetch=HORIZON, max_age=PATIENCE_S)
    client.prime(X)
    session, numbers = client.loop.id, count(100.0)
    proxy.swallow()
    wait_for(lambda: not client.tick({"x": next(numbers)}).connected)
    assert client.tick({"x": 2.0}).error.code == "disconnected"
    proxy.cut_and_mend()
    tick_at_rate(client, {"x": 2.0}, lambda tick: tick.connected and 2 in tick.action[:1])
    assert (
        len([each for each in server.arm.received if each["x"] >= 100]) <= 1 < next(numbers) - 100
    )
    assert (client.loop.id, client.loop.state_losses) == (session, 0)


def test_an_observation_that_went_stale_on_its_way_is_not_run(client, server, proxy):
    client.call("control", X, prefetch=HORIZON, max_age=0.5)
    client.prime(X)
    proxy.swallow()
    client.call("reset")
    tick_until(client, {"x": 2.0}, lambda tick: not tick.connected)
    client.tick(X)
    proxy.cut_and_mend()
    tick_at_rate(client, X, lambda tick: not tick.starved)
    assert all(each["x"] == 1 for each in server.arm.received)


def test_a_loop_reopens_after_a_drop_out_that_outlasts_its_lease(cpp):
    with (
        tempoact.serve(model=Arm(), lease_s=1) as runtime,
        tempoact.connect(runtime.address) as operator,
        Proxy(runtime.address) as proxy,
    ):
        cpp.connect(proxy.address).call("control", X, reopen=True)
        cpp.prime(X)
        proxy.swallow()
        assert tick_until(cpp, X, lambda tick: not tick.connected).error.code == "disconnected"
        wait_for(lambda: not operator.status()["sessions"])
        proxy.cut_and_mend()
        await_new_session(cpp)


def test_a_loop_does_not_reopen_on_a_model_of_another_rate(cpp):
    with tempoact.serve(model=Arm()) as runtime:
        cpp.connect(runtime.address).call("control", X, reopen=True)
    with tempoact.serve(model=Tracer(), bind=runtime.address):
        tick = tick_until(cpp, X, lambda tick: tick.error and tick.error.code == "bad_config")
        assert tick.starved and "the server now makes chunks of" in tick.error.message
    with tempoact.serve(model=Arm(), bind=runtime.address):
        await_new_session(cpp)


def test_a_loop_outlives_a_killed_hub_with_its_worker_or_without(cpp):
    def start(*arguments):
        command = [sys.executable, "-m", "tempoact", *arguments]
        process = subprocess.Popen(command, cwd=ROOT / "tests", stdout=subprocess.PIPE, text=True)
        stack.enter_context(process)
        stack.callback(process.kill)
        return process

    def start_hub(bind, workers):
        settings = ["--set", "isolation=thread", "--set", f"lease_s={2 * PATIENCE_S}"]
        flags = ["--model", "robot_support:Tracer", "--workers", workers, "--bind", bind]
        return start("serve", *flags, *settings)

    def kill(*processes):
        for each in processes:
            each.kill()
            each.wait()
        tick_until(cpp, X, lambda tick: not tick.connected and tick.starved)

    with ExitStack() as stack:
        hub = start_hub("tcp://127.0.0.1:*", "0")
        address = re.search(r"tcp://[\d.:]+\d", hub.stdout.readline())[0]
        worker = start("worker", "--join", address)
        cpp.connect(address).call("control", X, speed=Arm.rate / Tracer.rate)
        cpp.prime(X)
        kill(hub)
        hub = start_hub(address, "0")
        tick_at_rate(cpp, X, lambda tick: tick.connected and not tick.starved)
        assert cpp.loop.state_losses == 0

        cpp.call("control", X, speed=Arm.rate / Tracer.rate, reopen=True)
        kill(worker, hub)
        start_hub(address, "1")
        await_new_session(cpp)


def test_without_reopen_a_lost_session_is_every_ticks_error(cpp):
    with tempoact.serve(model=Arm(), lease_s=1) as runtime, Proxy(runtime.address) as proxy:
        cpp.connect(proxy.address).call("control", X)
        proxy.swallow()
        tick_until(cpp, X, lambda tick: tick.reason == "lost_server")
        assert cpp.tick(X).error.code == "disconnected"
        with refused("disconnected", "silent"):
            cpp.prime(X)


# Sessions.


def test_values_keep_their_types_both_ways(client):
    dtypes = ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16")
    arrays = [np.arange(6).reshape(2, 3).astype(each) for each in dtypes]
    arrays += [np.zeros((0, 3)), np.array(1.5), CAMERA]
    plain = [None, True, -(2**63), 2**63 - 1, 1.0, -0.5, "手臂", b"", b"\0" * 5000, {"a": [[], {}]}]
    client.call("open", model="echo")
    echo = client.step({"arrays": arrays, "plain": plain}).data["echo"]
    assert repr(echo["plain"]) == repr(plain)
    for got, sent in zip(echo["arrays"], arrays, strict=True):
        np.testing.assert_array_equal(got, sent, strict=True)


def test_a_session_steps_streams_and_ends(client):
    client.call("open", model="adder", seed=10, lossless=True)
    assert client.step({"add": 1}).data["values"][0] == 11
    with refused("bad_input", "needs the key 'add'"):
        client.step({})
    held = client.call("send", {"add": 2})
    chunks = [client.next_chunk() for _ in range(20)]
    assert [(each.index, each.input_id) for each in chunks] == [(n, held) for n in range(1, 21)]
    assert chunks[-1].data["values"][0] == 51
    assert client.step({"add": 0, "end": True}).final
    with refused("closed"):
        wait_for(lambda: not client.next_chunk())


def test_a_handoff_does_not_wake_a_stream_that_the_model_has_paused(client, server):
    session = client.call("open", model="adder", lossless=True)
    client.call("send", {"add": 1, "pause": True})
    assert client.next_chunk().paused
    workers = {each["id"] for each in server.client.status()["workers"] if each["model"] == "adder"}
    [other] = workers - {record(server.client, session)["worker"]}
    server.client.migrate(session, other)
    wait_for(lambda: client.call("worker") == other)  # and so it has resent what it holds
    wait_for(lambda: not record(server.client, session)["unacknowledged_inputs"])
    assert record(server.client, session)["state"] == "idle"
    chunk = client.step({"add": 0})
    assert (chunk.index, chunk.paused) == (1, False)


def test_a_step_that_timed_out_applies_and_one_that_was_not_sent_is_busy(cpp):
    model, codes = Gated(), []
    with tempoact.serve(model=model, input_window=2) as runtime:
        cpp.connect(runtime.address, timeout_s=2).call("open", lossless=True)
        model.gate.clear()
        for add in (1, 2, 4):
            with pytest.raises(tempoact.Error) as caught:
                cpp.step({"add": add})
            codes.append(caught.value.code)
        model.gate.set()
        assert codes == ["timeout", "timeout", "busy"]
        assert cpp.step({"add": 0}).data["values"][0] == 3


def test_opens_that_time_out_in_an_outage_do_not_pile_up(cpp):
    def resident_mb():
        return int(Path(f"/proc/{cpp.pid}/statm").read_text().split()[1]) * 4096 // 2**20

    def fail_to_open(times):
        for _ in range(times):
            with pytest.raises(tempoact.Error, match="timeout"):
                cpp.call("open", init=np.zeros(48 * 2**20, np.uint8))

    with tempoact.serve(model=Adder, lease_s=600) as runtime, Proxy(runtime.address) as proxy:
        cpp.connect(proxy.address, timeout_s=1)
    fail_to_open(3)
    before_mb = resident_mb()
    fail_to_open(4)
    assert resident_mb() - before_mb < 2 * 48


def test_latest_delivery_drops_what_nobody_takes(client):
    client.call("open", model="adder")
    client.call("send", {"add": 1})
    wait_for(lambda: client.call("dropped_chunks") >= 3)
    assert client.next_chunk().index >= 3


def test_nothing_is_lost_or_repeated_through_cuts_and_handoffs(client, server, proxy):
    session = client.call("open", model="adder", lossless=True)
    workers = [each["id"] for each in server.client.status()["workers"] if each["model"] == "adder"]
    added, total, index = {}, 0, 0
    for add in range(1, 5):
        if add % 2:
            lose_messages(
                proxy, lambda add=add: added.update({client.call("send", {"add": add}): add})
            )
        else:
            [other] = set(workers) - {record(server.client, session)["worker"]}
            with ThreadPoolExecutor(1) as pool:
                moving = pool.submit(server.client.migrate, session, other)
                added[client.call("send", {"add": add})] = add
                moving.result()
        applied = 0
        while applied < 10:
            chunk = client.next_chunk()
            total += added[chunk.input_id]
            assert (chunk.index, chunk.data["values"][0]) == (index, total)
            index, applied = index + 1, applied + (added[chunk.input_id] == add)


def test_connecting_fails_with_its_cause(cpp, server, tmp_path):
    stranger = generate_key(tmp_path, "client", "stranger")
    (tmp_path / "short.key").write_text(stranger.read_text().replace('"secret": "', '"secret": "a'))
    (tmp_path / "newer.key").write_text(
        stranger.read_text().replace('"version": 1', '"version": 10')
    )
    for key, code, text in [
        ("", "timeout", "it requires a key"),
        (stranger, "timeout", "it does not allow this key"),
        (tmp_path / "missing.key", "bad_config", "No such file"),
        (tmp_path, "bad_config", "Is a directory"),
        (tmp_path / "short.key", "bad_config", "'secret' is not 40 characters"),
        (tmp_path / "newer.key", "bad_config", "not a version 1"),
    ]:
        with refused(code, text):
            cpp.connect(server.address, key, timeout_s=0.2)
    with refused("bad_config", "cannot connect"):
        cpp.connect("tcp://127.0.0.1")
    port = server.address.rpartition(":")[2]
    with refused("bad_config", "not a loopback address"):
        cpp.connect(f"0.0.0.0:{port}")  # which would lead to this test's own server
    cpp.connect(f"localhost:{port}", server.key)
