"""Records give back a session: exactly without a gap, and from the kept ones to rounding."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from abot_support import VARIANTS, advance, assert_identical, build, input_for, latest_latents, play

from tempoact.bench.checks import rebuild_error
from tempoact.bench.checks.golden import read_golden
from tempoact.bench.speed.kernel_speed import config_options
from tempoact.kernels.abot.model import AbotWorld
from tempoact.kernels.state import snapshot
from tempoact.kernels.state.skeletons import unflatten
from tempoact.kernels.wan.conditioning import Prompt
from tempoact.kernels.wan.inputs import MAX_PROMPT_CHARACTERS
from tempoact.kernels.wan.records import Record
from tempoact.transport.wire.payload import pack, unpack

each_variant = pytest.mark.parametrize("options", VARIANTS.values(), ids=VARIANTS)
PICTURE = np.random.default_rng(0).integers(0, 256, (32, 64, 3), np.uint8)


def with_texts(**options):
    """A model in which every text has an embedding of its own."""
    model = build(**options)

    def encode(text, rows):
        generator = torch.Generator().manual_seed(sum(text.encode()))
        return torch.randn(min(rows, 2), 8, generator=generator).to(model.dtype)

    model.conditioner.encode_text = encode
    return model


def begin(model, seed):
    count = model.options.settings.references
    references = {"references": [PICTURE[::-1]] * count} if count else {}
    return model.open({"prompt": "a hill", "image": PICTURE, **references}, seed)


def exported(model, state):
    return copy.deepcopy(model.export(state))


def recorded(model, seed, chunks):
    """Each chunk's record, and the export before each chunk and after the last."""
    state = begin(model, seed)
    records, exports = [], [exported(model, state)]
    for chunk in range(chunks):
        value = input_for(state) | ({"prompt": "a café"} if chunk == 3 else {})
        if model.options.settings.event_len and chunk % 3:
            value["event"] = f"jump {chunk}"
        [(state, _)] = model.step([state], [value])
        record = model.record(state)
        model.commit([state])
        records.append(record)
        exports.append(exported(model, state))
    model.close(state)
    return [unpack(pack(record)) for record in records], exports  # later steps changed none


def redone(model, state, records):
    for record in records:
        [state] = model.redo([state], [record])
    return state


def assert_same_state(got, expected, tolerance=0):
    got, expected = dict(got), dict(expected)
    for key in ("seed", "chunk", "prompt"):
        assert got.pop(key) == expected.pop(key)
    torch.testing.assert_close(got, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    "options",
    [*VARIANTS.values(), VARIANTS["sinks"] | {"dtype": "bfloat16"}, {"dtype": "fp8"}],
    ids=[*VARIANTS, "bfloat16", "fp8"],
)
def test_redoing_from_the_start_or_from_a_snapshot_is_exact(options):
    source, target = with_texts(**options), with_texts(**options)
    records, exports = recorded(source, 2**64 - 1, 7)
    state = begin(target, 2**64 - 1)
    for record, expected in zip(records, exports[1:], strict=True):
        [state] = target.redo([state], [record])
        assert_same_state(target.export(state), expected)
    for chunk in (0, 1, 5):
        twin = redone(target, target.restore(exports[chunk]), records[chunk:])
        assert_same_state(target.export(twin), exports[-1])
        target.close(twin)
    assert_identical(play(target, [state], 2), play(source, [source.restore(exports[-1])], 2))


@pytest.mark.parametrize("chunks", [0, 3])
def test_a_released_snapshot_takes_records(chunks):
    model = AbotWorld(**config_options("demo"))
    model.load("cpu")
    model.reserve(2)
    path = Path(__file__).parents[2] / f"fixtures/release-0.1.0/demo-after-{chunks}.safetensors"
    parts = snapshot.read_file(path)
    decoded = snapshot.decode(parts, fingerprint=snapshot.read_fingerprint(parts))
    state, twin = (
        model.restore(unflatten(decoded.skeleton, decoded.buffers, "cpu")) for _ in range(2)
    )
    for _ in range(2):
        [(state, _)] = model.step([state], [{"keys": "WJ"}])
        record = unpack(pack(model.record(state)))
        model.commit([state])
        twin = redone(model, twin, [record])
    assert twin.chunk == chunks + 2
    assert_same_state(model.export(twin), model.export(state))


@each_variant
@pytest.mark.parametrize("from_snapshot", [False, True])
def test_after_a_gap_a_session_has_its_position_noise_and_prompt(options, from_snapshot):
    """The prompt changes in the gap, and so does the base. Two layers are exact in two windows."""
    model = with_texts(**options, recovery="rebuild")
    first, latest = model.kept_records
    records, exports = recorded(model, 3, latest + 6)
    if from_snapshot:
        state = model.restore(exports[3])
    else:
        state = redone(model, begin(model, 3), records[:first])
    state = redone(model, state, records[-latest:])
    assert_same_state(model.export(state), exports[-1])
    assert_identical(play(model, [state], 4), play(model, [model.restore(exports[-1])], 4))


@pytest.mark.parametrize("case", ["refs", "sinks", "iris refs", "iris sinks"])
def test_on_the_golden_weights_two_windows_give_the_undisturbed_stream(shared, case):
    golden = read_golden(shared / "abot-world" / "golden")
    too_few, two = rebuild_error.golden_distances(golden, case, windows=(0.1, 2))
    assert two.latents <= golden.tolerance < too_few.latents / 100
    assert two.pixels < 0.01 < too_few.pixels


def test_the_demo_is_rebuilt_closely_from_one_window_and_to_rounding_from_two():
    one, two = rebuild_error.demo_distances(windows=(1, 2), seeds=1)
    assert two.latents < 1e-6 < one.latents < 0.02


@each_variant
def test_sessions_of_different_ages_are_redone_in_one_batch(options):
    """A batch may round otherwise than its sessions did alone, as it may in a step."""
    model = with_texts(**options)
    first, latest = model.kept_records
    streams = [recorded(model, seed, chunks) for seed, chunks in enumerate([9, 14, 11])]
    queues = [streams[0][0], streams[1][0][:first] + streams[1][0][-latest:], streams[2][0][2:]]
    states = [begin(model, 1), begin(model, 0)][::-1]  # not in the order of their slots
    states = model.redo(states, [queue.pop(0) for queue in queues[:2]])
    states.append(model.restore(streams[2][1][2]))
    while waiting := [index for index, queue in enumerate(queues) if queue]:
        batch = [states[index] for index in waiting]
        assert len({model.batch_key(state) for state in batch}) == 1
        results = model.redo(batch, [queues[index].pop(0) for index in waiting])
        for index, state in zip(waiting, results, strict=True):
            states[index] = state
    for state, (_, exports) in zip(states, streams, strict=True):
        assert_same_state(model.export(state), exports[-1], tolerance=1e-4)


def test_each_session_of_a_batch_gets_its_own_record():
    model = build()
    states = [model.open(None, seed) for seed in range(3)][::-1]
    stepped = [state for state, _ in model.step(states, [{"keys": keys} for keys in "WAS"])]
    records = [unpack(pack(model.record(state))) for state in stepped]
    assert [(x["seed"], x["chunk"], x["action"]) for x in records] == [
        (2, 0, 1),
        (1, 0, 2),
        (0, 0, 4),
    ]
    for record, state in zip(records, stepped, strict=True):
        np.testing.assert_array_equal(record["latents"], latest_latents(model, state))


@pytest.mark.parametrize("variant", ["sinks", "iris"])
def test_a_redo_runs_in_graphs_and_changes_no_bit(variant):
    model = with_texts(**VARIANTS[variant])
    records, exports = recorded(model, 1, 6)
    model.warm_up(2, cuda_graphs=True)
    state = redone(model, begin(model, 1), records[:5])
    model.redo([model.restore(exports[n]) for n in (1, 4)], [records[1], records[4]])
    model.engine.dit.refresh = model.engine.decoder = None  # a graph runs no Python
    state = redone(model, state, records[5:])
    assert (model.graphs.mode, model.graphs.fallbacks) == ("graph", 0)
    assert_same_state(model.export(state), exports[-1])


def test_a_record_for_rebuilding_has_the_models_type_and_gives_the_same_cache():
    exact, small = (with_texts(dtype="bfloat16", recovery=x) for x in ("replay", "rebuild"))
    assert exact.fingerprint() == small.fingerprint()
    records, exports = recorded(small, 0, 4)
    assert 2 * records[0]["latents"].nbytes == recorded(exact, 0, 1)[0][0]["latents"].nbytes
    got, expected = exact.export(redone(exact, begin(exact, 0), records)), exports[-1]
    memory, true_memory = (x["tensors"].pop("decoder_memory") for x in (got, expected))
    assert_same_state(got, expected)
    assert (memory - true_memory).abs().max() < 0.01 * true_memory.abs().max()


def test_an_embedding_from_a_snapshot_lasts_until_the_prompt_changes():
    model = build()
    states = [model.begin(0, Prompt("", torch.ones(3, 8)), model.conditioner.blank_opening())]
    twin = model.restore(exported(model, states[0]))
    for value, rows in [({}, 3), ({"prompt": "a hill"}, 1)]:
        advance(model, states, [{"keys": "W", **value}])
        twin = redone(model, twin, [unpack(pack(model.record(states[0])))])
        assert len(twin.prompt.embedding) == rows
        assert_same_state(model.export(twin), model.export(states[0]))


def test_the_longest_texts_fit_in_a_record():
    model, text = with_texts(**VARIANTS["iris"]), "🌍" * MAX_PROMPT_CHARACTERS
    [(state, _)] = model.step([begin(model, 0)], [{"keys": "", "prompt": text, "event": text}])
    twin = redone(model, begin(model, 0), [unpack(pack(model.record(state)))])
    assert twin.prompt.text == twin.event == text


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"extra": 1}, "unknown key 'extra'"),
        ({"seed": 6}, "seed 6, but its session has 5"),
        ({"seed": -1}, "seed must be an integer"),
        ({"chunk": True}, "chunk must be an integer"),
        ({"chunk": 2**63}, "chunk must be an integer"),
        ({"chunk": 0, "start": 0}, "chunk 0 came after chunk 0"),
        ({"chunk": 2, "start": 6}, "chunk 1 is missing"),
        ({"start": 4}, "must have the start 3"),
        ({"start": np.arange(2)}, "must have the start 3"),
        ({"base": 1}, "must have the base 0"),
        ({"action": 256}, "action must be an integer from 0 to 255"),
        ({"prompt": 3}, "prompt must be UTF-8"),
        ({"prompt": b"\xff"}, "prompt must be UTF-8"),
        ({"prompt": b"x" * 10_000}, "prompt is longer"),
        ({"event": b"jump"}, "has an event"),
        ({"latents": None}, "latents must be an array"),
        ({"latents": np.zeros((3, 4, 2, 4))}, "latents must be an array of float32"),
        ({"latents": np.zeros((2, 4, 2, 4), np.float32)}, r"shape \[3, 4, 2, 4\], not \[2,"),
    ],
)
def test_a_bad_record_is_named(change, named):
    model = build(**VARIANTS["sinks"])
    records, exports = recorded(model, 5, 2)
    with pytest.raises(ValueError, match=named):
        model.redo([model.restore(exports[1])], [unpack(pack(records[1] | change))])


@pytest.mark.parametrize(("record", "named"), [([], "must be a dict"), ({}, "lacks the key")])
def test_something_else_is_no_record(record, named):
    model = build()
    with pytest.raises(ValueError, match=named):
        model.redo([model.open(None, 0)], [record])


def test_a_record_full_of_nans_spoils_only_its_own_session():
    model = build()
    records, exports = recorded(model, 0, 3)
    spoilt = records[2] | {"latents": np.full_like(records[2]["latents"], np.nan)}
    bad, good = model.redo([model.restore(exports[2]) for _ in range(2)], [spoilt, records[2]])
    assert model.export(bad)["tensors"]["decoder_memory"].isnan().any()
    assert_same_state(model.export(good), exports[3], tolerance=1e-4)


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"window": 3}, (1, 3)),  # the decoder remembers more than two windows
        ({"window": 11, "sinks": 4}, (2, 8)),
        ({"window": 11, "sinks": 4, "version": "iris"}, (1, 8)),  # its given frame is a sink
        ({"window": 21, "references": 5}, (1, 14)),
    ],
)
def test_the_kept_records_cover_the_anchors_and_two_windows(options, kept):
    assert AbotWorld(**options, positions="window").kept_records == kept


def test_the_demo_is_replayed():
    assert AbotWorld(**config_options("demo")).recovery == AbotWorld().recovery == "replay"


@pytest.mark.parametrize(
    ("config", "kept"), [("abot-h100", (2, 12)), ("abot-h100-fp8", (2, 12)), ("iris-h100", (1, 14))]
)
def test_at_full_size_a_record_is_449_kb_and_a_compact_save_under_25_mb(config, kept):
    model = AbotWorld(**config_options(config))
    assert (model.recovery, model.kept_records) == ("rebuild", kept)
    dims, settings = model.options.dims, model.options.settings
    latents = torch.zeros(3, dims.latent_channels, *settings.latent_size, dtype=torch.bfloat16)
    text = "A coastal village at dusk. " * 20
    record_bytes = pack(Record(0, 0, 0, 0, 0, text, text, latents).to_plain()).nbytes
    views = np.zeros((settings.references, 512, 512, 3), np.uint8)
    init = {"prompt": text, "image": np.zeros((1080, 1920, 3), np.uint8), "references": views}
    assert 449_000 < record_bytes < 451_000
    assert pack(init).nbytes + sum(kept) * record_bytes < 25_000_000
