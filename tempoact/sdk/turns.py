"""How work gets into a turn of the client actor, the only place where its state may change."""

from collections.abc import Callable

from tempoact.actors.actor import CLIENT, Outbox
from tempoact.transport.wire.codec import Message

Action = Callable[[], object]


class Invoke(Message):
    """To the client actor, from its own process: call this. It must not raise."""

    action: Action


class Waiters(set[Action]):
    """Actions that wait for something to change."""

    def __init__(self, out: Outbox) -> None:
        self._out = out

    def wake(self) -> None:
        """Call each once, in a later turn, so that none sees a change that is half made."""
        while self:
            self._out.send(CLIENT, Invoke(self.pop()))
