"""Stores of every format still open, and their sessions go on. The models here must not change.

`store-v1` was copied from under three running servers, one for each model. Each session began with
its name as `init` and the seed 7, and then took the steps that its log shows.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
from store_support import SQLiteStore, refused, serving

import tempoact

V1 = Path(__file__).parents[1] / "fixtures/store-v1"


class Diary(tempoact.Model):
    """Its state is too large for an entry to hold, so only a true replay brings it back."""

    rate = 100
    forms = (tempoact.Form(1, 4), tempoact.Form(1, 2))

    def open(self, init, seed):
        return {"log": [f"{init} {seed}"], "sums": np.arange(1200, dtype=np.int64) + seed}

    def step(self, states, inputs, form=(1, 4)):
        words = [x.get("word", "".join(x.get("events", ()))) + str(form[1]) for x in inputs]
        states = self._add(states, words)
        return [(x, {"log": " ".join(x["log"]), "sum": int(x["sums"].sum())}) for x in states]

    def fingerprint(self):
        return "diary"

    def _add(self, states, words):
        pairs = zip(states, words, strict=True)
        return [{"log": [*state["log"], word], "sums": state["sums"] + 1} for state, word in pairs]


class RecordedDiary(Diary):
    def record(self, state):
        return np.frombuffer(state["log"][-1].encode(), np.uint8)

    def redo(self, states, records):
        return self._add(states, [record.tobytes().decode() for record in records])

    def fingerprint(self):
        return "recorded diary"


class RebuiltDiary(RecordedDiary):
    recovery = "rebuild"
    kept_records = (1, 2)

    def fingerprint(self):
        return "rebuilt diary"


@pytest.fixture
def copy(tmp_path):
    return SQLiteStore(Path(shutil.copytree(V1, tmp_path / "store")))


def check_next(session, index, log, reset=None):
    chunk = session.step({"word": "z"})
    steps = len(log.split()) - 1
    assert (chunk.index, chunk.reset) == (index, reset)
    assert chunk.data == {"log": f"{log} z4", "sum": sum(range(1200)) + 1200 * (7 + steps)}


def test_sessions_go_on_from_their_inputs_and_snapshots(copy):
    with serving(copy, Diary) as client:
        assert client.names() == ["ended", "inputs", "pieces", "rebuilt", "records", "安"]
        check_next(client.open(name="inputs"), 3, "inputs 7 a4 rain4 c2")
        check_next(client.open(name="pieces"), 3, "pieces 7 a4 b4 c4")  # a snapshot, then "c"
        check_next(client.open(name="安"), 2, "pieces 7 a4 b4")  # a fork, which is parked
        with refused("closed", "ended the stream"):
            client.open(name="ended")


def test_a_session_goes_on_and_back_by_its_records(copy):
    with serving(copy, RecordedDiary) as client:
        session = client.open(name="records")
        check_next(session.fork(at=1), 1, "records 7 a4")
        check_next(session, 3, "records 7 a4 rain4 c2")


def test_a_session_is_rebuilt_from_its_kept_records(copy):
    with serving(copy, RebuiltDiary) as client:
        check_next(client.open(name="rebuilt"), 50, "rebuilt 7 0-4 48-4 49-4", "rebuilt")


def test_a_store_of_version_1_knows_its_size_and_takes_new_names(copy):
    [(nbytes,)] = copy.run("SELECT SUM(nbytes) FROM tempoact_sessions")
    with serving(copy, Diary, store_bytes=nbytes) as client:
        with refused("at_capacity", f"holds {nbytes} bytes"):
            client.open(name="new")
        client.delete("pieces")
        check_next(client.open("new", seed=7, name="new"), 0, "new 7")


def test_an_unknown_format_is_refused_and_left_as_it_is(copy):
    copy.run("UPDATE tempoact_format SET version = 2")
    before = copy.file.read_bytes()
    with serving(copy, Diary) as client:
        for call in (client.names, lambda: client.open(name="inputs"), lambda: client.delete("安")):
            with refused("unsupported_version", "the format 2; this release reads 1"):
                call()
        check_next(client.open("unnamed", seed=7), 0, "unnamed 7")
    assert copy.file.read_bytes() == before
