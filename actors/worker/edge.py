"""What the executor needs from its driver: real threads and links, or simulated ones."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol

from tempoact.transport.codec import Message

Letter = tuple[str, Message]

# Frames must not wait behind a copy of gigabytes.
Courier = Literal["outputs", "states"]


class Links(Protocol):
    """Direct transfers between two executors. `done` gets the cause, as text, of a failure."""

    def carries(self, skeleton: str) -> bool: ...

    def send(self, group: str, leaves: list[Any], done: Callable[[str | None], None]) -> None: ...

    def receive(
        self, group: str, sizes: list[int], done: Callable[[list[Any] | str], None]
    ) -> None: ...


class Edge(Protocol):
    links: Links

    def now(self) -> float: ...

    def emit(self, letters: Sequence[Letter]) -> None:
        """Deliver to actors on the worker's loop. Safe on any thread."""

    def offload(self, courier: Courier, errand: Callable[[], Letter]) -> None:
        """Run `errand` off both the loop and the executor, and emit what it returns."""
