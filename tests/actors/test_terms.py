"""What passes from one hub to the next, under the virtual clock."""

from functools import partial

import pytest
from msgspec.structs import replace
from simulated_rig import Rig, Watcher

from tempoact.actors.actor import HUB
from tempoact.actors.hub.pools.fleet import LOADING_SILENCE_S
from tempoact.actors.messages import client
from tempoact.actors.node import HangUp
from tempoact.errors import Error
from tempoact.kernels.model import Final
from tempoact.sdk.arguments import new_spec
from tempoact.sim.cluster import invoke
from tempoact.sim.stand_in import StandIn


def indices(rig, session):
    return [chunk.index for chunk in rig.actor.chunks[session.id]]


@pytest.mark.parametrize("clock_error_s", [0, -3600])
def test_a_later_hub_has_a_greater_term_even_if_its_clock_is_behind(clock_error_s):
    rig = Rig(workers=2)
    session = rig.open()
    rig.run(3)
    term, serial = rig.hub.term.number, next(rig.hub.term.serials)
    made = len(indices(rig, session))
    rig.cluster.clock_error_s = clock_error_s
    rig.restart_hub()
    rig.run(5)
    assert rig.hub.term.number > term and next(rig.hub.term.serials) > serial
    assert session.closed is None and len(indices(rig, session)) > made + 2
    assert indices(rig, session) == list(range(session.received))


def test_a_hub_that_has_been_superseded_gives_no_order_from_what_it_knew():
    rig = Rig(workers=2)
    session = rig.open()
    rig.run(3)
    first, director = rig.cluster.hub, rig.cluster.director
    rig.restart_hub()
    rig.run(3)
    owner = rig.cluster.workers[session.assigned.worker]
    states = list(owner.executor.states)
    rig.cluster.kill_hub()
    first.alive, rig.cluster.director = True, director
    rig.cluster.hub = rig.world.hubs[0] = first
    rig.run(15)
    assert rig.cluster.director is not director and list(owner.executor.states) == states
    assert session.closed is None and indices(rig, session) == list(range(session.received))
    assert rig.cluster.director.pools.counters["recoveries"] == 0


def test_a_drain_and_its_undoing_outlast_the_hub():
    rig = Rig(workers=0)
    rig.start_workers("good", "faulty")
    for undo, state in ((False, "drained"), (True, "ready")):
        rig.ask(client.Drain(1, "faulty", undo))
        rig.run(1)
        rig.restart_hub()
        rig.run(2)
        assert {x.id: x.state for x in rig.hub.workers.values()} == {
            "good": "ready",
            "faulty": state,
        }


def test_a_session_that_went_down_with_the_last_hub_is_counted_as_lost():
    rig = Rig()
    session = rig.open()
    rig.run(2)
    rig.cluster.kill_hub()
    rig.cluster.workers["w0"].kill()
    rig.cluster.start_hub()
    rig.run(15)
    assert (session.closed.reason, rig.hub.counters["closed_lost"]) == ("lost", 1)
    assert rig.hub.workers["w0"].state == "ready"


def test_a_superseded_hub_that_hears_a_client_before_any_worker_does_not_answer_it():
    rig = Rig()
    session = rig.open()
    rig.run(3)
    first, director = rig.cluster.hub, rig.cluster.director
    rig.restart_hub()
    rig.run(3)
    rig.cluster.workers["w0"].process.freeze(1)
    rig.cluster.kill_hub()
    first.alive, rig.cluster.director = True, director
    rig.cluster.hub = rig.world.hubs[0] = first
    received = session.received
    rig.run(5)
    assert session.closed is None and session.received > received


@pytest.mark.parametrize("is_news_lost", [False, True])
def test_a_session_that_is_replaced_while_it_waits_for_its_worker_ends(is_news_lost):
    def break_link(*_):
        del rig.world.taps[client.Closed]
        invoke(rig.process, partial(rig.process.node.tell, HUB, HangUp("it was dropped")))

    rig = Rig(workers=2)
    old = rig.open()
    rig.run(2)
    rig.cluster.workers[old.assigned.worker].process.freeze(2)
    rig.restart_hub()
    rig.run(1)
    if is_news_lost:
        rig.world.taps[client.Closed] = break_link
    new = rig.invoke(rig.actor.open, replace(new_spec(None), replaces=old.id))
    rig.run(15)
    assert old.closed.message == "another session has replaced it"
    assert (new.closed is not None) == is_news_lost  # as is any whose link breaks as it opens
    states = sum(len(worker.executor.states) for worker in rig.cluster.workers.values())
    assert states == (not is_news_lost)


def test_a_hub_that_dies_between_a_resume_and_the_workers_hearing_of_it_loses_nothing():
    rig = Rig()
    session = rig.open()
    rig.run(2)
    rig.world.cut.add(rig.cluster.workers["w0"].process.name)
    rig.invoke(rig.process.node.tell, HUB, HangUp("it was dropped"))
    rig.run(0.5)
    rig.restart_hub()
    rig.world.cut.clear()
    received = session.received
    rig.run(15)
    assert session.closed is None and session.received > received


def test_a_stream_whose_end_went_down_with_the_hub_is_ended_by_the_next():
    class Brief(StandIn):
        def step(self, states, inputs):
            return [(state, Final(output)) for state, output in super().step(states, inputs)]

    def die(*_):
        rig.world.cut.add(rig.cluster.hub.name)

    rig = Rig(model=Brief)
    rig.world.taps[client.Closed] = die
    session = rig.open()
    rig.run(2)
    assert (session.received, session.closed) == (1, None)
    rig.world.taps.clear()
    rig.restart_hub()
    rig.run(2)
    assert session.closed.reason == "end_of_stream"
    assert not rig.cluster.workers["w0"].executor.states


def test_chunks_that_a_former_owner_made_still_arrive_after_a_restart():
    rig = Rig(workers=2)
    session = rig.open(stream=False, delivery="lossless")
    rig.run(1)
    target = ({"w0", "w1"} - {session.assigned.worker}).pop()
    operator = Watcher()
    process = rig.cluster.add_client(operator)
    rig.run(1)
    rig.submit(session, "step")
    rig.run(0.01)
    rig.world.cut.add(rig.process.name)
    rig.run(0.5)
    invoke(process, lambda: operator.ask(lambda number: client.Migrate(number, session.id, target)))
    rig.run(1)
    assert rig.cluster.workers[target].executor.states and session.received == 0
    rig.restart_hub()
    rig.world.cut.clear()
    rig.run(5)
    rig.submit(session, "step")
    rig.run(2)
    assert session.closed is None and indices(rig, session) == [0, 1]


def test_a_drain_goes_on_although_the_next_hub_meets_its_worker_first():
    rig = Rig(workers=2)
    sessions = [rig.open() for _ in range(6)]
    rig.run(2)
    rig.ask(client.Drain(1, "w0"))
    rig.run(0.01)
    rig.cluster.workers["w1"].process.freeze(1)
    rig.restart_hub()
    rig.run(20)
    assert rig.hub.workers["w0"].state == "drained"
    assert {(each.assigned.worker, each.closed) for each in sessions} == {("w1", None)}


def test_an_earlier_hubs_drain_that_finds_no_room_returns_its_worker_to_service():
    rig = Rig(workers=2, slots=2)
    for _ in range(3):
        rig.open()
    rig.run(2)
    rig.cluster.workers["w1"].process.freeze(1)  # so that the drain is still under way
    rig.ask(client.Drain(1, "w0"))
    rig.run(0.01)
    rig.restart_hub()
    rig.run(5)
    assert rig.hub.workers["w0"].state == "draining"
    rig.run(15)
    assert rig.hub.workers["w0"].state == "ready"


def test_a_drained_worker_that_dies_between_two_hubs_comes_back_drained():
    rig = Rig(workers=2)
    rig.ask(client.Drain(1, "w0"))
    rig.run(1)
    rig.cluster.kill_hub()
    rig.cluster.workers["w0"].kill()
    rig.run(1)
    rig.cluster.start_hub()
    rig.run(5)
    assert [rig.hub.workers[name].state for name in ("w0", "w1")] == ["drained", "ready"]


def test_a_frozen_worker_that_never_joins_the_next_hub_is_replaced():
    rig = Rig()
    frozen = rig.cluster.workers["w0"]
    frozen.process.freeze(10_000)
    rig.restart_hub()
    rig.run(LOADING_SILENCE_S + 5)
    assert rig.cluster.workers["w0"] is not frozen and rig.hub.workers["w0"].state == "ready"


def test_a_stopped_hub_that_reads_a_workers_greeting_too_late_does_not_take_it_for_ready():
    rig = Rig(workers=0)
    stale, stale_director = rig.cluster.hub, rig.cluster.director
    stale.freeze(3)
    rig.start_workers("a")
    rig.cluster.start_hub()
    rig.run(2.1)
    assert rig.hub.workers["a"].ready
    assert not stale_director.pools.worker("a").ready


def test_a_stale_hub_does_not_end_a_session_that_went_on_under_a_later_one():
    rig = Rig(workers=0)
    rig.start_workers("a")
    session = rig.open()
    rig.run(1)
    stale, stale_director = rig.cluster.hub, rig.cluster.director
    rig.restart_hub()
    rig.run(2)
    lifecycle = stale_director.pools.first.lifecycle
    lifecycle.end(lifecycle.sessions[session.id], "lost", Error("lost", "its worker was silent"))
    rig.cluster.workers["a"].process.freeze(1)  # so that the client is the first to meet it
    rig.cluster.kill_hub()
    rig.cluster.hub, rig.world.hubs[0], stale.alive = stale, stale, True
    stale.later(rig.world.now, lambda: None)
    rig.run(3)
    assert session.attached and not session.closed
