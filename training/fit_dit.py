"""Teach the DiT where the keys lead. It sees latents only, never a picture."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

import motion
from descent import descend, interleave
from tempoact.kernels.abot.plain import PlainAbot
from tempoact.kernels.wan.dims import FRAMES_PER_LATENT, PIXELS_PER_TOKEN
from tempoact.kernels.wan.options import Options
from tempoact.kernels.wan.plain import PlainWorld, Stream
from tempoact.kernels.wan.sampler import SIGMAS
from tempoact.kernels.wan.weights import Weights, random_weights

RESTART_CHANCE = 0.15
CONTEXT_NOISE = 0.05
# These keep their first values, with which they add nothing. There are no prompts to learn from,
# and a key means the same in every part of the picture.
IDLE_LAYERS = ("text_embedding", "cross_attn", "norm3", "residual_blocks")


@dataclass(frozen=True)
class Lesson:
    batch: int
    own_share: float  # of the chunks that a walk continues from; the rest are true ones, with noise
    tolerance: float  # errors count by their square below this, and by their size above it


def fit_dit(options: Options, token_steps: int, steps: int) -> Weights:
    """A frame's tokens all hold the same pose, so the motion is learnt on frames of one token."""
    dims, settings, weights = options.dims, options.settings, _pass_through(options)
    active = {n: w for n, w in weights.items() if not any(idle in n for idle in IDLE_LAYERS)}

    one_token = replace(settings, height=PIXELS_PER_TOKEN, width=PIXELS_PER_TOKEN)
    world, lesson = PlainAbot(weights, dims, one_token), Lesson(48, own_share=0, tolerance=0.5)
    descend("motion", active, interleave(partial(_losses, world, lesson)), token_steps, rate=5e-3)

    world, lesson = PlainAbot(weights, dims, settings), Lesson(16, own_share=0.4, tolerance=0.02)
    descend("rollouts", active, interleave(partial(_losses, world, lesson)), steps, rate=1e-3)
    return weights


def _pass_through(options: Options) -> dict[str, Tensor]:
    """Weights whose flow is near x/σ at the last level, so that x̂ starts out free of the noise."""
    dims, weights = options.dims, random_weights(options.dit_shapes)
    for name, weight in weights.items():
        if name.endswith(("bias", "modulation", ".o.weight", "ffn.2.weight", "conv2.weight")):
            weight.zero_()
    weights["time_embedding.2.weight"] *= 0.1

    # Orthogonal directions of zero mean, which layer norm only scales: a lane for each value of a
    # patch, and one for a large constant, which keeps that scale nearly the same for every input.
    others = torch.randn(dims.dim, 1 + 4 * dims.latent_channels)
    basis = torch.linalg.qr(torch.cat([torch.ones(dims.dim, 1), others], 1)).Q
    ballast, lanes = dims.dim**0.5 * basis[:, 1], basis[:, 2:]
    weights["patch_embedding.bias"] = 3 * ballast
    weights["patch_embedding.weight"] = (
        lanes.unflatten(1, (1, 2, 2, -1)).movedim(-1, 1).contiguous()
    )
    weights["head.head.weight"] = 3 / SIGMAS[-1] * lanes.T.contiguous()
    # Each branch's shift, scale and gate take the constant out again, and open the branch.
    branch = torch.stack([-3 * ballast, torch.full_like(ballast, 2), torch.ones_like(ballast)])
    for layer in range(dims.num_layers):
        weights[f"blocks.{layer}.modulation"] = branch.repeat(1, 2, 1)
    return weights


def _losses(world: PlainWorld, lesson: Lesson) -> Iterator[Tensor]:
    """Walk for ever, and yield a loss for each chunk."""
    prompt = torch.zeros(lesson.batch, world.dims.text_len, world.dims.text_dim)
    rows, columns = world.settings.latent_size
    while True:
        poses = motion.random_poses(lesson.batch)
        stream = world.start(prompt, _first_latent(poses)[..., :rows, :columns])
        while True:
            keys = motion.random_keys(lesson.batch)
            truth = _true_chunk(poses, keys, stream.chunk)[..., :rows, :columns]
            first, later = _two_estimates(world, stream, keys, truth)
            error = partial(F.smooth_l1_loss, target=truth, beta=lesson.tolerance)
            yield 0.3 * error(first) + error(later)
            if torch.rand(()) < RESTART_CHANCE:
                break
            is_own = torch.rand(lesson.batch, 1, 1, 1, 1) < lesson.own_share
            latents = torch.where(is_own, later.detach(), _disturb(truth))
            # Go on from the pose reached: the model cannot know where it should have been.
            poses = motion.to_poses(latents[:, -1])
            cache = [(k.detach(), v.detach()) for k, v in stream.cache]
            stream = world.refresh(replace(stream, cache=cache), latents, world.action(keys))


def _first_latent(poses: Tensor) -> Tensor:
    """Some of its angles are faint, as the encoder's are when it is unsure of a picture."""
    certainty = (0.1 + 5 * torch.rand_like(poses)).clamp(max=1).repeat(1, 2)
    return _disturb(certainty[..., None, None] * motion.to_latents(poses))


def _true_chunk(poses: Tensor, keys: Tensor, index: int) -> Tensor:
    """Each latent stands for the last of its frames. A first chunk opens with the given pose."""
    path = torch.cat([poses[:, None], motion.walk(poses, keys, motion.CHUNK_FRAMES)], 1)
    ends = path[:, ::FRAMES_PER_LATENT]
    return motion.to_latents(ends[:, 1:] if index else ends[:, :-1])


def _two_estimates(
    world: PlainWorld, stream: Stream, keys: Tensor, like: Tensor
) -> tuple[Tensor, Tensor]:
    """Sample in two passes. The second is usually at the last level, whose estimate is shown."""
    action = world.action(keys)
    first = world.predict(stream, torch.randn_like(like), SIGMAS[0], action)
    sigma = SIGMAS[min(int(torch.randint(1, 9, ())), len(SIGMAS) - 1)]
    x = (1 - sigma) * first.detach() + sigma * torch.randn_like(like)
    return first, world.predict(stream, x, sigma, action)


def _disturb(latents: Tensor) -> Tensor:
    """Add noise, of a different strength to each stream."""
    strength = CONTEXT_NOISE * torch.rand(len(latents)) ** 2
    return latents + torch.einsum("b,b...->b...", strength, torch.randn_like(latents))
