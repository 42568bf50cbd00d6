"""Times ABot-World's serving code beside the plain implementation, on one CPU thread."""

import math
import platform
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tempoact.bench.scripting import make_parser, write_json
from tempoact.config import load_config
from tempoact.kernels.abot.model import Abot, Iris
from tempoact.kernels.abot.plain import PlainAbot, PlainIris
from tempoact.kernels.dreamx.model import DreamX
from tempoact.kernels.dreamx.plain import PlainDreamX
from tempoact.kernels.wan.checkpoint import Checkpoint
from tempoact.kernels.wan.dims import CHUNK_LATENTS, KEYS
from tempoact.kernels.wan.family import Family
from tempoact.kernels.wan.model import WanWorld
from tempoact.kernels.wan.options import Options
from tempoact.kernels.wan.plain import PlainWorld
from tempoact.kernels.wan.weights import Weights
from tempoact.runtime.importing import find_model_class

# Makes one more chunk for each of its sessions.
Workload = Callable[[], None]

BENCHMARK_OPTIONS = {
    "weights": "random",
    "dim": 128,
    "ffn_dim": 512,
    "num_heads": 4,
    "num_layers": 4,
    "latent_channels": 6,
    "height": 128,
    "width": 128,
    "window": 21,
    "text_len": 16,
    "text_dim": 32,
    "adapter_factor": 2,
    "decoder_widths": [8, 8, 8, 8],
}
# The released model's width and text, with few layers and tokens so that a CPU gets through it.
WIDE_OPTIONS = {
    "weights": "random",
    "num_layers": 2,
    "height": 128,
    "width": 128,
    "adapter_factor": 1,
    "decoder_widths": [8, 8, 8, 8],
}
_ROUNDS_PER_WIDE_ROUND = 6
_PLAIN_WORLDS: dict[type[Family], type[PlainAbot | PlainDreamX]] = {
    Abot: PlainAbot,
    Iris: PlainIris,
    DreamX: PlainDreamX,
}


def config_options(name: str) -> dict[str, Any]:
    """The [model_options] of a built-in config."""
    return load_config(name).model_options


def parse_options(options: Mapping[str, Any], model: str = "abot-world") -> Options:
    parsed: Options = find_model_class(model)(**options).options
    return parsed


def build(
    options: Mapping[str, Any], slots: int, device: str = "cpu", model: str = "abot-world"
) -> WanWorld:
    world: WanWorld = find_model_class(model)(**options)
    world.load(device)
    world.reserve(slots)
    return world


def plain_world(weights: Weights, options: Options, fp8: bool = False) -> PlainWorld:
    return _PLAIN_WORLDS[type(options.family)](weights, options.dims, options.settings, fp8)


def plain_dit(model: WanWorld, batch: int = 1) -> Workload:
    """Streams of the plain implementation, with the same random weights as `model`."""
    dims = model.options.dims
    stored = Checkpoint(model.options, model.device).weights(model.options.dit_shapes)
    world = plain_world({name: x.to(model.dtype) for name, x in stored.items()}, model.options)
    noise = torch.stack([model.conditioner.noise(seed, 0) for seed in range(batch)])
    noise = noise.to(model.device, model.dtype)
    opening = (torch.stack([x] * batch).to(noise) for x in model.conditioner.blank_opening())
    stream = world.start(noise.new_zeros(batch, dims.text_len, dims.text_dim), *opening)
    keys = noise.new_ones(batch, len(KEYS))

    def run() -> None:
        nonlocal stream
        with torch.inference_mode():
            _, stream = world.chunk(stream, keys, noise)

    return _with_full_window(run, model)


def serving_dit(model: WanWorld, batch: int) -> Workload:
    """The five DiT passes of the serving code, without its decoder."""
    states = [model.open(None, seed) for seed in range(batch)]
    states = [state for state, _ in model.step(states, [{"keys": KEYS}] * batch)]
    model.commit(states)
    noise = torch.stack([model.noise(state) for state in states])
    slots, starts, actions = torch.tensor([(s.slot, s.end, s.action) for s in states]).T

    def run() -> None:
        model.graphs.run_eagerly(model.engine.denoise, slots, starts, actions, noise)
        model.graphs.run_eagerly(model.engine.refresh, slots, starts, actions)
        starts.add_(CHUNK_LATENTS)

    return _with_full_window(run, model)


def serving(model: WanWorld, batch: int) -> Workload:
    """All that the runtime calls for a chunk: `step`, with noise and decoder, and `commit`."""
    states = [model.open(None, seed) for seed in range(batch)]

    def run() -> None:
        states[:] = [state for state, _ in model.step(states, [{"keys": "WJ"}] * batch)]
        model.commit(states)

    return _with_full_window(run, model)


def mean_ms(workloads: Mapping[str, tuple[Workload, int]], rounds: int) -> dict[str, float]:
    """The time of one call. In each round, each workload is called the given number of times.

    Taking turns lets a change in the machine's speed reach all workloads alike.
    """
    totals_s = dict.fromkeys(workloads, 0.0)
    for _ in range(rounds):
        for name, (run, calls) in workloads.items():
            start_s = time.perf_counter()
            for _ in range(calls):
                run()
            totals_s[name] += (time.perf_counter() - start_s) / calls
    return {name: round(1000 * total_s / rounds, 3) for name, total_s in totals_s.items()}


def measure(rounds: int, *, wide: bool) -> dict[str, Any]:
    """Every narrow workload makes eight chunks in a turn."""
    model, demo = build(BENCHMARK_OPTIONS, slots=9), build(config_options("demo"), slots=9)
    workloads = {"plain_ms": (plain_dit(model), 8), "plain_b8_ms": (plain_dit(model, 8), 1)}
    workloads |= {f"b{n}_ms": (serving_dit(model, n), 8 // n) for n in (1, 8)}
    workloads |= {f"demo_b{n}_ms": (serving(demo, n), 8 // n) for n in (1, 8)}
    times = mean_ms(workloads, rounds)
    if wide:
        model = build(WIDE_OPTIONS, slots=1)
        workloads = {
            "wide_plain_ms": (plain_dit(model), 1),
            "wide_b1_ms": (serving_dit(model, 1), 1),
        }
        times |= mean_ms(workloads, math.ceil(rounds / _ROUNDS_PER_WIDE_ROUND))
        times["wide_speedup"] = round(times["wide_plain_ms"] / times["wide_b1_ms"], 3)
    return {
        "b1_speedup": round(times["plain_ms"] / times["b1_ms"], 3),
        "b8_speedup": round(8 * times["plain_ms"] / times["b8_ms"], 3),
        "b8_over_plain_b8": round(times["plain_b8_ms"] / times["b8_ms"], 3),
        **times,
        "rounds": rounds,
        "threads": torch.get_num_threads(),
        "machine": platform.machine(),
        "torch": str(torch.__version__),
    }


def _with_full_window(run: Workload, model: WanWorld) -> Workload:
    """Run until the window is full, which is when a chunk costs the most."""
    for _ in range(model.options.settings.window // CHUNK_LATENTS + 1):
        run()
    return run


def main(argv: Sequence[str] | None = None) -> None:
    parser = make_parser(__doc__, "out")
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--narrow", action="store_true", help="leave out the real width")
    args = parser.parse_args(argv)
    torch.set_num_threads(1)
    write_json(path := args.out / "kernels.json", measure(args.rounds, wide=not args.narrow))
    print(path.read_text(), end="")


if __name__ == "__main__":
    main()
