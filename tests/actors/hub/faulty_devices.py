"""Ledgers on a make-believe GPU, which after one fault fails every call, as a real one does."""

from durable_models import Ledger, _faults

FAULT = "CUDA error: device-side assert triggered\nFor debugging consider passing..."


class OnFaultyDevice(Ledger):
    """An input with `fault_in` arms a fault for that method's next call on its session."""

    def __init__(self):
        self.device = {"failed": False}

    def warm_up(self, max_batch, cuda_graphs):
        self.fast_paths = {"linear": "fp8", "batch": max_batch}

    def open(self, init, seed):
        self._launch("open", init or {})
        return super().open(init, seed)

    def step(self, states, inputs):
        for value in inputs:
            if "raise" in value:
                raise RuntimeError(value["raise"])
            try:
                self._launch("step", value)
            except RuntimeError as error:
                raise ValueError("the model wraps its errors") from error
        armed = [state | {"armed": value} for state, value in zip(states, inputs, strict=True)]
        return super().step(armed, inputs)

    def commit(self, states):
        for state in states:
            self._launch("commit", state["armed"])

    def export(self, state):
        self._launch("export", state.get("armed", {}))
        return state

    def restore(self, exported):
        self._launch("restore", exported.get("armed", {}))
        return exported

    def close(self, state):
        self._launch("close", state.get("armed", {}))

    def _launch(self, method, value):
        if value.get("fault_in") == method and _faults(value.get("once")):
            self.device["failed"] = True
        if self.device["failed"]:
            raise RuntimeError(FAULT)
