"""For any sessions, ages and inputs, the step issues the same operators on the same buffers."""

import pytest
import torch
from abot_support import VARIANTS, advance, assert_identical, build, play, solo
from torch.utils._pytree import tree_leaves

from tempoact.kernels.device.emulated_graph import NotCapturable, Recording
from tempoact.kernels.wan import attention


def trace(function, *inputs):
    """What a CUDA Graph would freeze: operators, scalars, shapes, and which buffer is where."""
    with torch.inference_mode():
        recording = Recording(lambda: function(*inputs))
    # Inputs and intermediate results have fresh addresses in each run, so they go by number.
    numbered = {x.untyped_storage().data_ptr(): f"input {n}" for n, x in enumerate(inputs)}
    persistent = set()

    def describe(value, is_result):
        if not isinstance(value, torch.Tensor):
            return value
        if value.is_mkldnn:
            return id(value)
        if value.dim() == 0 and not is_result:  # how the dispatcher passes a Python number
            return value.item()
        address = value.untyped_storage().data_ptr()
        if address not in numbered and address not in persistent:
            if is_result:
                numbered[address] = f"result {len(numbered)}"
            else:
                persistent.add(address)
        place = numbered.get(address, address), value.storage_offset()
        return place, value.shape, value.stride(), value.dtype

    return [
        (
            call.operator,
            [describe(x, False) for x in tree_leaves((call.args, call.kwargs))],
            [describe(x, True) for x in tree_leaves(call.result)],
        )
        for call in recording.calls
    ]


def traces_of_unlike_batches(model):
    """Traces of the very calls that the model hands to its graph runner."""
    sessions = []
    for seed, age in enumerate([1, 2, 7, 4]):
        sessions.append([model.open(None, seed)])
        play(model, sessions[-1], age)
    traces, run = [], model.graphs.run

    def traced_run(function, *inputs):
        if function != model.engine.cache.move_anchors:  # which only some sessions need
            traces.append(trace(function, *(x.clone() for x in inputs)))
        return run(function, *inputs)

    model.graphs.run = traced_run
    advance(model, sessions[0] + sessions[1])
    advance(model, sessions[3] + sessions[2])
    return traces[:2], traces[2:]


@pytest.mark.parametrize("attend", [attention.sliced, attention.gathered])
@pytest.mark.parametrize("options", VARIANTS.values(), ids=VARIANTS)
def test_step_and_commit_do_not_depend_on_the_host(options, attend):
    model = build(**options)
    model.engine.dit.attend = attend
    young, old = traces_of_unlike_batches(model)
    assert min(map(len, young)) > 100
    assert young == old


def plant(model, fault):
    place = model.engine.cache.place
    model.engine.cache.place = lambda slots, starts, *rest: place(slots, fault(starts), *rest)


def test_a_planted_item_is_caught():
    model = build()
    plant(model, lambda chunks: chunks + 0 * chunks[0].item())
    with pytest.raises(NotCapturable):
        traces_of_unlike_batches(model)


def test_a_planted_counter_is_caught():
    model, counter = build(), iter(range(1000))
    plant(model, lambda chunks: chunks + next(counter))
    young, old = traces_of_unlike_batches(model)
    assert young != old


def test_nothing_copies_a_whole_cache():
    model = build(window=6000, rebase_limit=6000)  # so that a cache outweighs the frames
    slot_keys = model.engine.arena["keys.0"][0].numel()
    for calls in traces_of_unlike_batches(model)[0]:
        results = [x for *_, described in calls for x in described if isinstance(x, tuple)]
        made = [shape.numel() for (buffer, _), shape, *_ in results if isinstance(buffer, str)]
        assert max(made) < slot_keys


@pytest.mark.parametrize("options", VARIANTS.values(), ids=VARIANTS)
def test_graphs_serve_what_eager_execution_does(options):
    model = build(**options)
    expected = solo(model, seed=9, chunks=7)
    model.warm_up(2, cuda_graphs=True)
    assert model.engine.arena.taken == 0
    assert_identical(solo(model, seed=9, chunks=7), expected)
    assert (model.graphs.mode, model.graphs.fallbacks) == ("graph", 0)

    states, modes = [model.open(None, seed) for seed in range(3)], []
    for size in (3, 3, 2):
        states = states[:size]
        advance(model, states)
        modes.append(model.graphs.mode)
    assert modes == ["eager", "fallback", "graph"]


@pytest.mark.parametrize("slots", [3, 4])
def test_warm_up_refuses_graphs_that_froze_their_slots(slots, caplog):
    model = build(slots)
    expected = solo(model, seed=0, chunks=3)
    run, place, on_host = model.graphs.run_eagerly, model.engine.cache.place, []

    def remember_slots(function, slots, *inputs):
        on_host.append(slots.clone())
        return run(function, slots, *inputs)

    model.graphs.run_eagerly = remember_slots
    model.engine.cache.place = lambda _, *rest: place(on_host[-1], *rest)
    model.warm_up(2, cuda_graphs=True)
    assert caplog.text.count("failed its check") == 6
    assert_identical(solo(model, seed=0, chunks=3), expected)
    assert model.graphs.mode == "fallback"


def test_reserving_again_drops_the_graphs_of_the_old_arena():
    model = build(slots=1)
    model.warm_up(8, cuda_graphs=True)
    expected = solo(model, seed=0, chunks=3)
    model.reserve(3)
    assert_identical(solo(model, seed=0, chunks=3), expected)
    assert model.graphs.mode == "eager"
