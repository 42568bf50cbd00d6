"""The steps of `make gpu-check` that call the model itself. `options` are its [model_options]."""

import gc
import statistics
import time
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tempoact.bench.checks import parity
from tempoact.bench.checks.golden import read_golden
from tempoact.bench.checks.gpu import oracle
from tempoact.bench.checks.gpu.runner import Findings, expect
from tempoact.bench.speed import kernel_speed
from tempoact.kernels.device.backends import Device, open_device
from tempoact.kernels.wan.checkpoint import Checkpoint
from tempoact.kernels.wan.dims import CHUNK_LATENTS
from tempoact.kernels.wan.model import WanWorld
from tempoact.kernels.wan.options import Options
from tempoact.runtime.importing import find_model_class

_TIMED_CHUNKS = 6
_GOLDEN_BFLOAT16_TOLERANCE = 0.05  # rounding alone gives about 0.01
_TRAINED_TOLERANCE = 0.5  # a guess: unrelated latents are off by 1 or more


class _Chunk(NamedTuple):
    frames: Tensor
    took_ms: float


def speed(
    model: str,
    options: dict[str, Any],
    device: str,
    graphs: bool,
    batches: list[int],
    kernels_file: str | None = None,
) -> Iterator[Findings]:
    """Time a chunk for so many sessions, eagerly and in graphs, and require the same frames."""
    unit = open_device(device)
    find_model_class(model)(**options).preflight(device)
    world = kernel_speed.build(options, max(batches), device, model)
    yield _paths_in_use(world)
    eager = {}
    for batch in batches:
        eager[batch] = _time(world, unit, batch)
        yield {f"eager_b{batch}_ms": eager[batch].took_ms}
    chunk_ms = eager[1].took_ms
    if graphs:
        world.warm_up(max(batches), cuda_graphs=True)
        for batch in batches:
            graphed = _time(world, unit, batch)
            equal = torch.equal(graphed.frames, eager[batch].frames)
            chunk_ms = graphed.took_ms if batch == 1 else chunk_ms
            yield {f"b{batch}_ms": graphed.took_ms, f"b{batch}_equals_eager": equal}
            yield expect(equal, f"graphs differ from eager runs at batch {batch}")
        in_graphs = world.graphs.mode == "graph" and not world.graphs.fallbacks
        yield expect(in_graphs, f"{world.graphs.fallbacks} calls had no graph")
    yield {"chunk_ms": chunk_ms}
    if world.device.type == "cuda":
        yield {"device_gb": torch.cuda.max_memory_reserved(world.device) / 1e9}
    if kernels_file:
        Path(kernels_file).write_text(_costliest_kernels(world, unit))


def attention_speed(
    model: str, options: dict[str, Any], device: str, graphs: bool
) -> Iterator[Findings]:
    findings = speed(model, options, device, graphs, [1])
    yield (first := next(findings))
    if first["fast_paths"]["attention"] == options["attention"]:
        yield from findings
    else:
        yield {"error": "the model refused this kernel as it loaded, and logged why"}


def beside_plain(model: str, options: dict[str, Any], device: str) -> Iterator[Findings]:
    """Compare one session with plain in float32, until its window has wrapped."""
    open_device(device)
    no_encoders = {"text_encoder": "none", "image_encoder": "none"}
    served = kernel_speed.build(options | no_encoders, 1, device, model)
    yield _paths_in_use(served)
    parsed, where = served.options, served.device
    session = oracle.play(served, oracle.chunks_to_wrap(parsed.settings))
    del served
    gc.collect()
    if where.type == "cuda":  # several times faster, and still finer than bfloat16
        torch.backends.cuda.matmul.allow_tf32 = True
    stored = Checkpoint(parsed, where).weights(parsed.dit_shapes, parsed.family.dit_file)
    world = partial(
        kernel_speed.plain_world, {name: x.float() for name, x in stored.items()}, parsed
    )
    is_fp8 = parsed.dtype == "fp8"
    tolerance = oracle.LATENT_TOLERANCES["fp8" if is_fp8 else "bfloat16"]
    tolerance = tolerance if parsed.weights == "random" else _TRAINED_TOLERANCE
    yield oracle.judge(world(is_fp8), session, tolerance)
    if is_fp8:
        unquantised = oracle.judge(world(), session, tolerance)
        yield {"latent_error_from_unquantised": unquantised["latent_error"]}


def golden(folders: list[str], device: str) -> Iterator[Findings]:
    """Compare with the official implementations' tensors, at their small size."""
    open_device(device)
    yield expect(bool(folders), "no golden folder was given, so nothing was compared: set GOLDEN")
    for folder in folders:
        data = read_golden(Path(folder), device)
        errors = parity.worst_errors(data, graphs=True)
        yield {f"{data.model} {case}": error for case, error in errors.items()}
        is_close = max(errors.values()) <= data.tolerance
        yield expect(is_close, f"{data.model} is out of tolerance in float32")
        error = max(parity.dit_errors(data, [*data.config["cases"]][-1], dtype="bfloat16"))
        yield {f"{data.model} bfloat16": error}
        is_close = error <= _GOLDEN_BFLOAT16_TOLERANCE
        yield expect(is_close, f"{data.model} is out of tolerance in bfloat16")


def judge_paths(options: Options, names: Mapping[str, str]) -> Findings:
    """What a Hopper GPU must not have fallen back from."""
    wanted = {"linear": "fp8"} if options.dtype == "fp8" else {}
    wanted |= {"elementwise": "triton"} if options.compile else {}
    lost = [path for job, path in wanted.items() if names[job] != path]
    return expect(not lost, f"the model fell back from {' and '.join(lost)}, and logged why")


def _paths_in_use(model: WanWorld) -> Findings:
    device = model.device
    is_hopper = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9
    verdict = judge_paths(model.options, model.fast_paths) if is_hopper else {}
    return {"fast_paths": dict(model.fast_paths), **verdict}


def _stream(model: WanWorld, unit: Device, batch: int) -> Generator[_Chunk, None, None]:
    """The chunks that follow a full window, each with all that the runtime calls for it."""
    # Only their keys differ, so each has the same rows of the batch whichever slots are free.
    states = sorted((model.open(None, 0) for _ in range(batch)), key=lambda state: state.slot)
    keys, filling = cycle(model.example_inputs), model.options.settings.window // CHUNK_LATENTS
    try:
        while True:
            started_at = time.perf_counter()
            results = model.step(states, [*islice(keys, batch)])
            states = [state for state, _ in results]
            model.commit(states)
            unit.wait()
            took_ms = 1000 * (time.perf_counter() - started_at)
            if states[0].chunk > filling:
                yield _Chunk(torch.stack([output["frames"] for _, output in results]), took_ms)
    finally:
        for state in states:
            model.close(state)


def _time(model: WanWorld, unit: Device, batch: int) -> _Chunk:
    """The median time, and the last frames, which depend on all that came before."""
    with closing(_stream(model, unit, batch)) as stream:
        chunks = [*islice(stream, _TIMED_CHUNKS)]
    return _Chunk(chunks[-1].frames, statistics.median(chunk.took_ms for chunk in chunks))


def _costliest_kernels(model: WanWorld, unit: Device) -> str:
    with closing(_stream(model, unit, 1)) as stream:
        next(stream)
        with torch.profiler.profile() as profile:
            next(stream)
    order = "self_device_time_total" if model.device.type == "cuda" else "self_cpu_time_total"
    return str(profile.key_averages().table(order, row_limit=40, max_name_column_width=120))
