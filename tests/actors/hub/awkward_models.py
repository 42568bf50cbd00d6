"""Models that are hard on their workers."""

import ctypes
import os
import time
from pathlib import Path

import numpy as np
from durable_models import Ledger

import tempoact


class Cursed(Ledger):
    """An `init` may name a method that then kills, or hangs, every worker that calls it."""

    def open(self, init, seed):
        return super().open(init, seed) | {"trigger": init or {}}

    def export(self, state):
        return _strike("export", state)

    def restore(self, exported):
        return _strike("restore", exported)

    def close(self, state):
        _strike("close", state)

    def check_input(self, value):
        while "until" in value and not Path(value["until"]).exists():
            time.sleep(0.05)

    def step(self, states, inputs):
        for value in inputs:
            ctypes.PyDLL(None).sleep(value.get("hold_gil_s", 0))
        return super().step(states, inputs)


def _strike(method, state):
    way = state["trigger"].get(method)
    if way == "exit":
        os._exit(7)
    if way == "hang":
        time.sleep(3600)
    return state | {"unsavable": object()} if way == "refuse" else state


class Cache:
    def __init__(self):
        self.tokens = []


class Growing(tempoact.Model):
    """Appends to an object in its state, as to a KV cache, and only then fails."""

    example_inputs = ({"token": 0},)

    def __init__(self):
        self.batches, self.checked = [], []

    def check_input(self, value):
        self.checked.append(value["token"])

    def open(self, init, seed):
        return {"cache": Cache()}

    def step(self, states, inputs):
        self.batches.append([each["token"] for each in inputs])
        while "until" in inputs[0] and not Path(inputs[0]["until"]).exists():
            time.sleep(0.01)
        for state, each in zip(states, inputs, strict=True):
            state["cache"].tokens.append(each["token"])
        if any(each["token"] < 0 for each in inputs):
            raise IndexError("past the context")
        return [(state, {"seen": list(state["cache"].tokens)}) for state in states]


class Video(tempoact.Model):
    rate = 1000
    CHUNK_BYTES = 2**20

    def open(self, init, seed):
        return {}

    def step(self, states, inputs):
        return [(state, {"frames": np.zeros((1, self.CHUNK_BYTES), np.uint8)}) for state in states]
