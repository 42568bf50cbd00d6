"""How busy each worker is. Totals are kept, so that no message makes the hub walk its sessions."""

import math
from collections import Counter, OrderedDict
from dataclasses import dataclass, field
from heapq import heappop, heappush
from typing import Literal, NamedTuple
from weakref import WeakKeyDictionary

from tempoact.actors.hub.core.lifecycle import Lifecycle
from tempoact.actors.hub.core.members import Session, Worker
from tempoact.actors.hub.core.registry import Registry
from tempoact.actors.hub.core.states import Event, State
from tempoact.actors.hub.core.versions import Version
from tempoact.actors.messages.client import InputMode, Open
from tempoact.actors.policies.policy import Load
from tempoact.errors import Error

UNIT = 2**20  # of one session at the model's rate: totals are whole numbers, which never drift
_ACTIVE_CHUNKS = 2  # how long a single request counts as demand
_SUSPENDED = (State.SUSPENDED, State.MOVING_SUSPENDED)
_REMEMBERED_SIZES = 64
_FIRST_EXPORT_REST_S = 1.0


@dataclass
class Totals:
    hosted: int = 0  # sessions that are on the worker and stay, or are arriving
    active: int = 0
    demand_units: int = 0
    resident_bytes: int = 0
    more_rows: int = 0  # of resident vectors, beyond each one's first
    owned: Counter[State] = field(default_factory=Counter)
    idle: OrderedDict[Session, None] = field(default_factory=OrderedDict)  # longest first


@dataclass
class VersionTotals:
    admitted: Counter[State] = field(default_factory=Counter)
    admitted_units: int = 0
    unplaced: OrderedDict[Session, None] = field(default_factory=OrderedDict)  # longest first
    # The sizes of new states, by the kind of `init`, newest last.
    opened_bytes: dict[tuple[int, ...], int] = field(default_factory=dict)


class _Share(NamedTuple):
    """What one session adds to the totals."""

    state: State = State.QUEUED
    version: Version | None = None
    admitted_units: int = 0
    host: Worker | None = None  # where it is, or is going
    demand_units: int = 0
    owner: Worker | None = None
    target: Worker | None = None
    nbytes: int = 0


@dataclass
class Activity:
    input_at: float
    state_bytes: int
    opened_bytes: int = 0  # its least size, since a snapshot may leave out a part of the state
    streaming: bool = False
    active_until: float = -math.inf
    expiring: bool = False  # it is in the heap
    export_rest_s: float = 0.0  # since its last export failed, before it is tried unasked
    export_at: float = -math.inf
    counted: _Share = field(default_factory=_Share)


class Loads:
    def __init__(self, registry: Registry, lifecycle: Lifecycle) -> None:
        self.activity: dict[Session, Activity] = {}  # of admitted sessions
        self._hub = registry
        self._out = registry.out
        self._sessions = lifecycle.sessions
        self._totals = WeakKeyDictionary[Worker, Totals]()
        self._version_totals = WeakKeyDictionary[Version, VersionTotals]()
        self._demanding: dict[Session, None] = {}  # whose demand their device's capacity may cap
        self._expiries: list[tuple[float, str]] = []  # a heap, of when sessions stop being active
        lifecycle.listeners.append(self._hear)

    def totals(self, worker: Worker) -> Totals:
        return self._totals.get(worker) or self._totals.setdefault(worker, Totals())

    def version_totals(self, version: Version) -> VersionTotals:
        known = self._version_totals
        return known.get(version) or known.setdefault(version, VersionTotals())

    def free_slots(self, worker: Worker, nbytes: int, rows: int = 0) -> int:
        """How many more sessions of this size it can take. An empty worker tries any."""
        if worker.ready is None:
            return 0
        totals, used = self.totals(worker), self.used_slots(worker)
        free = (worker.ready.slots - used) // (rows * worker.ready.model.rows_take_slots or 1)
        if nbytes:
            fitting = (worker.ready.budget_bytes - totals.resident_bytes) // nbytes
            free = min(free, max(fitting, 0 if used else 1))
        return free

    def slots(self, worker: Worker) -> int:
        """Those in use, and those that states of its mean size could still take."""
        return self.used_slots(worker) + max(0, self.free_slots(worker, self.mean_bytes(worker)))

    def has_room(self, worker: Worker, session: Session) -> bool:
        nbytes = self.state_bytes(session, worker.version)
        return self.free_slots(worker, nbytes, session.spec.rows) > 0

    def all_free_slots(self, version: Version, nbytes: int) -> int:
        return sum(self.free_slots(worker, nbytes) for worker in self._hub.in_service(version))

    def of(self, worker: Worker, nbytes: int = 0, rows: int = 0) -> Load:
        assert worker.version is not None
        totals, chunk_s = self.totals(worker), worker.version.model.chunk_s
        return Load(
            worker.id,
            sessions=totals.hosted,
            idle=totals.hosted - totals.active,
            demand=totals.demand_units / UNIT,
            capacity=worker.capacity,
            step_share=worker.stats.step_s / chunk_s if worker.stats else 0.0,
            has_room=self.free_slots(worker, nbytes, rows) > 0,
            handoff_share=worker.version.costs.usual_handoff_s(nbytes) / chunk_s,
        )

    def in_service(
        self, version: Version, nbytes: int = 0, rows: int = 0, *, for_handoff: bool = False
    ) -> list[Load]:
        return [
            self.of(worker, nbytes, rows)
            for worker in self._hub.in_service(version)
            if not (for_handoff and worker.handoff)
        ]

    def version_for(self, session: Session) -> Version:
        return self._hub.current if session.is_new else session.version

    def best_worker(
        self, session: Session, version: Version | None = None, *, for_handoff: bool = False
    ) -> Worker | None:
        """Of the session's own version, unless another is given."""
        version = version or self.version_for(session)
        nbytes = self.state_bytes(session, version)
        loads = self.in_service(version, nbytes, session.spec.rows, for_handoff=for_handoff)
        load = self._hub.policy.place(loads)
        return load and self._hub.workers[load.worker]

    def successor(self, session: Session) -> Version | None:
        """The current version, if it is another that the session may go to, and has room."""
        current = self._hub.current
        may_move = current is not session.version and session.may_go_to(current)
        return current if may_move and self.best_worker(session, current) else None

    def used_slots(self, worker: Worker) -> int:
        totals = self.totals(worker)
        used = worker.claims + len(worker.sessions) - sum(totals.owned[x] for x in _SUSPENDED)
        has_rows = bool(worker.ready and worker.ready.model.rows_take_slots)
        return used + has_rows * (totals.more_rows + worker.claimed_rows)

    # Sizes.

    def most_free_bytes(self, session: Session) -> int:
        """On any one worker, but for what this session counts for on its target."""
        return max(
            worker.ready.budget_bytes
            - self.totals(worker).resident_bytes
            + self.state_bytes(session) * (worker is session.target)
            for worker in (session.target, *self._hub.in_service(session.version))
            if worker and worker.ready
        )

    def mean_bytes(self, worker: Worker) -> int:
        resident_bytes = self.totals(worker).resident_bytes
        declared_bytes = self._declared_bytes(worker.version)
        return declared_bytes or resident_bytes // max(1, self.used_slots(worker))

    def state_bytes(self, session: Session, version: Version | None = None) -> int:
        """As last measured, or else as is likely."""
        version = version or session.version
        if session in self.activity and version is session.version:
            return self.activity[session].state_bytes
        spec, opened = session.spec, self.version_totals(version).opened_bytes
        if (parent := self._sessions.get(spec.parent or "")) in self.activity:
            return self.activity[parent].state_bytes
        # One large state says little of the next. A guess that is too low is caught as it opens.
        least_bytes = min(opened.values()) if len(opened) > 1 else 0
        likely_bytes = spec.snapshot_bytes or opened.get(_kind(spec), least_bytes)
        return self._declared_bytes(version) * (spec.rows or 1) or likely_bytes

    def note_size(self, session: Session, nbytes: int) -> None:
        activity = self.activity[session]
        declared_bytes = self._declared_bytes(session.version) * (session.spec.rows or 1)
        activity.state_bytes = declared_bytes or max(nbytes, activity.opened_bytes)
        self._recount(session)

    def note_open(self, session: Session, nbytes: int) -> bool:
        """Return whether the new state fits on its worker."""
        assert session.target is not None
        expected_bytes = self.state_bytes(session)
        opened = self.version_totals(session.version).opened_bytes
        self.activity[session].opened_bytes = nbytes
        self.note_size(session, nbytes)
        if session.spec.parent is None and not session.spec.snapshot_bytes:
            opened.pop(_kind(session.spec), None)
            opened[_kind(session.spec)] = nbytes
            if len(opened) > _REMEMBERED_SIZES:
                del opened[next(iter(opened))]
        others_bytes = self.totals(session.target).resident_bytes - self.state_bytes(session)
        budget_bytes = session.target.ready.budget_bytes if session.target.ready else 0
        return nbytes <= expected_bytes or not others_bytes or others_bytes + nbytes <= budget_bytes

    def _declared_bytes(self, version: Version | None) -> int:
        workers = (each for each in self._hub.workers.values() if each.version is version)
        return next((each.ready.state_bytes for each in workers if each.ready), 0)

    # Activity.

    def is_active(self, session: Session) -> bool:
        activity = self.activity[session]
        return activity.streaming or self._out.now < activity.active_until

    def note_input(self, session: Session, mode: InputMode) -> None:
        activity = self.activity[session]
        now = activity.input_at = self._out.now
        activity.streaming = mode == "hold" or (mode == "event" and activity.streaming)
        if mode in ("once", "step") or (mode == "event" and not activity.streaming):
            activity.active_until = now + _ACTIVE_CHUNKS * session.model.chunk_s / session.weight
            if activity.counted.demand_units and activity.expiring and session.demand <= 1:
                return  # it counts as active already, and no capacity caps its demand
        self._recount(session)

    def note_stop(self, session: Session) -> None:
        self.activity[session].streaming = False
        self.keep_awake(session)  # however long it has streamed, it is idle only from now on
        self._recount(session)

    def keep_awake(self, session: Session, active_s: float = 0.0) -> None:
        """Start its idle time again, and count it as active for `active_s`."""
        activity = self.activity[session]
        activity.input_at = self._out.now
        if active_s:
            activity.active_until = self._out.now + active_s

    def note_export(self, session: Session, *, failed: bool) -> None:
        """An export holds up its whole worker, so one that keeps failing is tried ever less."""
        activity = self.activity[session]
        activity.export_rest_s = failed * max(_FIRST_EXPORT_REST_S, 2 * activity.export_rest_s)
        activity.export_at = self._out.now + activity.export_rest_s

    def may_export(self, session: Session) -> bool:
        return self._out.now >= self.activity[session].export_at

    def expire_activity(self) -> None:
        while self._expiries and self._expiries[0][0] <= self._out.now:
            session = self._sessions.get(heappop(self._expiries)[1])
            if session and session in self.activity:
                self.activity[session].expiring = False
                self._recount(session)

    def tick(self) -> None:
        """A worker's capacity changes as it measures its steps."""
        for session in self._demanding:
            self._recount(session)

    def share_of(self, session: Session) -> _Share:
        if session.state is State.ENDED:
            return _Share()
        host, demand_units = session.target or session.owner, 0
        if host and self.is_active(session):
            most = max(1.0, host.capacity)  # no session takes more than its device
            demand_units = max(1, round(min(session.demand, most) * UNIT))
        units, nbytes = round(session.demand * UNIT), self.activity[session].state_bytes
        state, owner, target = session.state, session.owner, session.target
        return _Share(state, session.version, units, host, demand_units, owner, target, nbytes)

    def _hear(self, session: Session, event: Event, _: Error | None) -> None:
        if session not in self.activity:
            self.activity[session] = Activity(self._out.now, self.state_bytes(session))
        self._recount(session)
        if event is Event.END:
            del self.activity[session]
            self._demanding.pop(session, None)
        elif session.demand > 1:
            self._demanding[session] = None

    def _recount(self, session: Session) -> None:
        activity, share = self.activity[session], self.share_of(session)
        if share != activity.counted:
            self._add(session, activity.counted, -1)
            self._add(session, share, +1)
            activity.counted = share
        if activity.active_until > self._out.now and not activity.expiring:
            activity.expiring = True
            heappush(self._expiries, (activity.active_until, session.id))

    def _add(self, session: Session, share: _Share, sign: Literal[1, -1]) -> None:
        if share.version:
            overall = self.version_totals(share.version)
            overall.admitted[share.state] += sign
            overall.admitted_units += sign * share.admitted_units
            if share.state is State.UNPLACED:
                _enter(overall.unplaced, session, sign)
        if share.host:
            totals = self.totals(share.host)
            totals.hosted += sign
            totals.active += sign * bool(share.demand_units)
            totals.demand_units += sign * share.demand_units
        resident_owner = None if share.state in _SUSPENDED else share.owner
        for holder in filter(None, (share.target, resident_owner)):
            self.totals(holder).resident_bytes += sign * share.nbytes
            self.totals(holder).more_rows += sign * max(0, session.spec.rows - 1)
        if share.owner:
            totals = self.totals(share.owner)
            totals.owned[share.state] += sign
            if share.state is State.RUNNING and not share.demand_units:
                _enter(totals.idle, session, sign)


def _enter(queue: OrderedDict[Session, None], session: Session, sign: int) -> None:
    if sign > 0:
        queue[session] = None
    else:
        del queue[session]


def _kind(spec: Open) -> tuple[int, ...]:
    """Equal for `init`s with the same scalars and the same shapes of arrays."""
    return hash(spec.init.header), spec.init.nbytes, spec.rows
