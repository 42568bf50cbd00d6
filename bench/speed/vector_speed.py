"""What a vector of 256 costs, beside calls of its model's `step` with no runtime at all.

A served vector and the direct calls take turns. Seconds are those of CPU, so that other work on the
machine counts as little as it can: the calling thread's for direct calls, and else all processes'.
"""

import argparse
import ctypes
import math
import sys
import time
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import numpy as np
import psutil
import torch
from torch.nn import functional as F

from tempoact.bench.scripting import (
    Outcome,
    at_least,
    make_parser,
    name_of,
    print_table,
    run_parts,
    served,
)
from tempoact.kernels.model import Model, Tree

_ROWS = 256
_TURN_S = 0.5
_WARMING_STEPS = 10
_WIDTHS = (64, 128, 256)
LEAST_SHARE = 0.8
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # glibc's
_LAYERS, _HEADS, _ACTION, _OBSERVATION = 2, 4, 8, 24
_CACHED_VALUES = 1536  # of each layer's keys, and as many of its values


class SmallWorld(Model):
    """A transformer whose state is a KV cache of 25 kB."""

    rate = 50
    example_inputs = tuple({"action": np.full(_ACTION, x, np.float32)} for x in (0.5, -1))

    def __init__(self, width: int) -> None:
        self.width = width

    def load(self, device: str) -> None:
        torch.set_num_threads(1)
        chance = torch.Generator().manual_seed(0)

        def draw(inputs: int, outputs: int) -> torch.Tensor:
            return torch.randn(inputs, outputs, generator=chance) / math.sqrt(inputs)

        sizes = [(1, 3), (1, 1), (1, 4), (4, 1)]
        self.layers = [
            [draw(a * self.width, b * self.width) for a, b in sizes] for _ in range(_LAYERS)
        ]
        self.embed, self.head = draw(_ACTION, self.width), draw(self.width, _OBSERVATION)

    def open(self, init: Tree, seed: int) -> Tree:
        shape = (_LAYERS, 2, _HEADS, _CACHED_VALUES // self.width, self.width // _HEADS)
        return {"cache": torch.randn(shape, generator=torch.Generator().manual_seed(seed))}

    def step(self, states: list[Tree], inputs: list[Tree]) -> Sequence[tuple[Tree, dict[str, Any]]]:
        caches = torch.stack([state["cache"] for state in states]).roll(-1, 4)
        x = torch.from_numpy(np.stack([each["action"] for each in inputs])) @ self.embed
        for layer, (to_qkv, project, widen, narrow) in enumerate(self.layers):
            qkv = (F.layer_norm(x, [self.width]) @ to_qkv).view(len(states), 3, _HEADS, -1)
            caches[:, layer, :, :, -1] = qkv[:, 1:]
            keys, values = caches[:, layer].unbind(1)
            seen = F.scaled_dot_product_attention(qkv[:, 0, :, None], keys, values)
            x = x + seen.flatten(1) @ project
            x = x + F.gelu(F.layer_norm(x, [self.width]) @ widen) @ narrow
        observations = (x @ self.head)[:, None]
        pairs = zip(caches, observations, strict=True)
        return [({"cache": cache}, {"observation": each}) for cache, each in pairs]


def _cpu_s() -> float:
    children = psutil.Process().children(recursive=True)
    return time.process_time() + sum(sum(each.cpu_times()[:2]) for each in children)


class _Tally:
    """Totals, since a median of turns would leave out those that have a snapshot."""

    def __init__(self, step: Callable[[], object], cpu_s: Callable[[], float]) -> None:
        self.row_steps, self.cpu_s, self.elapsed_s = 0, 0.0, 0.0
        self._step, self._read_cpu_s = step, cpu_s
        for _ in range(_WARMING_STEPS):
            step()

    def take_turn(self, turn_s: float) -> None:
        before_s, started_at, elapsed_s = self._read_cpu_s(), time.perf_counter(), 0.0
        while elapsed_s < turn_s:
            self._step()
            self.row_steps, elapsed_s = self.row_steps + _ROWS, time.perf_counter() - started_at
        self.cpu_s += self._read_cpu_s() - before_s
        self.elapsed_s += elapsed_s

    @property
    def per_cpu_s(self) -> int:
        return round(self.row_steps / self.cpu_s)


def _step_directly(model: Model, value: np.ndarray, size: int) -> Callable[[], None]:
    states = [model.open(None, seed) for seed in range(_ROWS)]
    inputs = [{"action": row} for row in value]

    @torch.no_grad()
    def step() -> None:
        for at in range(0, _ROWS, size):
            results = model.step(states[at : at + size], inputs[at : at + size])
            states[at : at + size] = [state for state, _ in results]

    return step


def measure_transformer(width: int, isolation: str, size: int, seconds: float) -> dict[str, Any]:
    (model := SmallWorld(width)).load("cpu")
    actions = np.random.default_rng(0).standard_normal((_ROWS, _ACTION), np.float32)
    config: dict[str, Any] = {"isolation": isolation, "max_batch": size, "max_sessions": _ROWS}
    with served(model=name_of(SmallWorld), model_options={"width": width}, **config) as (_, client):
        vector = client.open_vector(_ROWS)
        direct = _Tally(_step_directly(model, actions, size), time.thread_time)
        through = _Tally(lambda: vector.step({"action": actions}).data, _cpu_s)
        while through.elapsed_s < seconds / 2:
            for way in (direct, through):
                way.take_turn(min(_TURN_S, seconds / 2))
    return {
        "width": width,
        "isolation": isolation,
        "max_batch": size,
        "direct_per_cpu_s": direct.per_cpu_s,
        "vector_per_cpu_s": through.per_cpu_s,
        "share": through.per_cpu_s / direct.per_cpu_s,
    }


def keep_freed_memory() -> None:
    """As a worker's process does. Page faults would slow the direct calls in some runs."""
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(_M_MMAP_THRESHOLD, 32 * 2**20)
        set_option(_M_TRIM_THRESHOLD, 128 * 2**20)


def transformer(args: argparse.Namespace) -> Outcome:
    keep_freed_memory()
    print("Row steps of a small transformer, for each second of CPU")
    cases = product(args.widths, [args.isolation], args.batches)
    rows = [measure_transformer(*case, args.seconds) for case in cases]
    print_table(rows)
    is_met = all(row["share"] >= LEAST_SHARE for row in rows)
    return {"transformer": rows}, {f"a vector has {LEAST_SHARE:.0%} of the direct speed": is_met}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = make_parser(__doc__, "out")
    parser.set_defaults(parts=["transformer"])
    parser.add_argument("--isolation", choices=("process", "thread"), default="process")
    parser.add_argument("--batches", nargs="+", type=at_least(1), default=(_ROWS, 8))
    parser.add_argument("--widths", nargs="+", type=int, choices=_WIDTHS, default=_WIDTHS)
    parser.add_argument("--seconds", type=at_least(0.01), default=10.0, help="for each case")
    return run_parts({"transformer": transformer}, parser.parse_args(arguments), "vectors.json")


if __name__ == "__main__":
    sys.exit(main())
