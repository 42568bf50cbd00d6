"""Sessions that kill workers cost the others little."""

import logging

from simulated_rig import Rig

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
