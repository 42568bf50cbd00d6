"""A joined worker that is told to stop, under the virtual clock."""

import pytest
from simulated_rig import Rig

from tempoact.actors.messages import client

GRACE_S = 20


def streaming(count, **settings):
    """A rig whose only worker, `old`, streams this many sessions."""
    rig = Rig(workers=0, **settings)
    rig.start_workers("old")
    sessions = [rig.open() for _ in range(count)]
    rig.run(5)
    return rig, rig.cluster.workers["old"], sessions


def owners(sessions):
    return [each.assigned.worker for each in sessions]


def state_of(rig, name):
    return {each["id"]: each["state"] for each in rig.cluster.director.status()["workers"]}[name]


def test_its_streams_move_without_running_dry_and_it_is_no_failure():
    rig, old, sessions = streaming(2)
    rig.start_workers("new")
    old.terminate(GRACE_S)
    rig.run(GRACE_S / 2)
    assert not old.process.alive and owners(sessions) == ["new"] * 2
    assert all(min(rig.credits_s(each)) > 0 for each in sessions)
    counters = rig.hub.counters
    assert (counters["worker_exits"], counters["worker_failures"]) == (1, 0)
    assert not counters["recoveries"] and list(rig.hub.workers) == ["new"]


def test_those_who_are_playing_move_before_those_who_are_idle():
    rig, old, _ = streaming(0)
    idle, playing = rig.open(stream=False), rig.open()
    rig.run(3)
    rig.cluster.start_worker("new")
    old.terminate(GRACE_S)
    rig.world.run_until(lambda: "new" in owners([idle, playing]), GRACE_S)
    assert owners([idle, playing]) == ["old", "new"]


def test_with_no_room_it_plays_on_and_takes_the_room_that_comes():
    rig, old, [session] = streaming(1)
    old.terminate(GRACE_S)
    rig.run(GRACE_S / 2)
    assert old.process.alive and state_of(rig, "old") == "draining"
    rig.start_workers("new")
    rig.run(3)
    assert not old.process.alive and owners([session]) == ["new"]
    assert min(rig.credits_s(session)) > 0 and not rig.hub.counters["recoveries"]


def test_when_its_time_is_up_it_goes_and_the_rest_is_recovered():
    rig, old, [session] = streaming(1)
    old.terminate(GRACE_S)
    rig.run(GRACE_S - 0.1)
    assert old.process.alive
    rig.run(0.2)
    assert not old.process.alive and not rig.hub.workers
    received = session.received
    rig.start_workers("new")
    rig.run(5)
    assert session.received > received and not session.closed
    assert (rig.hub.counters["recoveries"], rig.hub.counters["worker_failures"]) == (1, 0)


@pytest.mark.parametrize("undo", [False, True])
def test_an_operator_cannot_put_it_back_in_service(undo):
    rig, old, _ = streaming(1)
    old.terminate(GRACE_S)
    rig.run(1)
    rig.ask(client.Drain(7, "old", undo))
    rig.actor.replies[7] = None
    rig.run(1)
    assert rig.actor.replies[7].code == ("busy" if undo else "at_capacity")
    assert state_of(rig, "old") == "draining"


def test_a_new_hub_hears_that_it_is_leaving():
    rig, old, [session] = streaming(1)
    rig.start_workers("new")
    rig.cluster.kill_hub()
    old.terminate(GRACE_S)
    rig.run(2)
    assert old.process.alive
    rig.cluster.start_hub()
    rig.run(GRACE_S / 2)
    assert not old.process.alive and owners([session]) == ["new"] and not session.closed
    assert not rig.hub.counters["recoveries"]


@pytest.mark.parametrize(
    ("sessions", "lease_s", "stays_s"), [(0, 10, 0), (1, 10, GRACE_S), (1, 2, 6)]
)
def test_it_waits_for_an_absent_hub_only_while_it_has_sessions_and_time(sessions, lease_s, stays_s):
    rig, old, _ = streaming(sessions, lease_s=lease_s)
    rig.cluster.kill_hub()
    told_at = rig.world.now
    old.terminate(GRACE_S)
    rig.world.run_until(lambda: not old.process.alive, 2 * GRACE_S)
    assert rig.world.now - told_at == pytest.approx(stays_s, abs=0.3)


def test_dying_with_sessions_is_a_failure_even_while_it_leaves():
    rig, old, _ = streaming(1)
    old.terminate(GRACE_S)
    rig.run(1)
    old.kill()
    rig.run(10)
    assert (rig.hub.counters["worker_exits"], rig.hub.counters["worker_failures"]) == (0, 1)
