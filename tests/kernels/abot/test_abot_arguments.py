"""Options, `init` and inputs are checked, and a refusal names its cause."""

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import torch
from abot_support import TINY, assert_identical, build, solo

from tempoact import Error
from tempoact.kernels.abot.model import AbotWorld
from tempoact.kernels.controls import parse_controls
from tempoact.kernels.wan.inputs import parse_input

IMAGE = np.random.default_rng(0).integers(0, 256, (50, 70, 3), np.uint8)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"windw": 6}, "model_options: 'windw' .* did you mean 'window'"),
        ({"dims": 6}, "model_options: 'dims'"),
        ({"dim": "96"}, "model_options: 'dim' must be a whole number"),
        ({"window": True}, "model_options: 'window'"),
        ({"compile": 1}, "model_options: 'compile'"),
        ({"positions": ["window"]}, "model_options: 'positions' must be one of"),
        ({"decoder_widths": [8, 8.5, 8, 8]}, "'decoder_widths' must be a list .* whole number"),
        ({"decoder_widths": [8]}, "decoder_widths"),
        ({"num_heads": 0}, "num_heads"),
        ({"num_heads": 3}, "num_heads"),
        ({"height": 48}, "height"),
        ({"window": 2}, "window"),
        ({"sinks": 3}, "sinks"),
        ({"rebase_limit": 3}, "rebase_limit"),
        ({"recovery": "reopen"}, "'recovery' must be one of"),
        ({"chunk_frames": [12, 6]}, "'chunk_frames' must be a list .* one of 12, 8, 4"),
        ({"chunk_frames": [4]}, "chunk_frames must include 12"),
        ({"denoising_steps": []}, "denoising_steps must include 4"),
        ({"version": 1}, "'version' must be one of"),
        ({"version": "iris"}, "event_len must be less than text_len"),
        ({"event_len": 2}, "event_len"),
        ({"version": "iris", "event_len": 2, "positions": "counter"}, "positions"),
        ({"version": "iris", "event_len": 2, "prompt_prefix": "x"}, "prompt_prefix"),
    ],
)
def test_a_bad_option_is_named(options, named):
    with pytest.raises(Error, match=named) as caught:
        AbotWorld(**TINY | options)
    assert caught.value.code == "bad_config"


@pytest.mark.parametrize(
    ("value", "named"),
    [
        ("W", "dict"),
        ({}, "keys"),
        ({"keys": "Q"}, "'Q'"),
        ({"keys": "W" * 9}, "keys"),
        ({"keys": np.ones(8)}, "keys"),
        ({"keys": "W", "mouse": 1}, "mouse"),
        ({"keys": "W", "event": "jump"}, "event"),
        ({"events": {"keys": "J"}}, "events must be a list"),
        ({"events": ["J"]}, "must be a tap, .* not 'J'"),
        ({"events": [{"keys": "J"}, {"keys": "J", "mouse": 1}]}, "must be a tap, .*mouse"),
        ({"events": [{"keys": "Q"}]}, "a tap's keys .* not 'Q'"),
        ({"keys": None, "events": []}, "keys must be"),
        ({"keys": "W", "prompt": None}, "prompt"),
        ({"keys": "W", "prompt": "x" * 10_000}, "prompt"),
    ],
)
def test_a_bad_input_is_named(value, named):
    with pytest.raises(ValueError, match=named):
        AbotWorld(**TINY).check_input(value)


@pytest.mark.parametrize(
    ("init", "named"),
    [
        ([], "dict"),
        ({"picture": IMAGE}, "picture"),
        ({"prompt": b"x"}, "prompt"),
        ({"image": IMAGE / 255}, "uint8"),
        ({"image": IMAGE[0, 0]}, "shape"),
        ({"image": IMAGE.T}, "shape"),
        ({"image": IMAGE[:0]}, "sides"),
        ({"references": [IMAGE]}, "list of 2"),
        ({"references": [IMAGE, None]}, r"references\[1\]"),
    ],
)
def test_a_bad_init_is_named_and_takes_no_slot(init, named):
    model = build(references=2)
    with pytest.raises(ValueError, match=named):
        model.open(init, 0)
    assert model.engine.arena.taken == 0


@pytest.mark.parametrize(("version", "texts"), [("0", []), ("iris", ["event"])])
def test_the_model_takes_all_that_its_controls_offer(version, texts):
    model = AbotWorld(version=version)
    controls = parse_controls(model.controls)
    assert sorted(each["key"] for each in controls["keys"]) == sorted("WASDIJKL")
    assert [each["field"] for each in [controls["text"]] if each] == texts
    for each in controls["keys"]:
        model.check_input({"keys": each["key"], **dict.fromkeys(texts, "it starts to rain")})


def test_init_fields_are_those_that_have_an_effect():
    assert AbotWorld(references=5).init_fields == ("prompt", "image", "references")
    assert AbotWorld(**TINY).init_fields == ("image",)
    model = build(image_encoder="none")
    assert model.init_fields == ()
    assert_identical(solo(model, 0, 1, {"prompt": "a hill"}), solo(model, 0, 1))
    with pytest.raises(ValueError, match="image"):
        model.open({"image": IMAGE}, 0)


def test_the_image_and_the_references_shape_the_stream():
    model = build(references=2)
    inits = [None, {"image": IMAGE}, {"image": IMAGE[::-1]}, {"references": [IMAGE, IMAGE[:9]]}]
    assert len({float(solo(model, 0, 2, init)[1][1].sum()) for init in inits}) == len(inits)
    assert_identical(solo(model, 0, 1, inits[1]), solo(model, 0, 1, {"image": torch.tensor(IMAGE)}))


@pytest.mark.parametrize("mode", ["L", "LA", "RGBA"])
def test_grey_and_alpha_open_as_they_look_on_white(mode):
    picture = PIL.Image.fromarray(np.dstack([IMAGE, IMAGE[..., 0]]))
    picture, model = picture.convert(mode), build(references=1)
    paper = PIL.Image.new("RGBA", picture.size, "white")
    seen = PIL.Image.alpha_composite(paper, picture.convert("RGBA"))
    given, rgb = np.asarray(picture), np.asarray(seen.convert("RGB"))
    assert_identical(*(solo(model, 0, 1, {"image": x, "references": [x]}) for x in (given, rgb)))


def test_released_weights_whose_version_nothing_tells_are_reported(tmp_path, caplog):
    for options in ({}, {"weights": "random"}, {"weights": str(tmp_path), "version": 0}):
        AbotWorld(**options)
    assert not caplog.text
    AbotWorld(weights=str(tmp_path))
    assert "could as well be Iris" in caplog.text


def test_whole_numbers_in_other_forms_give_the_same_model():
    other = build(height=32.0, window=np.int64(9), decoder_widths=[8.0, 8, 8, 8], version=0.0)
    assert other.fingerprint() == build().fingerprint()


@pytest.mark.parametrize("version", ["iris", "Iris", 0.5, "0.5"])
def test_iris_has_its_own_defaults(version):
    options = AbotWorld(version=version).options
    assert options.weights.endswith("Iris")
    settings = options.settings
    assert (settings.positions, settings.references, settings.event_len) == ("window", 5, 128)


def test_iris_masks_only_the_views_that_are_missing_and_scales_bicubically():
    model = build(version="iris", event_len=2, references=3)
    opening = model.open({"image": IMAGE, "references": [None, IMAGE, None]}, 0).opening
    assert opening.reference_mask.tolist() == [0, 1, 0]
    assert opening.references.flatten(1).any(1).tolist() == [False, True, False]
    fitted = np.asarray(
        PIL.ImageOps.fit(PIL.Image.fromarray(IMAGE), (64, 32), PIL.Image.Resampling.BICUBIC)
    )
    assert_identical(opening.first_latent, model.open({"image": fitted}, 0).opening.first_latent)


def test_the_last_emitted_prompt_replaces_that_of_the_held_input():
    options, events = build().options, [{"prompt": "a"}, {"keys": "J"}, {"prompt": "b"}]
    emitted = parse_input({"keys": "W", "prompt": "held", "events": events}, options)
    assert emitted == parse_input({"keys": "WJ", "prompt": "b"}, options)


def test_every_row_of_a_large_image_counts():
    model, stripes = build(references=1), np.zeros((192, 384, 3), np.uint8)
    stripes[1::2] = 200
    pictures = (stripes, np.full_like(stripes, 100))
    assert_identical(*(solo(model, 0, 1, {"image": x, "references": [x]}) for x in pictures))


def test_the_fingerprint_covers_weights_dimensions_and_settings():
    changes = [{}, {"weights_seed": 1}, {"eps": 1e-5}, {"window": 6}, {"dtype": "bfloat16"}]
    changes += [{"dtype": "fp8"}, {"positions": "window"}]
    changes += [{"version": "iris", "references": 0, "event_len": n} for n in (2, 3)]
    assert len({build(**change).fingerprint() for change in changes}) == len(changes)
    assert build(slots=1).fingerprint() == build(slots=2).fingerprint()
