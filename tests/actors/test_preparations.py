"""Calls whose slow part runs off the executor, under the virtual clock."""

import pytest
from simulated_rig import Rig

from tempoact.actors.messages import client
from tempoact.kernels.heavy import HeavyModel
from tempoact.sim.stand_in import StandIn
from tempoact.sim.world import Crash
from tempoact.transport.wire.payload import unpack


class Prompted(StandIn, HeavyModel):
    """It refuses to step with a prompt that it has not prepared."""

    def __init__(self, *given):
        super().__init__(*given)
        self.known = {None}

    def preparation(self, work, state, value):
        return None if value in self.known else lambda: self.known.add(value)

    def step(self, states, inputs):
        assert self.known.issuperset(inputs)
        super().step(states, inputs)
        return [(state, {"prompt": value}) for state, value in zip(states, inputs, strict=True)]


def test_a_stream_whose_prompt_changes_faster_than_it_is_prepared_still_plays():
    rig = Rig(model=Prompted)
    restless, calm = rig.open(stream=False), rig.open()
    for tick in range(2000):
        rig.submit(restless, "hold", tick)
        rig.run(0.005)
    prompts = [unpack(chunk.data)["prompt"] for chunk in rig.actor.chunks[restless.id]]
    assert len(prompts) >= 9 and prompts == sorted(set(prompts)) and not restless.errors
    assert min(rig.credits_s(calm)) > 0


def test_a_session_that_closes_while_it_is_prepared_leaves_nothing():
    rig = Rig(model=Prompted)
    session = rig.open("a new prompt", stream=False)
    worker = rig.cluster.workers["w0"]
    assert rig.world.run_until(lambda: worker._threads_free_at, 1, 0.001)
    rig.send(client.Close(session.id))
    rig.run(1)
    assert "a new prompt" in worker.model.known and not worker.executor.states


def test_a_call_that_is_put_off_for_its_preparation_clears_no_blame():
    class Fatal(Prompted):
        def open(self, init, seed):
            raise Crash

    rig = Rig(model=Fatal)
    session = rig.open("a prompt that each new worker prepares", stream=False)
    rig.run(30)
    assert (session.closed.reason, rig.hub.counters["worker_failures"]) == ("poisoned", 3)


@pytest.mark.parametrize("is_in_init", [True, False])
def test_a_prompt_that_kills_in_its_preparation_is_blamed_on_its_own_session(is_in_init):
    def encode(prompt):
        if prompt:
            raise Crash

    class Fatal(StandIn, HeavyModel):
        def preparation(self, work, state, value):
            return value and (lambda: encode(value))

        def open(self, init, seed):
            encode(init)
            return super().open(init, seed)

        def step(self, states, inputs):
            for value in inputs:
                encode(value)
            return super().step(states, inputs)

    rig = Rig(model=Fatal)
    calm, culprit = rig.open(), rig.open("fatal" if is_in_init else None, stream=False)
    rig.submit(culprit, "hold", "fatal")
    rig.run(60)
    assert (culprit.closed.reason, rig.hub.counters["worker_failures"]) == ("poisoned", 3)
    assert calm.closed is None


def test_a_preparation_that_hangs_fails_its_worker():
    rig = Rig(model=Prompted, step_timeout_s=5)
    session = rig.open()
    rig.submit(session, "hold", "prepared in good time")
    rig.run(10)
    rig.cluster.workers["w0"]._threads_free_at["preparations"] = rig.world.now + 1000
    rig.submit(session, "hold", "never prepared")
    rig.run(4)
    assert rig.hub.counters["worker_failures"] == 0
    rig.run(3)
    assert rig.hub.counters["worker_failures"] == 1
