"""The demo model, which a test can halt inside any of its calls."""

import os
import time
from pathlib import Path

from tempoact.config import load_config
from tempoact.kernels.abot.model import AbotWorld


class GatedDemo(AbotWorld):
    """While the file PID-CALL is in `gates`, that process waits there, and says so in the file."""

    def __init__(self, gates):
        super().__init__(**load_config("demo").model_options)
        self._gates = Path(gates)

    def step(self, states, inputs, *form):
        results = super().step(states, inputs, *form)
        self._pass("step")
        return results

    def commit(self, states):
        self._pass("commit")
        super().commit(states)

    def export(self, state):
        self._pass("export")
        return super().export(state)

    def restore(self, exported):
        self._pass("restore")
        return super().restore(exported)

    def _pass(self, call):
        gate = self._gates / f"{os.getpid()}-{call}"
        if gate.exists():
            gate.write_text("reached")
        while gate.exists():
            time.sleep(0.01)
