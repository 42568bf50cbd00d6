"""Short chunks, fewer steps and taps: in batches, in graphs, and through exports and records."""

import copy

import numpy as np
import pytest
import torch
from abot_support import (
    EVERY_FORM,
    VARIANTS,
    advance,
    assert_identical,
    build,
    input_for,
    latest_latents,
    play,
    solo,
)

from tempoact import Error
from tempoact.bench.checks.parity import relative_error
from tempoact.bench.speed.kernel_speed import config_options, plain_world
from tempoact.kernels.abot.model import AbotWorld
from tempoact.kernels.model import Form
from tempoact.kernels.wan import dims, sampler, taehv
from tempoact.kernels.wan.records import Record
from tempoact.kernels.wan.weights import decoder_shapes, random_weights
from tempoact.transport.wire.payload import pack, unpack

# DreamX-World has no chunk of 4 frames, and so has tests of its own.
ABOT = {name: options for name, options in VARIANTS.items() if name != "dreamx"}
each_variant = pytest.mark.parametrize("options", ABOT.values(), ids=ABOT)

WHOLE, SHORT = Form(12, 4), Form(4, 2)
PAIRS = [(4, 4), (8, 3), (12, 2), (12, 3), (4, 2), (8, 2), (4, 3), (8, 4), (12, 4), (4, 4)]
PLAN = [WHOLE, *(Form(*pair) for pair in PAIRS)]


def follow(model, state, plan):
    """The last state, and each chunk's latents, its record, and the export after it."""
    latents, records, exports = [], [], []
    for form in plan:
        [(state, _)] = model.step([state], [input_for(state)], form)
        records.append(unpack(pack(model.record(state))))
        model.commit([state])
        latents.append(latest_latents(model, state))
        exports.append(copy.deepcopy(model.export(state)))
    return state, latents, records, exports


def assert_same_export(got, expected, tolerance=0):
    got, expected = ({**x, "prompt": len(x["prompt"])} for x in (got, expected))
    torch.testing.assert_close(got, expected, rtol=0, atol=tolerance)


def test_only_the_demo_ships_with_forms_and_the_usual_one_is_first():
    assert AbotWorld(**config_options("demo")).forms == sorted(set(PLAN), reverse=True)
    assert AbotWorld(chunk_frames=[4, 12, 4]).forms == [WHOLE, Form(4, 4)]
    for config in ("abot-h100", "abot-h100-fp8", "iris-h100"):
        assert not AbotWorld(**config_options(config)).forms


def test_enabling_forms_changes_neither_the_fingerprint_nor_a_bit_of_the_usual_one():
    with_forms, without = build(**VARIANTS["sinks"] | EVERY_FORM), build(**VARIANTS["sinks"])
    assert with_forms.fingerprint() == without.fingerprint()
    assert_identical(solo(with_forms, 1, 6), solo(without, 1, 6))


@pytest.mark.parametrize(("form", "named"), [(Form(8, 4), "not enabled"), (Form(4, 4), "first")])
def test_a_form_that_cannot_be_made_is_named(form, named):
    model = build(chunk_frames=[12, 4])
    with pytest.raises(ValueError, match=named):
        model.step([model.open(None, 0)], [{"keys": ""}], form)


@pytest.mark.parametrize("options", [*ABOT.values(), {"window": 3}], ids=[*ABOT, "shortest window"])
def test_every_form_matches_the_plain_implementation(options):
    model = build(**options | EVERY_FORM)
    sizes = model.options.dims
    weights = random_weights(model.options.dit_shapes | decoder_shapes(sizes))
    world, states = plain_world(weights, model.options), [model.open(None, 5)]
    opening = [x[None] for x in states[0].opening]
    stream = world.start(torch.zeros(1, sizes.text_len, sizes.text_dim), *opening)
    latents, frames = [opening[0][:, None]] * world.prefills, []
    for form in PLAN:
        keys = torch.tensor([[float(key in input_for(states[0])["keys"]) for key in dims.KEYS]])
        noise = model.noise(states[0])[list(sampler.LEVELS[form.effort]), : form.items // 4]
        expected, stream = world.chunk(stream, keys, noise[None])
        latents.append(expected)
        frames += advance(model, states, form=form)
        assert relative_error(latest_latents(model, states[0]), expected[0]) < 3e-5
    assert [len(x) for x in frames[1:]] == [form.items for form in PLAN[1:]]
    pixels = 255 * taehv.decode(weights, torch.cat(latents, 1))[0][0, 3:].clamp(0, 1).movedim(1, -1)
    assert (torch.cat(frames) + 0.5 - pixels).abs().max() < 0.51


@each_variant
def test_sessions_of_different_ages_and_histories_share_a_batch(options):
    model = build(slots=6, **options | EVERY_FORM)
    histories, shared = [PLAN[:8], [WHOLE], [WHOLE, SHORT, SHORT]], [SHORT, WHOLE, Form(8, 3)]
    played = [follow(model, model.open(None, n), x + shared) for n, x in enumerate(histories)]
    batch = [follow(model, model.open(None, n), x)[0] for n, x in enumerate(histories)]
    assert len({model.batch_key(state) for state in batch}) == 1
    for index, form in enumerate(shared, -len(shared)):
        advance(model, batch, form=form)
        got = [latest_latents(model, state) for state in batch]
        torch.testing.assert_close(got, [x[1][index] for x in played], atol=1e-4, rtol=0)


@each_variant
@pytest.mark.parametrize("plan", [PLAN, [WHOLE] * 5 + [SHORT]], ids=["mixed", "whole, then short"])
def test_any_history_continues_exactly_after_an_export_and_after_a_redo(options, plan):
    model = build(**options | EVERY_FORM)
    _, latents, records, exports = follow(model, model.open(None, 3), plan)
    twin = model.open(None, 3)
    for index, record in enumerate(records):
        [twin] = model.redo([twin], [record])
        assert_same_export(model.export(twin), exports[index])
        if index:
            state, [got], *_ = follow(model, model.restore(exports[index - 1]), [plan[index]])
            assert_identical(got, latents[index])
            model.close(state)


def test_a_step_can_be_retried_in_its_form_or_a_longer_one():
    model = build(**VARIANTS["sinks"] | EVERY_FORM)
    _, expected, *_ = follow(model, model.open(None, 3), PLAN)
    states = [model.open(None, 3)]
    for form, latents in zip(PLAN, expected, strict=True):
        model.step(states, [{"keys": "SK"}], form if states[0].chunk % 2 == 0 else SHORT)
        advance(model, states, form=form)
        assert_identical(latest_latents(model, states[0]), latents)


@each_variant
def test_workers_with_and_without_forms_take_each_others_states(options):
    with_forms, without = build(**options | EVERY_FORM), build(**options)
    state, *_, exports = follow(with_forms, with_forms.open(None, 3), PLAN)
    states = [without.restore(exports[-1])]
    assert_identical(play(without, states, 2), play(with_forms, [state], 2))
    back = with_forms.restore(without.export(states[0]))
    assert_identical(play(with_forms, [back], 2), play(without, states, 2))


def test_a_state_in_the_first_format_goes_on_closely_in_short_chunks():
    """It lacks the two oldest frames that the shortest chunk sees."""
    options = config_options("demo")
    with_forms, without = build(**options), build(**options | {"chunk_frames": [12]})
    *_, exports = follow(without, without.open(None, 1), [WHOLE] * 3)
    del exports[-1]["position"]
    _, expected, *_ = follow(with_forms, with_forms.open(None, 1), [WHOLE] * 3 + [SHORT])
    _, [got], *_ = follow(with_forms, with_forms.restore(exports[-1]), [SHORT])
    assert relative_error(got, expected[-1]) < 0.04


@pytest.mark.parametrize(
    "change",
    [{"end": 3}, {"end": 7}, {"end": 4.0}, {"base": 1}, {"shortest": 0}, {"start": 0}, None],
)
def test_an_impossible_position_is_refused(change):
    model = build(**EVERY_FORM)
    exported = follow(model, model.open(None, 0), [WHOLE, SHORT])[-1][-1]
    with pytest.raises(Error, match="position") as caught:
        model.restore(exported | {"position": change and exported["position"] | change})
    assert caught.value.code == "bad_snapshot"


@pytest.mark.parametrize(
    ("chunk", "change", "named"),
    [
        (0, {"latents": np.zeros((1, 4, 2, 4), np.float32)}, r"shape \[3, 4, 2, 4\], not"),
        (1, {"latents": np.zeros((4, 4, 2, 4), np.float32)}, r"or \[1, 4, 2, 4\], not"),
        (1, {"chunk": 3}, "must have the start 5 to 9"),
        (1, {"chunk": 11, "start": 20}, "must have the base 8 to 12"),
    ],
)
def test_an_impossible_record_is_named(chunk, change, named):
    model = build(**VARIANTS["references"] | EVERY_FORM)
    _, _, records, exports = follow(model, model.open(None, 0), [WHOLE, SHORT])
    state = model.restore(exports[0]) if chunk else model.open(None, 0)
    with pytest.raises(ValueError, match=named):
        model.redo([state], [records[chunk] | change])


@each_variant
def test_the_kept_records_rebuild_a_stream_of_short_chunks(options):
    model = build(**options | EVERY_FORM)
    first, latest = model.kept_records
    plan = [WHOLE, SHORT, *PLAN[1:5], *[SHORT] * latest]
    _, _, records, exports = follow(model, model.open(None, 3), plan)
    state = model.open(None, 3)
    for record in records[:first] + records[-latest:]:
        [state] = model.redo([state], [record])
    assert_same_export(model.export(state), exports[-1])


def test_every_form_and_a_redo_of_mixed_lengths_run_in_graphs():
    model = build(slots=3, num_layers=1, **VARIANTS["sinks"] | EVERY_FORM)
    state, expected, records, exports = follow(model, model.open(None, 3), PLAN)
    model.close(state)
    model.warm_up(1, cuda_graphs=True)
    state, got, *_ = follow(model, model.open(None, 3), PLAN)
    model.close(state)
    assert_identical(got, expected)
    states = model.redo([model.restore(x) for x in exports[:3]], records[1:4])
    for state, exported in zip(states, exports[1:4], strict=True):
        assert_same_export(model.export(state), exported)
    assert (model.graphs.mode, model.graphs.fallbacks) == ("graph", 0)


@pytest.mark.parametrize(("config", "kept"), [("abot-h100", (4, 24)), ("iris-h100", (1, 31))])
def test_with_short_forms_a_compact_save_of_whole_chunks_is_still_under_25_mb(config, kept):
    model = AbotWorld(**config_options(config) | EVERY_FORM)
    assert model.kept_records == kept
    settings, text = model.options.settings, "A coastal village at dusk. " * 20
    latents = torch.zeros(3, 48, *settings.latent_size, dtype=torch.bfloat16)
    record_bytes = pack(Record(0, 0, 0, 0, 0, text, text, latents).to_plain()).nbytes
    views = np.zeros((settings.references, 512, 512, 3), np.uint8)
    init = {"prompt": text, "image": np.zeros((1080, 1920, 3), np.uint8), "references": views}
    assert pack(init).nbytes + sum(kept) * record_bytes < 25_000_000


@pytest.mark.parametrize("variant", ["ring", "iris"])
def test_a_tap_presses_its_keys_for_one_chunk_beside_the_held_ones(variant):
    model = build(**VARIANTS[variant])
    tapped, held = [model.open(None, 0)], [model.open(None, 0)]
    for value, keys in [
        ({"keys": "W", "events": [{"keys": "J"}, {"keys": "WI"}]}, "WJI"),
        ({"keys": "W"}, "W"),
        ({"events": [{"keys": "J"}] * 20}, "J"),
        ({"events": []}, ""),
    ]:
        assert_identical(play(model, tapped, 1, value), play(model, held, 1, {"keys": keys}))
