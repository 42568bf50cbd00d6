"""How far a world model's next chunk is from the undisturbed stream's, after a rebuild."""

import argparse
import math
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tempoact.bench.checks.golden import Golden, read_golden
from tempoact.bench.checks.parity import relative_error
from tempoact.bench.speed.kernel_speed import build, config_options
from tempoact.kernels.wan.dims import CHUNK_LATENTS
from tempoact.kernels.wan.model import State, WanWorld
from tempoact.transport.wire.payload import pack, unpack

_GAP_CHUNKS = 7
_DEMO_SEEDS = 16


class Distance(NamedTuple):
    latents: float  # the largest error, over the largest value
    pixels: float  # the mean square error, in levels of 255

    def __str__(self) -> str:
        picture = f"{10 * math.log10(255**2 / self.pixels):.0f} dB" if self.pixels else "identical"
        return f"latents {self.latents:.1e}, picture {picture}"


def distances(
    model: WanWorld, begin: Callable[[], State], windows: Sequence[float]
) -> Iterator[Distance]:
    """Play one session, and rebuild it from each number of windows. Its prompt keeps changing."""
    assert model.kept_records
    first, settings = model.kept_records[0], model.options.settings
    counts = [math.ceil(count * settings.window / CHUNK_LATENTS) for count in windows]
    state, records = begin(), []
    chance = random.Random(state.seed)
    for chunk in range(first + _GAP_CHUNKS + max(counts) + 1):
        value = {**chance.choice(model.example_inputs), "prompt": f"scene {chunk // 5}"}
        value |= {"event": f"event {chunk // 2}"} if settings.event_len else {}
        state, latents, frames = _step(model, state, value)
        records.append(unpack(pack(model.record(state))))
        model.commit([state])
    model.close(state)
    for count in counts:
        state = begin()
        for record in records[:first] + records[-1 - count : -1]:
            [state] = model.redo([state], [record])
        state, new_latents, new_frames = _step(model, state, value)
        model.close(state)
        pixels = float((new_frames - frames).square().mean())
        yield Distance(relative_error(new_latents, latents), pixels)


def golden_distances(golden: Golden, case: str, windows: Sequence[float]) -> list[Distance]:
    model = golden.build(case, slots=1)

    def encode(text: str, rows: int) -> Tensor:
        generator = torch.Generator().manual_seed(sum(text.encode()))
        return torch.randn(rows, model.options.dims.text_dim, generator=generator)

    def begin() -> State:
        return model.begin(0, model.conditioner.prompt(""), golden.opening(case))

    model.conditioner.encode_text = encode
    return list(distances(model, begin, windows))


def demo_distances(windows: Sequence[float], seeds: int = _DEMO_SEEDS) -> list[Distance]:
    """For each number of windows, the worst of several sessions."""
    model = build(config_options("demo"), slots=1)
    sessions = [
        list(distances(model, partial(model.open, None, seed), windows)) for seed in range(seeds)
    ]
    return [Distance(*map(max, zip(*x, strict=True))) for x in zip(*sessions, strict=True)]


def _step(model: WanWorld, state: State, value: Any) -> tuple[State, Tensor, Tensor]:
    [(state, output)] = model.step([state], [value])
    return state, model.engine.arena["latents"][state.slot].clone(), output["frames"].float()


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description="Measure the error that a rebuild leaves.")
    parser.add_argument("--golden", type=Path, help="a folder of reference data, as for parity")
    args = parser.parse_args(argv)
    rows = {"demo": demo_distances((1, 2))}
    if args.golden:
        golden = read_golden(args.golden)
        rows |= {case: golden_distances(golden, case, (1, 2)) for case in golden.cases}
    for name, (one, two) in rows.items():
        print(f"{name:16} one window: {one!s:38} two windows: {two}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
