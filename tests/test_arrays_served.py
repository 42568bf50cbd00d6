"""Values that NumPy reads as arrays, through a server: as inputs, outputs and observations."""

import math

import numpy as np
import pytest
from test_arrays import KINDS, REFUSED, assert_plain, sample

import tempoact

pytestmark = pytest.mark.filterwarnings("ignore:the matrix subclass")


class Mirror(tempoact.Model):
    """Plays back `x`, or makes a value of the kind named by `make`."""

    chunk_items = 99

    def open(self, init, seed):
        return None

    def step(self, states, inputs):
        makers = KINDS | REFUSED
        return [
            (None, {"actions": makers[x["make"]](sample()) if "make" in x else x["x"][None]})
            for x in inputs
        ]


@pytest.fixture(scope="module", params=["thread", "process"])
def client(request):
    with (
        tempoact.serve(model=Mirror, isolation=request.param) as runtime,
        tempoact.connect(runtime.address) as client,
    ):
        yield client


@pytest.mark.parametrize("kind", KINDS)
def test_it_is_an_input_and_an_output_whose_rows_are_counted(client, kind):
    with client.open() as session:
        assert_plain(session.step({"x": KINDS[kind](sample())}).data["actions"][0], kind)
        chunk = session.step({"make": kind})
    assert_plain(chunk.data["actions"], kind)
    assert chunk.items == len(chunk.data["actions"])


@pytest.mark.parametrize("kind", KINDS)
def test_it_is_an_observation(client, kind):
    with client.control(max_age=math.inf) as loop:
        loop.prime({"x": KINDS[kind](sample()), "task": np.array(["wave"])})
        assert_plain(loop.tick({"x": sample()}).action, kind)


@pytest.mark.parametrize("words", REFUSED)
def test_what_would_change_is_refused_as_an_output_and_as_an_observation(client, words):
    with client.open() as session, pytest.raises(tempoact.Error, match=words) as caught:
        session.step({"make": words})
    assert caught.value.code == "model_error"
    with client.control() as loop:
        error = loop.tick({"x": REFUSED[words](sample())}).error
    assert (error.code, "observation" in error.message) == ("bad_input", True)
