"""The search for an event that fails a step, under the virtual clock."""

import logging

import pytest
from simulated_rig import Rig

from tempoact.sim.stand_in import StandIn
from tempoact.sim.world import Crash
from tempoact.transport.wire.payload import unpack


class Echo(StandIn):
    def step(self, states, inputs):
        super().step(states, inputs)
        if any("bad" in value.get("events", ()) for value in inputs):
            raise RuntimeError("it raised")
        return list(zip(states, inputs, strict=True))


@pytest.mark.parametrize("mode", ["hold", "once"])
def test_it_ends_although_every_chunk_has_a_new_input(mode, caplog):
    caplog.set_level(logging.CRITICAL, "tempoact")
    rig = Rig(model=Echo)
    session = rig.open(stream=False)
    events = [*range(5), "bad", *range(5, 10)]
    ids = {}
    for tick in range(400):
        last_id = rig.submit(session, mode, {"tick": tick})
        if tick % 4 == 0 and events:
            event = events.pop(0)
            ids[event] = rig.submit(session, "event", event)
        rig.run(0.03)

    chunks = rig.actor.chunks[session.id]
    applied = [event for chunk in chunks for event in unpack(chunk.data).get("events", ())]
    assert applied == list(range(10))
    assert [error.message for error in session.errors] == [
        f"event {ids['bad']} was refused: RuntimeError: it raised"
    ]
    assert chunks[-1].input_id > last_id - 50


def test_sound_steps_before_a_fatal_one_do_not_use_up_a_probation():
    class Fatal(StandIn):
        def step(self, states, inputs):
            if "fatal" in inputs:
                raise Crash
            return super().step(states, inputs)

    rig = Rig(model=Fatal)
    session = rig.open(stream=False)
    rig.run(1)
    for value in ("sound", "sound", "fatal"):
        rig.submit(session, "step", value)
    rig.run(0.01)
    rig.world.cut.add(rig.cluster.workers["w0"].process.name)  # so the sound ones run again
    rig.run(60)
    assert (session.closed.reason, rig.hub.counters["worker_failures"]) == ("poisoned", 3)
