"""Plays a session on the serving code, and has the plain implementation judge each chunk.

Plain continues from the session's latents and not from its own, so rounding does not pile up from
chunk to chunk. The cached keys are judged too: with random weights attention is nearly an average,
and a key at the wrong position would move the latents less than FP8's rounding does.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from tempoact.bench.checks.gpu.runner import Findings, expect
from tempoact.kernels.wan import rotary
from tempoact.kernels.wan.conditioning import Prompt
from tempoact.kernels.wan.dims import CHUNK_LATENTS, KEYS, Settings
from tempoact.kernels.wan.model import State, WanWorld
from tempoact.kernels.wan.plain import PlainWorld

# About three times what 30 layers with bfloat16 tokens gave on a CPU. FP8's is wide even beside
# its emulation, since the least difference in an operand flips some of its roundings.
LATENT_TOLERANCES = {"fp8": 0.08, "bfloat16": 0.03}
KEY_TOLERANCE = 0.1  # for the worst key; FP8 gave 0.025


class Session(NamedTuple):
    """What a session was given and what it made. The last four have an entry for each chunk."""

    prompt: Tensor
    first_latent: Tensor
    references: Tensor
    reference_mask: Tensor
    actions: Tensor
    noise: Tensor
    latents: Tensor
    cached_keys: Tensor  # the first layer's whole slot, turned so that its window starts at 0
    frame_rows: Tensor  # [frames, tokens]: where in the slot each frame's keys went


def chunks_to_wrap(settings: Settings) -> int:
    """Enough to fill the window, and then to evict frames and move the anchors twice."""
    return settings.window // CHUNK_LATENTS + 2


@torch.inference_mode()
def play(model: WanWorld, chunks: int) -> Session:
    """From a random prompt and opening, so that no encoder is needed."""
    dims, generator = model.options.dims, torch.Generator().manual_seed(0)
    opening = model.conditioner.blank_opening()
    for tensor in (opening.first_latent, opening.references):
        tensor.copy_(torch.randn(tensor.shape, generator=generator))
    opening.reference_mask[::2] = 1
    words = torch.randn(dims.text_len // 2, dims.text_dim, generator=generator)
    words = words.to(model.device, model.dtype)
    state, made = model.begin(0, Prompt("", words), opening), []
    for index in range(chunks):
        value = model.example_inputs[index % len(model.example_inputs)]
        action = torch.tensor([float(key in value["keys"]) for key in KEYS])
        noise = model.noise(state)
        [(state, _)] = model.step([state], [value])
        model.commit([state])
        latents = model.engine.arena["latents"][state.slot].clone()
        made.append((action, noise, latents, _cached_keys(model, state)))
    model.close(state)
    frames = torch.arange(state.end, device=model.device)
    rows = model.engine.cache.place(torch.zeros_like(frames), frames, 1, False, None).rows
    prompt = F.pad(words.float(), (0, 0, 0, dims.text_len - len(words)))
    by_chunk = (torch.stack(x).to(model.device) for x in zip(*made, strict=True))
    return Session._make([prompt, *opening, *by_chunk, rows.view(len(frames), -1)])


def judge(world: PlainWorld, session: Session, tolerance: float) -> Findings:
    latent_errors, key_errors = zip(*_errors(world, session), strict=True)
    latents, keys = max(latent_errors), max(key_errors)
    problem = f"plain differs: latents may be off by {tolerance}, and keys by {KEY_TOLERANCE}"
    verdict = expect(latents <= tolerance and keys <= KEY_TOLERANCE, problem)
    by_chunk = [round(error, 5) for error in latent_errors]
    return {"latent_error": latents, "key_error": keys, "by_chunk": by_chunk, **verdict}


def distance(got: Tensor, expected: Tensor, axis: int | None = None) -> float:
    """The error's length over the right length, at its worst along `axis`. NaN counts as 1e9."""
    errors = (got.float() - expected).norm(dim=axis) / expected.norm(dim=axis)
    return float(errors.nan_to_num(1e9, 1e9).max())


@torch.inference_mode()
def _errors(world: PlainWorld, session: Session) -> Iterator[tuple[float, float]]:
    stream = world.start(*(x[None] for x in session[:4]))
    for index, latents in enumerate(session.latents):
        action = world.action(session.actions[index][None])
        if world.prefills and not index:
            stream = replace(world.refresh(stream, stream.first_latent[:, None], action), chunk=0)
        expected = world.denoise(stream, action, session.noise[index][None])[0]
        stream = world.refresh(stream, latents[None], action)
        slot, references = session.cached_keys[index], world.settings.reference_tokens
        rows = session.frame_rows[list(stream.frames)].flatten()
        keys = torch.cat([slot[:references], slot[rows]])
        plain_keys = world._rotate(stream.cache[0][0], world._turns(stream, 0))[0]
        yield distance(latents, expected), distance(keys, plain_keys, axis=1)


def _cached_keys(model: WanWorld, state: State) -> Tensor:
    back = torch.tensor([-state.base], device=model.device)
    turns = rotary.turns(rotary.angles(back, (1, 1), model.options.dims.head_dim)[0])
    keys = model.engine.arena["keys.0"][state.slot]
    copy = keys.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    return rotary.rotate(copy, turns).flatten(1)
