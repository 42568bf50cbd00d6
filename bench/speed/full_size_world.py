"""Models with ABot-World's real sizes, which sleep where it would compute on a GPU."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from tempoact.kernels.model import Model, Tree

STATE_BYTES = 2_200_000_000
RECORD_BYTES = 449_280

_ARRAYS = 150
_STEP_S = 0.165  # for each session, as is a redo's time
_REDO_S = 0.033


class FullSizeWorld(Model):
    """Recovers from snapshots. With a `speedup`, chunks are that much shorter and smaller."""

    chunk_items = 12

    def __init__(self, state_bytes: int = STATE_BYTES, speedup: int = 1) -> None:
        self.rate = 12.0 * speedup
        self._array_bytes = state_bytes // _ARRAYS
        self._speedup = speedup
        self._frames = np.ones((self.chunk_items, 480 // speedup, 832, 3), np.uint8)

    def state_bytes(self) -> int:
        return _ARRAYS * self._array_bytes

    def open(self, init: Tree, seed: int) -> Tree:
        return {"chunk": 0, "cache": self._new_cache()}

    def step(self, states: list[Tree], inputs: list[Tree]) -> Sequence[tuple[Tree, dict[str, Any]]]:
        time.sleep(len(states) * _STEP_S / self._speedup)
        return [(each | {"chunk": each["chunk"] + 1}, {"frames": self._frames}) for each in states]

    def _new_cache(self) -> list[np.ndarray]:
        # Not zeros, whose pages would not be resident.
        return [np.ones(self._array_bytes, np.uint8) for _ in range(_ARRAYS)]


class RecordingWorld(FullSizeWorld):
    """Recovers from records. Like ABot-World, it allocates its states' memory when it loads."""

    recovery = "rebuild"
    kept_records = (2, 12)

    def reserve(self, slots: int) -> None:
        self._free_caches = [self._new_cache() for _ in range(slots)]

    def open(self, init: Tree, seed: int) -> Tree:
        return {"chunk": 0, "cache": self._free_caches.pop()}

    def restore(self, exported: Tree) -> Tree:
        cache = self._free_caches.pop()
        for target, source in zip(cache, exported["cache"], strict=True):
            np.copyto(target, source)
        return {"chunk": exported["chunk"], "cache": cache}

    def close(self, state: Tree) -> None:
        self._free_caches.append(state["cache"])

    def record(self, state: Tree) -> Tree:
        return {"chunk": state["chunk"] - 1, "latents": np.ones(RECORD_BYTES, np.uint8)}

    def redo(self, states: list[Tree], records: list[Tree]) -> Sequence[Tree]:
        time.sleep(len(states) * _REDO_S / self._speedup)
        pairs = zip(states, records, strict=True)
        return [state | {"chunk": record["chunk"] + 1} for state, record in pairs]
