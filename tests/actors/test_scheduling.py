"""Scheduling and supervision, under the virtual clock."""

import logging
from dataclasses import replace

import pytest
from msgspec import structs
from simulated_rig import FAST, H100, Rig, Watcher

from tempoact.actors.messages import client
from tempoact.actors.messages.local import Offer, Task
from tempoact.actors.pieces import as_payloads
from tempoact.actors.policies.builtin import Latency, Throughput
from tempoact.actors.policies.costs import Costs
from tempoact.sdk.arguments import new_spec
from tempoact.sim.cluster import invoke
from tempoact.sim.stand_in import StandIn
from tempoact.sim.world import Crash
from tempoact.transport.wire.codec import Beat, Fault, Packet


def offer(name, deadline, **options):
    return Offer(Task(name, name), "step", deadline, **{"chunk_s": 1.0, "eager": False} | options)


def planned(policy, *queue, now=0.0):
    plan = policy.plan(now, queue, (), Costs(3, FAST.batch_s))
    return [each.task.session for each in plan.batch] or plan.wake_at


def test_a_lone_stream_is_made_just_in_time():
    assert planned(Latency(), offer("a", 1.0)) == pytest.approx(1 - 0.105)


@pytest.mark.parametrize(("deadline", "batch"), [(0.205, "abc"), (0.16, "ab"), (0.1, "a")])
def test_a_batch_shrinks_one_at_a_time_until_it_is_safe(deadline, batch):
    queue = offer("a", deadline), offer("b", 0.4), offer("c", 0.45)
    assert planned(Throughput(), *queue) == list(batch)


def test_only_equal_batch_keys_run_together():
    queue = offer("a", 0.3), offer("b", 0.5, batch_key="other"), offer("c", 0.5)
    assert planned(Throughput(), *queue, now=0.1) == ["a", "c"]


def test_a_lock_step_request_never_waits_for_a_peer_but_yields_to_a_deadline():
    assert planned(Throughput(), offer("far", 0.9), offer("now", 1.0, eager=True)) == ["now"]
    assert planned(Latency(), offer("due", 0.11), offer("now", 1.0, eager=True)) == ["due"]


def test_costs_follow_what_is_observed_and_shrug_off_one_stall():
    costs = Costs(3, FAST.batch_s)
    costs.observe(1, 60.0)
    assert costs.expected_s(1) < 0.15
    for _ in range(50):
        costs.observe(1, 0.2)
    assert costs.expected_s(1) == pytest.approx(0.2, rel=0.01)
    assert 0.3 < costs.expected_s(3) < 0.45


@pytest.mark.parametrize("priority", ["high", "normal"])
def test_a_session_with_a_greedy_rate_neither_starves_nor_overfills_its_neighbour(priority):
    rig = Rig()
    neighbour = rig.open()
    rig.open(priority=priority, rate=1e4)
    rig.run(30)
    assert 0 < min(rig.credits_s(neighbour)) <= max(rig.credits_s(neighbour)) < 1


@pytest.mark.parametrize("policy", ["latency", "throughput"])
def test_under_overload_every_session_gets_an_equal_share(policy):
    rig = Rig(H100, policy=policy)
    sessions = [rig.open() for _ in range(7)]
    rig.run(60)
    chunks = [session.received for session in sessions]
    assert max(chunks) - min(chunks) <= 1
    assert sum(chunks) >= 0.97 * 60 * 3 / 1.03


def test_a_slow_open_makes_no_running_stream_late():
    rig = Rig(replace(FAST, open_s=1.5))
    running = rig.open()
    rig.run(5)
    newcomer = rig.open()
    rig.run(10)
    assert newcomer.received
    assert min(rig.credits_s(running)) > 0


def test_latency_spreads_active_sessions_and_throughput_packs_them():
    owners = {}
    for policy in ("latency", "throughput"):
        rig = Rig(H100, policy=policy, workers=4)
        sessions = [rig.open() for _ in range(4)]
        rig.run(15)
        owners[policy] = len({session.assigned.worker for session in sessions})
    assert owners == {"latency": 4, "throughput": 2}


def test_a_resuming_session_is_rehomed_away_from_an_active_one():
    rig = Rig(H100, workers=2)
    first, _, third = (rig.open(stream=False) for _ in range(3))
    rig.run(1)
    assert first.assigned.worker == third.assigned.worker
    for session in (first, third):
        rig.submit(session, "hold")
        rig.run(0.1)
    rig.run(1)
    assert first.assigned.worker != third.assigned.worker


def test_an_init_that_kills_workers_ends_only_its_own_session(caplog):
    class Fragile(StandIn):
        def open(self, init, seed):
            if init:
                raise Crash
            return {}

    caplog.set_level(logging.ERROR)
    rig = Rig(model=Fragile)
    neighbour = rig.open()
    rig.run(2)
    killer = rig.open("deadly")
    rig.run(30)
    assert (killer.closed.reason, neighbour.closed) == ("poisoned", None)
    assert rig.cluster.director.pools.first.registry.counters["worker_failures"] == 3


def test_a_second_worker_with_a_live_workers_id_is_refused_but_a_successor_is_not():
    rig = Rig(workers=0, worker_timeout_s=1)

    def start():
        rig.cluster.start_worker("twin")
        return rig.cluster.workers["twin"].process

    first = start()
    rig.run(1)
    second = start()
    rig.run(5)
    assert first.alive and not second.alive

    first.alive = False
    successor = start()
    rig.run(5)
    assert successor.alive
    assert rig.cluster.director.pools.first.registry.workers["twin"].ready


def test_an_upload_may_be_slow_but_not_stall():
    rig = Rig(recovery_timeout_s=2)
    session = rig.open(stream=False, snapshot_bytes=100)
    for _ in range(5):
        rig.send(client.Piece(session.id, 0, *as_payloads([b"byte"])))
        rig.run(1)
    assert session.closed is None
    rig.run(2)
    assert session.closed.message == "no piece of its snapshot arrived for 2 s"


def test_a_long_admission_queue_can_be_let_in_at_once():
    rig = Rig(replace(FAST, state_bytes=1), max_sessions=1200, admission_queue=1200)
    for _ in range(1200):
        rig.open(stream=False)
    rig.run(1)
    other = Watcher()
    process = rig.cluster.add_client(other)
    rig.run(1)
    waiting = []
    invoke(process, lambda: waiting.extend(other.open(new_spec()) for _ in range(1200)))
    rig.run(1)
    rig.send(client.Goodbye(1))
    rig.run(1)
    assert all(session.assigned for session in waiting)


def test_a_client_that_never_acknowledges_its_link_is_dropped():
    rig = Rig(lease_s=1)
    rig.open()
    rig.run(1)
    hub_node, receive = rig.cluster.hub.node, rig.cluster.hub.node.receive
    hub_node.receive = lambda route, key, packet, now: receive(
        route, key, structs.replace(packet, ack=2) if route == rig.process.name else packet, now
    )
    rig.run(5)
    assert "acknowledging" in rig.cluster.director.pools.first.lifecycle.closed[0].message


def test_one_connection_cannot_take_every_link():
    node = Rig().cluster.hub.node
    for number in range(10):
        node.receive(b"greedy", None, Packet(bytes([number]) * 16, 0, 0, Beat()), 1)
    assert sum(isinstance(packet.message, Fault) for _, packet in node.outgoing) == 6


def test_a_stream_is_on_time_on_a_worker_that_has_never_timed_a_step(monkeypatch):
    monkeypatch.setattr(Costs, "take_priors", lambda costs, loaded: None)
    rig = Rig(workers=2)
    session = rig.open()
    rig.run(3.2)
    rig.ask(client.Migrate(1, session.id, "w1"))
    rig.run(4)
    assert session.assigned.worker == "w1" and min(rig.credits_s(session)) > 0


@pytest.mark.parametrize(("call_s", "failures"), [(2.9, 0), (4, 1)])
def test_a_pause_of_the_whole_host_does_not_count_against_a_call(call_s, failures):
    profile = replace(FAST, batch_s=[call_s + 10], spread=[1, 1])  # the call stands still too
    rig = Rig(profile, workers=0, step_timeout_s=3)
    rig.start_workers("a")
    worker = rig.cluster.workers["a"]
    session = rig.open(stream=False)
    rig.run(1)
    rig.submit(session, "step")
    rig.run(1)
    for process in (rig.cluster.hub, worker.process, rig.process):
        process.freeze(10)
    rig.run(15)
    assert (rig.hub.counters["worker_failures"], session.received) == (failures, 1 - failures)
