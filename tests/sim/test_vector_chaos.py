import re

import pytest

from tempoact.actors.hub.pools.adoption import Adoption
from tempoact.actors.pieces import Snapshot
from tempoact.actors.worker.vectors.rows import Rows
from tempoact.actors.worker.vectors.turn import Turn
from tempoact.sim.vectors.scenario import VectorScenario

BUGS = {
    "a failed batch that is retried as it is": (Turn, "_put_back", lambda *_: None),
    "a fork that loses its seed": (Snapshot, "reseeded", lambda self, _: self),
    "a reset that repeats a seed": (Rows, "next_seed", lambda self, row: self.seed + row),
}


pytestmark = pytest.mark.usefixtures("without_warnings")


@pytest.mark.parametrize("seed", range(6))
def test_the_invariants_hold_for_vectors(seed, monkeypatch):
    if seed % 2:  # so that even the copy of a small vector has slices
        monkeypatch.setattr("tempoact.actors.worker.vectors.runner._SLICE_ROWS", 1)
    assert VectorScenario(seed).run()["rows stepped"] > 0


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_in_vectors_is_caught(monkeypatch, bug):
    monkeypatch.setattr(*BUGS[bug])
    for seed in range(50):
        try:
            VectorScenario(seed).run()
        except AssertionError as failure:
            if re.search("another state|came back as", str(failure)):
                return
    pytest.fail("no run complained of a wrong state")


def test_a_hub_that_adopts_no_vector_is_caught(monkeypatch):
    monkeypatch.setattr(Adoption, "_pair", lambda *_: None)
    scenarios = (VectorScenario(seed) for seed in range(50))
    with pytest.raises(AssertionError, match="lost for no cause"):
        for scenario in (each for each in scenarios if "kill hub" in each._faults):
            scenario.run()
