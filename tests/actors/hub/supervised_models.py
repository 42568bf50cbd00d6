"""Models that get in a supervisor's way."""

import signal
import threading

from durable_models import Ledger


class NeverLoaded(Ledger):
    def load(self, device):
        threading.Event().wait()


class TakesSignals(Ledger):
    def __init__(self, takes):
        self._takes = takes

    def load(self, device):
        if self._takes == "handler":
            signal.signal(signal.SIGTERM, lambda *_: None)
        else:
            signal.set_wakeup_fd(-1)  # as asyncio does when its loop closes


class Versioned(Ledger):
    """Each output names the weights that made the state, and those that stepped it."""

    kept_records = (0, 1)

    def __init__(self, weights):
        self._weights = weights

    def fingerprint(self):
        return self._weights

    def open(self, init, seed):
        return super().open(init, seed) | {"made_by": self._weights}

    def step(self, states, inputs):
        return [
            (state, output | {"weights": [state["made_by"], self._weights]})
            for state, output in super().step(states, inputs)
        ]

    def record(self, state):
        return {"total": state["total"], "made_by": state["made_by"]}

    def redo(self, states, records):
        return [state | record for state, record in zip(states, records, strict=True)]
