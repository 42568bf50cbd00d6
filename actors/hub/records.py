"""What the director knows. Its parts share one Registry."""

import math
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tempoact.actors.actor import Outbox
from tempoact.actors.hub.journal import Journal
from tempoact.actors.messages import client, cluster
from tempoact.actors.pieces import Snapshot
from tempoact.actors.policies.policy import Load
from tempoact.actors.settings import Settings
from tempoact.errors import Error
from tempoact.transport.codec import Message
from tempoact.transport.mailbox import Credit
from tempoact.transport.payload import Payload

_REMEMBERED_CLOSES = 256


class Asker(NamedTuple):
    """Who is owed a Reply."""

    link: str
    request: int


@dataclass(eq=False)
class WorkerRecord:
    id: str
    incarnation: int = 0  # 0 if the hub did not start it, and so cannot restart it
    link: str | None = None
    join: cluster.Join | None = None
    ready: cluster.Ready | None = None
    restart_at: float | None = None
    failures_in_a_row: int = 0
    ready_at: float = math.inf
    contested_since: float = -math.inf  # another worker has been asking for this id
    contested_at: float = -math.inf
    draining: bool = False
    drain_askers: list[Asker] = field(default_factory=list)
    retiring: bool = False  # stop it once it is drained
    sessions: dict[str, "SessionRecord"] = field(default_factory=dict)  # owned or arriving
    claims: int = 0  # slots held by sessions that wait for their clients
    in_handoff: bool = False  # one at a time, which bounds the memory that staging takes
    suspect: str | None = None
    vitals: cluster.Vitals | None = None
    clock_offset_s: float = math.inf
    busy_s: float = 0.0
    batch_sizes: Counter[int] = field(default_factory=Counter)
    modes: Counter[str] = field(default_factory=Counter)

    @property
    def state_bytes(self) -> int:
        planned_bytes = self.ready.state_bytes if self.ready else 0
        return max(planned_bytes, self.vitals.state_bytes if self.vitals else 0)

    @property
    def slots(self) -> int:
        if self.ready is None:
            return 0
        return min(self.ready.slots, max(1, self.ready.budget_bytes // max(1, self.state_bytes)))

    @property
    def free_slots(self) -> int:
        suspended = [each for each in self.sessions.values() if each.residence == "suspended"]
        resident = len(self.sessions) - sum(each.owner is self for each in suspended)
        return self.slots - self.claims - resident

    @property
    def in_service(self) -> bool:
        return self.ready is not None and not self.draining


@dataclass(eq=False)
class Move:
    """A session on its way to `target`. Nothing changes hands before the director commits."""

    target: WorkerRecord
    cause: client.Cause
    epoch: int
    deadline: float = math.inf
    asker: Asker | None = None
    group: str | None = None  # the tensor link that is being tried
    placement: int = 0  # set once the target has been told
    pending: cluster.Pending | None = None
    frozen_at: float = 0.0


class Wish(NamedTuple):
    """A handoff that has been asked for, and waits for its turn."""

    target: str
    asker: Asker
    deadline: float


@dataclass(eq=False)
class Export:
    transfer: int
    waiters: list["Asker | SessionRecord"] = field(default_factory=list)  # saves and forks
    snapshot: Snapshot | None = None


@dataclass(eq=False)
class SessionRecord:
    spec: client.Open
    link: str
    journal: Journal
    credit: Credit
    weight: float = 1.0  # its rate over the model's

    owner: WorkerRecord | None = None
    epoch: int = 0
    placement: int = 0  # by which its owner came to have it
    issued_epoch: int = 0  # every attempt at a move takes a new one
    move: Move | None = None
    wish: Wish | None = None
    settled_until: float = -math.inf  # the rebalancer leaves it alone for now
    homeless_since: float = 0.0
    residence: Literal["resident", "suspending", "suspended"] = "resident"

    next_index: int = 0
    retained_from: int = 0  # the owner can re-emit from here
    last_report: tuple[int, int, bool] = (0, 0, False)
    dry_at: float = -math.inf
    streaming: bool = False
    input_at: float = -math.inf
    active_until: float = -math.inf
    unapplied: deque[tuple[int, float]] = field(default_factory=lambda: deque(maxlen=4))  # id, time
    # Of the chunks not reported yet, by index: their items, and how old a new input was.
    unreported: dict[int, tuple[int, float | None]] = field(default_factory=dict)

    upload: Snapshot | None = None
    awaits_parent: bool = False
    export: Export | None = None
    snapshot_waiters: list["Asker | SessionRecord"] = field(default_factory=list)
    resumed_at: float = -math.inf
    snapshot_tried_at: float = -math.inf
    saved: tuple[int, Snapshot] | None = None

    handoffs: int = 0
    handoff_path: str | None = None
    recoveries: int = 0
    strikes: int = 0  # failures since its last chunk that were its own doing

    @property
    def id(self) -> str:
        return self.spec.session

    def is_active(self, now: float) -> bool:
        return self.streaming or now < self.active_until

    def new_epoch(self) -> int:
        self.issued_epoch += 1
        return self.issued_epoch


class Registry:
    def __init__(self, settings: Settings, out: Outbox) -> None:
        self.settings = settings
        self.out = out
        self.model: cluster.ModelInfo | None = None
        self.start_failure: Error | None = None
        self.workers: dict[str, WorkerRecord] = {}
        self.sessions: dict[str, SessionRecord] = {}
        # Subsets of the sessions, in order of arrival.
        self.queued: dict[str, SessionRecord] = {}  # not admitted yet
        self.homeless: dict[str, SessionRecord] = {}  # admitted, with no owner and no move
        self.rousing: dict[str, SessionRecord] = {}  # suspended, with input waiting
        self.wishing: dict[str, SessionRecord] = {}
        self.closed: deque[client.Closed] = deque(maxlen=_REMEMBERED_CLOSES)
        self.counters: Counter[str] = Counter()

    def new_session(self, spec: client.Open, link: str) -> SessionRecord:
        journal, credit = Journal(self.settings.journal_bytes), Credit(self.settings.input_window)
        session = self.sessions[spec.session] = SessionRecord(spec, link, journal, credit)
        session.input_at = session.homeless_since = self.out.now
        if spec.rate and self.model:
            session.weight = spec.rate / self.model.rate
        return session

    def has(self, session: SessionRecord) -> bool:
        """False once it has ended, even if another session has taken its id."""
        return self.sessions.get(session.id) is session

    def session_of(self, link: str, session_id: str) -> SessionRecord:
        """A client is not told whether a session that is not its own exists."""
        session = self.sessions.get(session_id)
        if session is None or session.link != link:
            raise Error("unknown_session", f"this client has no session {session_id!r:.80}")
        return session

    def worker_named(self, worker_id: str) -> WorkerRecord:
        if worker_id not in self.workers:
            known = ", ".join(self.workers) or "none"
            raise Error("unknown_worker", f"no worker {worker_id!r:.80}; there are: {known:.500}")
        return self.workers[worker_id]

    def load_of(self, worker: WorkerRecord) -> Load:
        assert self.model is not None
        now, vitals = self.out.now, worker.vitals
        capacity = vitals.capacity if vitals else 1.0
        here = [
            session
            for session in worker.sessions.values()
            if session.move is None or session.move.target is worker
        ]
        active = [each.weight for each in here if each.streaming or now < each.active_until]
        most = max(1.0, capacity)  # no session takes more than its device
        return Load(
            worker.id,
            sessions=len(here),
            idle=len(here) - len(active),
            demand=sum([weight if weight < most else most for weight in active]),
            capacity=capacity,
            step_share=vitals.step_s / self.model.chunk_s if vitals else 0.0,
            has_room=worker.free_slots > 0,
        )

    def loads(self, *, for_handoff: bool = False) -> list[Load]:
        return [
            self.load_of(worker)
            for worker in self.workers.values()
            if worker.in_service and not (for_handoff and worker.in_handoff)
        ]

    def tell(self, worker: WorkerRecord | None, message: Message) -> None:
        if worker and worker.link:
            self.out.send(worker.link, message)

    def answer(self, asker: Asker | None, outcome: Payload | Error | None = None) -> None:
        if asker and isinstance(outcome, Error):
            self.out.send(asker.link, client.Reply(asker.request, None, *outcome.args))
        elif asker and not isinstance(outcome, Error):
            self.out.send(asker.link, client.Reply(asker.request, outcome))
