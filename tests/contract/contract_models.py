"""A model as a user of the release would write it."""

import os

import numpy as np

import tempoact


def fold(total, add):
    return (total * 31 + add) % 2**40


class Tally(tempoact.Model):
    """Each output depends on all the inputs so far, and on their order."""

    rate = 200
    chunk_items = 8
    example_inputs = ({"add": 1},)

    def open(self, init, seed):
        if init == "bad":
            raise ValueError("the init is bad")
        # Large enough for a snapshot to travel in several pieces.
        return {"total": seed, "ballast": np.zeros(3 * 2**20 if init == "large" else 1, np.uint8)}

    def check_input(self, value):
        if "add" not in value:
            raise ValueError("an input needs 'add'")

    def step(self, states, inputs):
        return [self._apply(*pair) for pair in zip(states, inputs, strict=True)]

    def _apply(self, state, value):
        if "raise" in value:
            raise RuntimeError(value["raise"])
        if "crash" in value:
            os._exit(7)
        total = fold(state["total"], value["add"])
        output = {
            "total": total,
            "echo": value.get("echo"),
            "actions": np.full((self.chunk_items, 2), float(value["add"])),
            "frames": np.full((self.chunk_items, 16, 16, 3), total % 256, np.uint8),
        }
        return state | {"total": total}, tempoact.Final(output) if "end" in value else output


class Forgetful(Tally):
    recovery = "reopen"


class Rebuilding(Tally):
    """Written after the release, and served to programs that know nothing of records."""

    recovery = "rebuild"
    kept_records = (0, 1)

    def record(self, state):
        return state["total"]

    def redo(self, states, records):
        return [state | {"total": total} for state, total in zip(states, records, strict=True)]
