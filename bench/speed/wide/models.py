"""Models that do no work, and the inputs and states that they are timed with."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tempoact.kernels.controls import WASD
from tempoact.kernels.model import Model, Tree

_JOINTS = {"joints": np.zeros(14), "grip": np.zeros(2, np.float32), "task": "fold the towel"}
_CAMERA = np.ones((720, 1280, 3), np.uint8)
INPUTS: dict[str, dict[str, Any]] = {
    "small": _JOINTS,
    "200 arrays": _JOINTS | {f"sensor{number}": np.zeros(6) for number in range(198)},
    "5.5 MB in": _JOINTS | {"left": _CAMERA, "right": _CAMERA},
    "5.5 MB out": _JOINTS | {"task": "look"},
}
STATES = {  # each is an `init`
    "small": {"leaves": 3, "leaf_bytes": 100},
    "200 MB": {"leaves": 50, "leaf_bytes": 4_000_000},
    "100,000 leaves": {"leaves": 100_000, "leaf_bytes": 64},
}


class Holder(Model):
    """Holds a state of the size that `init` asks for, and answers with constants."""

    rate = 50
    chunk_items = 8
    example_init = STATES["small"]
    example_inputs = (_JOINTS,)

    def __init__(self) -> None:
        self._actions = {"actions": np.ones((8, 14), np.float32)}
        self._video = {"video": np.ones((8, 360, 640, 3), np.uint8)}

    def open(self, init: Tree, seed: int) -> Tree:
        size = init or self.example_init
        return [np.ones(size["leaf_bytes"], np.uint8) for _ in range(size["leaves"])]

    def step(self, states: list[Tree], inputs: list[Tree]) -> Sequence[tuple[Tree, dict[str, Any]]]:
        outputs = [self._video if each["task"] == "look" else self._actions for each in inputs]
        return list(zip(states, outputs, strict=True))


class Still(Model):
    """A world for the page, which shows one picture."""

    rate = 12
    chunk_items = 3
    controls = WASD
    recovery, kept_records = "rebuild", (0, 1)  # the page saves only a model with records
    example_inputs = ({"keys": "W"},)

    def __init__(self, height: int, width: int) -> None:
        shades = np.add.outer(np.arange(height), np.arange(width)).astype(np.uint8)
        self._video = np.tile(shades[None, :, :, None], (self.chunk_items, 1, 1, 3))

    def open(self, init: Tree, seed: int) -> Tree:
        return {"seed": seed}

    def step(self, states: list[Tree], inputs: list[Tree]) -> Sequence[tuple[Tree, dict[str, Any]]]:
        return [(state, {"video": self._video}) for state in states]

    def record(self, state: Tree) -> Tree:
        return state

    def redo(self, states: list[Tree], records: list[Tree]) -> Sequence[Tree]:
        return records
