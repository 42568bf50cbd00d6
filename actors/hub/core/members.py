"""The hub's records of a session and of a worker, which refer to each other."""

import math
from collections import Counter
from dataclasses import dataclass, field

from tempoact.actors.hub.core.journal import Journal
from tempoact.actors.hub.core.ledger import Ledger
from tempoact.actors.hub.core.states import State
from tempoact.actors.hub.core.versions import Version
from tempoact.actors.messages import client, cluster
from tempoact.actors.messages.cluster import Cause
from tempoact.errors import Error

EPOCHS_PER_ATTEMPT = 2**24  # so that no two hubs give a named session the same epoch


@dataclass(eq=False)
class Worker:
    """`Fleet` keeps these fields, but for the last six."""

    id: str
    pool: str
    incarnation: int = 0  # its supervisor's number for it, or 0
    link: str | None = None
    heartbeat: str | None = None  # the link that echoes beats even while a step holds the GIL
    join: cluster.Join | None = None
    ready: cluster.Ready | None = None
    version: Version | None = None  # until it is ready, that of its predecessor
    failure: Error | None = None  # that ended this incarnation
    is_down: bool = False  # its supervisor waits to start it again
    seniority: int = 0
    contested_since: float = -math.inf  # another worker has been asking for this id
    contested_at: float = -math.inf
    draining: bool = False  # an operator's drain sets this too
    leaving: bool = False  # it drains itself, and will stop
    stats: cluster.Stats | None = None
    clock_offset_s: float = math.inf
    busy_s: float = 0.0
    batch_sizes: Counter[int] = field(default_factory=Counter)
    modes: Counter[str] = field(default_factory=Counter)

    # By `Lifecycle`.
    sessions: dict[str, "Session"] = field(default_factory=dict)  # owned or arriving
    handoff: "Session | None" = None  # one at a time, which bounds the memory for arriving states
    last_released: str = ""  # a session that it may still be closing
    # By `Lateness`.
    deadline_misses: int = 0
    # By `Adoption`.
    claims: int = 0  # slots held by sessions that wait for their clients
    claimed_rows: int = 0  # of the vectors among them, beyond each one's first

    def count_claim(self, spec: client.Open, sign: int) -> None:
        self.claims += sign
        self.claimed_rows += sign * max(0, spec.rows - 1)

    @property
    def capacity(self) -> float:
        return self.stats.capacity if self.stats else 1.0

    @property
    def state(self) -> cluster.WorkerState:
        if self.ready is None:
            return "down" if self.failure or self.is_down else "loading"
        if self.draining:
            return "draining" if self.sessions or self.claims else "drained"
        return "ready"

    @property
    def keeps_drain(self) -> bool:
        """A requested drain outlasts this worker and this hub. A leaving worker's does not."""
        return self.draining and not self.leaving

    @property
    def in_service(self) -> bool:
        return self.ready is not None and not self.draining


@dataclass(eq=False)
class Session:
    """Only `Lifecycle` assigns to these fields, but for the last."""

    spec: client.Open
    link: str  # to its client
    version: Version  # that made its state
    journal: Journal
    ledger: Ledger
    state: State = State.QUEUED
    since: float = 0.0  # its last event
    owner: Worker | None = None
    target: Worker | None = None
    epoch: int = 0
    last_epoch: int = 0  # that it or a target has been given
    transfer: int = 0  # that brought the owner its copy
    cause: Cause | None = None  # of that transfer
    reset_index: int = 0  # the first chunk since its state last changed other than by a step
    is_resumed: bool = False  # it has come out of the store
    is_replaced: bool = False  # so its client may yet go back to it. `Parking` sets this

    @property
    def id(self) -> str:
        return self.spec.session

    @property
    def model(self) -> cluster.ModelInfo:
        return self.version.vector_model if self.spec.rows else self.version.model

    @property
    def weight(self) -> float:
        """Its rate over the model's."""
        return self.spec.rate / self.model.rate if self.spec.rate else 1.0

    @property
    def demand(self) -> float:
        """Its chunks for each of a plain stream's. A robot with a short horizon needs more."""
        items, control = self.model.chunk_items, self.spec.control
        horizon = control.horizon if control else None
        return self.weight * items / min(horizon or items, items)

    @property
    def is_new(self) -> bool:
        """It has yet to open, and from its `init` alone, so any version will do."""
        return not self.epoch and not self.spec.is_copy

    @property
    def is_unparking(self) -> bool:
        """It has come out of the store, and has yet to serve."""
        return self.is_resumed and not self.epoch % EPOCHS_PER_ATTEMPT

    @property
    def can_rebuild(self) -> bool:
        return self.journal.recipe(self.ledger.next_index) is not None

    def may_carry_over_to(self, version: Version) -> bool:
        has_state = bool(self.epoch) and (self.owner is not None or self.can_rebuild)
        return has_state and version.can_carry_on(self.version)

    def may_go_to(self, version: Version) -> bool:
        return (
            version is self.version
            or self.may_carry_over_to(version)
            or self.may_reopen_on(version)
        )

    def may_reopen_on(self, version: Version) -> bool:
        return self.spec.reopen and version.can_take_over(self.version)
