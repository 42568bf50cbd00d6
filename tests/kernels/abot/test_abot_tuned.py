"""FP8, fused and Hopper paths give the plain values, or else give way to a path that does."""

import copy
import json
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from abot_support import (
    EVERY_FORM,
    TINY,
    VARIANTS,
    advance,
    assert_identical,
    beside_plain,
    build,
    play,
    solo,
)
from torch.nn import functional as F

from tempoact.bench.speed.kernel_speed import parse_options, plain_world
from tempoact.kernels.model import Form
from tempoact.kernels.wan import attention, fp8, fused, paths
from tempoact.kernels.wan.rowwise import Rowwise
from tempoact.kernels.wan.weights import random_weights
from tempoact.transport.wire.payload import pack, unpack

# Compiling takes a minute on a busy machine.
pytestmark = [pytest.mark.timeout(600), pytest.mark.usefixtures("compiler")]

TUNED = {"dtype": "fp8", "compile": True}
# The released model's head size and text length.
WIDE = {"dim": 256, "ffn_dim": 512, "text_len": 512, "references": 1, "rebase_limit": 13}


@pytest.mark.parametrize(("dtype", "cases"), [("float32", 3), ("fp8", 5)])
def test_the_trial_has_scaled_updates_only_with_fp8(dtype, cases):
    options = parse_options(TINY | {"dtype": dtype})
    trial = paths._Trial(options, torch.device("cpu"), torch.float32, options.lengths[0])
    compared = [what for what, *_ in trial._norms(Rowwise(options.dims.eps, dtype == "fp8"))]
    assert compared.count("a residual") == cases


def distance(got, expected):
    return float((got - expected).norm() / expected.norm())


@pytest.mark.parametrize("options", [*VARIANTS.values(), WIDE], ids=[*VARIANTS, "wide"])
def test_the_tuned_path_agrees_with_a_plain_emulation_of_its_quantising(options):
    model = build(**options | TUNED)
    assert model.fast_paths == {"linear": "fp8", "elementwise": "compiled", "attention": "sliced"}
    got, emulated = beside_plain(model, chunks=6, fp8=True)
    _, unquantised = beside_plain(model, chunks=6)
    # One value that rounds the other way makes more do so, so long streams drift apart a little.
    assert distance(got, emulated) < 0.75 * distance(unquantised, emulated) < 0.03


@pytest.mark.parametrize("compile", [False, True])
def test_every_linear_map_agrees_with_the_emulation_to_rounding(compile):
    model = build(**WIDE, dtype="fp8", compile=compile)
    dims, block = model.options.dims, model.engine.dit._blocks[0]
    weights, text = random_weights(model.options.dit_shapes), block.text
    worlds = [plain_world(weights, model.options, quantises) for quantises in (True, False)]
    maps = {
        ("self_attn.q", "self_attn.k", "self_attn.v"): block._qkv,
        ("self_attn.o",): block.video_out,
        ("cross_attn.q",): text._query,
        ("cross_attn.k",): text._key,
        ("cross_attn.v",): text._value,
        ("cross_attn.o",): text._out,
    }
    with torch.inference_mode():
        x = torch.randn(64, dims.dim, generator=torch.Generator().manual_seed(0))
        cases = [
            [
                fp8.finished(block.feed_forward(fp8.quantise(x))),
                *(w._mlp("blocks.0.ffn", x) for w in worlds),
            ]
        ]
        for names, served in maps.items():
            plain = (torch.cat([w._linear(f"blocks.0.{n}", x) for n in names], 1) for w in worlds)
            cases.append([served.finished(x), *plain])
    for got, emulated, unquantised in cases:
        assert (got - emulated).abs().median() < 1e-6
        assert (got - unquantised).abs().median() > 1e-3


def test_the_start_up_checks_accept_right_kernels_in_bfloat16(monkeypatch):
    monkeypatch.setattr(fused, "_compiled", lambda function: function)
    options = parse_options(TINY | WIDE | TUNED)
    with torch.inference_mode():
        chosen = paths.choose(options, torch.device("cpu"), torch.bfloat16)
    assert chosen.names == {"linear": "fp8", "elementwise": "compiled", "attention": "sliced"}


@pytest.mark.parametrize("options", [VARIANTS["iris"], WIDE], ids=["iris", "wide"])
def test_fusing_alone_changes_only_the_rounding(options):
    model = build(**options, compile=True)
    assert model.fast_paths["elementwise"] == "compiled"
    assert distance(*beside_plain(model, chunks=6)) < 1e-5


@pytest.mark.parametrize("product", [fp8.native_product(torch.device("cpu")), fp8.widened_product])
@pytest.mark.parametrize("rowwise", [Rowwise, fused.Fused])
def test_rows_of_any_size_survive_quantising_and_spoil_no_other(product, rowwise):
    generator = torch.Generator().manual_seed(0)
    sizes = torch.tensor([0, 1e-6, 1, 449, 7e4, 1e30, torch.inf, torch.nan])[:, None]
    with torch.inference_mode(), torch._dynamo.config.patch(recompile_limit=256):
        x = sizes * torch.randn(len(sizes), 32, generator=generator)
        quantised = rowwise(1e-6, fp8=True).quantise(x)
    weight = torch.randn(48, 32, generator=generator) * torch.logspace(-3, 3, 48)[:, None]
    got = fp8.finished(fp8.linear(product, quantised, fp8.quantise(weight), torch.zeros(48)))
    assert quantised.values[1:6].float().abs().amax(1).tolist() == [448] * 5
    assert not got[0].any()
    scales = sizes[1:6].double() * weight.norm(dim=1)
    assert ((got[1:6] - x[1:6].double() @ weight.double().T) / scales).abs().max() < 0.15


@pytest.mark.parametrize("options", ["sinks", "iris", "dreamx"])
def test_nothing_is_compiled_after_loading(options):
    lengths = [12, 8] if options == "dreamx" else [12, 8, 4]
    model = build(**VARIANTS[options] | TUNED | EVERY_FORM | {"chunk_frames": lengths})
    with torch.compiler.set_stance("fail_on_recompile"):
        model.warm_up(3, cuda_graphs=False)
        batch = [model.open(None, seed) for seed in range(3)]
        for form in model.forms:
            advance(model, batch, form=form)
        for state in batch:
            advance(model, [state], form=model.forms[-1])
            model.close(state)
        model.reserve(1)
        states = [model.open(None, 0)]
        play(model, states, 5)
        exported = copy.deepcopy(model.export(states[0]))
        expected = play(model, states, 2)
        model.close(states[0])
        assert_identical(play(model, [model.restore(exported)], 2), expected)


def test_a_restarted_worker_finds_its_compiled_code_on_disk():
    program = (
        "import json, torch; from abot_support import TINY, VARIANTS, build\n"
        "build(**VARIANTS['sinks'], dtype='fp8', compile=True)\n"
        "print(json.dumps(torch._dynamo.utils.counters['inductor']))"
    )
    for _ in range(2):
        run = subprocess.check_output(
            [sys.executable, "-c", program], cwd=Path(__file__).parents[2]
        )
    counters = json.loads(run)
    assert counters["fxgraph_cache_hit"] == 9
    assert not {"fxgraph_cache_miss", "fxgraph_cache_bypass"} & set(counters)


def missing(*_, **__):
    raise NotImplementedError("this build has no such kernel")


def short_sums(x, weight, *_, **__):
    return x[:, 1:].float() @ weight[1:].float()


@pytest.mark.parametrize(("fault", "reason"), [(missing, "no such"), (short_sums, "off by")])
def test_without_fp8_arithmetic_the_same_numbers_come_more_slowly(
    monkeypatch, caplog, fault, reason
):
    sound = build(dtype="fp8")
    expected = solo(sound, 0, 2)[1]
    monkeypatch.setattr(torch, "_scaled_mm", fault)
    model = build(dtype="fp8")
    assert model.fast_paths["linear"] == "fp8-widened"
    assert "fp8 is not used" in caplog.text and reason in caplog.text
    assert model.fingerprint() == sound.fingerprint()
    assert distance(solo(model, 0, 2)[1], expected) < 0.01


def spoil(name):
    """Run the fused functions as they are written, but one of them on the wrong operand."""

    def run(function, x, *rest):
        if function.__name__ == name:
            is_unscaled = isinstance(x, fp8.Unscaled)
            x = x._replace(sums=x.sums.roll(1, -1)) if is_unscaled else x.roll(1, -1)
        return function(x, *rest)

    return run


FUSED = ["_finished", "_add_norm", "_quantise", "_gelu_quantise", "_rms_norm", "_store", "_move"]


@pytest.mark.parametrize("run", [missing, *map(spoil, FUSED)], ids=["no compiler", *FUSED])
def test_compiled_code_that_is_missing_or_wrong_is_not_used(monkeypatch, caplog, run):
    monkeypatch.setattr(fused, "_compiled", lambda function: partial(run, function))
    model = build(**VARIANTS["sinks"] | TUNED)
    assert model.fast_paths["elementwise"] == "eager"
    assert "compiled is not used" in caplog.text
    assert_identical(solo(model, 0, 5), solo(build(**VARIANTS["sinks"], dtype="fp8"), 0, 5))


class FakeHopper:
    """The GPU's attention kernels by their interfaces, computed on the CPU."""

    def __init__(self, monkeypatch):
        self.dense_calls, self.monkeypatch = 0, monkeypatch
        preferred = attention.preferred
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
        monkeypatch.setattr(
            attention, "preferred", lambda *_: preferred(torch.device("cuda"), torch.bfloat16)
        )
        monkeypatch.setattr(paths, "_TOKENS_THAT_FILL_A_GPU", 6)
        monkeypatch.setattr(attention, "flash2", attention.sliced)
        monkeypatch.setattr(torch.ops.aten, "_scaled_dot_product_cudnn_attention", self.dense)
        for name in ("flash_attn_interface", "flash_attn.cute"):
            monkeypatch.setitem(sys.modules, name, None)

    def dense(self, q, k, v, bias, log_sum):
        self.dense_calls += 1
        return F.scaled_dot_product_attention(q, k, v), None

    def install(self, name, tile=128, wrap=lambda x: x, lengths=lambda x: x):
        def varlen(q, k, v, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_k):
            """Like Hopper's, it reads whole tiles, and gives no weight to the rows past the end."""
            mixed = []
            for index, length in enumerate(lengths(seqused_k).tolist()):
                start = int(cu_seqlens_k[index])
                rows = slice(start, start + -(-length // tile) * tile)
                queries = q[cu_seqlens_q[index] : cu_seqlens_q[index + 1]]
                scores = torch.einsum("qhd,khd->hqk", queries, k[rows]) * q.shape[-1] ** -0.5
                scores[..., length:] = -torch.inf
                mixed.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v[rows]))
            return wrap(torch.cat(mixed))

        self.monkeypatch.setitem(sys.modules, name, SimpleNamespace(flash_attn_varlen_func=varlen))


@pytest.fixture
def hopper(monkeypatch):
    return FakeHopper(monkeypatch)


def test_attention_kernels_are_taken_in_a_fixed_order(hopper, caplog):
    def chosen(**options):
        model = build(**VARIANTS["iris"], **options)
        assert distance(*beside_plain(model, chunks=5)) < 1e-5
        return model.fast_paths["attention"]

    assert chosen() == "cudnn"
    assert not caplog.text  # a package that nobody asked for is not missed
    assert chosen(attention="flash4") == "cudnn" and "flash4 is not used" in caplog.text
    hopper.install("flash_attn.cute", wrap=lambda x: (x, None))
    assert chosen() == "flash4"
    hopper.install("flash_attn_interface")
    assert chosen() == "flash3"
    assert [chosen(attention=x) for x in ("flash2", "gathered")] == ["flash2", "gathered"]
    hopper.monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (10, 0))
    assert chosen() == "flash4"


def test_an_attention_package_that_is_broken_is_reported(hopper, caplog, tmp_path, monkeypatch):
    (tmp_path / "flash_attn.py").write_text("raise ImportError('undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "flash_attn.cute")
    assert build().fast_paths["attention"] == "cudnn"
    assert "flash4 is not used" in caplog.text and "undefined symbol" in caplog.text


def test_a_small_chunk_keeps_its_batches_unless_cudnn_is_asked_for(hopper):
    for first, used, batches in [("auto", "flash2", 1), ("cudnn", "cudnn", 2)]:
        model = build(width=32, attention=first)
        assert model.fast_paths["attention"] == used
        assert len({model.batch_key(model.open(None, seed)) for seed in range(2)}) == batches


def test_a_kernel_that_ignores_lengths_is_not_used(hopper, caplog):
    hopper.install("flash_attn_interface", lengths=lambda x: x.max().expand(len(x)))
    assert build().fast_paths["attention"] == "cudnn"
    assert "flash3 is not used for attention" in caplog.text and "off by" in caplog.text


def test_a_kernel_that_reads_past_the_margin_into_a_neighbour_is_not_used(hopper, caplog):
    hopper.install("flash_attn_interface", tile=512)
    assert build().fast_paths["attention"] == "cudnn"
    assert "off by nan" in caplog.text


def test_cudnn_has_a_graph_for_each_slot_and_serves_a_batch_of_any_ages(hopper):
    ages, model = [5, 1, 3], build(slots=3, **VARIANTS["sinks"] | {"text_len": 12})
    expected = [solo(model, seed, age + 3)[0][-36:] for seed, age in enumerate(ages)]
    assert hopper.dense_calls > 100
    model.warm_up(2, cuda_graphs=True)
    batch = []
    for seed, age in enumerate(ages):
        states = [model.open(None, seed)]
        play(model, states, age)
        batch += states
    hopper.dense_calls = 0
    got = [torch.cat(x) for x in zip(*(advance(model, batch) for _ in range(3)), strict=True)]
    assert_identical(got, expected)
    assert (model.graphs.mode, model.graphs.fallbacks, hopper.dense_calls) == ("graph", 0, 0)


def test_with_cudnn_a_redo_is_exact_and_has_its_graphs(hopper):
    model = build(slots=2, **VARIANTS["sinks"] | {"text_len": 12})
    model.warm_up(1, cuda_graphs=True)
    states, twins = [model.open(None, 0)], [model.open(None, 0)]
    for _ in range(5):
        [(states[0], _)] = model.step(states, [{"keys": "W"}])
        record = unpack(pack(model.record(states[0])))
        model.commit(states)
        twins = model.redo(twins, [record])
    assert (model.graphs.mode, model.graphs.fallbacks) == ("graph", 0)
    assert_identical(play(model, twins, 2), play(model, states, 2))


def test_with_cudnn_short_chunks_share_a_batch_and_whole_ones_keep_their_slots_graphs(hopper):
    def stream(model):
        batch, frames = [model.open(None, seed) for seed in range(2)], []
        for items in (12, 4, 12, 4, 12, 4):
            frames += advance(model, batch, form=Form(items, 4))
        assert model.batch_key(batch[0]) == model.batch_key(batch[1])
        return torch.cat(frames)

    eager, graphed = (build(slots=2, chunk_frames=[12, 4]) for _ in range(2))
    calls, run = [], eager.graphs.run
    eager.graphs.run = lambda call, *x: calls.append(len(x[0])) or run(call, *x)
    hopper.dense_calls = 0
    expected = stream(eager)
    assert calls == [2, 2, *[1, 1, 1, 1, 2, 2] * 2] and hopper.dense_calls
    graphed.warm_up(2, cuda_graphs=True)
    assert_identical(stream(graphed), expected)
    assert (graphed.graphs.mode, graphed.graphs.fallbacks) == ("graph", 0)


def test_the_fp8_step_can_be_captured():
    model = build(**VARIANTS["iris"], dtype="fp8")
    expected = solo(model, 0, 5)
    model.warm_up(1, cuda_graphs=True)
    assert_identical(solo(model, 0, 5), expected)
    assert (model.graphs.mode, model.graphs.fallbacks) == ("graph", 0)
