import importlib
import math
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from unittest.mock import Mock

import gymnasium
import numpy as np
import pytest
from robot_support import connected
from support import PATIENCE_S, wait_for

import tempoact
from tempoact import Error, Tick
from tempoact.bench.speed import control_speed

EXAMPLES = Path(__file__).parents[2] / "examples"
SCRIPTS = {
    "pendulum": ["--prefetch", "0", "--seconds", "20"],
    "fleet": ["--robots", "8", "--seconds", "3"],
    "planner": [],
    "vector_env": [],
}


@pytest.fixture
def pendulum(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module("pendulum")


@pytest.fixture(scope="module")
def output_of():
    """The scripts mostly sleep, so they run side by side."""

    def run(name, *arguments):
        command = [sys.executable, EXAMPLES / f"{name}.py", *arguments]
        return subprocess.check_output(command, text=True, timeout=4 * PATIENCE_S)

    with ThreadPoolExecutor(len(SCRIPTS)) as pool:
        runs = {name: pool.submit(run, name, *arguments) for name, arguments in SCRIPTS.items()}
    return lambda name: runs[name].result()


def test_the_plant_stays_up_through_a_handoff_and_a_killed_worker(pendulum):
    def await_chunks():
        chunks = loop.counters.chunks
        wait_for(lambda: loop.counters.chunks >= chunks + 2 or plant.fallen)

    def disturb():
        other = next(each for each in client.status()["workers"] if each["id"] != loop.worker)
        await_chunks()
        client.migrate(loop.id, other["id"])
        await_chunks()
        assert loop.worker == other["id"]
        os.kill(other["pid"], signal.SIGKILL)
        wait_for(lambda: loop.counters.state_losses or plant.fallen)
        await_chunks()

    plant = pendulum.Plant()
    with (
        connected("pendulum:model", **pendulum.CONFIG) as client,
        client.control(prefetch=pendulum.HORIZON, fallback=pendulum.MOTOR_OFF) as loop,
        ThreadPoolExecutor(1) as pool,
    ):
        disturbing = pool.submit(disturb)
        assert pendulum.balance(loop, plant, lambda step: not disturbing.done())
        disturbing.result()
    assert (loop.counters.starved, loop.counters.state_losses) == (0, 1)
    assert plant.angle == pytest.approx(pendulum.LEAN_RAD, abs=0.2)


def test_the_arm_follows_and_brakes_with_the_reason_when_a_worker_dies_or_freezes(monkeypatch):
    def tick_until(condition):
        wait_for(lambda: any(robot.tick() or condition() for _ in range(50)))

    def break_worker(pool, fault):
        workers = client.status()["workers"]
        os.kill(pid := next(each["pid"] for each in workers if each["model"] == pool), fault)
        try:
            tick_until(lambda: pool in robot.faults and robot.faults[pool].reason == "dead_worker")
            tick_until(lambda: abs(robot.arm.qvel).max() < 0.01)
        finally:
            if fault == signal.SIGSTOP:
                os.kill(pid, signal.SIGCONT)

    monkeypatch.syspath_prepend(EXAMPLES)
    arm = importlib.import_module("arm")
    with (
        tempoact.serve(models=arm.POOLS, isolation="process") as runtime,
        tempoact.connect(runtime.address) as client,
    ):
        robot = arm.Robot(client, wait_s=PATIENCE_S, max_age=math.inf)
        assert robot.distance_m > 0.09
        tick_until(lambda: robot.arm.time > 0.6)  # within the camera's first chunk
        assert robot.distance_m < 0.05 and not robot.faults
        for fault, pool in product((signal.SIGSTOP, signal.SIGKILL), arm.POOLS):
            robot = arm.Robot(client, max_age=math.inf, horizon=2, prefetch=0)
            robot.arm.qvel[:] = 1
            break_worker(pool, fault)


def test_the_plant_is_steered_while_the_server_is_silent(pendulum, capsys):
    error = Error("disconnected", "the server does not answer")
    tick = Tick(pendulum.MOTOR_OFF, True, 0, math.inf, error, connected=False)
    loop, shown = Mock(**{"tick.return_value": tick}), Mock()
    assert pendulum.balance(loop, pendulum.Plant(), lambda step: step < 2, shown)
    assert shown.call_count == capsys.readouterr().out.count("[disconnected]") == 2


def test_the_plant_falls_without_prefetching(output_of):
    output = output_of("pendulum")
    assert "STARVED" in output and output.splitlines()[-1].startswith("fell")


def test_a_fleet_stays_up_on_one_server(output_of):
    assert output_of("fleet").endswith("8 of 8 stayed up\n")


def test_the_planner_backs_up_to_reach_the_goal(output_of):
    output = output_of("planner")
    assert "left to" in output and "reached the goal" in output


def test_a_rule_keeps_the_poles_of_a_vector_up(output_of):
    assert output_of("vector_env") == "128 poles stayed up for 200 steps, and 0 fell\n"


def test_the_vector_env_equals_gymnasiums_own_through_its_autoresets(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    example = importlib.import_module("vector_env")
    theirs = gymnasium.make_vec("CartPole-v1", 3, vectorization_mode="sync")
    with connected(example.Pole) as client:
        ours = example.make_env(client, 3)
        assert ours.metadata["autoreset_mode"] == theirs.metadata["autoreset_mode"]
        np.testing.assert_allclose(ours.reset(seed=5)[0], theirs.reset(seed=5)[0])
        ended, episodes = np.zeros(3, bool), 0
        for _ in range(60):
            actions = np.array([0, 1, 1])
            (observations, *results, _), (expected, *their_results, _) = (
                env.step(actions) for env in (ours, theirs)
            )
            assert np.array_equal(results, their_results) and observations in ours.observation_space
            np.testing.assert_allclose(observations[~ended], expected[~ended], atol=1e-4)
            for row in np.flatnonzero(ended):  # they draw later episodes' starts in other ways
                assert np.abs(observations[row]).max() <= 0.05
                theirs.envs[row].unwrapped.state = observations[row].astype(float)
            ended = results[1] | results[2]
            episodes += ended.sum()
    assert episodes > 9


def test_the_benchmark_counts_ticks(monkeypatch):
    monkeypatch.setattr(control_speed, "_TICK_CASES", [("process", 1000, "none")])
    monkeypatch.setattr(control_speed, "_FAST_CASES", ["wait_s and a camera"])
    report = control_speed.measure(seconds=0.2)
    [fast] = report["fast"]
    assert fast["missed"] <= fast["ticks"] == 300 and fast["cores"] > 0
    [row] = report["ticks"]
    assert row["ticks"] == 200 and 0 < row["p50_us"] <= row["p99_us"] <= row["max_us"]
