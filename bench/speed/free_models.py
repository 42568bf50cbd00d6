"""Models that cost nothing, so that only the runtime is measured."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tempoact.kernels.model import Model, Tree

VIDEO_SHAPE = (12, 480, 832, 3)  # a chunk of ABot-World: 14.4 MB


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


class FreeVideo(Free):
    def __init__(self) -> None:
        super().__init__()
        for name in ("video", "writable video"):
            self._outputs[name] = np.ones(VIDEO_SHAPE, np.uint8)
        self._outputs["video"].flags.writeable = False  # sent as it is, like a GPU's pinned copy
