"""The steps of `make gpu-check` that start from a prompt and a picture."""

import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tempoact.bench.checks.gpu import oracle, random_checkpoint
from tempoact.bench.checks.gpu.runner import Findings, expect
from tempoact.bench.speed import kernel_speed
from tempoact.errors import require
from tempoact.kernels.device.backends import open_device
from tempoact.kernels.wan.checkpoint import Checkpoint
from tempoact.kernels.wan.conditioning import Conditioner
from tempoact.kernels.wan.inputs import Image
from tempoact.kernels.wan.options import Options

PROMPT = "A path leads across a green meadow to a red hill, under a clear blue sky."

_TOLERANCES = {"text": 0.1, "image": 0.02}  # for bfloat16, and for convolutions in TF32
_CLIP_KEYS = ("W", "W", "W", "WJ", "WJ", "WL", "WL", "W")


def encoders(options: dict[str, Any], device: str, widths: dict[str, int]) -> Iterator[Findings]:
    """Compare both with the CPU's float32. Random weights go through files of these `widths`."""
    open_device(device)
    with TemporaryDirectory(dir=".") as folder:  # the runner removes it even if this is killed
        if options["weights"] == "random":
            dims = kernel_speed.parse_options(options).dims
            random_checkpoint.write_encoders(Path(folder), dims, **widths)
            random_checkpoint.write_tokenizer(Path(folder))
            options = options | {"weights": folder}
        parsed = kernel_speed.parse_options(options)
        tested = _conditioner(parsed, device, torch.bfloat16)
        _encode(tested, "The first call is slow.")
        started_at = time.perf_counter()
        got = _encode(tested, PROMPT)
        yield {"open_ms": 1000 * (time.perf_counter() - started_at)}
        expected = _encode(_conditioner(parsed, "cpu", torch.float32), PROMPT)
    for name, tolerance in _TOLERANCES.items():
        error = oracle.distance(got[name], expected[name])
        yield {f"{name}_error": error}
        yield expect(error <= tolerance, f"the {name} encoder is off by more than {tolerance}")


def clip(
    options: dict[str, Any], device: str, picture_file: str | None, clip_file: str
) -> Iterator[Findings]:
    """Walk, and look left and right. Only a person can judge the result."""
    open_device(device)
    pillow = require("PIL.Image", "server")
    picture = np.array(pillow.open(picture_file).convert("RGB")) if picture_file else _meadow()
    model = kernel_speed.build(options, 1, device)
    state = model.open({"prompt": "" if picture_file else PROMPT, "image": picture}, seed=0)
    frames = []
    for keys in _CLIP_KEYS:
        [(state, output)] = model.step([state], [{"keys": keys}])
        model.commit([state])
        frames += [pillow.fromarray(frame) for frame in output["frames"].cpu().numpy()]
    first, *rest = frames
    first.save(clip_file, save_all=True, append_images=rest, duration=1000 / model.rate, loop=0)
    yield {"fast_paths": dict(model.fast_paths), "frames": len(frames), "file": clip_file}
    latents = model.engine.arena["latents"][state.slot]
    yield expect(latents.isfinite().all(), "the latents are not finite")


def _conditioner(options: Options, device: str, dtype: torch.dtype) -> Conditioner:
    where = torch.device(device)
    return Conditioner(options, Checkpoint(options, where), where, dtype)


@torch.inference_mode()
def _encode(conditioner: Conditioner, text: str) -> dict[str, Tensor]:
    prompt, opening = conditioner.open({"prompt": text, "image": _meadow()}, seed=0)
    return {"text": prompt.embedding.cpu(), "image": opening.first_latent.cpu()}


def _meadow() -> Image:
    """What `PROMPT` describes, since the package has no photograph."""
    y, x = np.mgrid[0:1:480j, -1:1:832j][..., None]
    land = y > 0.5
    colours = np.add((70, 130, 220), y * (240, 180, 50))
    colours = np.where(y > 0.5 - 0.2 * np.exp(-8 * x**2), (160, 80, 55), colours)
    colours = np.where(land, (75, 135, 55), colours)
    colours = np.where(abs(x) < 0.8 * (y - 0.5), (175, 150, 110), colours)
    grain = np.random.default_rng(0).normal(0, 10, y.shape)
    picture: Image = (colours + land * grain).clip(0, 255).astype(np.uint8)
    return picture
