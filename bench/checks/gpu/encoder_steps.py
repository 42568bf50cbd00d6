"""The steps of `make gpu-check` that start from a prompt and a picture."""

import time
from collections.abc import Iterator
from dataclasses import replace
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


def encoders(
    model: str, options: dict[str, Any], device: str, widths: dict[str, int]
) -> Iterator[Findings]:
    """Compare both with the CPU's float32, and the streamed text encoder with the resident one.

    Random weights go through files of these `widths`.
    """
    open_device(device)
    with TemporaryDirectory(dir=".") as folder:  # the runner removes it even if this is killed
        if options["weights"] == "random":
            parsed = kernel_speed.parse_options(options, model)
            Path(folder, parsed.family.dit_file).touch()  # which is looked for, but not read
            random_checkpoint.write_encoders(Path(folder), parsed.dims, **widths)
            random_checkpoint.write_tokenizer(Path(folder))
            options = options | {"weights": folder}
        parsed = kernel_speed.parse_options(options, model)
        streamed, took_ms = _time(replace(parsed, text_encoder_on="host"), device)
        yield {"streamed_open_ms": took_ms}
        resident = replace(parsed, text_encoder_on="device")
        got, took_ms = _time(resident, device)
        is_same = torch.equal(streamed["text"], got["text"])
        yield {"open_ms": took_ms, "streamed_equals_resident": is_same}
        yield expect(is_same, "the streamed text encoder differs from the resident one")
        expected = _encode(_conditioner(resident, "cpu", torch.float32), PROMPT)
    for name, tolerance in _TOLERANCES.items():
        error = oracle.distance(got[name], expected[name])
        yield {f"{name}_error": error}
        yield expect(error <= tolerance, f"the {name} encoder is off by more than {tolerance}")


def clip(
    model: str, options: dict[str, Any], device: str, picture_file: str | None, clip_file: str
) -> Iterator[Findings]:
    """Walk, and look left and right. Only a person can judge the result."""
    open_device(device)
    pillow = require("PIL.Image", "server")
    picture = np.array(pillow.open(picture_file).convert("RGB")) if picture_file else _meadow()
    world = kernel_speed.build(options, 1, device, model)
    state = world.open({"prompt": "" if picture_file else PROMPT, "image": picture}, seed=0)
    frames = []
    for keys in _CLIP_KEYS:
        [(state, output)] = world.step([state], [{"keys": keys}])
        world.commit([state])
        frames += [pillow.fromarray(frame) for frame in output["frames"].cpu().numpy()]
    first, *rest = frames
    first.save(clip_file, save_all=True, append_images=rest, duration=1000 / world.rate, loop=0)
    yield {"fast_paths": dict(world.fast_paths), "frames": len(frames), "file": clip_file}
    latents = world.engine.arena["latents"][state.slot]
    yield expect(latents.isfinite().all(), "the latents are not finite")


def _time(options: Options, device: str) -> tuple[dict[str, Tensor], float]:
    conditioner = _conditioner(options, device, torch.bfloat16)
    _encode(conditioner, "The first call is slow.")
    started_at = time.perf_counter()
    return _encode(conditioner, PROMPT), 1000 * (time.perf_counter() - started_at)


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
