"""Streams are made late in known ways, under the virtual clock, and status must name each."""

from dataclasses import replace

import pytest
from simulated_rig import FAST, Rig

from tempoact.sdk.remote import RemoteSession
from tempoact.sim.stand_in import StandIn

POLICIES = ["latency", "throughput"]
DELAY_S = 6  # more than any client's buffer


class Moody(StandIn):
    extra_s = 0.0

    def step(self, states, inputs):
        self._spend(self.extra_s)
        return super().step(states, inputs)


class Scene:
    """Alice has been playing for a while, with no late chunk."""

    def __init__(self, profile=FAST, options=(), **settings):
        self.rig = Rig(profile, Moody, **{"workers": 0, "lease_s": 60} | settings)
        self.rig.start_workers("a")
        self.worker = self.rig.cluster.workers["a"]
        self.model = self.worker.executor._model
        self.alice = self.rig.open(label="alice", **dict(options))
        self.rig.run(20)
        assert not self.history()["causes"]

    def history(self):
        [history] = late_chunks(self.rig, "alice")
        return history

    def once(self, set_delay):
        """Delay one of her chunks."""
        set_delay(DELAY_S)
        self.rig.run(1.5)
        set_delay(0)

    def slow_model(self):
        self.once(lambda delay_s: setattr(self.model, "extra_s", delay_s))

    def slow_encoder(self):
        self.worker._threads_free_at["outputs"] = self.rig.world.now + DELAY_S

    def long_open(self):
        """Another session's open has the device."""
        self.model._profile = replace(FAST, open_s=DELAY_S)
        self.rig.open(stream=False)

    def slow_move(self):
        self.rig.cluster.channels.takes_s = DELAY_S
        self.rig.start_workers("b")
        self.worker.terminate(60)

    def crash(self):
        self.rig.start_workers("b")
        self.worker.kill()

    def frozen_client(self):
        self.rig.process.freeze(DELAY_S)

    def network_outage(self):
        world = self.rig.world
        world.cut.add(self.rig.process.name)
        world.at(world.now + DELAY_S, world.cut.clear)


def late_chunks(rig, name, only_link=None):
    return rig.cluster.director.status(only_link, name)["late_chunks"]


def causes(rig, session):
    return set(late_chunks(rig, session.id)[0]["causes"])


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (Scene.long_open, "queue"),
        (Scene.slow_model, "model"),
        (Scene.slow_encoder, "encoding"),
        (Scene.slow_move, "move"),
        (Scene.crash, "recovery"),
        (Scene.frozen_client, "client"),
        (Scene.network_outage, "client"),
    ],
)
def test_each_fault_is_named(fault, cause, policy):
    scene = Scene(options={"encoding": "jpeg"}, policy=policy)
    fault(scene)
    scene.rig.run(30)
    history = scene.history()
    assert set(history["causes"]) == {cause}
    assert scene.rig.hub.counters[f"late_{cause}"] == len(history["recent"])
    misses = len(history["recent"]) if cause in ("queue", "model", "encoding") else 0
    assert scene.rig.hub.counters["deadline_misses"] == misses
    # They are the very chunks for which the client had to wait.
    credits_s = scene.rig.actor.credits_s[scene.alice.id]
    waited = [index for index, credit_s in enumerate(credits_s) if index and not credit_s]
    assert [late["index"] for late in history["recent"]] == waited


def test_a_small_overrun_is_the_models_although_the_wait_before_it_was_longer():
    scene = Scene()
    scene.model.extra_s = 0.3
    scene.rig.run(1)
    scene.model.extra_s = 0
    scene.rig.run(5)
    [late] = scene.history()["recent"]
    assert late["cause"] == "model" and 0.1 < late["late_s"] < 0.3
    assert scene.rig.actor.chunks[scene.alice.id][late["index"]].queue_s > 0.5


def test_a_model_that_was_never_fast_enough_is_named_and_the_history_is_bounded():
    rig = Rig(replace(FAST, batch_s=[1.5, 3, 4.5]))
    session = rig.open()
    rig.run(100)
    [history] = late_chunks(rig, session.id)
    assert list(history["causes"]) == ["model"] and history["causes"]["model"] > 50
    assert len(history["recent"]) == 32


def test_too_many_players_are_late_in_the_queue():
    rig = Rig(replace(FAST, state_bytes=1000))
    sessions = [rig.open() for _ in range(20)]
    rig.run(40)
    assert all(causes(rig, each) == {"queue"} for each in sessions)


def test_a_slow_but_steady_network_makes_nobody_late_and_takes_no_blame():
    scene = Scene()
    scene.rig.world.network.delay_s = 0.2
    scene.rig.run(30)
    before = scene.history()["causes"]
    scene.rig.run(30)
    assert scene.history()["causes"] == before
    scene.slow_model()
    scene.rig.run(20)
    assert scene.history()["recent"][-1]["cause"] == "model"


def test_a_client_that_reports_no_credit_is_taken_to_play_at_its_rate(monkeypatch):
    report = RemoteSession.report
    monkeypatch.setattr(RemoteSession, "report", lambda session, **_: report(session))
    scene = Scene()
    scene.slow_model()
    scene.rig.run(20)
    assert scene.history()["causes"] == {"model": 1}


def test_a_pause_is_not_lateness():
    scene = Scene()
    for mode in ("pause", "hold", "pause", "step", "once", "event", "step", "hold"):
        scene.rig.submit(scene.alice, mode)
        scene.rig.run(10)
    assert not scene.history()["causes"]


def test_a_lossless_reader_that_stops_makes_itself_late():
    scene = Scene()
    reader = scene.rig.open(delivery="lossless")
    scene.rig.run(20)
    while reader.playback:
        scene.rig.invoke(reader.playback.take_chunk, scene.rig.world.now)
    scene.rig.invoke(reader.note_taken)
    scene.rig.run(2)
    assert causes(scene.rig, reader) == {"client"}


@pytest.mark.parametrize(("rate", "misses"), [(None, 0), (FAST.rate, 1)])
def test_a_step_is_late_once_it_takes_longer_than_its_chunk_plays(rate, misses):
    scene = Scene(options={"rate": rate})
    scene.rig.submit(scene.alice, "pause")
    scene.rig.run(5)
    scene.model.extra_s = 2
    scene.rig.submit(scene.alice, "step")
    scene.rig.run(5)
    [late] = scene.history()["recent"]
    assert (late["cause"], late["late_s"]) == ("model", pytest.approx(1.1, abs=0.05))
    assert scene.rig.hub.counters["deadline_misses"] == misses  # an unpaced step has no deadline


def test_a_history_outlasts_its_session_but_is_not_for_other_clients():
    scene = Scene()
    scene.slow_model()
    scene.rig.run(10)
    assert not late_chunks(scene.rig, "alice", "another link")
    scene.rig.invoke(scene.rig.actor.close, scene.alice)
    scene.rig.run(1)
    assert scene.history()["ended"] and scene.history()["recent"]
    assert not late_chunks(scene.rig, "alice", "another link") and not late_chunks(scene.rig, "")
