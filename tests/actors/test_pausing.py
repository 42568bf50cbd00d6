"""A model's `Pause` uses up its input, and the stream then rests whatever befalls the session."""

import msgspec
import pytest
from simulated_rig import FAST, Rig

from tempoact.actors.messages import client
from tempoact.kernels.model import Model, Pause
from tempoact.transport.wire.payload import unpack

STEP_S = 0.1


class Speaker(Model):
    """Ends its turn with every third chunk."""

    def __init__(self, _profile, _chance, spend):
        self.spend = spend

    def open(self, init, seed):
        return 0

    def check_input(self, value):
        if value.get("say") == "bad":
            raise ValueError("that is bad")

    def step(self, states, inputs):
        self.spend(STEP_S)
        pairs = zip(states, inputs, strict=True)
        return [(n + 1, Pause(given) if n % 3 == 2 else given) for n, given in pairs]


def start(name=None, **settings):
    rig = Rig(FAST, Speaker, workers=0, worker_timeout_s=0.5, **settings)
    rig.start_workers("a")
    rig.session = rig.open(stream=False, name=name)
    rig.start_workers("b")
    return rig


def say(rig, text, mode="hold"):
    return rig.submit(rig.session, mode, {"say": text})


def wait_for_chunks(rig, count):
    rig.world.run_until(lambda: rig.session.received == count, 10, 0.001)


def heard(rig):
    """What each chunk was given, with a full stop after a turn, once all is quiet."""
    rig.run(10)
    chunks = rig.actor.chunks[rig.session.id]
    return " ".join(unpack(each.data).get("say", "-") + "." * each.paused for each in chunks)


def status(rig):
    rig.ask(client.Status(99))
    rig.run(0.1)
    return msgspec.json.decode(unpack(rig.actor.replies[99].value))


def state(rig):
    return status(rig)["sessions"][0]["state"]


def lose_everything(rig):
    rig.cluster.workers["a"].kill()
    rig.restart_hub()


MISHAPS = {
    "none": lambda rig: None,
    "a move": lambda rig: rig.ask(client.Migrate(9, rig.session.id, "b")),
    "a crash": lambda rig: rig.cluster.workers["a"].kill(),
    "a new hub": Rig.restart_hub,
    "a return from the store": lose_everything,
}


@pytest.mark.parametrize("mishap", MISHAPS)
@pytest.mark.parametrize("after_s", [-0.1, -0.002, -0.001, 0, 3])  # the pausing chunk's arrival
def test_the_stream_rests_until_the_next_input(mishap, after_s):
    name = "ann" if "store" in mishap else None
    rig = start(name)
    say(rig, "a")
    rig.run(time_to_pause_s(name) + after_s)
    MISHAPS[mishap](rig)
    assert (heard(rig), state(rig)) == ("a a a.", "idle")
    assert (rig.session.epoch > rig.actor.chunks[rig.session.id][0].epoch) == (mishap != "none")
    say(rig, "a")
    assert (heard(rig), state(rig)) == ("a a a. a a a.", "idle")


def time_to_pause_s(name=None):
    rig = start(name)
    say(rig, "a")
    started_at = rig.world.now
    wait_for_chunks(rig, 3)
    return rig.world.now - started_at


@pytest.mark.parametrize("mishap", MISHAPS)
@pytest.mark.parametrize("before_s", [STEP_S / 2, 0.003, 0.002])  # in the step, or crossing it
@pytest.mark.parametrize(("mode", "sequel"), [("hold", "b b b."), ("event", "-"), ("step", "b")])
def test_what_the_pausing_chunk_did_not_apply_is_not_lost(mishap, before_s, mode, sequel):
    name = "ann" if "store" in mishap else None
    rig = start(name)
    say(rig, "a")
    rig.run(time_to_pause_s(name) - before_s)
    assert rig.session.received == 2
    say(rig, "b", mode)
    wait_for_chunks(rig, 3)
    if mode == "hold":
        assert state(rig) == "active"
    MISHAPS[mishap](rig)
    assert (heard(rig), state(rig)) == (f"a a a. {sequel}", "idle")


@pytest.mark.parametrize(("texts", "expected"), [(["bad"], "idle"), (["b", "bad"], "active")])
def test_an_input_that_was_refused_during_the_last_step_changes_nothing(texts, expected):
    rig = start()
    say(rig, "a")
    rig.run(time_to_pause_s() - STEP_S / 2)
    for text in texts:
        say(rig, text)
    wait_for_chunks(rig, 3)
    assert state(rig) == expected


def test_steps_are_all_answered_and_say_where_a_turn_ends():
    rig = start()
    for text in "abcd":
        say(rig, text, "step")
    assert heard(rig) == "a b c. d"


def test_a_resting_session_is_suspended_in_its_time_and_is_never_late():
    rig = start(suspend_after_s=1.0)
    say(rig, "a")
    wait_for_chunks(rig, 3)
    rig.run(0.5)
    assert state(rig) == "idle"
    rig.run(5)
    assert state(rig) == "suspended"
    say(rig, "b")
    assert heard(rig) == "a a a. b b b."
    assert not [name for name in status(rig)["counters"] if name.startswith("late")]
