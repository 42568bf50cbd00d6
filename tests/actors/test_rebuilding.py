"""Rebuilds, moves by records and snapshots beside playing streams, under the virtual clock."""

import logging
from dataclasses import replace

import numpy as np
import pytest
from simulated_rig import FAST, Rig

from tempoact.actors.messages import client
from tempoact.kernels.model import Form, Model
from tempoact.sdk.arguments import new_spec
from tempoact.transport.wire.codec import MAX_HEADER_BYTES, Codec, Packet

STEP_S, REDO_S = 0.165, 0.033
PROFILE = replace(FAST, batch_s=[STEP_S * size for size in (1, 2, 3)], handoff_s=0.001)


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level(logging.CRITICAL, "tempoact")


class World(Model):
    rate = chunk_items = 12
    recovery, kept_records = "rebuild", (2, 12)
    redo_batches = ()

    def __init__(self, profile, chance, spend):
        self._spend = spend

    def open(self, init, seed):
        return {"index": 0, "pad": np.zeros(init or 0, np.uint8)}

    def step(self, states, inputs):
        self._spend(STEP_S * len(states))
        return [(state | {"index": state["index"] + 1}, {}) for state in states]

    def record(self, state):
        return state["index"]

    def redo(self, states, records):
        self._spend(REDO_S * len(states))
        self.redo_batches += (len(states),)
        return [state | {"index": index} for state, index in zip(states, records, strict=True)]


def rig_without_channels(*names, model=World, **settings):
    rig = Rig(PROFILE, model, workers=0, worker_timeout_s=0.5, **settings)
    rig.cluster.channels.backend = None
    rig.start_workers(*names)
    return rig


def open_on(rig, worker, init=None):
    session = rig.open(init)
    rig.run(0.4)
    rig.ask(client.Migrate(len(rig.actor.replies) + 1, session.id, worker))
    return session


def redo_batches(rig, worker):
    return rig.cluster.workers[worker].executor._model.redo_batches


@pytest.mark.parametrize("phase_s", [0, 0.2, 0.4, 0.6, 0.8])
def test_rebuilds_are_batched_and_make_no_healthy_stream_late(phase_s):
    rig = rig_without_channels("a", "b")
    *displaced, bystander = (open_on(rig, worker) for worker in "aab")
    rig.run(20 + phase_s)
    before = len(redo_batches(rig, "b"))
    rig.cluster.workers["a"].kill()
    rig.run(4)
    assert [each.assigned.rebuilt for each in displaced] == [True, True]
    batches = redo_batches(rig, "b")[before:]
    assert sum(batches) == 2 * 14 and max(batches) == 2
    assert min(rig.credits_s(bystander)[10:]) > 0
    assert "snapshots" not in rig.hub.counters


def test_a_rebuild_ends_even_on_a_worker_with_no_time_to_spare():
    rig = rig_without_channels("a", "b")
    displaced = open_on(rig, "a")
    for _ in range(8):
        open_on(rig, "b")
    rig.run(20)
    rig.cluster.workers["a"].kill()
    rig.run(25)
    assert displaced.assigned.worker == "b" and not displaced.closed


def test_a_stream_plays_on_while_its_target_rebuilds_it():
    rig = rig_without_channels("a", "b")
    session = open_on(rig, "a")
    rig.run(20)
    for number, worker in enumerate("bab", start=10):
        rig.ask(client.Migrate(number, session.id, worker))
        rig.run(3.3)
        assert (session.assigned.worker, session.assigned.rebuilt) == (worker, True)
    assert min(rig.credits_s(session)) > 0


@pytest.mark.parametrize("moved", [False, True])
def test_a_new_hub_gets_the_records_back_and_needs_no_snapshot(moved):
    rig = rig_without_channels("a", "b")
    session = open_on(rig, "a")
    rig.run(40)
    if moved:
        rig.ask(client.Migrate(9, session.id, "b"))
        rig.run(2)
    rig.restart_hub()
    rig.world.run_until(lambda: rig.hub.counters["adopted"], 5)
    rig.run(0.05)
    owner = session.assigned.worker
    rig.cluster.workers[owner].kill()
    rig.run(4)
    past = rig.open(stream=False, parent=session.id, at=session.received - 30)
    rig.run(3)
    assert session.assigned.worker != owner and not session.closed
    assert past.assigned.next_index == past.spec.at
    assert "snapshots" not in rig.hub.counters


def test_records_that_do_not_fit_the_journal_give_way_to_snapshots():
    rig = rig_without_channels("a", "b", journal_bytes=2500)
    session = open_on(rig, "a")
    for _ in range(120):
        rig.run(0.25)
        assert rig.cluster.director.pools.first.lifecycle.sessions[session.id].can_rebuild
    rig.cluster.workers["a"].kill()
    rig.run(4)
    assert rig.hub.counters["snapshots"] and session.assigned.worker == "b" and not session.closed


class Plain(World):
    recovery, kept_records, record = "replay", None, Model.record


@pytest.mark.parametrize("declared_bytes", [0, 10**6])
def test_a_large_state_does_not_keep_a_small_one_from_its_snapshots(declared_bytes):
    profile = replace(PROFILE, state_bytes=declared_bytes)
    rig = Rig(profile, Plain, snapshot_bytes_per_s=1e4, journal_bytes=2000)
    rig.open(10**6)
    rig.run(8)
    small = rig.open(10)
    for _ in range(30):
        rig.run(1)
        assert rig.cluster.director.pools.first.lifecycle.sessions[small.id].can_rebuild


def test_admission_goes_by_the_sum_of_the_sizes():
    rig = Rig(replace(PROFILE, state_bytes=0, free_bytes=10_000), Plain)

    def outcome(nbytes):
        session = rig.open(nbytes, stream=False)
        rig.run(1)
        return session.closed.code if session.closed else "open"

    sizes = [6000, 100, 6000, 5000, 3000, 1000, 100]
    assert list(map(outcome, sizes)) == [
        *["open"] * 2,
        *["at_capacity"] * 2,
        "open",
        "at_capacity",
        "open",
    ]
    assert len(rig.cluster.workers["w0"].executor.states) == 4


class Growing(World):
    def step(self, states, inputs):
        return [(self.grown(state), output) for state, output in super().step(states, inputs)]

    def redo(self, states, records):
        return list(map(self.grown, super().redo(states, records)))

    def grown(self, state):
        return state | {"pad": np.zeros(min(len(state["pad"]) + 300, 14 * 300), np.uint8)}


def test_a_state_without_snapshots_is_measured_as_it_grows_and_as_it_is_rebuilt():
    rig = Rig(replace(PROFILE, state_bytes=0, free_bytes=10_000), Growing)
    parent = rig.open()
    rig.run(20)
    forks = []
    for _ in range(2):
        forks.append(rig.open(stream=False, parent=parent.id, at=parent.received))
        rig.run(3)
    assert forks[0].assigned and forks[1].closed.code == "at_capacity"
    assert (
        rig.cluster.director.pools.first.loads.totals(rig.hub.workers["w0"]).resident_bytes
        == 2 * 14 * 300
    )


class Caching(Plain):
    def export(self, state):
        return state["index"]

    def restore(self, exported):
        return self.open(6000, 0) | {"index": exported}


def test_what_a_snapshot_leaves_out_of_a_state_still_counts():
    rig = Rig(replace(PROFILE, state_bytes=0, free_bytes=10_000), Caching, snapshot_every_chunks=2)
    rig.open(6000)
    rig.run(5)
    second = rig.open(6000)
    rig.run(1)
    assert rig.hub.counters["snapshots"] and second.closed.code == "at_capacity"


def test_a_plain_state_that_only_names_its_memory_is_measured_through_export():
    class Slotted(World):
        def open(self, init, seed):
            return {"index": 0, "slot": 1}

        def export(self, state):
            return state | {"pad": np.zeros(6000, np.uint8)}

    rig = Rig(replace(PROFILE, state_bytes=0, free_bytes=10_000), Slotted)
    first, second = rig.open(), rig.open()
    rig.run(2)
    assert first.assigned and second.closed.code == "at_capacity"


def test_an_open_that_fills_its_header_costs_no_worker():
    rig = rig_without_channels("a")
    packet = Packet(bytes(16), 0, 0, new_spec(fingerprint="x" * 2**16))
    spare_bytes = MAX_HEADER_BYTES - len(Codec([]).encode(packet)[0])
    session = rig.open(fingerprint="x" * (2**16 + spare_bytes))
    rig.run(3)
    assert session.received and "worker_failures" not in rig.hub.counters
    assert not rig.cluster.director.pools.first.lifecycle.sessions[session.id].spec.fingerprint


@pytest.mark.parametrize(
    "change",
    [{"recovery": "replay"}, {"kept_records": (2, 6)}, {"forms": [Form(12, 4)]}],
    ids=lambda each: next(iter(each)),
)
def test_a_worker_that_would_misread_the_journals_is_turned_away(change):
    kinds = [World, type("World", (World,), change)]
    rig = rig_without_channels("a", model=lambda *arguments: kinds[0](*arguments))
    del kinds[0]
    rig.start_workers("b")
    assert [name for name, worker in rig.hub.workers.items() if worker.ready] == ["a"]
    assert rig.hub.counters["worker_failures"]
