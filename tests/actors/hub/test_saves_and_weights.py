"""A save goes on with the weights that made it, or its client is told."""

import numpy as np
import pytest

import tempoact


class Scaled(tempoact.Model):
    kept_records = (0, 1)

    def __init__(self, by):
        self.by = np.array([by])

    def open(self, init, seed):
        return np.zeros(1)

    def step(self, states, inputs):
        return [(state + self.by, {"total": state + self.by}) for state in states]

    def record(self, state):
        return state

    def redo(self, states, records):
        return records


class Released(Scaled):
    def fingerprint(self):
        return "Scaled"  # as both releases had it


@pytest.fixture(scope="module")
def client():
    pools = {str(by): {"model": Scaled, "model_options": {"by": by}} for by in (1, 10)}
    with tempoact.serve(models=pools) as runtime, tempoact.connect(runtime.address) as client:
        yield client


def save(client, path, compact, **options):
    with client.open(**options) as session:
        session.step(None)
        session.save(path, compact=compact)


@pytest.mark.parametrize("compact", [False, True])
def test_a_save_finds_its_own_weights_and_no_others(client, tmp_path, compact):
    save(client, tmp_path / "save", compact, model="10")
    chunk = client.restore(tmp_path / "save").step(None)
    assert (chunk.data["total"][0], chunk.reset) == (20, None)
    with pytest.raises(tempoact.Error, match=r"another model.*bad_snapshot"):
        client.restore(tmp_path / "save", model="1")


@pytest.mark.parametrize("compact", [False, True])
def test_a_save_that_names_only_a_class_opens_and_says_so_once(client, tmp_path, compact):
    with tempoact.serve(model=Released(10)) as runtime, tempoact.connect(runtime.address) as old:
        save(old, tmp_path / "save", compact)
    session = client.restore(tmp_path / "save", model="10")
    session.save(tmp_path / "again")
    for each in (session, client.restore(tmp_path / "again")):
        chunks = [each.step(None) for _ in range(2)]
        assert [(x.data["total"][0], x.reset) for x in chunks] == [(20, "rebuilt"), (30, None)]
