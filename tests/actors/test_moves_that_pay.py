"""What a handoff costs in the simulator, and when the policies pay it, under the virtual clock."""

from dataclasses import replace

import pytest
from simulated_rig import FAST, H100, Rig

from tempoact.actors.messages import client
from tempoact.actors.policies.builtin import Latency
from tempoact.actors.policies.policy import Load
from tempoact.bench.baselines import POLICIES, Rebalanced
from tempoact.sim.stand_in import stand_in_for

VERSION_1 = {"recovery": "replay", "redo_share": None, "kept_records": None}


class Restless(Latency):
    def pays(self, handoff):
        return True


def load(name, active, idle=0):
    return Load(name, active + idle, idle, active, 2.7, 0.4, has_room=True)


def crowded(streams, profile, **settings):
    """They play on the worker "a", and "b" has just come up empty."""
    rig = Rig(profile, stand_in_for, workers=0, **settings)
    rig.start_workers("a")
    sessions = [rig.open() for _ in range(streams)]
    rig.run(3)
    rig.cluster.start_worker("b")
    return rig, sessions


def workers_of(sessions):
    return "".join(sorted(session.assigned.worker for session in sessions))


def time_migration(rig, session, worker):
    started_at = rig.world.now
    rig.ask(client.Migrate(len(rig.actor.replies) + 1, session.id, worker))
    rig.world.run_until(lambda: session.assigned.worker == worker, 30)
    return rig.world.now - started_at


@pytest.mark.parametrize("busy", [None, "w0", "w1"])
def test_a_handoff_waits_for_the_call_that_runs_at_either_end(busy):
    rig = Rig(replace(FAST, batch_s=[2.0], spread=[1, 1]), workers=2)
    mover, other = rig.open(stream=False), rig.open(stream=False)
    rig.run(1)
    if busy:
        time_migration(rig, other, busy)
        rig.submit(other, "step")
        rig.run(0.1)
    assert time_migration(rig, mover, "w1") == pytest.approx(1.95 if busy else 0.05, abs=0.02)


@pytest.mark.parametrize("path", ["channel", "pieces"])
def test_a_handoff_takes_the_profiles_time_on_either_path(path):
    rig = Rig(replace(FAST, handoff_s=2, snapshot_s=0.5, handoff_path=path), workers=2)
    session = rig.open(stream=False)
    rig.run(1)
    assert time_migration(rig, session, "w1") == pytest.approx(2, abs=0.02)


def test_the_hub_learns_what_a_handoff_costs_even_if_no_channel_carries_the_state():
    rig = Rig(FAST, workers=2)
    rig.cluster.channels.enabled = False
    rig.cluster.profile = replace(FAST, handoff_s=3, handoff_path="pieces")
    session = rig.open(stream=False)
    rig.run(1)
    assert rig.hub.current.costs.hold_s("channel", FAST.state_bytes) == FAST.handoff_s
    time_migration(rig, session, "w1")
    assert rig.hub.current.costs.hold_s("channel", FAST.state_bytes) == pytest.approx(3, abs=0.02)


@pytest.mark.parametrize(("snapshot_s", "held_s"), [(1.5, 1.5), (None, 2.78 / 5)])
def test_a_snapshot_holds_its_stream_which_earns_that_time_first(snapshot_s, held_s):
    rig = Rig(replace(H100, handoff_s=8, snapshot_s=snapshot_s, **VERSION_1), stand_in_for)
    session = rig.open()
    rig.run(60)
    assert rig.hub.counters["snapshots"] == 3
    assert rig.hub.current.costs.hold_s("snapshot", H100.state_bytes) == pytest.approx(
        held_s, abs=0.02
    )
    assert min(rig.credits_s(session)) > 0


def test_the_published_model_takes_no_snapshot_and_pays_for_its_rebuild():
    rig, [session] = crowded(1, H100, worker_timeout_s=0.5)
    rig.run(40)
    rig.cluster.workers["a"].kill()
    rig.world.run_until(lambda: rig.hub.counters["worker_failures"], 5)
    lost_at = rig.world.now
    rig.world.run_until(lambda: session.assigned.rebuilt, 5)
    assert rig.world.now - lost_at == pytest.approx((2 + 12) * 0.387 / 5, rel=0.05)
    assert "snapshots" not in rig.hub.counters


@pytest.mark.parametrize(
    ("handoff_s", "workers"), [(0.05, "ab"), (0.5, "ab"), (0.9, "ab"), (4, "aa"), (8, "aa")]
)
def test_streams_that_fit_are_spread_without_a_stall_or_else_stay(handoff_s, workers):
    rig, sessions = crowded(2, replace(H100, handoff_s=handoff_s))
    rig.run(30)
    assert workers_of(sessions) == workers
    assert min(min(rig.credits_s(each)) for each in sessions) > 0


@pytest.mark.parametrize("policy", ["latency", "throughput"])
def test_a_costly_move_is_made_once_an_overload_has_cost_as_much(policy):
    rig, sessions = crowded(4, replace(H100, handoff_s=8), policy=policy)
    rig.run(4)
    assert rig.hub.workers["a"].handoff is None
    rig.run(60)
    assert (workers_of(sessions), rig.hub.counters["handoffs"]) == ("aabb", 2)


def test_a_stream_does_not_get_ahead_at_the_cost_of_an_overloaded_device():
    rig, sessions = crowded(3, replace(H100, handoff_s=0.5))
    rig.world.run_until(lambda: rig.hub.workers["a"].handoff, 5)
    made = sum(each.received for each in sessions)
    rig.world.run_until(lambda: workers_of(sessions) == "aab", 5)
    assert sum(each.received for each in sessions) - made <= 3  # the call that was running


@pytest.mark.parametrize(
    ("policy", "handoff_s", "moves"),
    [("latency", 0.05, True), ("latency", 1.5, False), (f"{__name__}:Restless", 1.5, True)],
)
def test_a_resuming_session_moves_only_if_its_policy_finds_that_it_pays(policy, handoff_s, moves):
    rig = Rig(replace(H100, handoff_s=handoff_s), stand_in_for, workers=0, policy=policy)
    rig.start_workers("a")
    rig.open()
    session = rig.open(stream=False)
    rig.start_workers("b")
    rig.submit(session, "hold")
    rig.run(0.01)
    assert bool(rig.hub.workers["b"].handoff) == moves
    rig.run(5)
    assert session.received and not rig.hub.counters["internal_errors"]


@pytest.mark.parametrize(("handoff_s", "worker"), [(0.5, "b"), (8, "a")])
def test_an_idle_session_leaves_a_full_device_if_that_is_soon_done(handoff_s, worker):
    rig = Rig(replace(H100, handoff_s=handoff_s), stand_in_for, workers=0, policy="throughput")
    rig.start_workers("a")
    *_, idle = rig.open(), rig.open(), rig.open(stream=False)
    rig.start_workers("b")
    rig.run(20)
    assert idle.assigned.worker == worker


@pytest.mark.parametrize(
    ("active", "idle", "handoff_share", "chosen"),
    [(1, 5, 0.05, "a"), (1, 5, 8, "b"), (1, 1, 8, "a"), (2, 9, 8, "a")],
)
def test_placement_avoids_idle_sessions_that_could_not_leave_but_first_needs_room(
    active, idle, handoff_share, chosen
):
    loads = [load("a", 0, idle), load("b", active)]
    loads = [each._replace(handoff_share=handoff_share) for each in loads]
    assert Latency().place(loads).worker == chosen


@pytest.mark.parametrize(
    ("active", "moves"),
    [
        ((2, 1, 1), []),
        ((3, 1, 2), ["ab"]),
        ((4, 3, 0), ["ac", "ac"]),
        ((9, 0, 0), ["ab", "ac", "ab"]),
    ],
)
def test_the_rebalanced_baseline_evens_out_active_sessions_by_up_to_three_moves(active, moves):
    loads = [load(name, count, idle=1) for name, count in zip("abc", active, strict=True)]
    planned = Rebalanced().rebalance(loads)
    assert [source.worker + target.worker for source, target, _ in planned] == moves


def test_the_rebalanced_baseline_makes_all_of_a_rounds_moves_every_five_seconds():
    rig = Rig(FAST, workers=2, policy=POLICIES["rebalanced"])
    opened = [rig.open(stream=False) for _ in range(8)]
    rig.run(1)
    sessions = [each for each in opened if each.assigned.worker == "w0"]
    for session in sessions:
        rig.submit(session, "hold")
    rig.run(2.9)
    assert workers_of(sessions) == "w0w0w0w0"
    rig.run(4.1)
    assert workers_of(sessions) == "w0w0w1w1"
