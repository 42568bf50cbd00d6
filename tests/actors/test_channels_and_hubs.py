"""A tensor channel reads the state itself, so it must not outlast the hub that asked for it."""

from dataclasses import replace

from simulated_rig import FAST, Rig

from tempoact.actors.messages import client


def test_a_worker_gives_up_its_send_before_it_steps_under_another_hub():
    rig = Rig(replace(FAST, handoff_path="channel"), workers=2)
    channels = rig.cluster.channels
    session = rig.open(stream=False)
    rig.run(1)
    channels.takes_s = 5
    other = next(name for name in rig.cluster.workers if name != session.assigned.worker)
    rig.ask(client.Migrate(1, session.id, other))
    rig.run(0.5)
    (group,) = rig.cluster.director.pools.first.moves.channels.ends
    rig.restart_hub()
    rig.submit(session, "step")
    rig.run(2)
    assert session.received == 1
    assert channels.forgotten == {group}
