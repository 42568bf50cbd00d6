"""The model whose states are the rows."""

from typing import Any

from tempoact.kernels.model import Tree
from tempoact.sim.hash_chain import (
    FORMS,
    HashChain,
    PlannedError,
    RecordingHashChain,
    advance,
)

RESEED = (0, 0)  # as if it were a step's form


class Rows(HashChain):
    """It has slots, as a model with an arena has, and rows of two batch keys."""

    held = 0
    slots = max_batch = 0
    complaints: list[str]
    rejected: set[int]  # the values on which `check_input` has failed

    def reserve(self, slots: int) -> None:
        self.slots = slots

    def open(self, init: Tree, seed: int) -> Tree:
        return self._take(super().open(init, seed) | {"kind": seed % 2})

    def check_input(self, value: Tree) -> None:
        try:
            super().check_input(value)
        except PlannedError:
            self.rejected.add(value["value"])
            raise

    def restore(self, exported: Tree) -> Tree:
        return self._take(super().restore(exported))

    def close(self, state: Tree) -> None:
        self.held -= 1
        super().close(state)

    def reseed(self, state: Tree, seed: int) -> Tree:
        state["digest"][0] = advance(int(state["digest"][0]), [seed], RESEED)  # so twice shows
        return state

    def batch_key(self, state: Tree) -> Any:
        return super().batch_key(state), state["kind"]

    def step(self, states: list[Tree], inputs: list[Tree], form: Any = FORMS[0]) -> Any:
        if len(states) > self.max_batch or len({state["kind"] for state in states}) > 1:
            self.complaints.append("a batch is too large, or mixes keys")
        return super().step(states, inputs, form)

    def _take(self, state: Tree) -> Tree:
        self.held += 1
        if self.held > self.slots:
            self.complaints.append("a worker is over its slots")
        return state


class RecordingRows(Rows, RecordingHashChain):
    pass
