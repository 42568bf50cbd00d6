"""Suspension beside drains and failing exports, under the virtual clock."""

import pytest
from simulated_rig import Rig

from tempoact.actors.hub.core.states import State
from tempoact.actors.messages import client
from tempoact.sim.stand_in import StandIn


def states(rig):
    return {each.state for each in rig.cluster.director.pools.first.lifecycle.sessions.values()}


def test_a_worker_with_more_suspended_sessions_than_the_other_has_slots_can_be_drained():
    rig = Rig(workers=2, slots=2, suspend_after_s=1)
    sessions = []
    for _ in range(4):
        sessions += [rig.open(stream=False) for _ in range(3)]
        rig.run(3)
    assert states(rig) == {State.SUSPENDED}
    assert sum(each.assigned.worker == "w0" for each in sessions) > 2
    rig.ask(client.Drain(1, "w0"))
    rig.run(30)
    assert rig.hub.workers["w0"].state == "drained"
    for session in sessions:
        rig.submit(session, "step")
    rig.run(30)
    assert {(each.assigned.worker, each.received) for each in sessions} == {("w1", 1)}


@pytest.mark.parametrize("settings", [{"suspend_after_s": 1}, {"snapshot_every_chunks": 1}])
def test_a_state_that_cannot_be_exported_is_tried_ever_more_rarely(settings):
    tried_at = []

    class Unexportable(StandIn):
        def export(self, state):
            tried_at.append(rig.world.now)
            raise RuntimeError("not today")

    rig = Rig(model=Unexportable, **settings)
    session = rig.open(stream="snapshot_every_chunks" in settings)
    rig.run(120)
    assert session.closed is None
    assert sum(at < 20 for at in tried_at) > 2 * sum(at > 100 for at in tried_at)
