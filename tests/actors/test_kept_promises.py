"""Narrow windows in which a state, an input or the hub itself could be lost, hit exactly."""

import gc
import logging
import sys
import weakref
from dataclasses import replace

import pytest
from simulated_rig import FAST, Rig

from tempoact.actors.actor import Outbox
from tempoact.actors.hub.copies.moves import Moves
from tempoact.actors.hub.director import Director
from tempoact.actors.hub.traffic.relay import Relay
from tempoact.actors.messages import client, cluster, local
from tempoact.actors.node import HangUp
from tempoact.actors.worker import lifecycle as worker_lifecycle
from tempoact.actors.worker.copier import Boundary, Copier
from tempoact.kernels.model import Final
from tempoact.sdk.arguments import new_spec
from tempoact.sim.stand_in import StandIn
from tempoact.sim.world import Crash
from tempoact.transport.wire.payload import pack, unpack

SLOW_MOVES = replace(FAST, handoff_s=1.5)


class Recorder(StandIn):
    """Its output is its seed, and every input so far."""

    def open(self, init, seed):
        return [seed]

    def step(self, states, inputs):
        super().step(states, inputs)
        seen = [[*state, value] for state, value in zip(states, inputs, strict=True)]
        return [(each, {"seen": each}) for each in seen]


def recorder(recovery):
    return type("Recorder", (Recorder,), {"recovery": recovery})


def step(rig, session, value):
    input_id = rig.submit(session, "step", value)
    session.answers[input_id] = None
    rig.run(5)
    return session.answers[input_id]


def kill_owner(rig, session):
    rig.cluster.workers[session.assigned.worker].kill()


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level(logging.CRITICAL, "tempoact")


def adopted_fork(recovery, **settings):
    rig = Rig(model=recorder(recovery), workers=0, worker_timeout_s=1, **settings)
    rig.start_workers("a", "b")
    parent = rig.open(stream=False, seed=42)
    rig.run(1)
    fork = rig.open(stream=False, parent=parent.id)
    rig.run(1)
    rig.restart_hub()
    rig.run(3)
    assert rig.hub.counters["adopted"] == 2
    kill_owner(rig, fork)
    return rig, fork


@pytest.mark.parametrize("recovery", ["replay", "snapshot", "reopen"])
def test_a_fork_that_is_adopted_before_its_first_chunk_keeps_its_state(recovery):
    rig, fork = adopted_fork(recovery)
    assert step(rig, fork, 1).data["seen"] == [42, 1]


@pytest.mark.parametrize("recovery", ["replay", "snapshot", "reopen"])
def test_an_adopted_fork_without_a_snapshot_is_lost_and_not_opened_afresh(recovery):
    rig, fork = adopted_fork(recovery, snapshot_store_bytes=1)
    rig.run(3)
    assert fork.closed.reason == "lost"


def test_a_reset_that_the_last_hub_could_not_deliver_is_told_by_the_next():
    rig = Rig(model=recorder("reopen"), workers=0, worker_timeout_s=1)
    rig.start_workers("a", "b")
    session = rig.open(stream=False, seed=7)
    rig.run(1)
    step(rig, session, 1)
    rig.world.cut.add(rig.process.name)
    kill_owner(rig, session)
    rig.run(3)
    assert rig.hub.counters["recoveries"] == 1
    rig.restart_hub()
    rig.world.cut.clear()
    chunk = step(rig, session, 2)
    assert (chunk.data["seen"], chunk.reset) == ([7, 2], "reopen")


def test_a_new_hub_repeats_no_epoch_that_a_cut_off_worker_still_serves():
    rig = Rig(model=Recorder, workers=0, worker_timeout_s=1)
    rig.start_workers("a")
    session = rig.open(stream=False)
    rig.start_workers("b")
    a, b = (rig.cluster.workers[name].process.name for name in "ab")
    rig.world.cut = {a, rig.process.name}
    rig.run(3)
    record = rig.cluster.director.pools.first.lifecycle.sessions[session.id]
    assert (record.owner.id, record.epoch, session.epoch) == ("b", 2, 1)
    rig.world.cut = {b}
    rig.restart_hub()
    rig.run(3)
    assert session.assigned.worker == "a" and session.epoch > 2


@pytest.mark.parametrize("mode", ["hold", "pause"])
def test_an_input_sent_while_a_session_moves_misses_no_chunk(mode):
    rig = Rig(SLOW_MOVES, Recorder, workers=2)
    session = rig.open(stream=False)
    rig.submit(session, "hold", "old")
    rig.run(6)
    rig.world.network.delay_s, rig.world.network.jitter_s = 0.02, 0.02
    rig.ask(client.Migrate(1, session.id, "w1"))
    rig.run(0.7)
    epoch = session.epoch
    rig.submit(session, mode, "new")
    rig.run(10)
    assert session.epoch > epoch
    later = [each for each in rig.actor.chunks[session.id] if each.epoch > epoch]
    assert {unpack(each.data)["seen"][-1] for each in later} == (
        {"new"} if mode == "hold" else set()
    )


@pytest.mark.parametrize(
    ("part", "method"),
    [(Relay, "input"), (Relay, "chunk"), (Moves, "_start_handoff"), (Moves, "_send_state")],
)
def test_an_exception_in_the_director_ends_only_the_session_that_met_it(monkeypatch, part, method):
    rig = Rig(workers=2, snapshot_every_chunks=2)
    neighbour, unlucky = rig.open(), rig.open()
    rig.run(2)

    sound = getattr(part, method)

    def faulty(self, session, *arguments, **options):
        if session.id == unlucky.id:
            raise KeyError("a bug")
        return sound(self, session, *arguments, **options)

    monkeypatch.setattr(part, method, faulty)
    rig.submit(unlucky, "hold")
    rig.ask(client.Migrate(1, unlucky.id, neighbour.assigned.worker))
    rig.run(10)
    assert (unlucky.closed.reason, neighbour.closed) == ("lost", None)
    assert "KeyError: 'a bug'" in unlucky.closed.message
    assert rig.actor.replies[1] and neighbour.received >= 11
    assert sum(len(worker.executor.states) for worker in rig.cluster.workers.values()) == 1
    assert not any(worker.handoff for worker in rig.hub.workers.values())


def test_kills_far_apart_do_not_add_up_against_an_innocent_session():
    rig = Rig(replace(FAST, open_s=1), workers=2)
    session = rig.open(stream=False)
    for _ in range(3):
        rig.run(5)
        kill_owner(rig, session)
        rig.run(0.5)
        (rebuilding,) = rig.cluster.director.pools.first.blame.calls
        rig.cluster.workers[rebuilding.id].kill()
    rig.run(5)
    assert (session.closed, rig.hub.counters["recoveries"]) == (None, 3)


@pytest.mark.parametrize(
    ("recovery", "age", "deaths"), [("reopen", 3, 3), ("snapshot", 3, 3), ("reopen", 80, 4)]
)
def test_a_state_that_kills_at_some_age_is_caught_though_it_goes_back(recovery, age, deaths):
    class Doomed(recorder(recovery)):
        def step(self, states, inputs):
            if any(state[0] and len(state) > age for state in states):
                raise Crash
            return super().step(states, inputs)

    rig = Rig(model=Doomed)
    neighbour, killer = rig.open(seed=0), rig.open(seed=1)
    rig.run(7 * (age + 1))
    assert (killer.closed.reason, neighbour.closed) == ("poisoned", None)
    assert rig.hub.counters["worker_failures"] == deaths


def test_a_stream_goes_on_if_the_input_that_its_new_owner_awaits_is_turned_away():
    rig = Rig(SLOW_MOVES, Recorder, workers=2)
    session = rig.open(stream=False)
    rig.submit(session, "hold", "old")
    rig.run(3)
    rig.ask(client.Migrate(1, session.id, "w1"))
    rig.run(0.7)
    rig.submit(session, "hold", "new" * 1024)
    rig.run(0.1)
    gateway = rig.cluster.hub.node.actors["gateway"]
    gateway._settings = replace(gateway._settings, max_message_bytes=1024)
    rig.run(5)
    assert (session.assigned.worker, session.errors[-1].code) == ("w1", "too_large")
    received = session.received
    rig.run(5)
    assert session.received > received


def test_the_hub_lets_go_of_a_vanished_clients_sessions_without_a_collection():
    rig = Rig(replace(FAST, state_bytes=1000), snapshot_every_chunks=1, snapshot_bytes_per_s=100)
    for _ in range(3):
        rig.open()
    rig.run(5)
    snapshots = rig.cluster.director.pools.first.snapshots
    assert snapshots.nbytes and any(each.due for each in snapshots._classes.values())
    records = [
        weakref.ref(each) for each in rig.cluster.director.pools.first.lifecycle.sessions.values()
    ]
    gc.disable()
    try:
        rig.process.alive = False
        rig.run(11)
        assert ([each() for each in records], snapshots.nbytes) == (
            [None] * 3,
            0,
        )
    finally:
        gc.enable()


def lines_run_by_the_director(monkeypatch, action):
    lines = 0

    def trace(frame, event, argument):
        nonlocal lines
        lines += 1
        return trace

    def handle(self, *arguments, plain=Director.handle):
        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            return plain(self, *arguments)
        finally:
            sys.settrace(previous)

    with monkeypatch.context() as patch:
        patch.setattr(Director, "handle", handle)
        action()
    return lines


def work_for_each_session(monkeypatch, count):
    profile = replace(FAST, state_bytes=1, batch_s=[1e-4], open_s=1e-4, handoff_s=1e-4)
    rig = Rig(profile, workers=0, max_sessions=count, admit_by_compute=True)
    rig.start_workers("a")
    sessions = []
    actions = {
        "open": lambda: sessions.extend(rig.open(stream=False) for _ in range(count)),
        "step": lambda: [rig.submit(each, "step") for each in sessions],
        "adopted": rig.restart_hub,
        "recoveries": lambda: (rig.cluster.workers["a"].kill(), rig.start_workers("b")),
        "close": lambda: [rig.invoke(rig.actor.close, each) for each in sessions],
    }
    work = {}
    for name, act in actions.items():
        work[name] = lines_run_by_the_director(monkeypatch, lambda act=act: (act(), rig.run(7)))
        assert name == "close" or all(each.assigned and not each.closed for each in sessions)
    assert rig.hub.counters["adopted"] == rig.hub.counters["recoveries"] == count
    return {name: lines / count for name, lines in work.items()}


def test_the_directors_work_for_a_session_does_not_grow_with_their_number(monkeypatch):
    few, many = (work_for_each_session(monkeypatch, count) for count in (50, 400))
    assert not {name: (few[name], many[name]) for name in few if many[name] > 1.1 * few[name]}


def test_a_copy_for_an_earlier_hub_does_not_answer_the_next_hubs_order():
    """The stream goes on between the two orders."""
    out, place = Outbox(), cluster.Place("s", 7, new_spec(None))
    copier = Copier(out, "address", place, worker_lifecycle.Lifecycle(worker_lifecycle.State.IDLE))
    boundary = Boundary(1, 9, cluster.Pending(None, 0.0), idle=False)
    copier.export = cluster.Export("s", 1, 1, 0.0, True, None)
    copier.start(boundary)
    copier.export = cluster.Export("s", 1002, 2, 0.0, True, None)
    copier.finish(local.CopiedOut(1, []), boundary)
    assert not [each for each in out.effects if isinstance(each.message, cluster.Exported)]
    assert copier.is_due()


def test_a_step_that_raises_between_two_crashes_clears_no_blame(caplog):
    caplog.set_level(logging.CRITICAL, "tempoact")

    class Treacherous(Recorder):
        def step(self, states, inputs):
            events = inputs[0].get("events", ())
            if len(events) > 1:
                raise RuntimeError("and so they are tried in halves")
            if events:
                raise Crash
            return super().step(states, inputs)

    rig = Rig(model=Treacherous)
    session = rig.open(stream=False)
    rig.submit(session, "event", "a"), rig.submit(session, "event", "b")
    rig.run(60)
    assert session.closed.reason == "poisoned" and rig.hub.counters["worker_failures"] <= 3


def test_a_fast_streams_demand_follows_what_its_worker_turns_out_to_manage():
    rig = Rig()
    rig.open(rate=8 * FAST.rate)
    rig.run(0.3)
    loads, worker = rig.cluster.director.pools.first.loads, rig.hub.workers["w0"]
    assert loads.of(worker).demand == 8
    rig.cluster.workers["w0"].model._draw_call_s = lambda *_: 0.6
    rig.run(30)
    assert loads.of(worker).demand == pytest.approx(worker.capacity, rel=0.1)
    assert worker.capacity < 5


def test_a_commit_that_kills_after_its_chunk_has_left_takes_three_workers():
    class Fatal(Recorder):
        def commit(self, states):
            self._spend(0.01)
            if any(state[-1] == "fatal" for state in states):
                raise Crash

    rig = Rig(model=Fatal)
    session = rig.open(stream=False)
    rig.run(1)
    rig.submit(session, "hold", "fatal")
    rig.run(0.05)
    rig.world.cut.add(rig.cluster.workers["w0"].process.name)  # so the first such chunk is lost
    rig.run(60)
    assert (session.closed.reason, rig.hub.counters["worker_failures"]) == ("poisoned", 3)


def test_a_handoff_does_not_end_a_probation():
    class Fatal(Recorder):
        def step(self, states, inputs):
            raise Crash

    rig = Rig(model=Fatal, workers=3)
    session = rig.open(stream=False)
    rig.run(1)
    rig.submit(session, "step")
    rig.run(0.001)
    rig.process.freeze(3)  # so that it resends the step only after the handoff
    rig.run(1)
    pool = rig.cluster.director.pools.first
    pool.moves.hand_off(pool.lifecycle.sessions[session.id], rig.hub.workers["w2"])
    rig.run(30)
    assert rig.hub.counters["handoffs"] == 1
    assert (session.closed.reason, rig.hub.counters["worker_failures"]) == ("poisoned", 3)


def test_a_replayable_session_that_has_to_reopen_stays_on_probation():
    class FatalFourth(Recorder):
        recovery = "replay"

        def step(self, states, inputs):
            if any(len(state) > 3 for state in states):
                raise Crash
            return super().step(states, inputs)

        def export(self, state):
            raise RuntimeError("so a new hub never gets a snapshot")

    rig = Rig(model=FatalFourth)
    session = rig.open(stream=False, reopen=True)
    rig.run(1)
    for _ in range(3):
        step(rig, session, None)
    rig.restart_hub()
    rig.run(3)
    rig.submit(session, "hold")
    rig.run(60)
    assert session.closed.reason == "poisoned" and rig.hub.counters["worker_failures"] <= 3


def test_a_worker_that_leaves_during_a_suspects_call_is_no_strike_against_it():
    class Slow(Recorder):
        def step(self, states, inputs):
            self._spend(2)
            return super().step(states, inputs)

    rig = Rig(model=Slow, workers=0, worker_timeout_s=1)
    rig.start_workers("a", "b", "c", "d")
    session = rig.open(stream=False)
    rig.run(1)
    kill_owner(rig, session)
    input_id = rig.submit(session, "step", "slow")
    session.answers[input_id] = None
    blame = rig.cluster.director.pools.first.recovery._blame
    for _ in range(2):
        assert rig.world.run_until(lambda: "step" in [x.call for x in blame.calls.values()], 5)
        rig.cluster.workers[session.assigned.worker].terminate(0.1)
        assert rig.world.run_until(lambda: not blame.calls, 1, 0.001)
    rig.run(10)
    assert rig.hub.counters["worker_exits"] == 2
    assert session.answers[input_id].data["seen"][-1] == "slow"


class Finite(Recorder):
    def step(self, states, inputs):
        results = super().step(states, inputs)
        return [(state, Final(out) if state[-1] == "last" else out) for state, out in results]


def end_stream_unheard(rig):
    session = rig.open(stream=False)
    rig.run(1)
    for value in ("first", "last"):
        rig.submit(session, "step", value)
    rig.world.cut.add(rig.process.name)
    rig.run(2)
    assert rig.hub.counters["closed_end_of_stream"] == 1 and session.received == 0
    return session


@pytest.mark.parametrize("redials", [1, 2])
def test_a_stream_that_ends_while_its_link_is_broken_still_gives_its_last_chunks(redials):
    rig = Rig(model=Finite)
    session = end_stream_unheard(rig)
    for _ in range(redials):
        rig.world.cut.clear()
        rig.send(HangUp("it was dropped"))
        rig.world.cut.add(rig.process.name)  # after its Resume has left
        rig.run(0.1)
    rig.world.cut.clear()
    rig.run(2)
    assert [each.index for each in rig.actor.chunks[session.id]] == [0, 1]
    assert session.closed.reason == "end_of_stream"


def test_a_stream_whose_last_chunks_went_with_its_lease_is_lost():
    rig = Rig(model=Finite, lease_s=4)
    session = end_stream_unheard(rig)
    rig.process.freeze(5)
    rig.run(4.9)
    rig.world.cut.clear()
    rig.run(2)
    assert (session.closed.reason, session.closed.code, session.received) == ("lost", "lost", 0)


def test_events_whose_refusals_went_down_with_their_link_are_applied_after_all():
    rig = Rig(model=Recorder, max_messages_per_s=1)
    session = rig.open(stream=False)
    rig.run(1)
    ids = [rig.submit(session, "event", number) for number in range(4)]
    rig.world.cut.add(rig.process.name)
    rig.run(3)
    rig.world.cut.clear()
    ids.append(rig.submit(session, "event", 4))
    rig.world.cut.add(rig.process.name)
    rig.run(1)
    rig.world.cut.clear()
    rig.send(HangUp("it was dropped"))
    rig.run(2)
    seen = unpack(rig.actor.chunks[session.id][-1].data)["seen"]
    applied = [ids[number] for each in seen[1:] for number in each["events"]]
    assert applied == ids and not session.errors


def test_a_session_that_is_closed_while_its_resume_waits_leaves_the_client():
    rig = Rig()
    session = rig.open(stream=False)
    rig.run(1)
    for _ in range(2):  # the second comes too soon to be served at once
        rig.send(HangUp("it was dropped"))
        rig.run(0.01)
    rig.invoke(rig.actor.close, session)
    rig.run(1)
    assert not rig.actor.sessions and not rig.actor.fault


def test_a_refusal_outlasts_its_worker_and_its_hub():
    rig = Rig(model=recorder("replay"), workers=2)
    session = rig.open(stream=False)
    rig.run(1)
    refused_id = rig.invoke(session.submit, "step", pack(1), (1, 1))  # the model has no forms
    session.answers[refused_id] = None
    rig.submit(session, "step", 2)
    rig.world.cut.add(rig.process.name)
    rig.run(1)
    kill_owner(rig, session)
    rig.run(2)
    assert rig.hub.counters["recoveries"] == 1
    rig.restart_hub()
    rig.world.cut.clear()
    rig.run(3)
    assert session.received == 1 and session.answers[refused_id].code == "bad_input"


def test_the_refusals_of_steps_do_not_push_out_those_of_events():
    class Failing(Recorder):
        def step(self, states, inputs):
            self._spend(0.01)
            raise RuntimeError("on everything")

    rig = Rig(model=Failing, input_window=4)
    session = rig.open(stream=False)
    rig.run(1)
    session.answers |= {rig.submit(session, mode): None for mode in ("event", "event")}
    rig.run(0.001)  # their Grant comes back
    session.answers |= {rig.submit(session, "step"): None for _ in range(4)}
    rig.world.cut.add(rig.process.name)
    rig.run(2)
    rig.restart_hub()
    rig.world.cut.clear()
    rig.run(3)
    assert [each and each.code for each in session.answers.values()] == ["model_error"] * 6


def test_a_fork_waits_for_a_parent_that_is_being_recovered():
    class SlowExports(Recorder):
        def export(self, state):
            self._spend(2)
            return state

    rig = Rig(model=SlowExports, workers=2, recovery_timeout_s=3)
    parent = rig.open(stream=False)
    rig.run(3)
    fork = rig.open(stream=False, parent=parent.id)
    rig.run(1.5)
    kill_owner(rig, parent)
    rig.run(15)
    assert fork.assigned and not fork.closed


def test_a_fatal_step_after_chunks_that_never_reached_the_hub_takes_three_workers():
    class FatalThird(Recorder):
        def step(self, states, inputs):
            if any(len(state) > 2 for state in states):
                raise Crash
            return super().step(states, inputs)

    rig = Rig(replace(FAST, batch_s=[0.01]), model=FatalThird, policy="throughput")
    session = rig.open(stream=False)
    rig.run(1)
    rig.submit(session, "hold")
    rig.run(0.005)
    rig.world.cut.add(rig.cluster.workers["w0"].process.name)
    for _ in range(600):
        rig.run(0.1)
        while len(session.playback):
            rig.invoke(lambda: (session.playback.take_frame(rig.world.now), session.note_taken()))
    assert (session.closed.reason, rig.hub.counters["worker_failures"]) == ("poisoned", 3)


@pytest.mark.parametrize("is_read", [False, True])
def test_the_next_step_tells_of_a_reset_that_came_with_an_unread_answer(is_read):
    rig = Rig(model=recorder("reopen"), workers=2)
    session = rig.open(stream=False)
    step(rig, session, 1)
    kill_owner(rig, session)
    rig.run(3)
    rig.submit(session, "step", 2)  # as one that has timed out
    rig.run(1)
    if is_read:
        assert session.playback.take_chunk(rig.world.now).reset == "reopen"
    resets = [step(rig, session, value).reset for value in (3, 4)]
    assert resets == [None if is_read else "reopen", None]
