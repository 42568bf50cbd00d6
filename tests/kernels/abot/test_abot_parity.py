"""The serving code computes what the official and the plain implementations do."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from abot_support import VARIANTS, advance, build, input_for, latest_latents
from safetensors.torch import load_file, save_file

from tempoact.bench.checks import parity
from tempoact.bench.checks.golden import read_golden
from tempoact.bench.speed.kernel_speed import parse_options, plain_world
from tempoact.kernels.abot.model import AbotWorld
from tempoact.kernels.wan import attention, layers, taehv
from tempoact.kernels.wan.conditioning import Conditioner, Prompt
from tempoact.kernels.wan.dims import KEYS
from tempoact.kernels.wan.sampler import LEVELS
from tempoact.kernels.wan.weights import (
    decoder_shapes,
    encoder_shapes,
    random_weights,
)


@pytest.fixture
def golden(shared):
    return shared / "abot-world" / "golden"


@pytest.mark.timeout(600)  # it takes minutes on a busy machine
def test_serving_code_matches_the_golden_data(golden, capsys):
    assert parity.main([str(golden)]) == 0
    assert capsys.readouterr().out.count(" ok\n") == 17


@pytest.mark.parametrize("factor", [1.001, torch.nan])
def test_parity_fails_on_one_wrong_chunk(golden, tmp_path, capsys, factor):
    folder = shutil.copytree(golden, tmp_path / "golden", copy_function=shutil.copyfile)
    config = json.loads((folder / "config.json").read_text())
    config["cases"] = {"sinks": config["cases"]["sinks"]}
    (folder / "config.json").write_text(json.dumps(config))
    expected = load_file(golden / "expected_sinks.safetensors")
    expected["latents"][20] *= factor
    folder.chmod(0o700)
    for optional in ("iris", "plans"):
        (folder / f"expected_{optional}.safetensors").unlink()
    save_file(expected, folder / "expected_sinks.safetensors")
    assert parity.main([str(folder)]) == 1
    assert capsys.readouterr().out.count("FAILED") == 1


def test_parity_fails_on_one_wrong_frame_of_a_plan(golden, tmp_path):
    folder = shutil.copytree(golden, tmp_path / "golden", copy_function=shutil.copyfile)
    plans = load_file(golden / "expected_plans.safetensors")
    plans = {"brief.plan": plans["mixed.plan"][:3], "brief.refs": plans["mixed.refs"][:6].clone()}
    plans["brief.refs"][3] *= 1.001
    folder.chmod(0o700)
    save_file(plans, folder / "expected_plans.safetensors")
    data = read_golden(folder)
    assert data.planned_cases == ["brief.refs"]
    assert [x > data.tolerance for x in parity.dit_errors(data, "brief.refs")] == [0, 1, 0]


def test_parity_names_a_missing_folder(tmp_path, capsys):
    assert parity.main([str(tmp_path / "absent")]) == 2
    assert "absent" in capsys.readouterr().err


def test_parity_fails_if_iris_keeps_its_first_text(golden, monkeypatch):
    data = read_golden(golden)
    monkeypatch.setattr(Conditioner, "text_rows", lambda *_: data.prompts("iris switch")[0])
    assert max(parity.dit_errors(data, "iris switch")) > 100 * data.tolerance


CASES = ["no_refs", "refs", "blank_refs", "sinks"]


@pytest.mark.parametrize(
    "case", [*CASES, *(f"iris {x}" for x in [*CASES, "switch"]), "mixed.refs", "mixed.sinks"]
)
def test_plain_implementation_matches_the_golden_data(golden, case):
    data = read_golden(golden)
    options = parse_options(data.options(case))
    world = plain_world(data.tensors("diffusion_pytorch_model"), options)
    stream = world.start(*(x[None] for x in (data.inputs["prompt_embeds"], *data.opening(case))))
    for chunk, (form, expected) in enumerate(
        zip(data.forms(case), data.latents(case), strict=True)
    ):
        stream = replace(stream, text=world.text_keys(data.prompts(case)[chunk][None]))
        keys, noise = data.inputs["keys"][chunk % 22], data.inputs["noise"][chunk % 22]
        noise = noise[list(LEVELS[form.effort]), : len(expected)]
        latents, stream = world.chunk(stream, keys[None], noise[None])
        assert parity.relative_error(latents[0], expected) <= data.tolerance


@pytest.mark.parametrize("attend", [attention.sliced, attention.gathered])
@pytest.mark.parametrize(
    "options",
    [
        *VARIANTS.values(),
        {"window": 3},
        VARIANTS["iris"] | {"window": 3},
        {"window": 7, "height": 192, "width": 32, "dim": 20},
    ],
    ids=[*VARIANTS, "no history", "iris without history", "odd sizes"],
)
def test_frames_match_the_plain_implementation(options, attend):
    model = build(**options)
    model.engine.dit.attend = attend
    dims, settings = model.options.dims, model.options.settings
    weights = random_weights(model.options.dit_shapes | decoder_shapes(dims))
    generator = torch.Generator().manual_seed(0)
    opening = model.conditioner.blank_opening()
    for tensor in opening:
        tensor.normal_(generator=generator)
    prompt = torch.randn(dims.text_len, dims.text_dim, generator=generator)
    prompt[2:] = 0

    world, memory = plain_world(weights, model.options), None
    stream = world.start(prompt[None], *(x[None] for x in opening))
    first_frames = 13 if "version" in options else 9
    states = [model.begin(5, Prompt("", prompt[:2]), opening)]
    for chunk in range(9):
        keys = torch.tensor([[float(key in input_for(states[0])["keys"]) for key in KEYS]])
        latents, stream = world.chunk(stream, keys, model.noise(states[0])[None])
        given = opening.first_latent[None, None][:, : world.prefills and not chunk]
        pixels, memory = taehv.decode(weights, torch.cat([given, latents], 1), memory)
        expected = 255 * pixels[0, 0 if chunk else 3 :].clamp(0, 1).movedim(1, -1)
        [frames] = advance(model, states)
        assert parity.relative_error(latest_latents(model, states[0]), latents[0]) < 3e-5
        assert frames.dtype == torch.uint8
        assert frames.shape == (12 if chunk else first_frames, settings.height, settings.width, 3)
        assert (frames + 0.5 - expected).abs().max() < 0.51


def test_gradients_reach_every_weight_of_the_plain_model_and_taehv():
    options = build().options
    dims = options.dims
    weights = random_weights(options.dit_shapes | decoder_shapes(dims) | encoder_shapes(dims))
    for tensor in weights.values():
        tensor.requires_grad_()
    world = plain_world(weights, options)
    first, _ = taehv.encode(weights, torch.full((2, 1, 3, 32, 64), 0.5))
    stream = world.start(torch.ones(2, dims.text_len, dims.text_dim), first[:, 0])
    for _ in range(2):
        latents, stream = world.chunk(stream, torch.ones(2, 8), torch.ones(2, 4, 3, 4, 2, 4))
    taehv.decode(weights, latents)[0].sum().backward()
    assert [name for name, tensor in weights.items() if tensor.grad is None] == []


@pytest.mark.parametrize("slots", [[3], [0, 1, 2, 3], [0, 2, 4, 5, 8], [7, 1, 4, 3, 0, 6]])
@pytest.mark.parametrize("short_slots", [[], [2], [1, 4]])
def test_attention_in_place_serves_slots_in_any_order_and_fill(slots, short_slots):
    generator = torch.Generator().manual_seed(0)
    queries = torch.randn(3 * len(slots), 2, 4, generator=generator)
    keys, values = torch.randn(2, 2, 9 * 10, 4, generator=generator).transpose(1, 2)
    lengths = [6 if slot in short_slots else 10 for slot in slots]
    arguments = queries, keys, values, attention.Spans.of(*torch.tensor([slots, lengths]), 3, 10)
    torch.testing.assert_close(attention.sliced(*arguments), attention.gathered(*arguments))


def test_spans_are_what_flash_attention_reads():
    spans = attention.Spans.of(*torch.tensor([[2, 0], [7, 30]]), tokens=6, capacity=30)
    assert [x.tolist() for x in spans[:3]] == [[60, 0, 0], [7, 30], [0, 6, 12]]
    assert {x.dtype for x in spans[:3]} == {torch.int32}


@pytest.mark.parametrize(("first", "frames"), [(True, 9), (False, 12)])
def test_the_gpus_branches_accept_full_size_shapes(first, frames):
    """The meta device computes nothing, but checks the arguments of bfloat16 and flash kernels."""
    model = AbotWorld(weights="random", num_layers=2, references=5)
    model.load("meta")
    model.reserve(3)
    model.engine.dit.attend = attention.flash2
    numbers = torch.zeros(3, 2, dtype=torch.int64, device="meta")
    noise = torch.empty(2, 4, 3, 48, 30, 52, device="meta")
    opening = [torch.stack([x, x]) for x in model.conditioner.blank_opening() if first]
    output = model.graphs.run(model.engine.step, *numbers, noise, *opening)
    model.graphs.run(model.engine.commit, *numbers, *opening)
    assert (output.shape, output.dtype) == ((2, frames, 480, 832, 3), torch.uint8)


@pytest.mark.parametrize("slow_tanh", [False, True])
@pytest.mark.parametrize("rows", [3, 400])
def test_every_kernel_for_a_linear_map_with_gelu_agrees(monkeypatch, slow_tanh, rows):
    monkeypatch.setattr(layers, "_SLOW_TANH", slow_tanh)
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(n, 128, generator=generator) / 3 for n in (rows, 512))
    bias = torch.linspace(-4, 4, 512)
    bias[:2] = torch.tensor([-1e6, 1e6])
    expected = torch.nn.functional.gelu(x @ weight.T + bias, approximate="tanh")
    torch.testing.assert_close(layers.Linear(weight, bias)(x, gelu=True), expected)
