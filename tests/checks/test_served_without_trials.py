"""What the runtime keeps right for a model without examples, which no trial has seen."""

from contextlib import contextmanager

import checked_models as models
import numpy as np
import pytest

import tempoact
from tempoact.actors.messages import local
from tempoact.actors.worker.executor import Executor
from tempoact.config import Config
from tempoact.kernels.device.backends import Device
from tempoact.runtime.describing import describe_model
from tempoact.runtime.loading import bring_up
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

    model = Counting()
    outcome = outcome_beside_a_failure(model, describe_model(model), 0)
    assert outcome is (local.Stepped if count is nowhere else local.Broken)


def outcome_beside_a_failure(model, info, value):
    executor = Executor(model, Device(), driver := Quiet(), info, 2**20)
    good, bad = (local.Task(x, x, pack(value), seed=x == "bad") for x in ("good", "bad"))
    for work, tasks in [("open", [good]), ("open", [bad]), ("step", [good])]:
        executor.handle(local.Run(work, tasks))
    executor.handle(local.Run("step", [good, local.Task("bad", "bad", pack("text"))]))
    return [type(message) for to, message in driver.said if to == "good"][-1]


@pytest.mark.parametrize("value", [1, 100])
@pytest.mark.parametrize(
    ("pad", "declared"),
    [
        (0, {}),
        (9999, {}),
        (0, {"recovery": "reopen"}),
        (0, {"commit": lambda *_: None}),
        (0, {"export": lambda _, state: dict(state)}),
        (0, {"steps_in_place": False}),
    ],
)
def test_a_step_in_place_that_the_examples_do_not_show_is_not_applied_twice(pad, declared, value):
    class Sometimes(tempoact.Model):
        example_inputs = (1,)

        def open(self, init, seed):
            return {"large": 0, "pad": np.zeros(pad)}

        def step(self, states, inputs):
            for state, each in zip(states, inputs, strict=True):
                state["large"] += each > 9
            return [(state, {"large": state["large"]}) for state in states]

    model = type("Declared", (Sometimes,), declared)()
    info = bring_up(model, Device(), Config(model="", max_batch=2), None).ready.model
    outcome = outcome_beside_a_failure(model, info, value)
    assert outcome is (local.Stepped if value == 1 else local.Broken)


SHARING = [models.SharesFromOpen, models.SharesAView, models.SharesATensor]
SHARING += [models.SharesFromACache, models.SharesInAnObject]


@pytest.mark.parametrize(
    ("kind", "steps_first"),
    [(kind, x) for kind in SHARING for x in (False, True)] + [(models.SharesALateList, False)],
)
def test_sessions_that_share_memory_from_open_get_an_error(kind, steps_first):
    with serving(kind()) as client:
        first = client.open()
        if steps_first:
            first.step(PUSH)
            first.close()
        with pytest.raises(tempoact.Error, match=r"the same state\['speed'\].*model_error"):
            client.open().step(PUSH)


@pytest.mark.parametrize("kind", [models.Busy, models.DealsOutColumns])
def test_sessions_may_share_what_no_step_of_another_changes(kind):
    with serving(kind()) as client:
        first, second = (client.open(seed=0) for _ in range(2))
        assert first.step(PUSH).data["at"].tolist() == second.step(PUSH).data["at"].tolist()


@pytest.mark.parametrize("kind", models.UNSEEN_LOSSES)
def test_what_a_copy_loses_is_told(kind):
    with serving(kind()) as client:
        (session := client.open()).step(PUSH)
        assert session.fork().step(PUSH).reset == "rebuilt"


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
