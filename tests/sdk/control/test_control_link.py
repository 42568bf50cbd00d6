"""A control loop on a slow or failing link, under the virtual clock."""

from functools import partial
from itertools import pairwise

import numpy as np
import pytest
from simulated_arm import CALL_S, CAMERAS, HORIZON, RATE, Arm

from tempoact.actors.messages import client
from tempoact.sdk.control import controller

UPLOAD_S = 8 * 2 * 480 * 640 * 3 / 40e6


def fed(**options):
    arm = Arm(**options)
    arm.run_until_fed()
    return arm


def starved(ticks):
    return sum(tick.starved for tick in ticks)


def sessions(arm):
    return list(arm.cluster.director.pools.first.lifecycle.sessions)


def restart_server(arm, down_s=2):
    arm.cluster.kill_hub()
    for worker in arm.cluster.workers.values():
        if worker.incarnation:
            worker.kill()
    ticks = arm.run(down_s)
    arm.cluster.start_hub()
    return ticks


def test_raw_cameras_neither_queue_on_a_slow_uplink_nor_starve():
    arm = fed(mbit=40, sensors=CAMERAS)
    ticks = arm.run(30)
    assert not starved(ticks) and all(tick.connected and not tick.error for tick in ticks)
    assert all(sent_at == starts_at for sent_at, starts_at, _ in arm.world.uploads)
    assert len(arm.world.uploads) <= 1.5 * arm.loop.counters.chunks


def test_a_chunks_timing_adds_up_to_its_delay():
    arm = fed(mbit=40, sensors=CAMERAS)
    ticks = arm.run(10)
    firsts = [b for a, b in pairwise(ticks) if a.chunk is not b.chunk]
    assert len(firsts) > 5
    for tick in firsts:
        timing = tick.chunk.timing
        assert UPLOAD_S <= timing.upload_s <= UPLOAD_S + 1 / RATE
        assert timing.compute_s == pytest.approx(CALL_S) and 0 < timing.return_s < 0.002
        total_s = timing.upload_s + timing.queue_s + timing.compute_s + timing.return_s
        assert 0 <= tick.age_s - total_s <= 1 / RATE


def test_a_tick_copies_only_the_images_that_may_be_sent(monkeypatch):
    copies, freeze = [], controller.freeze
    monkeypatch.setattr(controller, "freeze", lambda each: copies.append(1) or freeze(each))
    arm = Arm(mbit=40, sensors=CAMERAS)
    ticks = arm.run(20)
    assert len(arm.world.uploads) <= len(copies) < len(ticks) / 5


def test_an_observation_that_went_stale_on_its_way_is_not_run():
    arm = fed()
    arm.world.free_at = (stalled_at := arm.world.now) + 4
    ticks = arm.run(5)
    assert not [each for each in arm.calls if stalled_at < each["at"] < stalled_at + 3.9]
    assert arm.loop.counters.stale == 1
    assert not ticks[-1].starved


def test_a_loop_rides_out_a_long_drop_out():
    arm = fed(mbit=40, sensors=CAMERAS, reopen=True)
    arm.world.cut.add(arm.process.name)
    ticks = arm.run(30)
    assert not any(tick.connected for tick in ticks[RATE - 1 :])
    assert {tick.error.code for tick in ticks[RATE - 1 :]} == {"disconnected"}
    arm.world.cut.clear()
    assert arm.run_until_fed() < 1.5
    ticks = arm.run(10)
    assert not starved(ticks) and all(tick.connected and not tick.error for tick in ticks)
    assert all(tick.action[1] == tick.step for tick in ticks)
    assert (ticks[0].chunk.reset, arm.loop.counters.state_losses) == ("reopen", 1)
    assert sessions(arm) == [arm.loop.uplink.remote.id]


def test_without_reopen_a_lost_session_stays_lost():
    arm = fed()
    arm.world.cut.add(arm.process.name)
    tick = arm.run(1)[-1]
    assert (tick.connected, tick.error.code) == (False, "disconnected")
    arm.run(15)
    arm.world.cut.clear()
    assert all(tick.starved and tick.error.code == "disconnected" for tick in arm.run(5))
    assert not arm.actor.timers and not sessions(arm)


@pytest.mark.parametrize(("workers", "state_losses"), [(1, 1), (0, 0)])
def test_a_restarted_hub_gives_a_new_session_unless_the_worker_has_survived(workers, state_losses):
    arm = fed(workers=workers, reopen=True)
    assert not restart_server(arm)[RATE - 1].connected
    assert arm.run_until_fed() < 2
    assert not starved(arm.run(15))
    assert arm.loop.counters.state_losses == state_losses
    assert sessions(arm) == list(arm.actor.sessions) == [arm.loop.uplink.remote.id]


@pytest.mark.parametrize(
    ("change", "words"), [({"rate": 60}, "at 60 Hz"), ({"width": 7}, "{'actions': (7,)}")]
)
def test_a_server_that_comes_back_with_another_robots_model_is_not_obeyed(change, words):
    arm = fed(reopen=True)
    arm.policy = change
    restart_server(arm)
    chunks, ticks = arm.loop.counters.chunks, arm.run(5)
    assert all(tick.starved for tick in ticks)
    for tick in ticks[-RATE:]:
        assert not tick.connected and tick.error.code == "bad_config"
        assert words in tick.error.message
    assert arm.loop.counters.chunks - chunks <= 3
    arm.policy = {}
    restart_server(arm)
    assert arm.run_until_fed() < 2


@pytest.mark.parametrize("sensors", [{}, CAMERAS], ids=["joints", "cameras"])
@pytest.mark.parametrize("phase", range(6))
def test_an_upgrade_costs_no_tick_whenever_it_comes(sensors, phase):
    arm = fed(mbit=100, sensors=sensors, workers=0, reopen=True)
    arm.cluster.start_worker("new", make_model=partial(arm.make_policy, name="next"), upgrade=True)
    ticks = arm.run(3 + phase / 5)
    arm.cluster.workers["joined"].terminate(30)
    ticks += arm.run(4)
    assert not starved(ticks) and not any(tick.error for tick in ticks)
    assert list(dict.fromkeys(tick.version for tick in ticks)) == ["first", "next"]
    assert next(tick for tick in ticks if tick.version == "next").chunk.reset == "reopen"


def test_a_horizon_limits_the_rows_that_are_played():
    arm = fed(horizon=15)
    ticks = arm.run(10)
    assert not starved(ticks)
    assert max(tick.step - tick.chunk.step for tick in ticks) < 15
    assert {each["control"]["horizon"] for each in arm.calls} == {15}
    assert len(ticks[0].chunk.data["actions"]) == HORIZON


@pytest.mark.parametrize(("when_starved", "skips"), [("advance", True), ("wait", False)])
def test_a_robot_that_waits_misses_no_step(when_starved, skips):
    ticks = Arm(horizon=13, when_starved=when_starved, policy={"call_s": 0.25}).run(10)
    steps = [tick.step for tick in ticks if not tick.starved]
    assert starved(ticks) > 30 and len(steps) > 30
    assert all(tick.starved or tick.action[1] == tick.step for tick in ticks)
    assert (steps != list(range(len(steps)))) == skips


@pytest.mark.parametrize("servo_rate", [120, 100])
def test_a_faster_servo_gets_actions_between_the_rows(servo_rate):
    arm = Arm(servo_rate=servo_rate, actions="linear")
    ticks = arm.run(6)
    played = [(number, tick) for number, tick in enumerate(ticks) if not tick.starved]
    assert len(played) > 5.5 * servo_rate and ticks[-1].step == 6 * RATE - 1
    for number, tick in played:
        assert tick.action[1] == pytest.approx(number * RATE / servo_rate)


@pytest.mark.parametrize("sensors", [{}, CAMERAS], ids=["joints", "cameras"])
def test_a_history_has_the_last_steps_though_few_are_sent(sensors):
    arm = Arm(mbit=200, sensors=sensors, history=3)
    arm.run(6)
    arm.invoke(arm.loop.reset)
    arm.run(6)
    assert len(arm.calls) > 8
    for seen in arm.calls:
        gaps = [min(1, max(0, seen["control"]["step"] - back)) / RATE for back in (1, 0)]
        assert np.diff(seen["at"]) == pytest.approx(gaps)
        assert all(seen[name].shape == (3, 480, 640, 3) for name in sensors)


def test_a_history_can_be_of_some_keys_only():
    arm = fed(sensors={"q": np.zeros(7), "task": "wave"}, history={"at": 2})
    assert [np.shape(arm.calls[0][key]) for key in ("at", "q", "task")] == [(2,), (7,), ()]


@pytest.mark.parametrize("seed", range(16))
def test_through_any_faults_an_action_is_for_its_step_and_the_loop_comes_back(seed):
    sensors = {"depth": np.zeros(100_000, np.uint8)} if seed % 2 else {}
    when_starved = "wait" if seed % 3 else "advance"
    waiting = {} if seed % 4 else {"wait_s": 0.15, "horizon": 1, "policy": {"call_s": 0.01}}
    arm = Arm(seed, 10, sensors, workers=2, reopen=True, when_starved=when_starved, **waiting)
    world, chance, episode = arm.world, arm.world.random, 0
    world.network.loss, world.network.jitter_s = 0.02, 0.005

    def migrate():
        session, worker = arm.loop.uplink.remote.id, chance.choice(("w0", "w1"))
        arm.invoke(lambda: arm.actor.ask(partial(client.Migrate, session=session, worker=worker)))

    def cut():
        world.cut.add(arm.process.name)
        world.at(world.now + chance.choice((0.3, 3, 12)), world.cut.clear)

    def restart():
        arm.cluster.kill_hub()
        arm.cluster.start_hub()

    def kill():
        chance.choice(list(arm.cluster.workers.values())).kill()

    for _ in range(12):
        fault = chance.choice((migrate, migrate, cut, restart, kill, None))
        if fault:
            fault()
        else:
            arm.invoke(arm.loop.reset)
            episode += 1
        for tick in arm.run(chance.uniform(0, 2)):
            assert tick.starved or tick.action[:2].tolist() == [episode, tick.step]
            assert tick.starved or tick.age_s < (0.1501 if waiting else 3 * HORIZON / RATE)
            assert tick.error if tick.starved else not tick.reason
    world.network.loss = 0
    arm.run(15)
    ticks = arm.run(3)
    assert not starved(ticks) and not any(tick.error for tick in ticks)
    assert sessions(arm) == [arm.loop.uplink.remote.id]
