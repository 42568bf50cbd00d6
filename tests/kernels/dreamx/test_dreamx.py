"""What DreamX-World has of its own. The tests of ABot-World's sessions also run on it."""

import json
import os
import shutil
import signal
from dataclasses import replace

import huggingface_hub
import numpy as np
import PIL.Image
import pytest
import torch
from abot_support import (
    TINY,
    VARIANTS,
    advance,
    assert_identical,
    build,
    latest_latents,
    make,
    play,
    solo,
    write_checkpoint,
)
from safetensors.torch import load_file
from support import PATIENCE_S, wait_for

import tempoact
from tempoact.bench.checks import parity
from tempoact.bench.checks.golden import read_golden
from tempoact.bench.speed.kernel_speed import config_options, parse_options, plain_world
from tempoact.kernels.controls import parse_controls
from tempoact.kernels.dreamx import attention, camera
from tempoact.kernels.dreamx.model import DreamX, DreamXWorld
from tempoact.kernels.model import Form
from tempoact.kernels.wan import checkpoint, fused
from tempoact.kernels.wan.sampler import LEVELS
from tempoact.kernels.wan.weights import random_weights
from tempoact.transport.wire.payload import pack, unpack

SMALL = VARIANTS["dreamx"]
IMAGE = np.random.default_rng(0).integers(0, 256, (50, 70, 3), np.uint8)


@pytest.fixture
def golden(shared):
    return shared / "dreamx" / "golden"


def test_serving_code_matches_the_golden_data(golden, capsys):
    assert parity.main([str(golden), "--graphs"]) == 0
    assert capsys.readouterr().out.count(" ok\n") == 3


def test_parity_takes_its_cases_and_keys_from_the_folder(golden, tmp_path, capsys):
    folder = shutil.copytree(golden, tmp_path / "other", copy_function=shutil.copyfile)
    folder.chmod(0o700)
    config = json.loads((folder / "config.json").read_text())
    config["cases"] = {"walk": config["cases"]["keys"]}
    (folder / "expected_keys.safetensors").rename(folder / "expected_walk.safetensors")
    for change, status in [({}, 0), ({"key_order": "WASDILKJ"}, 1), ({"context_noise": 0}, 2)]:
        (folder / "config.json").write_text(json.dumps(config | change))
        assert parity.main([str(folder)]) == status
    assert "context_noise" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("target", "name", "wrong"),
    [(DreamX, "refresh_sigma", 0.0), (camera, "_FIRST_POSED", (0, 4, 8))],
    ids=["a refresh at t = 0", "the later chunks' poses in the first"],
)
def test_parity_sees_a_small_mistake(golden, monkeypatch, target, name, wrong):
    monkeypatch.setattr(target, name, wrong)
    data = read_golden(golden)
    assert max(parity.dit_errors(data, "keys")) > 10 * data.tolerance


@pytest.mark.parametrize("case", ["keys", "switch"])
def test_plain_implementation_matches_the_golden_data(golden, case):
    data = read_golden(golden)
    world = plain_world(data.tensors("model"), parse_options(data.options(case), data.model))
    stream = world.start(data.prompts(case)[0][None], data.inputs["first_frame_latent"])
    for chunk, (prompt, expected) in enumerate(
        zip(data.prompts(case), data.latents(case), strict=True)
    ):
        stream = replace(stream, text=world.text_keys(prompt[None]))
        keys, noise = data.inputs["keys"][chunk], data.noise(chunk)
        latents, stream = world.chunk(stream, keys[None], noise[None])
        assert parity.relative_error(latents[0], expected) <= data.tolerance


def test_the_poses_are_the_official_ones_from_each_chunks_own_origin(golden):
    actions = read_golden(golden).actions("frame_keys")
    official = load_file(golden / "expected_frame_keys.safetensors")["viewmats"].view(-1, 3, 4, 4)
    lens = np.diag([*camera.FOCAL_LENGTHS, 1, 1])
    for chunk, (action, views) in enumerate(zip(actions, official.numpy(), strict=True)):
        got = camera.projections(camera.read_motion(action)[None], not chunk)[0, :, 0]
        np.testing.assert_allclose(got, lens @ views @ np.linalg.inv(views[0]), atol=1e-5)


def test_the_full_size_model_has_the_released_tensors():
    model = DreamXWorld(**config_options("dreamx-h100"))
    shapes = model.options.dit_shapes.values()
    assert (len(shapes), sum(map(np.prod, shapes))) == (1125, 5_283_110_592)
    assert replace(model.options, compile=False, recovery="replay") == DreamXWorld().options
    assert (model.rate, model.chunk_items) == (16, 12)


@pytest.mark.parametrize(
    ("value", "same"),
    [
        ({"right": -1, "back": -1.0}, {"keys": "WA"}),
        ({"turn": np.float32(1), "look": np.array(-1)}, {"keys": "LI"}),
        ({"turn": 0.5, "speed": 3}, {"keys": "L"}),
        ({"keys": "L", "turn": 1}, {"keys": "L"}),
        ({"keys": "J", "turn": 0.25}, {"turn": -0.75}),
        ({"keys": "WSAD"}, {}),
        ({"keys": "W", "events": [{"keys": "J"}]}, {"keys": "WJ"}),
        ({"keys": ["", "W", "J"]}, {"keys": ["S", "W", *"J" * 10]}),
    ],
)
def test_keys_taps_and_axes_add_up(value, same):
    np.testing.assert_array_equal(camera.read_motion(value), camera.read_motion(same))


def test_a_part_of_an_axis_gives_a_stream_of_its_own():
    model = build(**SMALL)
    streams = [play(model, [model.open(None, 0)], 2, {"turn": x})[1] for x in (0, 0.5, 1)]
    apart = [float((x - streams[0]).norm()) for x in streams]
    assert 0 < apart[1] < apart[2]


def test_the_model_takes_all_that_its_controls_offer():
    controls = parse_controls((model := make(**SMALL)).controls)
    axes = {x["field"]: (x["mouse"], x["gamepad"]) for x in controls["axes"] if x["field"]}
    assert axes == {"right": (None, 0), "back": (None, 1), "turn": ("x", 2), "look": ("y", 3)}
    model.check_input(
        {"keys": "".join(x["key"] for x in controls["keys"])} | dict.fromkeys(axes, -1)
    )


@pytest.mark.parametrize(
    ("value", "named"),
    [
        ({"turn": 1.01}, "turn must be a number from -1 to 1"),
        ({"look": float("nan")}, "look"),
        ({"right": "1"}, "right"),
        ({"back": True}, "back"),
        ({"turn": np.ones(2)}, "turn"),
        ({"speed": -1}, "speed must be a number from 0 to 10"),
        ({"keys": []}, "1 to 12 entries"),
        ({"keys": [""] * 13}, "1 to 12 entries"),
        ({"keys": ["W", "Q"]}, "'Q'"),
        ({"event": "jump"}, "unknown key 'event'"),
    ],
)
def test_a_bad_input_is_named(value, named):
    with pytest.raises(ValueError, match=named):
        make(**SMALL).check_input(value)


@pytest.mark.parametrize(
    "action", [3, np.zeros((8, 3)), np.full((8, 4), np.nan), np.full((8, 4), 11.0)]
)
def test_a_record_with_an_impossible_motion_is_refused(action):
    model = build(**SMALL)
    [(state, _)] = model.step([model.open(None, 0)], [{}])
    with pytest.raises(ValueError, match="a record's action"):
        model.redo([model.open(None, 0)], [unpack(pack(model.record(state))) | {"action": action}])


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"references": 1}, "references"),
        ({"event_len": 1}, "event_len"),
        ({"version": "iris"}, "'version' is not a known key"),
        ({"attn_compress": 3}, "attn_compress"),
        ({"chunk_frames": [12, 4]}, "take 4 out of chunk_frames"),
    ],
)
def test_a_bad_option_is_named(options, named):
    with pytest.raises(tempoact.Error, match=named):
        make(**SMALL | options)


def test_its_forms_match_the_plain_implementation_and_are_redone_in_graphs():
    model = build(**SMALL, chunk_frames=[12, 8], denoising_steps=[4, 2], num_layers=1)
    model.warm_up(1, cuda_graphs=True)
    world = plain_world(random_weights(model.options.dit_shapes), model.options)
    states, twins = [model.open(None, 5)], [model.open(None, 5)]
    stream = world.start(torch.zeros(1, 12, 8), states[0].opening.first_latent[None])
    keys = torch.tensor([[1.0, 0, 0, 0, 1, 1, 0, 0]])
    for form in map(Form._make, [(12, 4), (8, 2), (8, 4), (12, 2), (8, 4)]):
        noise = model.noise(states[0])[list(LEVELS[form.effort]), : form.items // 4]
        expected, stream = world.chunk(stream, keys, noise[None])
        advance(model, states, [{"keys": "WIJ"}], form)
        assert parity.relative_error(latest_latents(model, states[0]), expected[0]) < 3e-5
        twins = model.redo(twins, [unpack(pack(model.record(states[0])))])
    assert_identical(play(model, twins, 1), play(model, states, 1))
    assert (model.graphs.mode, model.graphs.fallbacks) == ("graph", 0)


@pytest.mark.parametrize("wrong", [attention._into_world, attention._into_camera])
def test_wrongly_compiled_camera_code_is_not_used(monkeypatch, caplog, wrong):
    def compiled(function):
        return lambda x, *rest: function(x.roll(1, -1) if function is wrong else x, *rest)

    monkeypatch.setattr(fused, "_compiled", compiled)
    assert build(**SMALL, compile=True).fast_paths["elementwise"] == "eager"
    assert "a camera's" in caplog.text


def test_its_picture_is_stretched_and_not_cropped():
    model = build(**SMALL)
    stretched = np.asarray(
        PIL.Image.fromarray(IMAGE).resize((64, 32), PIL.Image.Resampling.BILINEAR)
    )
    assert_identical(
        *(model.open({"image": x}, 0).opening.first_latent for x in (IMAGE, stretched))
    )


def test_each_source_is_asked_only_for_the_files_that_are_still_missing(tmp_path, monkeypatch):
    sizes = SMALL | {"latent_channels": 48}
    whole = write_checkpoint(tmp_path / "whole", **sizes)
    encoders = [checkpoint.TEXT_FILE, checkpoint.TOKENIZER_FILE, checkpoint.VAE_FILE]
    has = {
        "GD-ML/DreamX-World-5B": ["model.safetensors"],
        "Wan-AI/Wan2.2-TI2V-5B": encoders,
        "acvlab/ABot-World-0-5B-LF": ["taew2_2.pth", *encoders],
    }
    fetched = []

    def download(name, allow_patterns):
        for file in set(allow_patterns) & set(has[name]):
            fetched.append(file)
            (tmp_path / name / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(whole / file, tmp_path / name / file)
        return tmp_path / name

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    init = {"prompt": "a hill", "image": IMAGE}
    expected = solo(build(**sizes, weights=whole), 0, 2, init)
    assert not fetched
    assert_identical(solo(build(**sizes, weights=DreamX.defaults["weights"]), 0, 2, init), expected)
    assert sorted(fetched) == sorted(["model.safetensors", "taew2_2.pth", *encoders])
    with pytest.raises(tempoact.Error, match="cannot stream"):
        build(**sizes, weights="GD-ML/DreamX-World-5B-Cam")


@pytest.mark.parametrize("recovery", ["replay", "rebuild"])
def test_sessions_batch_move_recover_rewind_and_restore(recovery, tmp_path):
    table = {key: x for key, x in TINY.items() if key != "adapter_factor"} | {
        "dim": 64,
        "window": 6,
    }
    values = [{"keys": "W", "turn": turn, "look": -turn / 2} for turn in np.linspace(-1, 1, 12)]

    def walk(session, start, stop):
        return np.concatenate([session.step(x).data["frames"] for x in values[start:stop]])

    def assert_close(got, start):
        wanted = expected[12 * start - 3 if start else 0 :][: len(got)]
        assert np.abs(got.astype(int) - wanted).max() <= 1

    with (
        tempoact.serve(
            model="dreamx-world",
            model_options=table | {"recovery": recovery},
            workers=2,
            isolation="process",
            max_batch=3,
        ) as runtime,
        tempoact.connect(runtime.address, timeout=PATIENCE_S) as client,
    ):
        wait_for(lambda: [x["state"] for x in client.status()["workers"]] == ["ready"] * 2)
        with client.open({"image": IMAGE}, seed=3) as session:
            expected = walk(session, 0, 12)
        session = client.open({"image": IMAGE}, seed=3)
        assert_close(walk(session, 0, 4), 0)
        client.migrate(session.id, "w1" if session.worker == "w0" else "w0")
        assert_close(walk(session, 4, 9), 4)
        session.save(tmp_path / "compact", compact=True)
        [owner] = (x for x in client.status()["workers"] if x["id"] == session.worker)
        os.kill(owner["pid"], signal.SIGKILL)
        assert_close(walk(session, 9, 12), 9)
        assert_close(walk(session.fork(at=6), 6, 12), 6)
        assert_close(walk(client.restore(tmp_path / "compact"), 9, 12), 9)

        crowd = [client.open(seed=seed, rate=10_000) for seed in range(6)]
        for each in crowd:
            each.send({"keys": "W"})
        wait_for(lambda: max(next(iter(each.chunks())).timing.batch_size for each in crowd) > 1)
