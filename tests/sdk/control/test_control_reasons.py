"""Why a robot stops, and what its policy has seen, under the virtual clock."""

from itertools import groupby

import numpy as np
import pytest
from simulated_arm import RATE, Arm

DEPTH = {"depth": np.zeros(100_000, np.uint8)}  # so large that a tick may leave it uncopied


def reasons(ticks):
    assert all(tick.starved == bool(tick.reason and tick.error) for tick in ticks)
    return [reason for reason, _ in groupby(tick.reason for tick in ticks)]


def worker_of(arm):
    return arm.cluster.workers[arm.loop.uplink.remote.assigned.worker]


def kill(arm):
    worker_of(arm).kill()


def freeze(arm):
    for process in worker_of(arm).processes:
        process.freeze(60)


def throttle(arm):
    arm.world.mbit = 0.3


def cut(arm):
    arm.world.cut.add(arm.process.name)


def slow_down(arm):
    arm.sensors = arm.sensors | {"call_s": 3}


def blind(arm):
    arm.sensors = arm.sensors | {"q": np.nan}


def break_model(arm):
    arm.sensors = arm.sensors | {"call_s": "soon"}


FAULTS = {
    kill: "dead_worker",
    freeze: "dead_worker",
    throttle: "slow_link",
    cut: "lost_server",
    slow_down: "slow_model",
    blind: "bad_observation",
    break_model: "model_error",
}


@pytest.mark.parametrize("fault", FAULTS, ids=lambda each: each.__name__)
def test_every_starved_tick_names_the_cause(fault):
    arm = Arm(sensors=DEPTH, workers=0)
    assert reasons(arm.run(2.5)) == ["starting", None]
    fault(arm)
    assert set(reasons(arm.run(8))) - {None, "unanswered"} == {FAULTS[fault]}


def test_a_loop_that_stalls_blames_nobody_else():
    arm = Arm()
    arm.run(2)
    arm.world.run(arm.world.now + 5)
    assert reasons(arm.run(2)) == ["stalled", None]


def test_a_latch_learns_the_cause_of_its_own_outage_and_of_no_later_one():
    arm = Arm(latch=True, workers=2, prefetch=1)
    arm.run(2)
    arm.prime()
    arm.run(1.5)
    freeze(arm)
    assert reasons(arm.run(10))[-2:] in (["unanswered", "dead_worker"], [None, "dead_worker"])
    arm.invoke(arm.loop.clear)
    ticks = arm.run(1)
    assert reasons(ticks) == ["starting", None]
    assert all(tick.starved or tick.chunk.step >= ticks[0].step for tick in ticks)

    sensors = arm.sensors
    slow_down(arm)
    assert arm.run(3)[-1].reason == "slow_model"
    arm.sensors = sensors
    arm.run(8)
    cut(arm)
    assert reasons(arm.run(2)) == ["slow_model"]


@pytest.mark.parametrize("sensors", [{}, DEPTH], ids=["joints", "cameras"])
def test_a_history_is_true_after_a_stall_and_after_prime(sensors):
    arm, times = Arm(sensors=sensors, history=4), []
    for interruption in (lambda: arm.world.run(arm.world.now + 3), arm.prime) * 2:
        for _ in range(RATE // 2):
            times.append(arm.world.now)
            arm.tick()
        interruption()
    assert len(arm.calls) >= 4
    for seen in arm.calls:
        step = seen["control"]["step"]
        if step:
            assert seen["at"][:3].tolist() == [times[max(0, step - back)] for back in (3, 2, 1)]


@pytest.mark.parametrize("bad", [{"q": np.nan}, {}, {"q": {1}}], ids=["NaN", "missing", "a set"])
def test_no_step_stands_in_for_one_that_was_bad(bad):
    arm = Arm(sensors={"q": 1.0}, history={"at": 8, "q": 8}, prefetch=50)
    arm.run(1)
    arm.sensors, sensors = bad, arm.sensors
    step = arm.tick().step
    arm.sensors = sensors
    errors = [tick.error.message for tick in arm.run(1) if tick.error]
    steps = [seen["control"]["step"] for seen in arm.calls]
    assert not [each for each in steps if step <= each < step + 8] and steps[-1] >= step + 8
    assert len(errors) > 1 and all("'q'" in each for each in errors)


def test_after_a_latch_the_policy_is_told_and_no_earlier_chunk_plays():
    arm = Arm(latch=True)
    arm.prime()
    sensors = arm.sensors
    slow_down(arm)
    assert arm.run(2)[-1].starved
    arm.sensors, calls = sensors, len(arm.calls)
    arm.invoke(arm.loop.clear)
    ticks = arm.run(3)
    assert all(tick.starved or tick.chunk.step >= ticks[0].step for tick in ticks)
    assert any(seen["control"].get("stopped") for seen in arm.calls[calls:])


def test_a_chunk_that_crosses_a_clear_is_not_joined_in_its_middle():
    arm = Arm(latch=True, prefetch=1)
    arm.prime()
    arm.sensors = {"call_s": 0.7}
    assert any(arm.tick().starved for _ in range(2 * RATE))
    arm.sensors, chunks = {}, arm.loop.counters.chunks
    arm.invoke(arm.loop.clear)
    ticks = arm.run(2)
    assert arm.loop.counters.chunks >= chunks + 2
    assert min(tick.chunk.step for tick in ticks if tick.chunk) >= ticks[0].step


@pytest.mark.parametrize("ticks", [1, 10, 30])
def test_an_observation_that_lay_through_a_stall_does_not_blame_the_link(ticks):
    arm = Arm()
    arm.prime()
    arm.run(ticks / RATE)
    arm.world.run(arm.world.now + 5)
    assert reasons(arm.run(2)) == ["stalled", None]
