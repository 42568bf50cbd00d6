"""Cases for Triton's interpreter, which must be chosen before Triton is imported.

`test_one_pass.py` runs them in a process of their own.
"""

import runpy
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton.language as tl
from abot_support import TINY, VARIANTS, beside_plain, build
from torch.nn import functional as F
from triton.runtime import interpreter

from tempoact.bench.speed.kernel_speed import parse_options
from tempoact.kernels.wan import fp8, fused, one_pass, paths, row_kernels
from tempoact.kernels.wan.one_pass import OnePass
from tempoact.kernels.wan.rowwise import Rowwise

EPS = 1e-6
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
# Less than a warp, a power of two, a last piece that is part empty, and the released model's.
WIDTHS = [5, 64, 1100, 3072]
EXACT = {"quantise": lambda x: x, "gelu_quantise": partial(F.gelu, approximate="tanh")}

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on overflow


@pytest.fixture(autouse=True)
def mended_casts(monkeypatch):
    """The interpreter's own casts to e4m3 and bfloat16 round wrongly."""
    types = {tl.float32: torch.float32, tl.bfloat16: torch.bfloat16, tl.float8e4nv: fp8.E4M3}

    def cast(values, source, target, rounding):
        x = torch.frombuffer(bytearray(values.tobytes()), dtype=types[source]).to(types[target])
        return x.view(torch.uint8).numpy().view(np.dtype(f"u{x.itemsize}")).reshape(values.shape)

    monkeypatch.setattr(interpreter, "_convert_float", cast)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def quick_calls(monkeypatch):
    """The interpreter patches its language again for each call within a kernel, which is slow."""
    patch_once = cache(interpreter._patch_lang)

    def call(function, *arguments, **named):
        patch_once(function.fn)
        return function.rewrite()(*arguments, **named)

    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", call)


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    ways = paths._fused_ways
    monkeypatch.setattr(paths, "_fused_ways", lambda _: ways(torch.device("cuda")))
    monkeypatch.setattr(fused, "_compiled", lambda function: function)


def assert_quantised(got, exact):
    """Each value is as near as the eager one, which allows a tie to go either way."""
    eager = fp8.quantise(exact)
    torch.testing.assert_close(got.scales, eager.scales, rtol=1e-5, atol=0)
    error, least = ((x.values.double() - exact / eager.scales).abs() for x in (got, eager))
    assert (error - least).max() < 1e-6 * fp8.LARGEST


def norms(x, update, modulation, is_fp8):
    """The kernel's results, and those of the eager operators in float64."""
    wide = [each.double() for each in (x, update, *modulation)]
    expected = Rowwise(EPS, fp8=False).add_norm(*wide[:2], wide[2:])
    return OnePass(EPS, is_fp8).add_norm(x, update, modulation), expected


@pytest.mark.parametrize("by_row", [False, True])
@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_norm_has_the_eager_values(dtype, width, by_row):
    x, update = torch.randn(2, 3, width, dtype=dtype) + 2
    modulation = torch.randn((3, 3, width) if by_row else (3, width), dtype=dtype).unbind()
    got, expected = norms(x.clone(), update, modulation, is_fp8=False)
    torch.testing.assert_close(got, [each.to(dtype) for each in expected])
    got, expected = norms(x.clone(), update, modulation, is_fp8=True)
    torch.testing.assert_close(got[0], expected[0].to(dtype))
    assert_quantised(got[1], expected[1])


@pytest.mark.parametrize("width", [*WIDTHS, 14336])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("method", EXACT)
def test_quantising_and_the_gelu_have_the_eager_values(method, dtype, width):
    x = (torch.randn(4, width) * torch.tensor([[0.01], [1], [3], [1000]])).to(dtype)
    x[:, -1] = x.abs().amax(1) * 2  # the peak is in the last piece
    got = getattr(OnePass(EPS, True), method)(x)
    assert_quantised(got, EXACT[method](x.double()))


@pytest.mark.parametrize("method", EXACT)
def test_rows_of_any_size_survive_and_spoil_no_other(method):
    sizes = torch.tensor([0, torch.nan, 1e-6, 449, torch.inf, 7e4, 1e30])[:, None]
    x, is_finite = sizes * torch.randn(len(sizes), 1100), sizes.isfinite()[:, 0]
    got = getattr(OnePass(EPS, True), method)(x)
    expected = EXACT[method](x[is_finite].double())
    assert_quantised(fp8.Quantised(*(part[is_finite] for part in got)), expected)
    assert not got.widened()[0].any()
    assert not got.widened()[~is_finite].isfinite().any()


def test_the_norm_survives_zeros_large_means_and_large_values():
    means, spreads = torch.tensor([[0, 7, 3000, -3000, 0], [0, 0, 1, 1, 1e15]])[..., None]
    x = means + spreads * torch.randn(5, 1100)
    modulation = torch.randn(3, 1100).unbind()
    (_, got), (_, expected) = norms(x, torch.zeros_like(x), modulation, is_fp8=False)
    assert got[0].equal(modulation[1])
    # Float32 holds a mean of 3,000 to 0.0002. Squares about zero would err by the whole variance.
    torch.testing.assert_close(got, expected.float(), rtol=0, atol=3e-3)


def test_strided_and_misaligned_operands_have_the_same_values():
    x, update = torch.randn(4, 2, 36)[:, 0], torch.randn(36, 4).T
    modulation = torch.randn(37)[1:], torch.randn(36).expand(4, 36), torch.randn(72)[::2]
    assert_quantised(OnePass(EPS, True).quantise(update), update)
    got, expected = norms(x, update, modulation, is_fp8=False)
    torch.testing.assert_close(got, [each.float() for each in expected])


@pytest.mark.parametrize("variant", ["references", "iris"])
def test_a_model_gives_the_plain_values_on_these_kernels(as_on_a_gpu, variant):
    model = build(**VARIANTS[variant], compile=True)
    assert model.fast_paths["elementwise"] == "triton"
    got, expected = beside_plain(model, chunks=2)
    assert (got - expected).norm() < 1e-5 * expected.norm()


def chosen(dtype=torch.float32):
    options = parse_options(
        TINY | VARIANTS["sinks"] | {"dim": 2048, "dtype": "fp8", "compile": True}
    )
    with torch.inference_mode():
        return paths.choose(options, torch.device("cpu"), dtype).names["elementwise"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_start_up_trial_accepts_the_kernels(as_on_a_gpu, dtype):
    assert chosen(dtype) == "triton"


FAULTS = {
    "no gate": ("updates[i] * gates[i]", "updates[i]"),
    "a residual that is not stored": ("_store(x, row, totals, WIDTH, PIECE)", ""),
    "no mean": ("totals[i] - mean", "totals[i]"),
    "the first row's shift": ("row * shift_by_row", "0"),
    "half of the sigmoid": ("piece * root * root", "piece * root"),
    "the first piece's peak": ("tl.maximum(peaks, tl.abs(pieces[i]))", "peaks"),
    "no bias": (" + biases[i],)", ",)"),
    "the first row's scale": ("tl.load(row_scales + row)", "tl.load(row_scales)"),
    "the query's scales for all": ("_load(column_scales, PART,", "_load(column_scales, 0,"),
    "the query's gain for keys": ("_load(gains, 1,", "_load(gains, 0,"),
    "a turn the wrong way": ("real * cos - imaginary * sin", "real * cos + imaginary * sin"),
    "anchors that stay": ("_rotate(pieces, turns, HEAD, PIECE), HEAD", "pieces, HEAD"),
    "a wrong scale": ("tl.store(scales + row, scale)", "tl.store(scales + row, 1.2 * scale)"),
}


@pytest.mark.parametrize(("right", "wrong"), FAULTS.values(), ids=FAULTS)
def test_the_trial_catches_a_wrong_kernel(as_on_a_gpu, monkeypatch, caplog, tmp_path, right, wrong):
    source, spoilt = Path(row_kernels.__file__).read_text(), tmp_path / "spoilt.py"
    assert source.count(right) == 1
    spoilt.write_text(source.replace(right, wrong))
    kernels = SimpleNamespace(**runpy.run_path(str(spoilt)))
    monkeypatch.setattr(one_pass, "_kernels", lambda: kernels)
    assert chosen() == "compiled"
    assert "triton is not used" in caplog.text and "off by" in caplog.text
