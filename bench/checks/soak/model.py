"""A model at the real sizes, whose every output byte follows from its seed and its inputs."""

import zlib
from collections.abc import Sequence
from functools import cache
from hashlib import blake2b
from typing import Any

import numpy as np

from tempoact.kernels.model import Model, Tree

INPUT_BYTES = 1_843_200  # two camera images of 640 by 480
OUTPUT_BYTES = 14_376_960  # twelve frames of 832 by 480
STATE_BYTES = 4 * 2**20


def noise(key: int, nbytes: int) -> np.ndarray:
    """Bytes that differ for each key and along their length, at the cost of one copy."""
    return np.asarray(_pattern(nbytes) ^ np.uint64(key))


def advance(digest: int, ballast: np.ndarray, image: np.ndarray) -> int:
    text = f"{digest} {zlib.crc32(ballast.data)} {zlib.crc32(image.data)}"
    return int.from_bytes(blake2b(text.encode(), digest_size=7).digest(), "little")


class Chain(Model):
    rate = 4
    chunk_items = 1

    def open(self, init: Tree, seed: int) -> Tree:
        return {"digest": seed, "ballast": noise(seed, STATE_BYTES)}

    def step(self, states: list[Tree], inputs: list[Tree]) -> Sequence[tuple[Tree, dict[str, Any]]]:
        results = []
        for state, image in zip(states, inputs, strict=True):
            digest = advance(state["digest"], state["ballast"], image)
            pixels = noise(digest, OUTPUT_BYTES)[None]
            results.append((state | {"digest": digest}, {"pixels": pixels}))
        return results


@cache
def _pattern(nbytes: int) -> np.ndarray:
    return np.random.default_rng(0).integers(2**64, size=nbytes // 8, dtype=np.uint64)
