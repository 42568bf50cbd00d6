"""A policy that a test can hold back, and whose actions say where they came from."""

import contextlib
import threading
import time

import numpy as np

import tempoact

HORIZON = 20
PATIENCE_S = 30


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


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.002)
    return result


def tick_until(loop, observation, condition):
    """Return the first tick that meets the condition."""
    return wait_until(lambda: condition(tick := loop.tick(observation)) and tick)
