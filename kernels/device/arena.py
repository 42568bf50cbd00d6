"""Preallocated session state, so that a CUDA Graph's addresses serve any session."""

import math
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from tempoact.errors import Error


class Field(NamedTuple):
    """One of a slot's tensors."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    order: tuple[int, ...] | None = None  # the axes in memory, outermost first; 0 is the slots'


Layout = Mapping[str, Field]


def slot_bytes(layout: Layout) -> int:
    return sum(math.prod(field.shape) * field.dtype.itemsize for field in layout.values())


class Arena:
    """Named tensors whose first axis counts slots, and the list of slots that are free."""

    def __init__(self, layout: Layout, slots: int, device: torch.device) -> None:
        self.slots = slots
        self._free = deque(range(slots))
        self._tensors = {
            name: torch.empty_permuted(
                (slots, *shape), order or [*range(1 + len(shape))], dtype=dtype, device=device
            )
            for name, (shape, dtype, order) in layout.items()
        }

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[name]

    @property
    def taken(self) -> int:
        return self.slots - len(self._free)

    def take(self) -> int:
        """Return the slot that has been free the longest, zeroed: masks do not stop a NaN."""
        if not self._free:
            raise Error("at_capacity", f"all {self.slots} reserved session slots are in use")
        for tensor in self._tensors.values():
            tensor[self._free[0]].zero_()
        return self._free.popleft()

    def start_at(self, slot: int) -> None:
        """Hand out the free slots in order, from this one on and around."""
        self._free = deque(sorted(self._free, key=lambda free: (free - slot) % self.slots))

    def release(self, slot: int) -> None:
        assert slot not in self._free, f"slot {slot} was released twice"
        self._free.append(slot)
