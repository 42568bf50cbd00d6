"""Very small world models, and ways to drive it as the runtime does."""

import torch

from tempoact.bench.checks.gpu import random_checkpoint
from tempoact.bench.speed.kernel_speed import plain_world
from tempoact.kernels.wan.conditioning import Prompt
from tempoact.kernels.wan.dims import KEYS as KEY_NAMES
from tempoact.kernels.wan.options import USUAL_FORM
from tempoact.kernels.wan.weights import random_weights
from tempoact.runtime.importing import find_model_class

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
    "iris": {"version": "iris", "references": 2, "event_len": 4},
    "iris sinks": {"version": "iris", "references": 0, "event_len": 1, "window": 8, "sinks": 3},
    "dreamx": {"model": "dreamx-world", "dim": 64},
}

EVERY_FORM = {"chunk_frames": [12, 8, 4], "denoising_steps": [4, 3, 2]}

KEYS = ["W", "", "AJ", "SDL", "IK", "WASDIJKL", "D"]


def make(model="abot-world", **options):
    tiny = {key: x for key, x in TINY.items() if key != "adapter_factor" or model == "abot-world"}
    return find_model_class(model)(**tiny | options)


def build(slots=4, **options):
    model = make(**options)
    model.load("cpu")
    model.reserve(slots)
    return model


def write_checkpoint(folder, **options):
    """Random files with the released names and layout."""
    folder.mkdir(exist_ok=True)
    parsed = make(**options).options
    random_checkpoint.write_world(folder, parsed)
    random_checkpoint.write_encoders(folder, parsed.dims, text_hidden=12, text_heads=2, vae_width=4)
    random_checkpoint.write_tokenizer(folder)
    return folder


def input_for(state):
    return {"keys": KEYS[(state.seed + state.chunk) % len(KEYS)]}


def advance(model, states, inputs=None, form=USUAL_FORM):
    """Step and commit, update `states` in place, and return each session's frames."""
    results = model.step(states, inputs or [input_for(state) for state in states], form)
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


def beside_plain(model, chunks, fp8=False):
    """The latents of one session with a random prompt and opening, and those of the oracle."""
    dims = model.options.dims
    generator = torch.Generator().manual_seed(0)
    opening = model.conditioner.blank_opening()
    for tensor in opening:
        tensor.normal_(generator=generator)
    prompt = torch.randn(dims.text_len, dims.text_dim, generator=generator)
    prompt[-1] = 0
    world = plain_world(random_weights(model.options.dit_shapes), model.options, fp8)
    stream = world.start(prompt[None], *(x[None] for x in opening))
    states, got, expected = [model.begin(5, Prompt("", prompt[:-1]), opening)], [], []
    for _ in range(chunks):
        keys = torch.tensor([[float(key in input_for(states[0])["keys"]) for key in KEY_NAMES]])
        latents, stream = world.chunk(stream, keys, model.noise(states[0])[None])
        advance(model, states)
        got.append(latest_latents(model, states[0]))
        expected.append(latents[0])
    model.close(states[0])
    return torch.stack(got), torch.stack(expected)


def latest_latents(model, state):
    return model.latents(state).clone()


def assert_identical(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)
