"""A cheap model whose every output depends on all the inputs so far, and on their order."""

import os
import time
from collections import OrderedDict, defaultdict
from pathlib import Path

import numpy as np

import tempoact


def fold(total, add):
    return (total * 31 + add) % 2**61


class Ledger(tempoact.Model):
    """An input may bring a `fault`, which strikes always, or once if it names a `fuse` file."""

    rate = 50

    def open(self, init, seed):
        return {"total": seed, "ballast": np.zeros((init or {}).get("bytes", 8), np.uint8)}

    def check_input(self, value):
        if value.get("fault") == "exit in check":
            os._exit(7)
        if value.get("fault") == "refusal":
            raise ValueError("the check said no")

    def step(self, states, inputs):
        return [self._apply(state, value) for state, value in zip(states, inputs, strict=True)]

    def commit(self, states):
        if any(state.pop("doomed", False) for state in states):
            raise RuntimeError("the commit went wrong")

    def _apply(self, state, value):
        fault = value.get("fault") if _faults(value.get("fuse")) else None
        if fault == "exit":
            os._exit(7)
        if fault == "quit":  # which ends a worker that is a thread too
            raise SystemExit
        while fault == "hang" and not Path(value["fuse"]).exists():  # until the fuse is replaced
            time.sleep(0.05)
        total = fold(state["total"], value["add"])
        return state | {"total": total, "doomed": fault == "commit"}, {"total": np.array([total])}


def _faults(fuse):
    if fuse is None:
        return True
    try:
        Path(fuse).unlink()
    except FileNotFoundError:
        return False
    return True


class FromSnapshot(Ledger):
    recovery = "snapshot"


class Reopening(Ledger):
    recovery = "reopen"


class Unsavable(Ledger):
    def export(self, state):
        return {"generator": np.random.default_rng()}


class Fragile(Ledger):
    """Cannot load while the file `broken` exists, and notes the time of each attempt there."""

    def __init__(self, broken):
        self._broken = Path(broken)

    def load(self, device):
        if self._broken.exists():
            with self._broken.open("a") as attempts:
                print(time.monotonic(), file=attempts)
            raise RuntimeError("the weights are unreadable")


class Recency(tempoact.Model):
    """Its step needs the methods of the dicts in its state."""

    def open(self, init, seed):
        return {"recent": OrderedDict(), "counts": defaultdict(int)}

    def step(self, states, inputs):
        for state, word in zip(states, inputs, strict=True):
            state["counts"][word] += 1
            state["recent"][word] = np.ones(2)
            state["recent"].move_to_end(word)
        return [(each, {"recent": list(each["recent"]), **each["counts"]}) for each in states]


class OnTensors(Ledger):
    """Keeps its total in a tensor, so that a handoff uses a tensor channel."""

    def load(self, device):
        import torch

        self._torch, self._device = torch, device

    def export(self, state):
        total = self._torch.tensor(state["total"], device=self._device)
        return {
            "total": total,
            "ballast": self._torch.tensor(state["ballast"], device=self._device),
        }

    def restore(self, exported):
        return {"total": exported["total"].item(), "ballast": exported["ballast"].numpy(force=True)}
