"""What a client sends late or again is neither lost to max_messages_per_s nor overtaken."""

from dataclasses import replace

import pytest
from simulated_rig import FAST, Rig

from tempoact.actors.actor import HUB
from tempoact.actors.messages import client
from tempoact.actors.node import HangUp
from tempoact.sdk.actor import ClientActor
from tempoact.sim.cluster import invoke
from tempoact.sim.stand_in import StandIn
from tempoact.transport.wire.payload import pack, unpack

RATE = 10
SMALL = replace(FAST, state_bytes=1000, batch_s=[0.001], open_s=0.001)


class Collector(StandIn):
    def open(self, init, seed):
        return []

    def step(self, states, inputs):
        super().step(states, inputs)
        given = [(each or {}).get("events", []) for each in inputs]
        return [
            (state + events, {"seen": state + events})
            for state, events in zip(states, given, strict=True)
        ]


def limited_rig():
    rig = Rig(SMALL, Collector, workers=0, max_messages_per_s=RATE)
    rig.start_workers("a", "b")
    return rig


def redial(rig):
    rig.invoke(rig.process.node.tell, HUB, HangUp("it was dropped"))


def freeze_owner(duration_s):
    return lambda rig, session: rig.cluster.workers[session.assigned.worker].process.freeze(
        duration_s
    )


def stop_hub_for_a_while(rig, _):
    rig.cluster.kill_hub()
    rig.world.at(rig.world.now + 4, rig.cluster.start_hub)


STALLS = {
    "a worker's pause": freeze_owner(4),
    "a worker's death": freeze_owner(1000),
    "a hub's pause": lambda rig, _: rig.cluster.hub.freeze(4),
    "a hub's restart": stop_hub_for_a_while,
}


@pytest.mark.parametrize("stall", STALLS)
def test_events_that_a_stall_held_up_all_arrive(stall):
    rig = limited_rig()
    session = rig.open(stream=False)
    rig.run(0.2)
    STALLS[stall](rig, session)
    for number in range(70):
        rig.submit(session, "event", number)
        rig.run(1.01 / RATE)
    rig.run(5)
    assert not session.errors
    assert unpack(rig.actor.chunks[session.id][-1].data)["seen"] == list(range(70))


@pytest.mark.parametrize("redials", [0, 1, 3])
def test_more_sessions_than_the_rate_all_resume_and_stream(redials):
    rig, sessions = limited_rig(), []
    for _ in range(3 * RATE):
        sessions.append(rig.open())
        rig.run(2.01 / RATE)
    if not redials:
        rig.restart_hub()
    for _ in range(redials):
        redial(rig)
        rig.run(0.05)
    rig.run(2)
    received = [each.received for each in sessions]
    rig.run(3)
    assert not [each for each in sessions if each.closed or each.errors]
    assert all(each.received > before for each, before in zip(sessions, received, strict=True))


def test_fetching_a_save_is_not_counted():
    rig = limited_rig()
    session = rig.open(stream=False)
    rig.run(1)
    for number in range(5 * RATE):
        rig.ask(client.Fetch(number, session.id, 0, 0))
    rig.actor.replies.update(dict.fromkeys(range(5 * RATE)))
    rig.run(1)
    assert {rig.actor.replies[number].code for number in range(5 * RATE)} == {"busy"}  # no save


def test_a_flood_of_events_is_held_to_the_rate():
    rig = limited_rig()
    session = rig.open(stream=False)
    for _ in range(100):
        for number in range(10):
            rig.submit(session, "event", number)
        rig.run(0.1)
    rig.run(3)
    assert session.errors[-1].code == "rate_limited"
    assert len(unpack(rig.actor.chunks[session.id][-1].data)["seen"]) <= RATE * (rig.world.now + 1)


def test_a_flood_of_resumes_starts_few_epochs():
    rig = limited_rig()
    session = rig.open(stream=False)
    rig.run(1)
    for _ in range(1000):
        rig.send(client.Resume(session.id, session.spec.token, session.epoch, 0))
        rig.run(0.001)
    assert not session.closed and session.epoch <= 6


def test_resumes_of_made_up_sessions_keep_no_other_client_from_resuming():
    rig = limited_rig()
    session = rig.open()
    rig.run(1)
    rig.process.freeze(2)
    rig.restart_hub()
    rig.cluster.workers[session.assigned.worker].process.freeze(3)
    process = rig.cluster.add_client(rude := ClientActor())
    rig.run(0.5)
    resumes = [client.Resume(f"s{number}", b"t" * 16, 1, 0) for number in range(1000)]
    invoke(process, lambda: [rude.out.send(HUB, each) for each in resumes])
    rig.run(5)
    assert (session.closed, session.assigned.cause) == (None, "resume")


@pytest.mark.parametrize("too_large", [False, True])
def test_a_later_event_does_not_let_a_superseded_input_make_a_chunk(too_large):
    """The client replaces the awaited input before it can resend it, with an event in between."""
    rig = Rig(replace(SMALL, handoff_s=1.5), Collector, workers=0, input_window=2)
    rig.start_workers("a", "b")
    session = rig.open()
    rig.run(3)
    rig.world.network.delay_s = 0.05
    rig.ask(client.Migrate(1, session.id, "b"))
    rig.run(0.7)
    rig.submit(session, "event", 0), rig.submit(session, "event", 1)  # they fill the window
    rig.submit(session, "hold", {})
    assert rig.world.run_until(lambda: session.assigned.worker == "b", 5)
    received = session.received
    if too_large:
        gateway = rig.cluster.hub.node.actors["gateway"]
        gateway._settings = replace(gateway._settings, max_message_bytes=1024)
    rig.submit(session, "event", 2), rig.submit(session, "event", 3)
    newest_id = rig.submit(session, "hold", {"text": "x" * 2000})
    rig.run(5)
    applied = {chunk.input_id for chunk in rig.actor.chunks[session.id][received:]}
    assert applied == {1 if too_large else newest_id}  # a refused input supersedes nothing


@pytest.mark.parametrize("mode", ["event", "step"])
@pytest.mark.parametrize("break_link", [redial, Rig.restart_hub])
def test_an_input_whose_refusal_is_lost_does_not_pass_for_a_repeat(mode, break_link):
    rig = limited_rig()
    session = rig.open(stream=False)
    rig.run(0.2)
    hub, receive = rig.cluster.hub, rig.process.node.receive
    meter = next(x for x in hub.node.actors["gateway"]._peers.values() if not x.is_server)
    meter.allowance, meter.spare_inputs, meter.allowance_at = 0, 0, rig.world.now
    rig.process.node.receive = lambda *_: None
    first = rig.submit(session, mode, {"number": 1})
    rig.run(0.3)
    second = rig.submit(session, mode, {"number": 2})
    rig.run(0.3)
    break_link(rig)
    rig.process.node.receive = receive
    rig.run(3)
    chunks = rig.actor.chunks[session.id]
    if mode == "event":
        assert unpack(chunks[-1].data)["seen"] == [{"number": 1}, {"number": 2}]
    else:
        assert [chunk.input_id for chunk in chunks] == [first, second]
    assert not session.errors


def test_the_inputs_that_wait_for_a_refusal_to_arrive_have_a_bound():
    rig = Rig(SMALL, Collector, max_messages_per_s=RATE, max_connection_bytes=1500)
    session = rig.open(stream=False)
    rig.run(0.2)
    peers = rig.cluster.hub.node.actors["gateway"]._peers.values()
    meter = next(each for each in peers if not each.is_server)
    meter.allowance, meter.spare_inputs, meter.allowance_at = 0, 0, rig.world.now
    receive, rig.process.node.receive = rig.process.node.receive, lambda *_: None
    for _ in range(4):
        rig.submit(session, "event", "x" * 1000)
        rig.run(0.3)
    rig.process.node.receive = receive
    rig.run(2)
    assert [error.code for error in session.errors] == ["rate_limited", "busy"]
    assert len(unpack(rig.actor.chunks[session.id][-1].data)["seen"]) == 2


@pytest.mark.parametrize("mode", ["once", "step"])
def test_a_robots_superseded_observation_makes_no_chunk_after_a_handoff(mode):
    rig = Rig(replace(SMALL, handoff_s=1.5), Collector, workers=0)
    rig.start_workers("a", "b")
    session = rig.open(stream=False, control=client.Control())
    rig.run(1)
    owner = rig.cluster.workers[session.assigned.worker]
    actor = next(x for x in owner.process.node.actors.values() if hasattr(x, "streamer"))
    actor.streamer.offer = lambda **_: None  # as on a worker that is busy with others

    def observe():
        observed = client.Observed(rig.world.now, 0, 0, None)
        return rig.invoke(session.submit, mode, pack({}), None, observed)

    observe()
    rig.run(0.1)
    rig.world.network.delay_s = 0.05
    rig.ask(client.Migrate(1, session.id, "b"))
    rig.run(0.7)
    newest_id = observe()
    rig.run(5)
    assert [chunk.input_id for chunk in rig.actor.chunks[session.id]] == [newest_id]
