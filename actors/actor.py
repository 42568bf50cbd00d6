"""What an actor is: a message and the time go in, and effects come out."""

from abc import ABC, abstractmethod

from msgspec import Struct

from tempoact.transport.wire.codec import Message

# Addresses. Sessions and links get theirs as they appear.
BATCHER = "batcher"
CLIENT = "client"
DIRECTOR = "director"
DRIVER = "driver"
EXECUTOR = "executor"
GATEWAY = "gateway"
HOST = "host"
HUB = "hub"  # the link to the hub, as a client or a worker sees it
OBSERVER = "observer"
STORE = "store"
SUPERVISOR = "supervisor"


class Wake(Message):
    """The actor's alarm is due. Every actor also gets one as it starts."""


class Send(Struct, gc=False):
    to: str
    message: Message
    on_behalf_of: str | None


class Alarm(Struct):
    """Replaces the actor's one timer, which fires only once no message is waiting."""

    at: float


class Spawn(Struct):
    address: str
    actor: "Actor"


class Retire(Struct):
    """Removes the actor. What is still on its way to it is obsolete, and is discarded."""


Effect = Send | Alarm | Spawn | Retire


class Outbox:
    """The time of the current turn, and the effects that it has had so far."""

    __slots__ = ("effects", "now")

    def __init__(self) -> None:
        self.now = 0.0
        self.effects: list[Effect] = []

    def send(self, to: str, message: Message, on_behalf_of: str | None = None) -> None:
        self.effects.append(Send(to, message, on_behalf_of))

    def wake_at(self, at: float) -> None:
        self.effects.append(Alarm(at))


class Actor(ABC):
    """A state machine that reads no clock and touches no socket."""

    def __init__(self) -> None:
        self.out = Outbox()

    def handle(self, message: Message, sender: str, now: float) -> list[Effect]:
        out = self.out
        out.now = now
        self.receive(message, sender)
        effects, out.effects = out.effects, []
        return effects

    @abstractmethod
    def receive(self, message: Message, sender: str) -> None: ...
