"""The keys of a streamed input reach a chunk, however soon the next input replaces it."""

import logging

import pytest
from simulated_rig import FAST, Rig

from tempoact.actors.messages import client
from tempoact.kernels.model import Model
from tempoact.transport.wire.payload import unpack


class Echo(Model):
    def __init__(self, *_):
        pass

    def open(self, init, seed):
        return 0

    def check_input(self, value):
        if {"left", "right"} <= value.keys():
            raise ValueError("it cannot go both ways")

    def step(self, states, inputs):
        return [(0, {"given": each}) for each in inputs]


@pytest.fixture
def rig(caplog):
    caplog.set_level(logging.CRITICAL, "tempoact")
    rig = Rig(FAST, Echo, workers=0, worker_timeout_s=0.5, input_window=2, max_message_bytes=1024)
    rig.start_workers("a")
    rig.session = rig.open(stream=False)
    rig.submit(rig.session, "hold", {"keys": "A", "old": 1})
    rig.start_workers("b")
    rig.world.run_until(lambda: len(rig.actor.chunks[rig.session.id]) == 3, 5, 0.01)
    return rig


def send(rig, *values):
    ids = [rig.submit(rig.session, "hold", value) for value in values]
    rig.run(0.05)
    return ids


def later_inputs(rig):
    rig.run(6)
    chunks = rig.actor.chunks[rig.session.id]
    return [unpack(chunk.data)["given"] for chunk in chunks if chunk.input_id > 1]


MISHAPS = {
    "none": lambda rig: None,
    "a move": lambda rig: rig.ask(client.Migrate(9, rig.session.id, "b")),
    "a crash": lambda rig: rig.cluster.workers["a"].kill(),
    "a new hub": Rig.restart_hub,
}


@pytest.mark.parametrize("mishap", MISHAPS)
def test_they_reach_exactly_one_and_the_newest_value_wins(rig, mishap):
    prompts = [{"keys": "W", "prompt": text} for text in ("fog", "rain")]
    send(rig, *prompts, {"keys": "S"}, {"zoom": 2}, {"keys": "D"})
    MISHAPS[mishap](rig)
    first, *others = later_inputs(rig)
    assert first == {"keys": "D", "prompt": "rain", "zoom": 2}
    assert others and all(each == {"keys": "D"} for each in others)


def test_an_input_that_a_chunk_has_used_leaves_nothing_behind_on_a_new_owner(rig):
    rig.cluster.workers["a"].kill()
    send(rig, {"keys": "D"})
    assert later_inputs(rig)[0] == {"keys": "D"}


@pytest.mark.parametrize(
    ("values", "code"),
    [
        ([{"left": 1}, {"right": 1}], "bad_input"),
        ([{"a": "x" * 600}, {"b": "x" * 600}], "too_large"),
        ([{"a": 1}, {"b": 1}, {"c": 1}, {"d": 1}], "busy"),
    ],
)
def test_keys_that_cannot_go_along_are_refused_and_the_stream_goes_on(rig, values, code):
    first_id, *_ = send(rig, *values)
    assert later_inputs(rig)[-1] == values[-1]
    assert [(each.input_id, each.code) for each in rig.session.errors] == [(first_id, code)]


def test_a_step_is_applied_as_it_is(rig):
    send(rig, {"prompt": "fog"})
    rig.submit(rig.session, "step", {"keys": "D"})
    assert later_inputs(rig) == [{"keys": "D"}]


def test_a_new_owner_that_awaits_a_held_input_still_runs_the_steps_that_keep_it_out():
    rig = Rig(FAST, Echo, workers=0, input_window=4)
    rig.start_workers("a")
    session = rig.open(stream=False)
    rig.run(1)
    too_many_for_a_step = [("event", "x" * 40_000)] * 2
    for mode, value in [*too_many_for_a_step, ("step", {}), *[("event", 1)] * 3]:
        rig.submit(session, mode, value)
    inbox = rig.cluster.workers["a"].process.node.actors["session 0"].streamer.inbox
    inbox.awaited_id = rig.submit(session, "hold", {})  # as its Activate would have said
    rig.run(5)
    assert rig.actor.chunks[session.id][-1].input_id == inbox.awaited_id
