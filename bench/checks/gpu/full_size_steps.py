"""The steps of `full_size_check`. They pass a checkpoint and a session on in `folder`."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from tempoact.bench.checks.gpu import oracle, random_checkpoint
from tempoact.bench.checks.gpu.runner import Findings
from tempoact.bench.speed import kernel_speed
from tempoact.kernels.wan import checkpoint

_CHUNKS = 2


def write(folder: str, options: dict[str, Any]) -> Iterator[Findings]:
    parsed = kernel_speed.parse_options(options)
    random_checkpoint.write_world(Path(folder), parsed, torch.bfloat16)
    yield {"file_gb": Path(folder, parsed.family.dit_file).stat().st_size / 1e9}


def serve(folder: str, options: dict[str, Any]) -> Iterator[Findings]:
    model = kernel_speed.build(options | {"weights": folder}, slots=1)
    yield {"fast_paths": dict(model.fast_paths), "load_cpu_s": time.process_time()}
    session = oracle.play(model, _CHUNKS)
    save_file(session._asdict(), Path(folder, f"{options['dtype']}.session"))
    yield {"cpu_s": time.process_time()}


def compare(folder: str, options: dict[str, Any], quantised: bool) -> Iterator[Findings]:
    parsed = kernel_speed.parse_options(options)
    stored = checkpoint.read(Path(folder, parsed.family.dit_file))
    # Each is read again for each use: in float32 they would fill 21 GB.
    weights = checkpoint.LazyWeights(stored, lambda name: stored[name].float())
    world = kernel_speed.plain_world(weights, parsed, quantised)
    session = oracle.Session(**load_file(Path(folder, f"{parsed.dtype}.session")))
    yield oracle.judge(world, session, oracle.LATENT_TOLERANCES[parsed.dtype])
