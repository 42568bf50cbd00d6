"""Attention over keys and values that stay where they are, in the slots of an arena.

Queries are [batch·tokens, heads, d], keys and values [slots·capacity, heads, d], and the result
[batch·tokens, heads·d]. The kernels differ only in speed and rounding.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import pairwise
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils._python_dispatch import _get_current_dispatch_mode

from tempoact.kernels.device.arena import Field


class Spans(NamedTuple):
    """Session i sees `lengths[i]` rows from `starts[i]` on. The tensors are int32."""

    starts: Tensor  # with one more entry than there are sessions, as FlashAttention expects
    lengths: Tensor
    query_starts: Tensor
    tokens: int
    capacity: int
    full: slice | None = None  # the rows of a lone session with a full window, if the host knows

    @classmethod
    def of(cls, slots: Tensor, lengths: Tensor, tokens: int, capacity: int) -> "Spans":
        starts = F.pad(slots * capacity, (0, 1)).int()
        query_starts = tokens * torch.arange(len(starts), dtype=torch.int32, device=slots.device)
        return cls(starts, lengths.int(), query_starts, tokens, capacity)

    def of_full_slot(self, slot: int | None, length: int) -> "Spans":
        if slot is None:
            return self
        return self._replace(full=slice(slot * self.capacity, slot * self.capacity + length))


Attention = Callable[[Tensor, Tensor, Tensor, Spans], Tensor]


class Kernel(NamedTuple):
    attend: Attention
    by_slot: bool = False  # it is fastest with `Spans.full`, which takes a graph for each slot
    # Rows of zeros after each slot's own. Hopper's copies read whole tiles, and a masked NaN in
    # the next slot would still spoil the sum.
    margin: int = 0
    module: str = "torch"

    def is_installed(self) -> bool:
        try:
            return find_spec(self.module) is not None
        except ModuleNotFoundError:  # of the package above it
            return False
        except Exception:  # it is there but broken, which its trial will report
            return True


_LARGEST_TILE = 256
_HOPPER = 9
_RTX_50 = 12


def slot_field(
    rows: int, heads: tuple[int, int], dtype: torch.dtype, device: torch.device
) -> Field:
    """Keys or values, laid out as the kernels read them: on a CPU, one head at a time."""
    return Field((rows, *heads), dtype, (2, 0, 1, 3) if device.type == "cpu" else None)


def preferred(device: torch.device, dtype: torch.dtype) -> dict[str, Kernel]:
    """The kernels that may run here, fastest first. The last one runs anywhere."""
    kernels = {"sliced": Kernel(sliced)} if device.type == "cpu" else {}
    if device.type == "cuda" and dtype != torch.float32:
        generation, _ = torch.cuda.get_device_capability(device)
        if generation == _HOPPER:  # on a later GPU it ends the process, in place of raising
            kernels["flash3"] = _packaged("flash_attn_interface")
        if generation >= _HOPPER:
            kernels["flash4"] = _packaged("flash_attn.cute")
        if _HOPPER <= generation < _RTX_50:
            kernels["cudnn"] = Kernel(cudnn, by_slot=True)
        kernels["flash2"] = Kernel(flash2)
        if generation >= _RTX_50:  # where it is slower, and would end batching for nothing
            kernels["cudnn"] = Kernel(cudnn, by_slot=True)
    return kernels | {"gathered": Kernel(gathered)}


def _packaged_flash(
    module: str, queries: Tensor, keys: Tensor, values: Tensor, spans: Spans
) -> Tensor:
    """Called directly: activating it in PyTorch would change every model in the process."""
    mixed = import_module(module).flash_attn_varlen_func(
        queries,
        keys,
        values,
        cu_seqlens_q=spans.query_starts,
        cu_seqlens_k=spans.starts,
        max_seqlen_q=spans.tokens,
        max_seqlen_k=spans.capacity,
        seqused_k=spans.lengths,
    )
    return cast(Tensor, mixed[0] if isinstance(mixed, tuple) else mixed).flatten(1)


def _packaged(module: str) -> Kernel:
    return Kernel(partial(_packaged_flash, module), margin=_LARGEST_TILE, module=module)


def cudnn(queries: Tensor, keys: Tensor, values: Tensor, spans: Spans) -> Tensor:
    """cuDNN takes its address and length from the host, so it serves only full windows."""
    if spans.full is None:
        return flash2(queries, keys, values, spans)
    q, k, v = (x[None].transpose(1, 2) for x in (queries, keys[spans.full], values[spans.full]))
    mixed, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, v, None, False)
    return cast(Tensor, mixed).transpose(1, 2).reshape(len(queries), -1)


def flash2(queries: Tensor, keys: Tensor, values: Tensor, spans: Spans) -> Tensor:
    """FlashAttention for packed sequences reads each one's start and length on the device."""
    mixed, *_ = torch.ops.aten._flash_attention_forward(
        queries,
        keys,
        values,
        cum_seq_q=spans.query_starts,
        cum_seq_k=spans.starts,
        max_q=spans.tokens,
        max_k=spans.capacity,
        dropout_p=0.0,
        is_causal=False,
        return_debug_mask=False,
        seqused_k=spans.lengths,
    )
    return cast(Tensor, mixed).flatten(1)


def gathered(queries: Tensor, keys: Tensor, values: Tensor, spans: Spans) -> Tensor:
    """Copy each session's slot and mask its unfilled rows. Works for any device and type."""
    offsets = torch.arange(spans.capacity, device=keys.device)
    rows = spans.starts[:-1, None] + offsets
    batch = queries.view(len(rows), spans.tokens, *queries.shape[1:]), keys[rows], values[rows]
    q, k, v = (x.transpose(1, 2) for x in batch)
    mixed = F.scaled_dot_product_attention(q, k, v, offsets < spans.lengths.view(-1, 1, 1, 1))
    return mixed.transpose(1, 2).reshape(len(queries), -1)


def sliced(queries: Tensor, keys: Tensor, values: Tensor, spans: Spans) -> Tensor:
    """The CPU's counterpart of `flash2`: one operator that reads the spans as it runs."""
    # Only a recording needs to see it as an operator, which is slow to call.
    kernel = _sliced_operator if _get_current_dispatch_mode() else _sliced_kernel
    return kernel(queries, keys, values, spans.starts, spans.lengths)


@dataclass(slots=True)
class _Run:
    """Successive sessions whose spans are equally long and evenly spaced: one view holds all."""

    start: int
    length: int
    count: int = 1
    spacing: int = 0

    def view(self, cache: Tensor) -> Tensor:
        (_, heads, width), (row, head, channel) = cache.shape, cache.stride()
        shape = self.count, heads, self.length, width
        offset = cache.storage_offset() + self.start * row
        return cache.as_strided(shape, (self.spacing * row, head, row, channel), offset)


def _find_runs(starts: list[int], lengths: list[int]) -> list[_Run]:
    runs = [_Run(starts[0], lengths[0])]
    for (before, start), length in zip(pairwise(starts), lengths[1:], strict=False):
        run, spacing = runs[-1], start - before
        if length == run.length and spacing > 0 and run.spacing in (0, spacing):
            run.count, run.spacing = run.count + 1, spacing
        else:
            runs.append(_Run(start, length))
    return runs


def _sliced_kernel(
    queries: Tensor, keys: Tensor, values: Tensor, starts: Tensor, lengths: Tensor
) -> Tensor:
    rows, heads, width = queries.shape
    runs = _find_runs(starts.tolist(), lengths.tolist())
    q = queries.view(lengths.shape[0], -1, heads, width).transpose(1, 2)
    # All views come first: Python runs slowly once a large kernel has flushed it from the cache.
    by_run = q.split_with_sizes([run.count for run in runs]) if len(runs) > 1 else [q]
    k, v = [run.view(keys) for run in runs], [run.view(values) for run in runs]
    mixed = [x.transpose(1, 2) for x in list(map(F.scaled_dot_product_attention, by_run, k, v))]
    return (torch.cat(mixed) if len(mixed) > 1 else mixed[0]).reshape(rows, -1)


torch.library.define(
    "tempoact::sliced_attention",
    "(Tensor queries, Tensor keys, Tensor values, Tensor starts, Tensor lengths) -> Tensor",
)
torch.library.impl("tempoact::sliced_attention", "cpu", _sliced_kernel)
_sliced_operator = torch.ops.tempoact.sliced_attention.default
