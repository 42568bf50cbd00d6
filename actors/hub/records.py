"""The director's records of workers and sessions."""

import math
from collections import Counter, OrderedDict, deque
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tempoact.actors.hub.journal import Journal
from tempoact.actors.messages import client, cluster
from tempoact.actors.pieces import Snapshot
from tempoact.transport.mailbox import Credit

UNIT = 2**20  # of one session at the model's rate: totals are whole numbers, which never drift

Residency = Literal["resident", "suspending", "suspended"]


class Requester(NamedTuple):
    """Who is owed a Reply."""

    link: str
    request: int


@dataclass(eq=False)
class WorkerRecord:
    id: str
    incarnation: int = 0  # 0 if the hub did not start it, and so cannot restart it
    link: str | None = None
    heartbeat: str | None = None  # the link that echoes beats even while a step holds the GIL
    join: cluster.Join | None = None
    ready: cluster.Ready | None = None
    restart_at: float | None = None
    failures_in_a_row: int = 0
    ready_at: float = math.inf
    contested_since: float = -math.inf  # another worker has been asking for this id
    contested_at: float = -math.inf
    draining: bool = False
    drain_requesters: list[Requester] = field(default_factory=list)
    failed_moves: Counter[str] = field(default_factory=Counter)  # in this drain, by session
    retiring: bool = False  # stop it once it is drained
    sessions: dict[str, "SessionRecord"] = field(default_factory=dict)  # owned or arriving
    claims: int = 0  # slots held by sessions that wait for their clients
    handoff: "SessionRecord | None" = None  # one at a time, which bounds what staging takes
    last_guest: str = ""  # the session that it let go of last, and may still be closing
    suspect_call: cluster.SuspectCall | None = None
    stats: cluster.Stats | None = None
    clock_offset_s: float = math.inf
    busy_s: float = 0.0
    batch_sizes: Counter[int] = field(default_factory=Counter)
    modes: Counter[str] = field(default_factory=Counter)

    # The totals of its sessions' standings.
    hosted: int = 0
    active: int = 0
    demand_units: int = 0
    residencies: Counter[Residency] = field(default_factory=Counter)
    at_rest: OrderedDict[str, "SessionRecord"] = field(default_factory=OrderedDict)  # longest first

    @property
    def in_handoff(self) -> bool:
        return self.handoff is not None

    @property
    def capacity(self) -> float:
        return self.stats.capacity if self.stats else 1.0

    @property
    def state_bytes(self) -> int:
        planned_bytes = self.ready.state_bytes if self.ready else 0
        return max(planned_bytes, self.stats.state_bytes if self.stats else 0)

    @property
    def slots(self) -> int:
        if self.ready is None:
            return 0
        return min(self.ready.slots, max(1, self.ready.budget_bytes // max(1, self.state_bytes)))

    @property
    def free_slots(self) -> int:
        return self.slots - self.claims - len(self.sessions) + self.residencies["suspended"]

    @property
    def in_service(self) -> bool:
        return self.ready is not None and not self.draining


class Standing(NamedTuple):
    """What one session adds to the registry's totals."""

    admitted_units: int = 0
    placeable: bool = False
    home: WorkerRecord | None = None  # where it is, or is going
    demand_units: int = 0
    owner: WorkerRecord | None = None
    residency: Residency = "resident"

    def add_to_totals(self, session: "SessionRecord", sign: Literal[1, -1]) -> None:
        if self.home:
            self.home.hosted += sign
            self.home.active += sign * bool(self.demand_units)
            self.home.demand_units += sign * self.demand_units
        if self.owner:
            self.owner.residencies[self.residency] += sign
            if self.home is self.owner and self.residency == "resident" and not self.demand_units:
                if sign > 0:
                    self.owner.at_rest[session.id] = session
                else:
                    del self.owner.at_rest[session.id]


@dataclass(eq=False)
class Move:
    """A session on its way to `target`. Nothing changes hands before the director commits."""

    target: WorkerRecord
    cause: client.Cause
    epoch: int
    deadline: float = math.inf
    requester: Requester | None = None
    group: str | None = None  # the tensor channel that is being tried
    placement: int = 0  # set once the target has been told
    pending: cluster.Pending | None = None
    frozen_at: float = 0.0


class Wish(NamedTuple):
    """A handoff that has been asked for, and waits for its turn."""

    target: str
    requester: Requester
    deadline: float


@dataclass(eq=False)
class Export:
    transfer: int
    waiters: list["Requester | SessionRecord"] = field(default_factory=list)  # saves and forks
    snapshot: Snapshot | None = None


@dataclass(eq=False)
class SessionRecord:
    spec: client.Open
    link: str
    journal: Journal
    credit: Credit
    weight: float = 1.0  # its rate over the model's
    standing: Standing = field(default_factory=Standing)  # as it was last counted

    owner: WorkerRecord | None = None
    epoch: int = 0
    placement: int = 0  # by which its owner came to have it
    issued_epoch: int = 0  # every attempt at a move takes a new one
    reset_epoch: int = 0  # the last in which its state went back in time
    move: Move | None = None
    move_failure: tuple[float, str] = (-math.inf, "")  # when and why the last handoff failed
    wish: Wish | None = None
    settled_until: float = -math.inf  # the rebalancer leaves it alone for now
    homeless_since: float = 0.0
    residency: Residency = "resident"

    next_index: int = 0
    retained_from: int = 0  # the owner can re-emit from here
    last_report: tuple[int, int, bool] = (0, 0, False)
    dry_at: float = -math.inf
    streaming: bool = False
    input_at: float = -math.inf
    last_input_id: int = 0
    last_refused_id: int = 0
    active_until: float = -math.inf
    expiring: bool = False  # the registry will look again when its activity ends
    unapplied: deque[tuple[int, float]] = field(default_factory=lambda: deque(maxlen=4))  # id, time
    # Of the chunks not reported yet, by index: their items, and how old a new input was.
    unreported: dict[int, tuple[int, float | None]] = field(default_factory=dict)

    upload: Snapshot | None = None
    awaits_parent: bool = False
    export: Export | None = None
    snapshot_waiters: list["Requester | SessionRecord"] = field(default_factory=list)
    resumed_at: float = -math.inf
    snapshot_tried_at: float = -math.inf
    saved: tuple[int, Snapshot] | None = None

    handoffs: int = 0
    handoff_path: str | None = None
    recoveries: int = 0
    suspected: bool = False  # it was there when something failed
    strikes: set[str] = field(default_factory=set)  # the calls in which a worker died, last time
    reset_index: int = 0  # of the first chunk after its state last went back in time
    age_at_death: int | None = None  # the chunks that it lost with its last worker
    probation_until_index: int = 0
    spoilt_at_index: int | None = None

    @property
    def id(self) -> str:
        return self.spec.session

    def is_active(self, now: float) -> bool:
        return self.streaming or now < self.active_until

    def is_unread(self, now: float) -> bool:
        """Whether its client has fallen silent with chunks on their way.

        A handoff would take those off their worker's count, and let it make more.
        """
        return self.retained_from < self.next_index and now > self.dry_at

    @property
    def resent_input_id(self) -> int:
        """The newest input that its client is sure to send again under a new epoch, if in force."""
        return self.last_input_id if self.last_input_id > self.last_refused_id else 0

    def new_epoch(self) -> int:
        self.issued_epoch += 1
        return self.issued_epoch
