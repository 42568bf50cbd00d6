"""What the runtime keeps right for a model without examples, which no trial has seen."""

from contextlib import contextmanager

import checked_models as models
import numpy as np
import pytest

import tempoact
from tempoact.actors.messages import local
from tempoact.actors.worker.executor import Executor
from tempoact.kernels.device.backends import Device
from tempoact.runtime.loading import describe_model
from tempoact.transport.wire.payload import pack

PUSH = {"push": 1.0}


@contextmanager
def serving(model, **settings):
    model.example_inputs = ()
    with (
        tempoact.serve(model=model, **settings) as runtime,
        tempoact.connect(runtime.address) as client,
    ):
        yield client


def in_the_state(model, state):
    state["total"] += 1
    return state["total"]


def on_the_model(model, state):
    model.totals[state["slot"]] += 1
    return model.totals[state["slot"]]


def nowhere(model, state):
    return 1


class Quiet:
    """An executor's driver that only collects what it says."""

    def __init__(self):
        self.said = []
        self.emit, self.now = self.said.extend, lambda: 0.0


@pytest.mark.parametrize("count", [in_the_state, on_the_model, nowhere])
def test_a_failed_batch_is_retried_only_if_it_is_seen_to_have_changed_nothing(count):
    class Counting(tempoact.Model):
        def __init__(self):
            self.totals = [0, 0]

        def open(self, init, seed):
            return {"total": 0, "slot": seed}

        def step(self, states, inputs):
            totals = [count(self, state) for state in states]
            return [(s, {"n": n + x}) for s, n, x in zip(states, totals, inputs, strict=True)]

    model, driver = Counting(), Quiet()
    executor = Executor(model, Device(), driver, describe_model(model), 2**20)
    tasks = [local.Task("good", "good", pack(0)), local.Task("bad", "bad", pack("text"), seed=1)]
    for task in tasks:
        executor.handle(local.Run("open", [task]))
    executor.handle(local.Run("step", tasks))
    _, outcome = (type(message) for to, message in driver.said if to == "good")
    assert outcome is (local.Stepped if count is nowhere else local.Broken)


@pytest.mark.parametrize("steps_first", [False, True])
def test_sessions_that_share_an_array_from_open_get_an_error(steps_first):
    with serving(models.SharesFromOpen()) as client:
        first = client.open()
        if steps_first:
            first.step(PUSH)
            first.close()
        with pytest.raises(tempoact.Error, match=r"the same state\['speed'\].*model_error"):
            client.open().step(PUSH)


def test_sessions_may_share_what_no_step_changes():
    with serving(models.Busy()) as client:
        first, second = (client.open(seed=0) for _ in range(2))
        assert first.step(PUSH).data["at"].tolist() == second.step(PUSH).data["at"].tolist()


def test_a_view_follows_its_array_through_a_move_and_a_save(tmp_path):
    with serving(models.Viewing(), workers=2) as client:
        session = client.open()
        session.step(PUSH)
        client.migrate(session.id, "w1" if session.worker == "w0" else "w0")
        session.step(PUSH)
        session.save(tmp_path / "save")
        chunk = client.restore(tmp_path / "save").step(PUSH)
    assert chunk.data["at"].tolist() == [[3, 3]] and chunk.reset is None


@pytest.mark.parametrize(
    ("declared", "shape", "is_refused"),
    [
        ({"rate": 12}, (7,), True),
        ({"chunk_items": 4}, (5, 2), True),
        ({"chunk_items": 4}, (4, 9), False),
        ({}, (32, 32, 3), True),
        ({}, (7,), False),
    ],
)
def test_an_output_with_more_items_than_a_chunk_is_an_error(declared, shape, is_refused):
    methods = {
        "open": lambda *_: 0,
        "step": lambda _, states, __: [(each, {"x": np.zeros(shape)}) for each in states],
    }
    with serving(type("Odd", (tempoact.Model,), methods | declared)()) as client:
        if is_refused:
            with pytest.raises(tempoact.Error, match=r"Add the item axis.*model_error"):
                client.open().step(None)
        else:
            assert client.open().step(None).data["x"].shape == shape
