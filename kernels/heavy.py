"""What the runtime asks of a built-in model with large networks, beyond `Model`."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from tempoact.kernels.model import Model, Tree

Preparation = Callable[[], object]


class Footprint(NamedTuple):
    """A device's memory, as worked out from sizes alone."""

    fixed_bytes: int  # the weights, and what the encoders need while they run
    workspace_bytes: int  # for each session of a batch
    state_bytes: int


class HeavyModel(Model):
    opening_items = 0  # which a first chunk may have beyond `chunk_items`

    def preflight(self, device: str) -> Footprint | None:
        """Refuse settings that cannot work well on `device`. Nothing is loaded or downloaded."""
        return None

    def preparation(
        self, work: Literal["open", "step", "redo"], state: Tree, value: Tree
    ) -> Preparation | None:
        """The slow part of one session's next call, if it has one that needs no state.

        `value` is that call's `init`, input or record. The preparation runs on another thread while
        other sessions go on, and its result is kept alive until the call has ended.
        """
        return None
