"""A state is as its client last saw it, or the next chunk says so. Under the virtual clock."""

import logging
import time
from collections import defaultdict
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
from simulated_rig import FAST, Rig

import tempoact
from tempoact.actors.hub.copies.moves import Moves
from tempoact.actors.messages import client
from tempoact.actors.messages.cluster import Made
from tempoact.kernels.model import Model
from tempoact.sdk import operations, saves
from tempoact.transport.wire.codec import transcode
from tempoact.transport.wire.payload import MAX_HEADER_BYTES, pack

LARGE = 20_000  # floats, which are too many for a journal's entry


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level(logging.WARNING, "tempoact.executor")


class Sum(Model):
    """Each output has the total before its step and after it."""

    def __init__(self, *_):
        pass

    def open(self, init, seed):
        return {"total": 0.0, "pad": np.zeros(init or 0)}

    def step(self, states, inputs):
        ends = [state["total"] + self.gain(len(states)) for state in states]
        return [
            (state | {"total": end}, self.show(state["total"], end))
            for state, end in zip(states, ends, strict=True)
        ]

    def gain(self, batch_size):
        return 1

    def show(self, start, end):
        return {"from": start, "to": end}


class Random(Sum):
    def __init__(self, *_):
        self.chance = np.random.default_rng()

    def gain(self, batch_size):
        return self.chance.random()


class RandomUnseen(Random):
    def show(self, start, end):
        return {}


class RandomOutput(Random):
    gain = Sum.gain

    def show(self, start, end):
        return {"from": start, "to": end, "sample": self.chance.random()}


class RandomAndExported(Random):
    def export(self, state):
        return [state["total"], state["pad"]]

    def restore(self, exported):
        return dict(zip(("total", "pad"), exported, strict=True))


class RandomWithCommit(Random):
    def commit(self, states):
        for state in states:
            state["pad"] += 1


class Rounding(Sum):
    def __init__(self, profile, chance, spend):
        self.spend = spend

    def gain(self, batch_size):
        self.spend(0.1)
        return 1 + 1e-12 * batch_size


class Counting(Sum):
    calls = 0

    def gain(self, batch_size):
        self.calls += 1
        return 1


class CountingAndTiming(Counting):
    def show(self, start, end):
        return {"from": start, "to": end, "at_ns": time.perf_counter_ns()}


class CountingIntoOutput(Counting):
    def show(self, start, end):
        return {"from": start, "to": end, "calls": self.calls + id(self)}


TOTALS = defaultdict(float)


def add_one(key):
    TOTALS[key] += 1
    return TOTALS[key]


class ThroughAHelper(Sum):
    def __init__(self, *_):
        TOTALS.clear()  # as in a new process

    def step(self, states, inputs):
        return [(state, self.show((end := add_one("all")) - 1, end)) for state in states]


class Reordered(Sum):
    def export(self, state):
        return state["pad"], state["total"]

    def restore(self, exported):
        return {"pad": exported[0], "total": exported[1]}


class OnSelf(Sum):
    def __init__(self, *_):
        self.totals = defaultdict(float)

    def open(self, init, seed):
        return seed

    def step(self, states, inputs):
        for key in states:
            self.totals[key] += 1
        return [(key, self.show(self.totals[key] - 1, self.totals[key])) for key in states]


class LossyExport(Sum):
    def export(self, state):
        return state["pad"]

    def restore(self, exported):
        return {"total": 0.0, "pad": exported}


class LossyExportOfLateData(Sum):
    example_inputs = (None,)

    def export(self, state):
        return state | {"total": min(state["total"], 5.0)}


class Cached(Sum):
    """What it loses makes no difference."""

    example_inputs = (None,)

    def step(self, states, inputs):
        return [(state | {"cache": 1}, output) for state, output in super().step(states, inputs)]

    def export(self, state):
        return {"total": state["total"], "pad": state["pad"]}


@dataclass
class Walker:
    path: tuple
    chance: np.random.Generator
    slot: int


class InObjects(Sum):
    taken = 0

    def open(self, init, seed):
        self.taken += 1
        return Walker((np.float64(0),), np.random.default_rng(seed), self.taken)

    def step(self, states, inputs):
        for each in states:
            each.path += (each.path[-1] + each.chance.random(),)
        return [(each, self.show(*each.path[-2:])) for each in states]

    def export(self, state):
        return list(map(float, state.path)), state.chance.bit_generator.state

    def restore(self, exported):
        state = self.open(None, 99)
        state.path, state.chance.bit_generator.state = exported
        return state

    def close(self, state):
        pass


class Recording(Random):
    def record(self, state):
        return state["total"]

    def redo(self, states, records):
        return [state | {"total": each} for state, each in zip(states, records, strict=True)]


class LossyRedo(Recording):
    def record(self, state):
        return round(state["total"], 1)


class LossyRedoWithCommit(LossyRedo):
    def commit(self, states):
        pass


class RecordingWithCommit(Recording):
    def commit(self, states):
        for state in states:
            state["pad"] = state["pad"] + 1

    def redo(self, states, records):
        self.commit(states := super().redo(states, records))
        return states


class Play(Rig):
    profile = FAST

    def __init__(self, model, pad=0, *, repeats=None, chunks=6, **settings):
        super().__init__(self.profile, model, workers=0, worker_timeout_s=0.5, **settings)
        self.cluster.repeats = repeats
        self.start_workers("a")
        self.session = self.open(pad, stream=False)
        self.last = [self.step() for _ in range(chunks)][-1]
        self.start_workers("b")

    def finish(self, operation):
        """Run one of the SDK's operations to its end."""

        def advance():
            try:
                next(operation)
            except StopIteration as end:
                return [end.value]
            except tempoact.Error as error:
                return [error]
            return []

        for _ in range(500):
            if ended := self.invoke(advance):
                if isinstance(ended[0], tempoact.Error):
                    raise ended[0]
                return ended[0]
            self.run(0.05)
        raise AssertionError("it never ended")

    def step(self, session=None):
        return self.finish(operations.step(session or self.session, operations.NOTHING, None))

    def crash(self):
        self.cluster.workers[self.session.assigned.worker].kill()
        self.run(3)

    def move(self):
        self.ask(client.Migrate(99, self.session.id, "b"))
        self.run(2)
        assert self.session.assigned.worker == "b"

    def move_in_pieces(self):
        self.cluster.channels.enabled = False
        self.move()

    def fork(self, at=None):
        return self.finish(operations.fork(self.actor, self.session, at))

    def restored(self, *, compact=False):
        file = saves.encode(self.finish(operations.save(self.actor, self.session, None, compact)))
        return self.finish(operations.restore(self.actor, saves.decode(file), {}))

    def outcome(self, session=None):
        chunk = self.step(session)
        assert self.step(session).reset is None
        is_kept = chunk.data.get("from") == self.last.data.get("to")
        return chunk.reset or ("kept" if is_kept else "changed, untold")


@pytest.mark.parametrize("snapshot_every_chunks", [4, 100])
@pytest.mark.parametrize(
    ("model", "pad", "repeats", "outcome"),
    [
        (Sum, LARGE, None, "kept"),
        (Counting, 0, None, "kept"),
        (CountingAndTiming, 0, None, "kept"),
        (CountingAndTiming, LARGE, None, "kept"),
        (CountingAndTiming, LARGE, False, "kept"),
        (CountingIntoOutput, 0, None, "rebuilt"),
        (CountingIntoOutput, LARGE, False, "rebuilt"),
        (InObjects, 0, None, "kept"),
        (Random, 0, None, "kept"),
        (Random, 0, True, "kept"),  # its examples did not show it
        (Random, 5000, False, "kept"),
        (Random, LARGE, False, "rebuilt"),
        (RandomUnseen, LARGE, None, "rebuilt"),
        (RandomWithCommit, 3, None, "kept"),
        (RandomOutput, 0, None, "kept"),
        (RandomAndExported, 0, False, "kept"),
        (RandomAndExported, 0, None, "rebuilt"),
        (Recording, LARGE, None, "kept"),
        (RecordingWithCommit, 3, None, "kept"),
        (LossyRedo, 0, None, "kept"),
        (LossyRedo, LARGE, None, "rebuilt"),
        (LossyRedoWithCommit, 0, None, "rebuilt"),
    ],
)
def test_a_crash(model, pad, repeats, outcome, snapshot_every_chunks):
    play = Play(model, pad, repeats=repeats, chunks=7, snapshot_every_chunks=snapshot_every_chunks)
    play.crash()
    assert play.outcome() == outcome


@pytest.mark.parametrize("model", [OnSelf, ThroughAHelper, LossyExport])
@pytest.mark.parametrize(("chunks", "outcome"), [(3, "kept"), (4, "rebuilt"), (5, "rebuilt")])
def test_what_a_snapshot_lacks_is_told_once_recovery_uses_it(model, chunks, outcome):
    play = Play(model, chunks=chunks, snapshot_every_chunks=4)
    play.crash()
    assert play.outcome() == outcome


@pytest.mark.parametrize(("pad", "outcome"), [(0, "kept"), (LARGE, "rebuilt")])
def test_rounding_in_another_batch(pad, outcome):
    play = Play(Rounding, pad)
    other = play.open(pad, stream=False)
    play.run(1)
    play.ask(client.Migrate(99, other.id, "a"))
    play.run(2)
    for _ in range(3):
        play.submit(other, "step")
    play.last = play.step()
    assert play.last.timing.batch_size == 2
    play.crash()
    assert play.outcome() == outcome


COPIES = [
    (Counting, None, "kept"),
    (CountingAndTiming, None, "kept"),
    (Reordered, None, "kept"),
    (Random, None, "kept"),
    (InObjects, None, "kept"),
    (Cached, None, "rebuilt"),
    (LossyExport, None, "rebuilt"),
    (LossyExportOfLateData, True, "rebuilt"),
    (OnSelf, None, "rebuilt"),
]


@pytest.mark.parametrize("way", [Play.move, Play.move_in_pieces, Play.fork, Play.restored])
@pytest.mark.parametrize(("model", "repeats", "outcome"), COPIES)
def test_a_move_or_a_copy(model, repeats, outcome, way):
    play = Play(model, repeats=repeats)
    assert play.outcome(way(play)) == outcome


@pytest.mark.parametrize(
    ("model", "snapshot_every_chunks", "outcome", "recoveries"),
    [
        (InObjects, 4, "kept", 0),
        (OnSelf, 4, "kept", 0),
        (LossyExport, 100, "kept", 1),
        (LossyExport, 4, "rebuilt", 1),
    ],
)
def test_a_suspension(model, snapshot_every_chunks, outcome, recoveries):
    play = Play(model, suspend_after_s=0.5, snapshot_every_chunks=snapshot_every_chunks)
    play.run(5)
    assert play.hub.counters["suspensions"] == 1
    assert play.outcome() == outcome
    assert play.hub.counters["recoveries"] == recoveries


def test_what_a_failed_step_has_written_is_no_loss():
    class Scratching(RecordingWithCommit):
        steps_in_place, fails = False, False

        def step(self, states, inputs):
            states[0]["scratch"] = 1
            if self.fails:
                raise ValueError("not now")
            del states[0]["scratch"]
            return super().step(states, inputs)

    play = Play(Scratching)
    Scratching.fails = True
    with pytest.raises(tempoact.Error, match="not now"):
        play.step()
    Scratching.fails = False
    play.last = play.step()
    play.crash()
    assert play.outcome() == "kept"


@pytest.mark.parametrize(("text_bytes", "pad"), [(8000, 8150), (65_400, 1000), (65_400, 8150)])
def test_evidence_fits_in_a_message_beside_the_largest_input(text_bytes, pad):
    class Wordy(Random):
        def show(self, start, end):
            return {"text": "x" * text_bytes}

    play = Play(Wordy, pad, repeats=False)
    heard = []
    play.world.taps[Made] = lambda _, made: heard.append(made)
    play.finish(operations.step(play.session, pack("x" * (MAX_HEADER_BYTES - 3)), None))
    [made] = heard
    assert transcode(made).record == made.record
    assert (len(made.record.evidence) > 8 * pad) == (text_bytes + 8 * pad < 100_000)


@pytest.mark.parametrize(("model", "reset"), [(Cached, None), (LossyExportOfLateData, "rebuilt")])
def test_only_a_difference_that_the_trials_have_met_and_passed_is_no_loss(model, reset):
    with tempoact.serve(model=model) as runtime, tempoact.connect(runtime.address) as user:
        session = user.open()
        for _ in range(30):
            session.step(None)
        assert session.fork().step(None).reset == reset


def test_the_log_names_the_cause(caplog):
    Play(LossyExport).move()
    assert "export and restore lose something" in caplog.text


def test_a_loss_is_told_though_the_hub_dies_as_it_commits(monkeypatch):
    play = Play(LossyExport)
    monkeypatch.setattr(Moves, "_commit", lambda *_: None)
    play.ask(client.Migrate(99, play.session.id, "b"))
    play.run(1)
    play.restart_hub()
    play.cluster.workers["a"].kill()
    play.run(5)
    assert play.hub.counters["adopted"] == 1 and play.session.assigned.worker == "b"
    assert play.outcome() == "rebuilt"


def recovering(how, kept=2):
    return type("Recovering", (Recording,), {"recovery": how, "kept_records": (0, kept)})


@pytest.mark.parametrize(
    ("model", "reset", "copy"),
    [
        *(
            (recovering(how), reset, copy)
            for how, reset in [("snapshot",) * 2, ("reopen",) * 2, ("rebuild", "rebuilt")]
            for copy in (Play.fork, Play.restored)
        ),
        (recovering("rebuild", 9), "rebuilt", partial(Play.fork, at=6)),
        (recovering("rebuild", 9), "rebuilt", partial(Play.restored, compact=True)),
        (Random, "rebuilt", Play.fork),
    ],
)
def test_a_copy_carries_a_reset_until_a_chunk_has_told_of_it(model, reset, copy):
    play = Play(model, LARGE)
    play.crash()
    parent, play.session = play.session, copy(play)
    assert play.outcome(play.fork()) == play.outcome() == reset
    play.session = parent
    assert play.step().reset == reset
    is_from_records = copy not in (Play.fork, Play.restored)  # which a lossy `redo` may change
    assert play.step(copy(play)).reset == ("rebuilt" if is_from_records else None)
