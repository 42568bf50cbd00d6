"""A session's states on its worker: where its model state is, and who is using that.

An input is filed in the session's inbox in every state. The session offers the batcher work only in
a state that has a DISPATCH below, so in any other the input waits, and is looked at again after
each event.
"""

from enum import Enum, auto


class _Key(Enum):
    __hash__ = object.__hash__  # Enum's own runs Python, four times in each step


class State(_Key):
    UNOPENED = auto()  # there is only `init`
    OPENING = auto()
    ARRIVING = auto()  # in pieces or on a tensor channel, or being decoded
    STAGED = auto()  # decoded, and not yet on the device
    RESTORING = auto()
    IDLE = auto()  # on the device
    WORKING = auto()  # in a step or a redo
    COPYING = auto()  # held still for a snapshot or a handoff
    SUSPENDING = auto()  # held still until its copy is whole, since that will replace it
    SUSPENDED = auto()  # in host memory


class Event(_Key):
    DISPATCH = auto()  # the batcher has given the session's offer to the executor
    PUT_OFF = auto()  # the executor has only prepared that call, so it is offered again
    DONE = auto()
    DECODED = auto()
    COPY = auto()
    SUSPEND = auto()
    RELEASE = auto()  # the state may change again, though its copy may still be on its way out
    SUSPEND_DONE = auto()
    SWAP_IN = auto()


TRANSITIONS = {
    State.UNOPENED: {Event.DISPATCH: State.OPENING},
    State.OPENING: {Event.DONE: State.IDLE, Event.PUT_OFF: State.UNOPENED},
    State.ARRIVING: {Event.DECODED: State.STAGED},
    State.STAGED: {Event.DISPATCH: State.RESTORING},
    State.RESTORING: {Event.DONE: State.IDLE},
    State.IDLE: {
        Event.DISPATCH: State.WORKING,
        Event.COPY: State.COPYING,
        Event.SUSPEND: State.SUSPENDING,
    },
    State.WORKING: {Event.DONE: State.IDLE, Event.PUT_OFF: State.IDLE},
    State.COPYING: {Event.RELEASE: State.IDLE},
    State.SUSPENDING: {Event.SUSPEND_DONE: State.SUSPENDED, Event.RELEASE: State.IDLE},
    State.SUSPENDED: {Event.SWAP_IN: State.ARRIVING},
}


class Role(Enum):
    """What the hub takes this copy of the session for."""

    TARGET = auto()  # it builds its state, and is discarded if the hub goes
    STANDBY = auto()  # it is whole, makes no chunks, and waits for Activate or Drop from any hub
    OWNER = auto()


class Lifecycle:
    def __init__(self, state: State) -> None:
        self.state = state

    def apply(self, event: Event) -> None:
        self.state = TRANSITIONS[self.state][event]
