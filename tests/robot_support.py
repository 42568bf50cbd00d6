"""A policy that a test can hold back, and whose actions say where they came from."""

import contextlib
import threading

import numpy as np
from support import PATIENCE_S, wait_for

import tempoact

HORIZON = 20


class Tracer(tempoact.Model):
    """Action `i` is [the observation's "x", the step that the action is for]."""

    rate = 200
    chunk_items = HORIZON
    recovery = "reopen"

    def __init__(self):
        self.received = []
        self.batches = []
        self._gate = threading.Semaphore(10**9)

    def hold(self):
        """From now on, a call returns only when it is released."""
        self._gate = threading.Semaphore(0)

    def release(self, calls=1):
        self._gate.release(calls)

    def open(self, init, seed):
        return {}

    def check_input(self, value):
        self.received.append(value)

    def step(self, states, inputs):
        self.batches.append(inputs)
        assert self._gate.acquire(timeout=PATIENCE_S)
        return [({}, self.output(each)) for each in inputs]

    def output(self, value):
        steps = value.get("control", {"step": 0})["step"] + np.arange(HORIZON)
        actions = np.stack([np.full(HORIZON, value["x"] * value.get("gain", 1.0)), steps], axis=1)
        return {"actions": actions, "gear": np.full(HORIZON, int(value["x"])), "note": "text"}


@contextlib.contextmanager
def connected(model, **config):
    with (
        tempoact.serve(model=model, **config) as runtime,
        tempoact.connect(runtime.address) as client,
    ):
        try:
            yield client
        finally:
            if isinstance(model, Tracer):
                model.release(1000)


def tick_until(loop, observation, condition):
    """Return the first tick that meets the condition."""
    return wait_for(lambda: condition(tick := loop.tick(observation)) and tick)
