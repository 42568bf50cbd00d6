"""What the executor needs from its driver: real threads and channels, or simulated ones."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol

from tempoact.kernels.state.buffers import BufferPool
from tempoact.transport.wire.codec import Message

Envelope = tuple[str, Message]
SideTask = Callable[[], Envelope | None]

# Neither frames nor small states wait behind gigabytes. A session stands still for its large copy,
# so that does not wait behind the rest of the work on large states, such as hashing.
SideThread = Literal["outputs", "preparations", "small states", "large copies", "large states"]


class Channels(Protocol):
    """Direct transfers between two executors. `done` gets the cause, as text, of a failure."""

    def carries(self, skeleton: str) -> bool: ...

    def send(self, group: str, leaves: list[Any], done: Callable[[str | None], None]) -> None: ...

    def receive(
        self, group: str, sizes: list[int], done: Callable[[list[Any] | str], None]
    ) -> None: ...


class Driver(Protocol):
    channels: Channels
    buffers: BufferPool

    def now(self) -> float: ...

    def emit(self, envelopes: Sequence[Envelope]) -> None:
        """Deliver to actors on the worker's loop. Safe on any thread."""

    def offload(self, side_thread: SideThread, task: SideTask) -> None:
        """Run `task` off both the loop and the executor, and emit what it returns."""
