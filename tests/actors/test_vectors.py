"""A vector's rows are as its client last saw them, or it is told. Under the virtual clock."""

from collections import OrderedDict, defaultdict
from dataclasses import replace

import numpy as np
import pytest
import torch
from simulated_rig import FAST, Rig
from test_changed_states import (
    Counting,
    InObjects,
    LossyExport,
    OnSelf,
    Play,
    Random,
    RandomUnseen,
    Recording,
    Sum,
)

from tempoact.actors.worker.vectors.digests import digest_all
from tempoact.kernels.state.digests import digest
from tempoact.kernels.state.small import pack_small, unpack_small
from tempoact.sdk import operations, saves, vectors
from tempoact.sim.stand_in import StandIn

ROWS = 70
ODD_ROW = 67
LIGHT = replace(FAST, open_s=0.01, state_bytes=1000)


class Rounding(Sum):
    def gain(self, batch_size):
        return 1 + 1e-12 * batch_size


class OneRowUnseen(Sum):
    """One row has chance in it, which neither the examples nor any output show."""

    def open(self, init, seed):
        return super().open(1, seed) | {"is_odd": seed == ODD_ROW}

    def step(self, states, inputs):
        for state in (each for each in states if each["is_odd"]):
            state["pad"] = np.random.default_rng().random(1)
        return super().step(states, inputs)


class OneRowLost(OneRowUnseen):
    def export(self, state):
        return state | {"pad": np.zeros(1)}


class OneRowTied(Sum):
    """No copy keeps two arrays that overlap, unless a third holds both."""

    def open(self, init, seed):
        whole = np.zeros(3)
        tied = {"left": whole[:2], "right": whole[1:]} if seed == ODD_ROW else {}
        return super().open(1, seed) | tied


class FailingOnSelf(OnSelf):
    def step(self, states, inputs):
        results = super().step(states, inputs)
        if "fail" in inputs:
            raise RuntimeError("too late")
        return results


class Herd(Play):
    profile = LIGHT

    def open(self, init=None, **options):
        return Rig.open(self, init, rows=ROWS, **options)

    def step(self, session=None, value=None):
        session = session or self.session
        return self.finish(vectors.step(self.actor, session, vectors.pack_step(value)))

    def restored(self):
        file = saves.encode(self.finish(operations.save(self.actor, self.session, None, False)))
        return self.finish(operations.restore(self.actor, saves.decode(file), {}, is_vector=True))

    def copy(self, source=0):
        return self.finish(vectors.change(self.session, vectors.pack_copy(ROWS, source, 1, None)))

    def outcome(self, session=None):
        chunk = self.step(session)
        assert self.step(session).reset is None
        is_kept = np.array_equal(chunk.data.get("from"), self.last.data.get("to"))
        return chunk.reset or ("kept" if is_kept else "changed, untold")


@pytest.mark.parametrize(
    ("model", "repeats", "snapshot_every_chunks", "outcome"),
    [
        (Sum, True, 100, "kept"),
        (Sum, None, 2, "kept"),
        (Counting, None, 2, "kept"),
        (InObjects, None, 2, "kept"),
        (Rounding, True, 100, "kept"),  # a replay has the same batches
        (Random, False, 100, "rebuilt"),
        (Recording, False, 100, "rebuilt"),
        (RandomUnseen, None, 100, "rebuilt"),
        (OneRowUnseen, True, 100, "rebuilt"),
        (OnSelf, None, 3, "rebuilt"),
        (LossyExport, None, 3, "rebuilt"),
    ],
)
def test_a_crash(model, repeats, snapshot_every_chunks, outcome):
    herd = Herd(model, repeats=repeats, chunks=3, snapshot_every_chunks=snapshot_every_chunks)
    herd.crash()
    assert herd.outcome() == outcome


@pytest.mark.parametrize("way", [Herd.move, Herd.fork, Herd.restored])
@pytest.mark.parametrize(
    ("model", "repeats", "outcome"),
    [
        (Counting, None, "kept"),
        (Random, None, "kept"),
        (InObjects, None, "kept"),
        (OneRowLost, True, "rebuilt"),
        (OneRowTied, True, "rebuilt"),
        (OnSelf, None, "rebuilt"),
    ],
)
def test_a_move_or_a_copy_of_all_rows(model, repeats, outcome, way):
    herd = Herd(model, repeats=repeats, chunks=2)
    assert herd.outcome(way(herd)) == outcome


def test_a_copy_of_a_row_tells_what_it_lacks():
    assert Herd(Counting, chunks=1).copy().reset is None
    assert Herd(LossyExport, chunks=1).copy().errors[1].code == "model_error"
    tied = Herd(OneRowTied, chunks=1)
    assert (tied.copy().reset, tied.copy(ODD_ROW).reset) == (None, "rebuilt")
    herd = Herd(OnSelf, chunks=1)
    assert herd.copy().reset == herd.step().reset == "rebuilt"


def test_a_retry_that_repeats_what_the_model_keeps_is_told():
    chunk = Herd(FailingOnSelf, chunks=1).step(value=["fail", *["go"] * (ROWS - 1)])
    assert (list(chunk.errors), chunk.reset) == ([0], "rebuilt")


def test_a_long_step_neither_stalls_a_stream_nor_is_late():
    rig = Rig(LIGHT, workers=1)
    stream, vector = rig.open(), rig.open(stream=False, rows=ROWS)
    rig.run(10)
    rig.submit(vector, "step", {"do": "step", "value": None})
    rig.run(20)
    [chunk] = rig.actor.chunks[vector.id]
    assert chunk.compute_s > 3 * FAST.chunk_items / FAST.rate
    assert min(rig.credits_s(stream)) > 0
    assert not any(count for name, count in rig.hub.counters.items() if "late" in name)


def test_a_long_snapshot_does_not_stall_a_stream():
    class SlowExport(StandIn):
        def export(self, state):
            self._spend(LIGHT.chunk_items / LIGHT.rate / 10)
            return state

    rig = Rig(LIGHT, SlowExport, workers=1)
    stream, vector = rig.open(), rig.open(stream=False, rows=ROWS)
    rig.run(10)
    fork = rig.open(stream=False, rows=ROWS, parent=vector.id)
    rig.run(20)
    assert fork.assigned and min(rig.credits_s(stream)) > 0


LEAVES = {
    "a number": lambda x: x,
    "an array": lambda x: np.full((2, 3), x).T,
    "a ragged array": lambda x: np.ones(x),
    "a large array": lambda x: np.full(2**16, x),
    "a scalar of NumPy's": np.float32,
    "a tensor": lambda x: torch.full((2, 3), x).T,
    "a slice of a tensor": lambda x: torch.arange(12).view(3, 4)[:, x % 4 :: 4],
    "an empty tensor": lambda x: (torch.ones(0), x),
    "a conjugate": lambda x: torch.full((2,), x * 1j).conj(),
    "bfloat16": lambda x: torch.full((2,), x, dtype=torch.bfloat16),
    "nested": lambda x: [(np.ones(1), {"deep": [[[x]]]})],
    "other keys": lambda x: {str(x): 0},
    "an ordered dict": lambda x: OrderedDict(x=x),
    "a default dict": lambda x: defaultdict(int, x=x),
}


@pytest.mark.parametrize("kind", LEAVES)
def test_a_digest_of_rows_shows_any_change_but_no_snapshot(kind):
    def rows(*numbers):
        return [{"value": LEAVES[kind](x), "name": "row"} for x in numbers]

    def of(states):
        return digest_all(states, lambda state: digest(state, lambda _: False))

    assert len({of(rows(1, 2, 3)), of(rows(1, 2, 4)), of(rows(2, 1, 3))}) == 3
    copies = [unpack_small(pack_small(state, 2**30), "cpu") for state in rows(1, 2, 3)]
    assert of(copies) == of(rows(1, 2, 3))
