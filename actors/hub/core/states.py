"""A session's states at the hub, and the events that lead from one to another."""

from enum import Enum, auto


class State(Enum):
    QUEUED = auto()  # waits to be admitted
    PREPARING = auto()  # waits for the snapshot or records that a fork or a restore starts from
    UNPLACED = auto()  # waits for a worker with room
    BUILDING = auto()  # has no owner, and a target builds its state from the journal
    RUNNING = auto()  # is on its owner's device, whether or not it has input
    SUSPENDING = auto()  # is being copied to its owner's host memory
    SUSPENDED = auto()  # is in host memory, and takes no slot
    MOVING = auto()  # is being handed from its owner to a target
    MOVING_SUSPENDED = auto()  # the same, from host memory
    ENDED = auto()


class Event(Enum):
    ADMIT = auto()
    PREPARED = auto()  # there is something to build the state from
    ADOPT = auto()  # a worker has kept the session since before this hub started
    ADOPT_SUSPENDED = auto()
    PLACE = auto()
    HAND_OFF = auto()  # for a drain, a migration, or a better balance
    COMMIT = auto()  # the target has the state, and becomes the owner in a new epoch
    ABORT = auto()  # the handoff failed or its target died, so the owner gets a new epoch
    SUSPEND = auto()
    SUSPEND_DONE = auto()
    SUSPEND_FAILED = auto()
    SWAP_IN = auto()  # input has come, and the owner has a free slot
    RESUME = auto()  # the client has reconnected, so the owner gets a new epoch
    LOSE = auto()  # the only copy is gone, and the journal can rebuild it
    END = auto()  # in any state


TRANSITIONS = {
    State.QUEUED: {
        Event.ADMIT: State.PREPARING,
        Event.ADOPT: State.RUNNING,
        Event.ADOPT_SUSPENDED: State.SUSPENDED,
    },
    State.PREPARING: {Event.PREPARED: State.UNPLACED},
    State.UNPLACED: {Event.PLACE: State.BUILDING},
    State.BUILDING: {Event.COMMIT: State.RUNNING, Event.LOSE: State.UNPLACED},
    State.RUNNING: {
        Event.HAND_OFF: State.MOVING,
        Event.SUSPEND: State.SUSPENDING,
        Event.RESUME: State.RUNNING,
        Event.LOSE: State.UNPLACED,
    },
    State.SUSPENDING: {
        Event.SUSPEND_DONE: State.SUSPENDED,
        Event.SUSPEND_FAILED: State.RUNNING,
        Event.RESUME: State.SUSPENDING,
        Event.LOSE: State.UNPLACED,
    },
    State.SUSPENDED: {
        Event.HAND_OFF: State.MOVING_SUSPENDED,
        Event.SWAP_IN: State.RUNNING,
        Event.RESUME: State.SUSPENDED,
        Event.LOSE: State.UNPLACED,
    },
    State.MOVING: {
        Event.COMMIT: State.RUNNING,
        Event.ABORT: State.RUNNING,
        Event.LOSE: State.UNPLACED,
    },
    State.MOVING_SUSPENDED: {
        Event.COMMIT: State.RUNNING,
        Event.ABORT: State.SUSPENDED,
        Event.LOSE: State.UNPLACED,
    },
}
