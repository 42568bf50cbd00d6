"""Chooses a worker's fast paths, by checking each against plain arithmetic on its own device.

The order of preference is fixed and nothing is timed, so that like workers round alike.
"""

import itertools
import logging
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F

from tempoact.errors import Error
from tempoact.kernels.device.arena import Arena
from tempoact.kernels.wan import attention, fp8, rotary
from tempoact.kernels.wan.cache import LayerCache, cache_layout
from tempoact.kernels.wan.dims import CHUNK_LATENTS
from tempoact.kernels.wan.family import RandomRows
from tempoact.kernels.wan.fused import Fused
from tempoact.kernels.wan.layers import RmsNorm
from tempoact.kernels.wan.one_pass import OnePass
from tempoact.kernels.wan.options import Options
from tempoact.kernels.wan.rowwise import Operand, Rowwise

log = logging.getLogger(__name__)

Choice = TypeVar("Choice")
Comparisons = Iterator[tuple[str, Operand, Tensor]]  # what was computed, its result, the right one

# The most error in any row, relative to its length. A wrong kernel gives about 1.
_TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.03, fp8.E4M3: 0.07}
_TOKENS_THAT_FILL_A_GPU = 1024  # a smaller chunk gains more from a batch than from its own graphs
_MOST_VARIANTS = 256  # of one compiled function; models of other sizes in this process add theirs
_compile_lock = threading.Lock()  # the compiler's settings belong to the whole process


@dataclass(frozen=True)
class Paths:
    dtype: torch.dtype  # of the tokens and the cache
    product: fp8.Product | None  # None: the linear maps are in `dtype` too
    rowwise: Rowwise
    attention: attention.Kernel
    names: Mapping[str, str]


def token_dtype(options: Options, device: torch.device) -> torch.dtype:
    by_device = torch.float32 if device.type == "cpu" else torch.bfloat16
    return {"float32": torch.float32, "bfloat16": torch.bfloat16}.get(options.dtype, by_device)


def choose(options: Options, device: torch.device, dtype: torch.dtype) -> Paths:
    trials = [_Trial(options, device, dtype, length) for length in options.lengths]
    is_fp8 = options.dtype == "fp8"
    linear, product = str(dtype).removeprefix("torch."), None
    if is_fp8:
        products = {"fp8": fp8.native_product(device), "fp8-widened": fp8.widened_product}
        linear, product = _first_right("linear maps", products, [x.product for x in trials])

    kinds = (_fused_ways(device) if options.compile else {}) | {"eager": Rowwise}
    ways = {name: kind(options.dims.eps, is_fp8) for name, kind in kinds.items()}
    elementwise, rowwise = _first_right("elementwise work", ways, [x.rowwise for x in trials])

    kernels = _from_first_choice(attention.preferred(device, dtype), options.attention)
    tokens = CHUNK_LATENTS * options.settings.frame_tokens
    if options.attention == "auto":
        kernels = {name: kernel for name, kernel in kernels.items() if kernel.is_installed()}
        if tokens < _TOKENS_THAT_FILL_A_GPU:
            kernels = {name: kernel for name, kernel in kernels.items() if not kernel.by_slot}
    name, kernel = _first_right("attention", kernels, [x.attention for x in trials])
    names = {"linear": linear, "elementwise": elementwise, "attention": name}
    if is_fp8 and device.type == "cuda":
        require_fast_fp8(names, options.compile)
    return Paths(dtype, product, rowwise, kernel, names)


def require_fast_fp8(names: Mapping[str, str], compiles: bool) -> None:
    """On a GPU, either fallback would make FP8 both slower and coarser than bfloat16."""
    if names["linear"] != "fp8":
        problem, cure = "this GPU's FP8 products are missing or wrong", "update torch"
    elif compiles and names["elementwise"] == "eager":
        problem, cure = "compiling failed", "install Triton, a C compiler and Python's headers"
    else:
        return
    text = f"{problem}, as the log says, so FP8 would only be slower"
    raise Error("bad_config", f'{text}: {cure}, or set dtype = "bfloat16"')


def _fused_ways(device: torch.device) -> dict[str, type[Rowwise]]:
    return {"triton": OnePass, "compiled": Fused} if device.type == "cuda" else {"compiled": Fused}


def _from_first_choice(kernels: dict[str, Choice], first: str) -> dict[str, Choice]:
    if first not in ("auto", *kernels):
        log.warning("%s is not used for attention: it does not run on this device or type", first)
    names = list(kernels)
    return {name: kernels[name] for name in names[names.index(first) if first in names else 0 :]}


def _first_right(
    job: str, choices: Mapping[str, Choice], checks: Sequence[Callable[[Choice], Comparisons]]
) -> tuple[str, Choice]:
    """The last choice is the plain one, which has nothing behind it."""
    *fast, plain = choices.items()
    for name, choice in fast:
        try:
            for comparison in itertools.chain.from_iterable(check(choice) for check in checks):
                _require_close(*comparison)
        except Exception as error:
            log.warning("%s is not used for %s: %s: %.500s", name, job, type(error).__name__, error)
        else:
            return name, choice
    return plain


def _require_close(what: str, got: Operand, expected: Tensor) -> None:
    tolerance = _TOLERANCES[got.values.dtype if isinstance(got, fp8.Quantised) else got.dtype]
    wide = got.widened() if isinstance(got, fp8.Quantised) else got.float()
    error = float(((wide - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
    if not error <= tolerance:
        raise Error("model_error", f"{what} is off by {error:.3g} of its size")


class _Trial:
    """Random operands with the sizes and layouts of a real chunk, and float32 as the oracle."""

    def __init__(
        self, options: Options, device: torch.device, dtype: torch.dtype, length: int
    ) -> None:
        self._dims, self._settings = replace(options.dims, num_layers=1), options.settings
        self._options, self._fp8 = replace(options, dims=self._dims), options.dtype == "fp8"
        self._device, self._dtype = device, dtype
        self._tokens = length * options.settings.frame_tokens
        self._heads = options.dims.num_heads, options.dims.head_dim
        self._seeds = itertools.count()
        named = self._options.dit_shapes.items()
        self._maps = {x for name, x in named if name.startswith("blocks.") and len(x) == 2}

    def product(self, product: fp8.Product) -> Comparisons:
        dim = self._dims.dim
        shapes = [(self._tokens, *shape) for shape in sorted({*self._maps, (3 * dim, dim)})]
        for tokens, outputs, inputs in [*shapes, (self._dims.text_len, dim, dim)]:
            x, weight = (
                fp8.quantise(self._random(rows, inputs) * self._random(rows, 1))
                for rows in (tokens, outputs)
            )
            bias = self._random(outputs)
            expected = F.linear(x.widened(), weight.widened(), bias.float())
            got = fp8.finished(fp8.linear(product, x, weight, bias))
            yield f"a map from {inputs} to {outputs}", got, expected

    def rowwise(self, fast: Rowwise) -> Comparisons:
        with _compile_lock, torch._dynamo.config.patch(recompile_limit=_MOST_VARIANTS):
            random = RandomRows(partial(self._random, self._tokens), self._mapped)
            steering = self._options.family.try_steering(self._options, fast, random)
            return iter([*self._norms(fast), *self._cache_writes(fast), *steering])

    def attention(self, kernel: attention.Kernel) -> Comparisons:
        """Slots in any order and of any fill, beside one that is full of NaNs."""
        tokens = self._tokens
        for full in (self._settings.rows(self._settings.window), self._dims.text_len):
            capacity = full + kernel.margin
            field = attention.slot_field(capacity, self._heads, self._dtype, self._device)
            arena = Arena({"keys": field, "values": field}, 3, self._device)
            keys, values = arena["keys"], arena["values"]
            for cache in (keys, values):
                cache.zero_()[:, :full] = self._random(3, full, *self._heads)
                cache[1] = math.nan
            batches = {2: (full + 1) // 2, 0: full}, {2: full}
            # Eager queries lie between the keys that they were computed with.
            for lengths, spacing in itertools.product(batches, (1, 2)):
                numbers = torch.tensor([[*lengths], [*lengths.values()]], device=self._device)
                spans = attention.Spans.of(numbers[0], numbers[1], tokens, capacity)
                full_slot = 2 if kernel.by_slot and len(lengths) == 1 else None
                spans = spans.of_full_slot(full_slot, full)
                queries = self._random(len(lengths) * tokens, spacing, *self._heads)[:, 0]
                each = zip(queries.chunk(len(lengths)), lengths.items(), strict=True)
                expected = [_attend(q, keys[slot, :n], values[slot, :n]) for q, (slot, n) in each]
                got = kernel.attend(queries, keys.flatten(0, 1), values.flatten(0, 1), spans)
                yield f"a batch of {len(lengths)} with {full} keys", got, torch.cat(expected)

    def _norms(self, fast: Rowwise) -> Comparisons:
        dims, plain = self._dims, Rowwise(self._dims.eps, fp8=False)
        rows = partial(self._random, self._tokens)
        # The first block's update is no linear map's, and a first chunk has a modulation a row.
        shapes = (dims.dim,), (self._tokens, dims.dim)
        updates: list[Callable[[int], fp8.Mapped]] = [rows, self._mapped] if self._fp8 else [rows]
        cases = [*itertools.product(shapes, updates, [False]), (shapes[0], self._mapped, True)]
        for shape, make_update, for_head in cases:
            x, update, modulation = rows(dims.dim), make_update(dims.dim), self._random(3, *shape)
            x += rows(1)  # a mean to be taken out
            total, y = plain.add_norm(_wide(x), _wide(update), _wide(modulation).unbind())
            assert isinstance(y, Tensor)
            got = fast.add_norm(x, update, modulation.unbind(), for_head=for_head)
            yield from zip(("a residual", "a layer norm"), got, (total, y), strict=True)
        queries, gain = self._mapped(dims.dim), self._random(dims.dim)
        expected = RmsNorm(_wide(gain), dims.eps)(_wide(queries))
        yield "an RMS norm", fast.rms_norm(queries, RmsNorm(gain, dims.eps)), expected
        if self._fp8:
            widths = sorted({inputs for _, inputs in self._maps} - {dims.ffn_dim} | {dims.dim})
            cubes = [1e4 * rows(width) ** 3 for width in widths]  # outliers show a missed peak
            for x in (*cubes, self._random(dims.text_len, dims.dim)):
                yield "quantising", fast.quantise(x), _wide(x)
            hidden = self._mapped(dims.ffn_dim)
            yield "a GELU", fast.gelu_quantise(hidden), F.gelu(_wide(hidden), approximate="tanh")

    def _cache_writes(self, fast: Rowwise) -> Comparisons:
        dims, plain = self._dims, Rowwise(self._dims.eps, fp8=False)
        keys, values, anchors = self._cache(slots=3)
        wide_keys, wide_values = _wide(keys), _wide(values)
        qkv, gain = self._mapped(3 * dims.dim), self._random(2, dims.dim)
        turns = rotary.turns(self._random(self._tokens, dims.head_dim // 2).double())
        rows = len(keys) - 1 - torch.arange(self._tokens, device=self._device)
        norm = RmsNorm(_wide(gain), dims.eps)
        queries = plain.store(_wide(qkv), norm, turns, rows, wide_keys, wide_values)
        got = fast.store(qkv, RmsNorm(gain, dims.eps), turns, rows, keys, values)
        yield "a query", got.flatten(1), queries.flatten(1)
        if count := len(anchors) // 3:
            rows = torch.arange(count, device=self._device)
            turns = rotary.turns(self._random(dims.head_dim // 2).double())
            plain.move(_wide(anchors), rows + count, turns, rows, wide_keys)
            fast.move(anchors, rows + count, turns, rows, keys)
        yield "a key", keys.flatten(1), wide_keys.flatten(1)
        yield "a value", values.flatten(1), wide_values.flatten(1)

    def _cache(self, slots: int) -> LayerCache:
        layout = cache_layout(self._dims, self._settings, self._dtype, self._device, margin=0)
        with torch.inference_mode(False):  # as the real arena is made, or it would compile again
            layer = LayerCache.of(Arena(layout, slots, self._device), 0)
        for part in layer:
            part.copy_(self._random(*part.shape))
        return layer

    def _mapped(self, width: int) -> fp8.Mapped:
        sums = self._random(self._tokens, width)
        if not self._fp8:
            return sums
        row_scales, column_scales = (self._random(n, 1).float().exp() for n in sums.shape)
        return fp8.Unscaled(sums, row_scales, column_scales, self._random(width))

    def _random(self, *shape: int) -> Tensor:
        generator = torch.Generator(self._device).manual_seed(next(self._seeds))
        return torch.randn(shape, generator=generator, device=self._device, dtype=self._dtype)


def _wide(x: fp8.Mapped) -> Tensor:
    return fp8.in_float32(x).clone()


def _attend(*queries_keys_values: Tensor) -> Tensor:
    q, k, v = (x.float()[None].transpose(1, 2) for x in queries_keys_values)
    return F.scaled_dot_product_attention(q, k, v)[0].transpose(0, 1).flatten(1)
