import math
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from robot_support import HORIZON, Tracer, connected, tick_until
from support import PATIENCE_S, wait_for

import tempoact

AGELESS = {"max_age": math.inf}  # so that only the count of ticks matters
EAGER = {"prefetch": HORIZON, **AGELESS}  # every observation is wanted at once


@pytest.fixture
def model():
    return Tracer()


@pytest.fixture
def client(model):
    with connected(model) as client:
        yield client


def start_call(loop, model, x):
    """Tick once, and wait until the held model is working on that observation."""
    calls = len(model.batches)
    tick = loop.tick({"x": x})
    wait_for(lambda: len(model.batches) > calls)
    return tick


def finish_call(loop, model):
    chunks = loop.counters.chunks
    model.release()
    wait_for(lambda: loop.counters.chunks > chunks)


def test_every_action_is_the_one_made_for_its_step(client):
    with client.control() as loop:
        fresh = 0
        while fresh < 5 * HORIZON:
            tick = tick_until(loop, {"x": 1.0}, lambda tick: not tick.starved)
            assert (tick.action[1], tick.error) == (tick.step, None)
            fresh += 1


def test_actions_that_expired_during_inference_are_skipped(client, model):
    model.hold()
    loop = client.control(**AGELESS)
    ticks = [start_call(loop, model, 1.0), *(loop.tick({"x": 2.0}) for _ in range(4))]
    finish_call(loop, model)
    assert all(tick.starved for tick in ticks)
    assert loop.tick({"x": 2.0}).action.tolist() == [1, 5]
    counters = loop.counters
    assert (counters.ticks, counters.starved, counters.skipped) == (6, 5, 5)


def test_the_newest_observation_wins_and_comes_with_its_step_and_delay(client, model):
    model.hold()
    loop = client.control(**EAGER)
    start_call(loop, model, 0.0)
    for x in (1.0, 2.0, 3.0):
        loop.tick({"x": x})
        wait_for(lambda: model.received[-1]["x"] == x)  # noqa: B023
    time.sleep(5 / model.rate)
    finish_call(loop, model)
    wait_for(lambda: len(model.batches) == 2)
    assert model.batches[1] == [{"x": 3.0, "control": {"episode": 0, "step": 3, "delay": 1}}]
    loop.tick({"x": 3.0})  # the same again, which is no reason to drop it
    wait_for(lambda: model.received[-1]["control"]["step"] == 4)
    assert 5 <= model.received[-1]["control"]["delay"] <= HORIZON


def test_a_late_server_is_sent_fewer_observations(client, model):
    delay_s = 0.4
    model.hold()
    loop = client.control(speed=0.1, **EAGER)
    start_call(loop, model, 0.0)
    time.sleep(delay_s)
    finish_call(loop, model)
    started_at, enough = time.monotonic(), len(model.received) + 5
    tick_until(loop, {"x": 1.0}, lambda _: len(model.received) >= enough)
    assert time.monotonic() - started_at >= 4 * (delay_s / 4)


@pytest.mark.parametrize(("blend", "overlap"), [(0, 9.0), (0.25, 7.0)])
def test_overlapping_chunks_are_replaced_or_blended(client, model, blend, overlap):
    loop = client.control(blend=blend, actions="linear", action_key=None, **EAGER)
    loop.prime({"x": 1.0})
    model.hold()
    loop.tick({"x": math.nan})  # a step for which nothing is sent
    start_call(loop, model, 9.0)
    finish_call(loop, model)
    actions = [loop.tick({"x": 9.0}).action for _ in range(HORIZON - 1)]
    assert [each["actions"][0] for each in actions] == [overlap] * (HORIZON - 2) + [9.0]
    assert [each["actions"][1] for each in actions] == list(range(2, HORIZON + 1))
    assert {each["gear"] for each in actions} == {9}  # whole numbers are never averaged


@pytest.mark.parametrize(
    ("fallback", "expected"),
    [(None, None), (0, 0), ("hold", [1, HORIZON - 1]), (lambda seen: -seen["x"], -2)],
)
def test_a_loop_that_runs_out_is_late_and_then_starved(client, model, fallback, expected):
    loop = client.control(fallback=fallback, prefetch=5, **AGELESS)
    loop.prime({"x": 1.0})
    model.hold()
    ticks = [loop.tick({"x": 2.0}) for _ in range(HORIZON + 3)]
    assert [tick.starved for tick in ticks] == [False] * HORIZON + [True] * 3
    assert np.array_equal(ticks[-1].action, expected) and ticks[-1].age_s == math.inf
    assert (loop.counters.late, loop.counters.starved) == (4, 3)


def test_actions_grow_too_old_while_the_loop_stalls(client, model):
    loop = client.control()
    loop.prime({"x": 1.0})
    model.hold()
    time.sleep(1.6 * HORIZON / model.rate)
    assert loop.tick({"x": 1.0}).starved


def test_a_chunk_in_flight_does_not_survive_a_reset(client, model):
    loop = client.control(fallback="hold", **EAGER)
    loop.prime({"x": 1.0})
    model.hold()
    start_call(loop, model, 2.0)
    loop.reset()
    finish_call(loop, model)
    first = start_call(loop, model, 3.0)
    assert (first.step, first.starved, first.action) == (0, True, None)
    finish_call(loop, model)
    assert loop.tick({"x": 3.0}).action.tolist() == [3, 1]
    assert model.batches[2][0]["control"]["episode"] == 1


@pytest.mark.parametrize("bad", [{"x": 1e10, "gain": 1e300}, {"y": 1.0}])
def test_a_failure_in_flight_does_not_fail_the_next_episode(client, model, bad):
    loop = client.control(**EAGER)
    loop.prime({"x": 1.0})
    model.hold()
    loop.tick(bad)
    wait_for(lambda: len(model.batches) == 2)
    loop.reset()
    model.release(1000)
    loop.prime({"x": 3.0})
    assert loop.tick({"x": 3.0}).error is None


def test_a_reset_voids_the_credit_of_a_slow_session(client):
    loop = client.control(speed=0.01 / Tracer.rate)  # its first chunk would last for half an hour
    assert loop.rate == 0.01
    loop.prime({"x": 1.0})
    loop.reset()
    loop.tick({"x": 2.0})
    wait_for(lambda: loop.counters.chunks == 2)
    assert loop.tick({"x": 2.0}).action.tolist() == [2, 1]


def test_without_prefetching_nothing_is_asked_until_the_actions_run_out(client, model):
    loop = client.control(prefetch=0, **AGELESS)
    loop.prime({"x": 1.0})
    for _ in range(HORIZON):
        loop.tick({"x": 1.0})
        time.sleep(1 / model.rate)
    wait_for(lambda: len(model.received) > 1)
    assert model.received[1]["control"]["step"] >= HORIZON - 2


def test_a_tick_needs_neither_the_server_nor_the_connections_lock(client, model):
    loop = client.control(**AGELESS)
    loop.prime({"x": 1.0})
    with ThreadPoolExecutor(1) as pool, client._connection.loop:
        ticking = pool.submit(lambda: [loop.tick({"x": 1.0}).starved for _ in range(1000)])
        assert ticking.result(PATIENCE_S).count(False) == HORIZON


def test_a_loop_plays_on_and_recovers_when_its_worker_is_killed():
    with connected("robot_support:Tracer", isolation="process") as client:
        loop = client.control(**AGELESS)
        loop.prime({"x": 1.0})
        os.kill(client.status()["workers"][0]["pid"], signal.SIGKILL)
        assert not any(loop.tick({"x": 2.0}).starved for _ in range(HORIZON))
        tick = tick_until(loop, {"x": 3.0}, lambda tick: not tick.starved and tick.action[0] == 3)
        assert (tick.action[1], loop.counters.state_losses) == (tick.step, 1)


def test_a_loop_outlives_its_server_but_not_its_own_close(model):
    with tempoact.serve(model=model) as runtime, tempoact.connect(runtime.address) as client:
        closed, orphan = client.control(), client.control(fallback=7, **AGELESS)
        closed.close()
        with pytest.raises(tempoact.Error, match="closed"):
            closed.tick({"x": 1.0})
        orphan.prime({"x": 1.0})
        runtime.close()
        wait_for(lambda: orphan.close_reason)
        ticks = [orphan.tick({"x": 1.0}) for _ in range(HORIZON + 1)]
    assert all(tick.error for tick in ticks)
    assert (ticks[-2].starved, ticks[-1].action) == (False, 7)


@pytest.mark.parametrize(("ours", "theirs", "place"), [("high", "bulk", 1), ("bulk", "high", 5)])
def test_the_higher_priority_waits_for_the_running_step_alone(model, ours, theirs, place):
    with connected(model, max_batch=1) as client, ThreadPoolExecutor(5) as pool:
        sessions = [client.open(priority=theirs) for _ in range(5)]
        loop = client.control(priority=ours, **AGELESS)  # or its one observation could go stale
        model.hold()
        for session in sessions:
            pool.submit(session.step, {"x": 0.0})
        wait_for(lambda: len(model.received) == 5 and model.batches)
        loop.tick({"x": 1.0})
        wait_for(lambda: len(model.received) == 6)
        model.release(6)
        wait_for(lambda: len(model.batches) == 6)
    assert [batch[0]["x"] for batch in model.batches].index(1.0) == place


def test_a_flood_of_bulk_work_does_not_starve_a_robot():
    class Slow(Tracer):
        rate = 10

        def output(self, value):
            time.sleep(0.1)
            return super().output(value)

    def flood(session):
        while not done.is_set():
            session.step({"x": 0.0})

    model, done = Slow(), threading.Event()
    with connected(model, max_batch=1) as client, ThreadPoolExecutor(20) as pool:
        sessions = [client.open(priority="bulk", rate=1000) for _ in range(20)]
        loop = client.control(prefetch=HORIZON // 2)
        floods = [pool.submit(flood, session) for session in sessions]
        try:
            loop.prime({"x": 1.0})
            for _ in range(2 * HORIZON):
                loop.tick({"x": 1.0})
                time.sleep(1 / model.rate)
        finally:
            done.set()
    assert [each.exception() for each in floods] == [None] * 20
    assert loop.counters.starved == 0
    assert sum(batch[0]["x"] == 0 for batch in model.batches) > 20
