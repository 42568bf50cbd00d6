"""Sessions are isolated, can be retried, and continue exactly after export and restore."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from abot_support import (
    TINY,
    VARIANTS,
    advance,
    assert_identical,
    build,
    input_for,
    latest_latents,
    play,
    solo,
)
from safetensors import safe_open

from tempoact import Error
from tempoact.kernels.abot.model import AbotWorld
from tempoact.kernels.state import skeletons as trees
from tempoact.kernels.wan import attention

each_variant = pytest.mark.parametrize("options", VARIANTS.values(), ids=VARIANTS)


def carried(exported):
    """What another worker would receive."""
    skeleton, leaves = trees.flatten(exported)
    return trees.unflatten(skeleton, [x.clone() for x in trees.as_byte_tensors(leaves)], "cpu")


@each_variant
def test_neighbours_change_no_bit_at_batch_one(options):
    model = build(**options)
    _, expected = solo(model, seed=1, chunks=6)
    others, states = [model.open(None, 2)], [model.open(None, 1)]
    for latents in expected:
        advance(model, others)
        advance(model, states)
        assert_identical(latest_latents(model, states[0]), latents)


@each_variant
def test_sessions_of_different_ages_share_a_batch(options):
    model = build(**options)
    ages = [5, 1, 3]
    expected = [solo(model, seed, age + 3)[1][age:] for seed, age in enumerate(ages)]
    batch = []
    for seed, age in reversed(list(enumerate(ages))):
        states = [model.open(None, seed)]
        play(model, states, age)
        batch.insert(0, states[0])
    assert len({model.batch_key(state) for state in batch}) == 1
    assert [state.slot for state in batch] != sorted(state.slot for state in batch)
    for chunk in range(3):
        advance(model, batch)
        for state, alone in zip(batch, expected, strict=True):
            torch.testing.assert_close(
                latest_latents(model, state), alone[chunk], atol=1e-4, rtol=0
            )


@each_variant
def test_first_chunks_share_a_batch_only_with_each_other(options):
    model = build(**options)
    expected = [solo(model, seed, 2)[1][1] for seed in (1, 2)]
    states = [model.open(None, seed) for seed in (1, 2)]
    first_key = model.batch_key(states[0])
    advance(model, states)
    assert model.batch_key(states[0]) != first_key
    advance(model, states)
    got = [latest_latents(model, state) for state in states]
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("attend", [attention.sliced, attention.gathered])
def test_nans_reach_neither_a_neighbour_nor_the_slots_next_session(attend):
    model = build(slots=2, **VARIANTS["sinks"])
    model.engine.dit.attend = attend
    expected = solo(model, seed=1, chunks=5)
    states = [model.open(None, 1), model.open(None, 2)]
    states[1].opening = states[1].opening._replace(first_latent=torch.full((4, 2, 4), torch.nan))
    for _ in range(5):
        advance(model, states)
    assert latest_latents(model, states[1]).isnan().all()
    torch.testing.assert_close(latest_latents(model, states[0]), expected[1][-1], atol=1e-4, rtol=0)
    model.close(states[1])
    assert_identical(solo(model, seed=1, chunks=5), expected)


@each_variant
def test_a_snapshot_full_of_nans_spoils_only_its_own_session(options):
    model = build(**options)
    frames, _ = solo(model, seed=1, chunks=6)
    states = [model.open(None, 1)]
    play(model, states, 4)
    exported = copy.deepcopy(model.export(states[0]))
    with torch.inference_mode():
        for tensor in (exported["prompt_embedding"], *exported["tensors"].values()):
            tensor.fill_(torch.nan)
    states.insert(0, model.restore(exported))
    got = torch.cat([advance(model, states)[1] for _ in range(2)])
    assert latest_latents(model, states[0]).isnan().all()
    torch.testing.assert_close(got, frames[-24:], atol=1, rtol=0)


@each_variant
def test_a_step_that_is_not_committed_leaves_no_trace(options):
    model = build(**options)
    _, expected = solo(model, seed=3, chunks=7)
    states = [model.open(None, 3)]
    for latents in expected:
        model.step(states, [{"keys": "SK"}])
        advance(model, states)
        assert_identical(latest_latents(model, states[0]), latents)


def test_a_failed_batch_can_be_retried_one_by_one(monkeypatch):
    model = build()
    expected = [solo(model, seed, 5)[0][-12:] for seed in (0, 1)]
    sessions = [[model.open(None, seed)] for seed in (0, 1)]
    for states in sessions:
        play(model, states, 4)
    batch = [states[0] for states in sessions]
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(model.engine, "decode", lambda *_: 1 / 0)
        model.step(batch, [input_for(state) for state in batch])
    assert_identical([advance(model, states)[0] for states in sessions], expected)


@each_variant
def test_a_session_continues_exactly_in_another_instance(options):
    models = [build(**options), build(slots=3, **options)]
    frames, latents = solo(models[0], seed=2**64 - 1, chunks=9)
    state, got = models[0].open(None, 2**64 - 1), []
    for chunk in range(9):
        source, target = models[chunk % 2], models[1 - chunk % 2]
        states = [target.restore(carried(source.export(state)))]
        source.close(state)
        got += advance(target, states)
        [state] = states
        assert_identical(latest_latents(target, state), latents[chunk])
    assert_identical(torch.cat(got), frames)


@pytest.mark.parametrize("variant", ["references", "sinks", "iris"])
def test_a_state_of_version_1_goes_on_as_it_did_when_it_was_saved(variant):
    path = Path(__file__).parents[2] / "fixtures" / "abot-state-v1" / f"{variant}.safetensors"
    with safe_open(path, "pt") as file:
        exported, names = json.loads(file.metadata()["scalars"]), file.keys()
        tensors = {name.removeprefix("tensors/"): file.get_tensor(name) for name in names}
    expected = tensors.pop("next_latents")
    exported |= {"prompt_embedding": tensors.pop("prompt_embedding"), "tensors": tensors}
    model = build(**VARIANTS[variant])
    got = play(model, [model.restore(exported)], 3)[1]
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)


def test_an_export_leaves_out_what_the_next_chunk_will_not_see():
    model = build()
    states = [model.open(None, 0)]
    play(model, states, 5)
    tensors = model.export(states[0])["tensors"]
    rows = sum(len(x) for name, x in tensors.items() if name.startswith("keys.0."))
    assert rows == (9 - 3) * model.options.settings.frame_tokens


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda x: x.pop("seed"), "keys"),
        (lambda x: x.update(seed=-1), "seed"),
        (lambda x: x.update(chunk=2**70), "chunk"),
        (lambda x: x.update(chunk=True), "chunk"),
        (lambda x: x.update(chunk=0), "position"),
        (lambda x: x.update(chunk=0) or x.pop("position"), "missing or unexpected"),
        (lambda x: x.update(prompt=3), "prompt"),
        (lambda x: x.update(prompt="x" * 10_000), "prompt"),
        (lambda x: x.update(prompt_embedding=torch.zeros(13, 8)), "prompt_embedding"),
        (lambda x: x.update(prompt_embedding=torch.zeros(())), "prompt_embedding"),
        (lambda x: x["tensors"].pop("values.1.0"), "values.1.0"),
        (lambda x: x["tensors"].update(decoder_memory=torch.zeros(1)), "decoder_memory"),
        (lambda x: x["tensors"].update({"keys.0.0": x["tensors"]["keys.0.0"].half()}), "keys.0.0"),
        (lambda x: x["tensors"].update({"keys.0.0": "text"}), "keys.0.0"),
    ],
)
def test_a_damaged_export_is_refused_and_takes_no_slot(damage, named):
    model = build()
    states = [model.open(None, 0)]
    play(model, states, 1)
    exported = copy.deepcopy(model.export(states[0]))
    damage(exported)
    with pytest.raises(Error, match=named) as caught:
        model.restore(exported)
    assert caught.value.code == "bad_snapshot"
    assert model.engine.arena.taken == 1


def test_frames_outlive_later_calls():
    model = build()
    model.warm_up(1, cuda_graphs=True)
    states = [model.open(None, 0)]
    advance(model, states)
    [frames] = advance(model, states)
    kept = frames.clone()
    advance(model, states)
    assert_identical(frames, kept)


@pytest.mark.parametrize(("options", "moves"), [("references", 3), ("sinks", 6), ("ring", 0)])
def test_anchors_are_written_only_when_they_change(options, moves, monkeypatch):
    model = build(**VARIANTS[options])
    states, moved = [model.open(None, 0)], []
    move = model.engine.cache.move_anchors
    monkeypatch.setattr(model.engine.cache, "move_anchors", lambda *x: moved.append(move(*x)))
    play(model, states, 2)
    originals = model.engine.arena["anchors.0"]
    writes = originals._version
    play(model, states, 7)
    assert (originals._version, len(moved)) == (writes, moves)


def test_noise_is_drawn_on_the_host_whatever_the_device():
    model = AbotWorld(**TINY)
    model.load("meta")
    assert_identical(model.conditioner.noise(3, 4), build().conditioner.noise(3, 4))


def test_every_bit_of_the_seed_counts():
    model = build()
    draws = [model.conditioner.noise(seed, 0) for seed in (0, 1, 2**32, 2**63)]
    assert len({float(x.sum()) for x in [*draws, model.conditioner.noise(0, 1)]}) == 5
    assert_identical(solo(model, -1, 1), solo(model, np.uint64(2**64 - 1), 1))


def test_slots_run_out_and_come_back():
    model = build(slots=1)
    state = model.open(None, 0)
    with pytest.raises(Error, match="slots") as caught:
        model.open(None, 1)
    assert caught.value.code == "at_capacity"
    model.close(state)
    model.reserve(2)
    assert {model.open(None, seed).slot for seed in range(2)} == {0, 1}


def test_state_bytes_is_what_a_slot_takes():
    model = build(slots=5, **VARIANTS["sinks"])
    tensors = model.engine.arena._tensors.values()
    assert 5 * model.state_bytes() == sum(x.untyped_storage().nbytes() for x in tensors)


def test_torchs_global_state_is_left_alone():
    before = torch.get_rng_state()
    model = build()
    model.warm_up(2, cuda_graphs=True)
    solo(model, 0, 2)
    assert torch.equal(torch.get_rng_state(), before)
    assert torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
