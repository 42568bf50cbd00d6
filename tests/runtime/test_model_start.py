"""What a worker makes of a model as it starts."""

import random
from collections import deque

import numpy as np
import pytest
from support import Adder

import tempoact
from tempoact.config import Config
from tempoact.kernels.device.backends import Device
from tempoact.runtime.loading import bring_up
from tempoact.transport.wire.payload import unpack

ONE = {"add": 1}


def start(model):
    return bring_up(model, Device(), Config(model="", max_batch=2), None).ready


def adder(**attributes):
    return type("Odd", (Adder,), attributes)()


def test_a_model_whose_optional_attributes_are_all_none_is_served():
    names = "rate chunk_items recovery example_init example_inputs init_fields fast_paths graphs"
    with (
        tempoact.serve(model=adder(**dict.fromkeys(names.split()))) as runtime,
        tempoact.connect(runtime.address) as client,
    ):
        assert client.open(seed=2).step(ONE).data["values"].tolist() == [3]
        assert client.describe() == {"example_init": None, "example_inputs": [], "init_fields": []}


@pytest.mark.parametrize(
    ("name", "given", "read"),
    [
        ("example_inputs", ONE, [ONE]),
        ("example_inputs", iter([ONE, ONE]), [ONE, ONE]),
        ("example_inputs", deque([ONE]), [ONE]),
        ("example_inputs", property(lambda _: None), []),
        ("example_inputs", property(lambda _: (ONE,)), [ONE]),
        ("init_fields", "prompt", ["prompt"]),
        ("init_fields", {"prompt"}, ["prompt"]),
        ("init_fields", {"prompt": str, "image": None}, ["prompt", "image"]),
    ],
)
def test_an_attribute_may_take_any_ordinary_form(name, given, read):
    assert unpack(start(adder(**{name: given})).model.about)[name] == read


def test_examples_may_be_the_rows_of_an_array():
    model = adder(
        example_inputs=np.ones((3, 2)), step=lambda _, states, __: [(s, {}) for s in states]
    )
    assert len(unpack(start(model).model.about)["example_inputs"]) == 3


def test_a_value_in_place_of_a_method_is_named():
    with pytest.raises(tempoact.Error, match=r"Odd\.state_bytes must be a method"):
        start(adder(state_bytes=1024))


class Holder:
    def __init__(self, held):
        self.held = held


def stepping(state, advance):
    class Stepping(tempoact.Model):
        example_inputs = (1, 2)

        def open(self, init, seed):
            return state()

        def step(self, states, inputs):
            return [(each, {"y": advance(each, x)}) for each, x in zip(states, inputs, strict=True)]

    return Stepping()


def remember_the_last(state, value):
    last, state["last"] = state["last"], value
    return last


def grow_a_tensor(state, value):
    import torch

    state.held = torch.cat([torch.as_tensor(state.held), torch.ones(1)]).bfloat16()


@pytest.mark.parametrize(
    ("state", "advance", "in_place"),
    [
        (list, list.append, True),
        (lambda: deque(maxlen=9), deque.append, True),
        (lambda: np.zeros(3), lambda state, x: np.add(state, x, out=state)[0], True),
        (lambda: Holder([]), lambda state, x: state.held.append(x), True),
        (lambda: Holder([]), grow_a_tensor, True),
        (np.random.default_rng, lambda state, _: state.random(), True),
        (lambda: {"last": 0}, remember_the_last, True),
        (dict, lambda state, x: state.update(scratch=x), False),
        (lambda: Holder(np.ones(3)), lambda *_: random.random(), False),
    ],
)
def test_the_examples_show_whether_a_step_can_be_retried(state, advance, in_place):
    assert start(stepping(state, advance)).model.retries is not in_place


@pytest.mark.parametrize("state", [dict, lambda: Holder(1)])
def test_a_state_that_cannot_be_exported_is_warned_of(state, caplog):
    start(stepping(state, lambda *_: 0))
    warned = "cannot be saved, forked, moved or snapshotted: state is a Holder" in caplog.text
    assert warned is (state is not dict)


class Prefilling(tempoact.Model):
    """Exports its tokens alone, and its output does not show its cache."""

    example_inputs = (1,)

    def open(self, init, seed):
        return {"tokens": [], "cache": []}

    def step(self, states, inputs):
        for state in states:
            state["cache"].append(1)
        return [(state | {"tokens": [*state["tokens"], 1]}, {}) for state in states]

    def export(self, state):
        return state["tokens"]

    def restore(self, exported):
        return {"tokens": exported, "cache": list(exported)}


class InSlots(tempoact.Model):
    example_inputs = (1,)

    def __init__(self):
        self.lengths = []

    def open(self, init, seed):
        self.lengths.append(0)
        return len(self.lengths) - 1

    def step(self, states, inputs):
        for slot in states:
            self.lengths[slot] += 1
        return [(slot, {"length": self.lengths[slot]}) for slot in states]

    def export(self, state):
        raise NotImplementedError


@pytest.mark.parametrize("kind", [Prefilling, InSlots])
def test_a_cache_that_no_export_shows_is_found_too(kind):
    start(model := kind())
    assert model.steps_in_place


def test_a_state_may_be_a_dict_whose_keys_are_its_attributes():
    class Dotted(dict):
        __getattr__ = dict.__getitem__

    start(model := stepping(lambda: Dotted(a=[]), lambda state, x: state.a.append(x)))
    assert model.steps_in_place


def test_a_trial_that_fails_is_a_warning(caplog):
    class Opaque(dict):
        def items(self):
            raise NotImplementedError

    start(stepping(lambda: Holder(Opaque()), lambda *_: 0))
    assert "could not be tried on its examples: NotImplementedError" in caplog.text


@pytest.mark.parametrize("init", [None, {}, {"map": None}, "map"])
def test_a_new_session_without_a_required_field_is_refused_with_the_cure(init):
    model = adder(required_init_fields="map", batch_key=lambda *_: None)
    with tempoact.serve(model=model) as runtime, tempoact.connect(runtime.address) as client:
        assert client.describe()["required_init_fields"] == ["map"]
        with pytest.raises(tempoact.Error, match=r'without "map".*client\.open') as caught:
            client.open(init)
        assert caught.value.code == "bad_input"
        assert client.open({"map": 0}, seed=2).step(ONE).data["values"].tolist() == [3] * 4
