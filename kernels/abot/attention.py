"""Attention over keys and values that stay where they are, in the slots of an arena.

Queries are [batch, tokens, heads, d]; keys and values are [slots, capacity, heads, d]. The three
implementations agree, and all of them run on PyTorch's fused attention kernels.
"""

import logging
from collections.abc import Callable
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import functional as F

log = logging.getLogger(__name__)


class Spans(NamedTuple):
    """Session i sees the first `lengths[i]` rows of slot `slots[i]`."""

    slots: Tensor
    lengths: Tensor
    query_starts: Tensor  # the same as row numbers in flattened tensors, for `flash`
    key_starts: Tensor

    @classmethod
    def of(cls, slots: Tensor, lengths: Tensor, tokens: int, capacity: int) -> "Spans":
        batch = torch.arange(len(slots) + 1, dtype=torch.int32, device=slots.device)
        return cls(slots, lengths.int(), batch * tokens, F.pad(slots * capacity, (0, 1)).int())


Attention = Callable[[Tensor, Tensor, Tensor, Spans], Tensor]


def choose(device: torch.device, dtype: torch.dtype, head_dim: int) -> Attention:
    """The fastest implementation that works here."""
    if device.type == "cpu":
        return sliced
    if device.type == "cuda" and dtype != torch.float32:
        try:
            _check_flash(device, dtype, head_dim)
        except (AssertionError, RuntimeError) as error:
            log.warning("Attention will copy its keys, because FlashAttention failed: %s", error)
        else:
            return flash
    return gathered


def flash(queries: Tensor, keys: Tensor, values: Tensor, spans: Spans) -> Tensor:
    """FlashAttention for packed sequences reads each one's start and length on the device."""
    mixed, *_ = torch.ops.aten._flash_attention_forward(
        queries.flatten(0, 1),
        keys.flatten(0, 1),
        values.flatten(0, 1),
        spans.query_starts,
        spans.key_starts,
        queries.shape[1],
        keys.shape[1],
        dropout_p=0.0,
        is_causal=False,
        return_debug_mask=False,
        seqused_k=spans.lengths,
    )
    return cast(Tensor, mixed).view(queries.shape)


def gathered(queries: Tensor, keys: Tensor, values: Tensor, spans: Spans) -> Tensor:
    """Copy each session's slot and mask its unfilled rows. Works for any device and type."""
    visible = torch.arange(keys.shape[1], device=keys.device) < spans.lengths.view(-1, 1, 1, 1)
    q, k, v = (x.transpose(1, 2) for x in (queries, keys[spans.slots], values[spans.slots]))
    return F.scaled_dot_product_attention(q, k, v, visible).transpose(1, 2)


def sliced(queries: Tensor, keys: Tensor, values: Tensor, spans: Spans) -> Tensor:
    """The CPU's counterpart of `flash`: one operator that reads the spans as it runs."""
    return cast(Tensor, _sliced_operator(queries, keys, values, spans.slots, spans.lengths))


def _sliced_kernel(
    queries: Tensor, keys: Tensor, values: Tensor, slots: Tensor, lengths: Tensor
) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (queries, keys, values))
    mixed = [
        F.scaled_dot_product_attention(query, k[slot, None, :, :rows], v[slot, None, :, :rows])
        for query, slot, rows in zip(q[:, None], slots.tolist(), lengths.tolist(), strict=True)
    ]
    return torch.cat([x.transpose(1, 2) for x in mixed])


torch.library.define(
    "tempoact::sliced_attention",
    "(Tensor queries, Tensor keys, Tensor values, Tensor slots, Tensor lengths) -> Tensor",
)
torch.library.impl("tempoact::sliced_attention", "cpu", _sliced_kernel)
_sliced_operator = torch.ops.tempoact.sliced_attention.default


def _check_flash(device: torch.device, dtype: torch.dtype, head_dim: int) -> None:
    """The operator is private, and slots come in any order: see that this build allows that."""
    generator = torch.Generator(device).manual_seed(0)
    queries, keys, values = (
        torch.randn(*rows, 2, head_dim, generator=generator, device=device, dtype=dtype)
        for rows in ((2, 150), (3, 300), (3, 300))
    )
    slots, lengths = torch.tensor([[2, 0], [170, 300]], device=device)
    arguments = queries, keys, values, Spans.of(slots, lengths, tokens=150, capacity=300)
    torch.testing.assert_close(flash(*arguments), gathered(*arguments), atol=0.02, rtol=0.02)
