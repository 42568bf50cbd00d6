import threading
from collections import OrderedDict, deque
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from tempoact.kernels.state.digests import digest
from tempoact.kernels.state.leaves import host_bytes
from tempoact.kernels.state.skeletons import flatten
from tempoact.kernels.state.small import pack_small, unpack_small

GRID = np.arange(6, dtype=np.float32).reshape(2, 3).copy()


def exactly(state):
    skeleton, leaves = flatten(state)
    return skeleton, [bytes(host_bytes(leaf)) for leaf in leaves]


@pytest.mark.parametrize(
    "state",
    [
        *(None, -0.0, float("nan"), 2**200, "\ud800", {}, [], np.float32(1), GRID),
        {"a": 1, "b": 1.0, "c": True, "d": None, "e": "é", "x": GRID, "y": np.array(3)},
        {"big": 2**64, "empty": np.zeros((0, 2))},
        {"columns": np.asfortranarray(GRID), "text": np.array(["a"])},
        {"x": GRID, "again": GRID, "row": GRID[0]},
        {1: (2, [3]), "bytes": b"4"},
        OrderedDict(x=torch.ones(2, dtype=torch.bfloat16)),
    ],
    ids=lambda state: type(state).__name__,
)
def test_a_small_state_comes_back_exactly(state):
    assert exactly(unpack_small(pack_small(state, 1024), "cpu")) == exactly(state)


@pytest.mark.parametrize("state", ["x" * 2000, {"x": np.zeros(200)}, [np.zeros(200)], [0] * 999])
def test_a_larger_one_is_not_packed(state):
    assert pack_small(state, 1024) is None


@dataclass
class Holder:
    value: object


def digest_of(value):
    return digest(value, lambda _: False)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (GRID, GRID.astype(np.float16)),
        (GRID, GRID.reshape(3, 2)),
        (Holder({"x": [1]}), Holder({"x": [2]})),
        ({"x": None}, {"x": 0}),
        (torch.zeros(3), torch.ones(3)),
        (np.zeros(2**21), np.ones(2**21)),
        (np.zeros(2**19), np.eye(1, 2**19, 12345)[0]),
        ([0] * 100_000, [0] * 99_999 + [1]),
        (np.random.default_rng(1), np.random.default_rng(2)),
        (torch.Generator().manual_seed(1), torch.Generator().manual_seed(2)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_digest_shows_a_difference(first, second):
    assert digest_of(first) != digest_of(second)


def test_a_digest_overlooks_what_a_sound_restore_may_change():
    before = {"a": deque([1, np.float64(2)]), "b": GRID, "lock": threading.Lock()}
    after = {"lock": threading.Lock(), "b": np.asfortranarray(GRID), "a": (1, 2.0)}
    assert digest_of(before) == digest_of(after)


def test_a_kv_cache_that_is_rebuilt_from_its_layers_has_the_same_digest():
    from transformers import DynamicCache

    cache = DynamicCache()
    for layer in range(2):
        cache.update(torch.rand(1, 2, 3, 4), torch.rand(1, 2, 3, 4), layer)
    layers = [(each.keys, each.values) for each in cache.layers]
    assert digest_of(DynamicCache(layers)) == digest_of(cache)
    assert digest_of(DynamicCache(layers[::-1])) != digest_of(cache)


def test_a_digest_reads_a_bounded_part_of_an_endless_tree():
    loop, seen = [], []
    loop += [loop, loop]
    digest(loop, seen.append)
    assert len(seen) == 1024
