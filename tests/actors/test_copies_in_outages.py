"""The client's saves, forks and opens, whose hub goes away at any moment."""

import pytest
from simulated_rig import Rig

from tempoact.actors.actor import DIRECTOR
from tempoact.actors.messages import local
from tempoact.errors import Error
from tempoact.sdk import operations, saves
from tempoact.sdk.arguments import new_spec
from tempoact.sdk.call import Call
from tempoact.sim.stand_in import StandIn

MOMENTS_S = (0, 0.0005, 0.002, 0.01)


class Counting(StandIn):
    def open(self, init, seed):
        return seed

    def step(self, states, inputs, form=None):
        super().step(states, inputs, form)
        return [(count + 1, {"count": count + 1}) for count in states]

    def record(self, state):
        return state

    def redo(self, states, records):
        return records


class Copying(Rig):
    def __init__(self, name):
        super().__init__(model=Counting)
        self.session = self.open(stream=False, name=name, seed=10)
        assert [self.count(self.session) for _ in range(3)] == [11, 12, 13]

    def begin(self, operation):
        deadline = self.world.now + 30
        self.call = call = Call(self.actor, operation, float("inf"), None)
        self.invoke(call.advance)
        return deadline

    def finish(self, deadline):
        while not self.call.done:
            assert self.world.now < deadline, "it never ended"
            self.run(0.1)
            self.invoke(self.call.advance)
        return self.call.outcome()

    def count(self, session):
        stepping = operations.step(session, operations.NOTHING, None)
        return self.finish(self.begin(stepping)).data["count"]

    def through(self, outage, moment_s, operation):
        deadline = self.begin(operation)
        self.run(moment_s)
        outage(self)
        return self.finish(deadline)


def stop_in_order(rig):
    rig.cluster.hub.node.tell(DIRECTOR, local.Shutdown())
    rig.run(1)
    rig.restart_hub()


@pytest.mark.parametrize("at", [None, 1])
@pytest.mark.parametrize("is_save", [False, True])
@pytest.mark.parametrize(
    ("name", "outage"), [("ann", Rig.restart_hub), ("ann", stop_in_order), (None, Rig.restart_hub)]
)
def test_a_copy_waits_for_its_session_through_a_restart(name, outage, is_save, at):
    for moment_s in MOMENTS_S:
        rig = Copying(name)
        if is_save:
            saved = rig.through(
                outage, moment_s, operations.save(rig.actor, rig.session, at, False)
            )
            file = saves.decode(saves.encode(saved))
            rig.count(rig.session)
            copy = rig.finish(rig.begin(operations.restore(rig.actor, file, {})))
        else:
            copy = rig.through(outage, moment_s, operations.fork(rig.actor, rig.session, at))
        assert copy.received == (3 if at is None else at)
        if not copy.closed:  # one that was made before an orderly stop has ended with it
            assert rig.count(copy) == (14 if at is None else 12)


def test_a_named_fork_whose_answer_is_lost_says_so():
    rig = Copying("ann")
    with pytest.raises(Error) as caught:
        rig.through(Rig.restart_hub, 0, operations.fork(rig.actor, rig.session, None, "bob"))
    assert caught.value.code == "disconnected"


def test_a_named_fork_that_a_stopping_hub_refused_is_made_by_the_next():
    rig = Copying("ann")
    forking = operations.fork(rig.actor, rig.session, None, "bob")
    assert rig.count(rig.through(stop_in_order, 0, forking)) == 14


def test_a_copy_of_a_session_that_ends_meanwhile_raises_the_cause():
    rig = Copying(None)
    saving = operations.save(rig.actor, rig.session, None, False)
    with pytest.raises(Error) as caught:
        rig.through(stop_in_order, 0, saving)
    assert caught.value.args == ("closed", "the server shut down")


def test_an_open_that_crosses_its_clients_goodbye_does_not_blame_the_server():
    rig = Copying(None)
    rig.begin(operations.leave(rig.actor))
    with pytest.raises(Error) as caught:
        rig.finish(rig.begin(operations.open_session(rig.actor, new_spec())))
    assert caught.value.args == ("closed", "the client is closed")
