"""A hash chain of every input. It also shows its latest inputs, for chunks that nobody received."""

from collections.abc import Sequence
from hashlib import blake2b
from typing import Any

import numpy as np

from tempoact.kernels.model import Model, Tree

_RECENT_CHUNKS = 32
_BALLAST_BYTES = 3 * 2**19  # in every tenth state, whose snapshots then take several commits


def advance(digest: int, line: str) -> int:
    """A line has the values that one chunk applied."""
    text = f"{digest} {line}"
    return int.from_bytes(blake2b(text.encode(), digest_size=7).digest(), "little")


class Chain(Model):
    rate = 50

    def open(self, init: Tree, seed: int) -> Tree:
        ballast = np.ones(0 if seed % 10 else _BALLAST_BYTES, np.uint8)
        return {"digest": seed, "recent": "", "ballast": ballast}

    def step(self, states: list[Tree], inputs: list[Tree]) -> Sequence[tuple[Tree, dict[str, Any]]]:
        values = [[*each.get("events", ()), *each.get("values", ())] for each in inputs]
        stepped = map(_apply, states, [" ".join(map(str, each)) for each in values])
        return [(each, {"digest": each["digest"], "recent": each["recent"]}) for each in stepped]


class RecordedChain(Chain):
    """The store then holds its records in place of its inputs."""

    def record(self, state: Tree) -> Tree:
        return state["recent"].rpartition("\n")[2]

    def redo(self, states: list[Tree], records: list[Tree]) -> Sequence[Tree]:
        return list(map(_apply, states, records))


def _apply(state: Tree, line: str) -> Tree:
    recent = "\n".join([*state["recent"].split("\n"), line][-_RECENT_CHUNKS:])
    return state | {"digest": advance(state["digest"], line), "recent": recent}
