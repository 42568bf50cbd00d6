"""Sessions that kill workers cost the others little."""

import logging

from simulated_rig import Rig

from tempoact.actors.messages import client
from tempoact.sim.stand_in import StandIn
from tempoact.sim.world import Crash


class Fragile(StandIn):
    def step(self, states, inputs):
        if "fatal" in inputs:
            raise Crash
        return super().step(states, inputs)


def test_many_in_a_row_do_not_put_off_the_workers_restart(caplog):
    caplog.set_level(logging.CRITICAL, "tempoact")
    rig = Rig(model=Fragile, workers=1)
    innocent, *deadly = (rig.open(stream=False) for _ in range(6))
    rig.run(3)
    for session in deadly:
        rig.submit(session, "step", "fatal")
    assert rig.world.run_until(lambda: all(each.closed for each in deadly), 30)
    assert {each.closed.reason for each in deadly} == {"poisoned"}
    rig.submit(innocent, "step")
    rig.run(3)
    assert innocent.received == 1


def test_a_restore_that_killed_a_handoffs_target_is_watched_as_its_owner_swaps_it_in():
    deaths = []

    class Unrestorable(StandIn):
        def restore(self, exported):
            deaths.append(rig.world.now)
            raise Crash

    rig = Rig(model=Unrestorable, workers=2, suspend_after_s=2, snapshot_every_chunks=2)
    session = rig.open(stream=False)
    rig.run(1)
    other = next(name for name in rig.cluster.workers if name != session.assigned.worker)
    rig.submit(session, "hold")
    rig.run(5)  # for a snapshot, so that each recovery restores too
    rig.submit(session, "pause")
    rig.ask(client.Migrate(1, session.id, other))
    rig.run(10)
    rig.submit(session, "step")
    assert rig.world.run_until(lambda: session.closed, 30)
    assert (session.closed.reason, len(deaths)) == ("poisoned", 3)
