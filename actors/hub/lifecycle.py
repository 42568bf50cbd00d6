"""A session's states, and the only code that changes its state, owner, epoch or version.

The owner is the one worker whose chunks count. A move builds a second copy of the state on a
target, and nothing changes hands until COMMIT. A worker that is no longer the owner or the target
is told to drop its copy. The director's other parts keep their own data about a session, and
listen here for the events that make it obsolete.

Three numbers keep late messages from doing harm:

- The *epoch* grows whenever an owner starts or restarts to serve. Inputs and chunks carry it.
- A *transfer* numbers one attempt to get a state out of a worker or onto one. A copy on a worker
  is known by the transfer that brought it there.
- The hub's *term* puts both of these above an earlier hub's.
"""

import logging
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto

from msgspec.structs import replace

from tempoact.actors.actor import GATEWAY
from tempoact.actors.hub.journal import Cut, Journal
from tempoact.actors.hub.registry import Registry
from tempoact.actors.hub.stream import RESETS, Stream
from tempoact.actors.hub.versions import Version
from tempoact.actors.hub.workers import Worker
from tempoact.actors.messages import client, cluster, local
from tempoact.actors.messages.cluster import Cause
from tempoact.actors.node import CancelBulk
from tempoact.errors import Error, describe

_log = logging.getLogger("tempoact.hub")
_REMEMBERED_CLOSES = 256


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


@dataclass(eq=False)
class Session:
    """Only `Lifecycle` assigns to these fields."""

    spec: client.Open
    link: str  # to its client
    version: Version  # that made its state
    journal: Journal
    stream: Stream
    state: State = State.QUEUED
    since: float = 0.0  # its last event
    owner: Worker | None = None
    target: Worker | None = None
    epoch: int = 0
    last_epoch: int = 0  # that it or a target has been given
    transfer: int = 0  # that brought the owner its copy
    cause: Cause | None = None  # of that transfer
    reset_index: int = 0  # the first chunk since its state last changed other than by a step

    @property
    def id(self) -> str:
        return self.spec.session

    @property
    def model(self) -> cluster.ModelInfo:
        return self.version.model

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
    def can_rebuild(self) -> bool:
        return self.journal.recipe(self.stream.next_index) is not None

    def may_reopen_on(self, version: Version) -> bool:
        return self.spec.reopen and version.can_take_over(self.version)


# It hears each event after the change, and the cause of an ABORT, a LOSE or an END.
Listener = Callable[[Session, Event, Error | None], None]


class Lifecycle:
    def __init__(self, registry: Registry) -> None:
        self.sessions: dict[str, Session] = {}
        self.by_link: dict[str, dict[str, Session]] = {}
        # Oldest first. A plain dict is slow to find its first entry after many have left.
        self.in_state = {state: OrderedDict[Session, None]() for state in TRANSITIONS}
        self.closed: deque[client.Closed] = deque(maxlen=_REMEMBERED_CLOSES)
        self.listeners: list[Listener] = []
        self._hub = registry
        self._out = registry.out

    def session_of(self, link: str, session_id: str) -> Session:
        """A client is not told whether a session that is not its own exists."""
        session = self.sessions.get(session_id)
        if session is None or session.link != link:
            raise Error("unknown_session", f"this client has no session {session_id!r:.80}")
        return session

    def first(self, state: State) -> Session | None:
        return next(iter(self.in_state[state]), None)

    def create(self, spec: client.Open, link: str, version: Version) -> Session:
        settings = self._hub.settings
        journal = Journal(version.model, settings, from_init=not spec.is_copy)
        session = Session(spec, link, version, journal, Stream(settings))
        self.sessions[session.id] = self.by_link.setdefault(link, {})[session.id] = session
        self.in_state[session.state][session] = None
        return session

    def start_afresh(self, session: Session, version: Version) -> None:
        """The only way to another version: all that could bring the old state back is dropped."""
        assert session.is_new or session.may_reopen_on(version)
        index = session.stream.next_index
        from_init = not (index and version.model.has_journal)  # entries count from chunk 0
        session.version = version
        session.journal = Journal(version.model, self._hub.settings, from_init=from_init)
        session.journal.apply(Cut(index))

    def relink(self, session: Session, link: str) -> None:
        self._unlink(session)
        session.link = link
        self.by_link.setdefault(link, {})[session.id] = session

    def apply(self, session: Session, event: Event, target: Worker | None = None) -> None:
        """An event that leaves the owner and the epoch as they are."""
        self._change(session, event, session.owner, target)

    def adopt(self, session: Session, worker: Worker, claim: cluster.Claim) -> None:
        # The last hub may have issued epochs that only a worker that is now cut off has heard of.
        session.epoch = session.last_epoch = max(claim.epoch, self._hub.term.first_epoch)
        session.transfer, session.stream.handovers = claim.transfer, claim.handovers
        self._change(session, Event.ADOPT_SUSPENDED if claim.suspended else Event.ADOPT, worker)

    def reserve_epoch(self, session: Session) -> int:
        """No two copies of a session ever hold the same one, even if a move does not commit."""
        session.last_epoch += 1
        return session.last_epoch

    def commit(
        self,
        session: Session,
        transfer: int,
        cause: Cause,
        standby: cluster.Standby,
        pending: cluster.Pending | None,
    ) -> None:
        assert session.target and session.target.version is session.version
        session.transfer, session.cause = transfer, cause
        session.stream.handovers = standby.handovers
        if cause in RESETS:
            session.reset_index = session.stream.next_index
        self._change(session, Event.COMMIT, session.target)
        self._start_epoch(session, standby.epoch, cause, pending)

    def abort(self, session: Session, why: str) -> None:
        self._change(session, Event.ABORT, session.owner, error=Error("handoff_failed", why))
        self._start_epoch(session, self.reserve_epoch(session), "resume")

    def resume(self, session: Session) -> None:
        if session.target:
            self.abort(session, "the client reconnected")
        else:
            self._change(session, Event.RESUME, session.owner)
            self._start_epoch(session, self.reserve_epoch(session), "resume")

    def lose(self, session: Session, why: str) -> None:
        self._change(session, Event.LOSE, None, error=Error("handoff_failed", why))

    def end(self, session: Session, reason: client.CloseReason, error: Error) -> None:
        if session.state is not State.ENDED:
            del self.sessions[session.id]
            self._unlink(session)
            self.closed.append(client.Closed(session.id, reason, error.code, error.message))
            self._hub.counters[f"closed_{reason}"] += 1
            self._out.send(session.link, self.closed[-1])
            self._change(session, Event.END, None, error=error)

    @contextmanager
    def guard(self, session: Session | None) -> Iterator[None]:
        """A bug of ours, or a policy's, ends the session that met it and not the hub."""
        try:
            yield
        except Exception as bug:
            self.contain(bug, session)

    def contain(self, bug: Exception, session: Session | None) -> Error:
        _log.error("the hub met an internal error", exc_info=bug)
        self._hub.counters["internal_errors"] += 1
        error = Error("lost", f"the hub met an internal error: {describe(bug, 'lost').message}")
        if session:
            self.end(session, "lost", error)
        return error

    def _change(
        self,
        session: Session,
        event: Event,
        owner: Worker | None,
        target: Worker | None = None,
        error: Error | None = None,
    ) -> None:
        state = State.ENDED if event is Event.END else TRANSITIONS[session.state][event]
        del self.in_state[session.state][session]
        if state is not State.ENDED:
            self.in_state[state][session] = None
        if session.owner and session.target:
            session.owner.handoff = session.target.handoff = None
        if owner and target:
            owner.handoff = target.handoff = session
        former = (session.target, session.owner)
        session.state, session.since = state, self._out.now
        session.owner, session.target = owner, target
        for worker in filter(None, (owner, target)):
            worker.sessions[session.id] = session
        for worker in filter(None, former):
            if worker not in (owner, target):
                self._release(session, worker)
        for listener in self.listeners:
            listener(session, event, error)

    def _release(self, session: Session, worker: Worker) -> None:
        del worker.sessions[session.id]
        if session.state is not State.ENDED:
            worker.last_released = session.id
        self._hub.tell(worker, CancelBulk(session.id))
        self._hub.tell(worker, cluster.Drop(session.id))

    def _start_epoch(
        self, session: Session, epoch: int, cause: Cause, pending: cluster.Pending | None = None
    ) -> None:
        owner, model, stream = session.owner, session.model, session.stream
        assert owner is not None
        is_standby = cause != "resume"
        if cause != "open":
            self._out.send(GATEWAY, local.ExpectResends(), session.link)
        session.epoch = epoch
        received, limit = stream.start_epoch()
        here, ahead = stream.handover_here, stream.next_handover
        if here and here.cause in RESETS:  # the news may have gone down with an earlier link
            cause = here.cause
        elif ahead:
            cause = "resume"
        order = cluster.Activate(
            session.id,
            session.epoch,
            stream.next_index,
            received,
            limit,
            session.link,
            stream.resent_input_id,
            stream.handovers,
            pending,
        )
        rate = session.spec.rate or model.rate
        assigned = client.Assigned(
            session.id,
            session.epoch,
            "snapshot" if cause == "rebuild" else cause,  # which a released client can read
            owner.id,
            stream.next_index,
            rate,
            model.chunk_items,
            rebuilt=cause == "rebuild",
            model=session.spec.model or "",
            version=ahead.earlier_version if ahead else model.fingerprint,
        )
        # The next hub adopts only a copy that holds its client's epoch. A standby holds it already.
        if is_standby:
            self._out.send(session.link, assigned)
        self._hub.tell(owner, order if is_standby else replace(order, assigned=assigned))

    def _unlink(self, session: Session) -> None:
        del self.by_link[session.link][session.id]
        if not self.by_link[session.link]:
            del self.by_link[session.link]
