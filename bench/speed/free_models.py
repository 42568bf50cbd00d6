"""Models that cost nothing, so that only the runtime is measured."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tempoact.kernels.model import Model, Tree

VIDEO_SHAPE = (12, 480, 832, 3)  # a chunk of ABot-World: 14.4 MB


def immutable(array: np.ndarray) -> np.ndarray:
    """A copy that is sent as it is, like a GPU's pinned copy."""
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


class Free(Model):
    """Answers with the constant array that the input names."""

    rate = 12
    chunk_items = 12
    example_inputs = ({"want": "small"},)

    def __init__(self) -> None:
        self._outputs = {"small": np.ones((12, 7), np.float32)}

    def open(self, init: Tree, seed: int) -> Tree:
        return {"seed": seed}

    def step(self, states: list[Tree], inputs: list[Tree]) -> Sequence[tuple[Tree, dict[str, Any]]]:
        return [
            (state, {"data": self._outputs[each["want"]]})
            for state, each in zip(states, inputs, strict=True)
        ]


class Sized(Free):
    """Makes outputs and records of these sizes, whatever its input."""

    def __init__(self, output_bytes: int, record_bytes: int) -> None:
        self._outputs = {"small": immutable(np.ones((12, output_bytes // 12), np.uint8))}
        self._latents = np.ones(record_bytes, np.uint8)


class SizedPolicy(Sized):
    recovery = "reopen"


class SizedWorld(Sized):
    recovery = "rebuild"
    kept_records = (2, 12)

    def record(self, state: Tree) -> Tree:
        return self._latents

    def redo(self, states: list[Tree], records: list[Tree]) -> Sequence[Tree]:
        return states
