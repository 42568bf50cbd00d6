"""A very small ABot-World, and ways to drive it as the runtime does."""

import torch

from tempoact.kernels.abot.model import AbotWorld

torch.set_num_threads(1)

TINY = {
    "weights": "random",
    "dim": 32,
    "ffn_dim": 48,
    "num_layers": 2,
    "num_heads": 2,
    "latent_channels": 4,
    "text_len": 12,
    "text_dim": 8,
    "freq_dim": 8,
    "adapter_factor": 1,
    "decoder_widths": [8, 8, 8, 8],
    "encoder_width": 4,
    "height": 32,
    "width": 64,
    "window": 9,
    "reference_height": 32,
    "reference_width": 64,
}

# Each arrangement of the cache.
VARIANTS = {
    "ring": {},
    "references": {"references": 2, "rebase_limit": 13},
    "sinks": {"window": 11, "sinks": 4, "positions": "window", "references": 1, "text_len": 3},
}

KEYS = ["W", "", "AJ", "SDL", "IK", "WASDIJKL", "D"]


def build(slots=4, **options):
    model = AbotWorld(**TINY | options)
    model.load("cpu")
    model.reserve(slots)
    return model


def input_for(state):
    return {"keys": KEYS[(state.seed + state.chunk) % len(KEYS)]}


def advance(model, states, inputs=None):
    """Step and commit, update `states` in place, and return each session's frames."""
    results = model.step(states, inputs or [input_for(state) for state in states])
    states[:] = [state for state, _ in results]
    model.commit(states)
    return [output["frames"] for _, output in results]


def play(model, states, chunks, value=None):
    """Advance one session; return its frames and its latents, which show far smaller changes."""
    frames, latents = [], []
    for _ in range(chunks):
        frames += advance(model, states, value and [value])
        latents.append(latest_latents(model, states[0]))
    return torch.cat(frames), torch.stack(latents)


def solo(model, seed, chunks, init=None):
    states = [model.open(init, seed)]
    try:
        return play(model, states, chunks)
    finally:
        model.close(states[0])


def latest_latents(model, state):
    return model.engine.arena["latents"][state.slot].clone()


def assert_identical(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)
