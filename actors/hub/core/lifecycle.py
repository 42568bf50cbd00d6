"""The only code that changes a session's state, owner, epoch or version.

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

from msgspec.structs import replace

from tempoact.actors.actor import GATEWAY
from tempoact.actors.hub.core.journal import CarryOver, Cut, Journal
from tempoact.actors.hub.core.ledger import Ledger
from tempoact.actors.hub.core.members import EPOCHS_PER_ATTEMPT, Session, Worker
from tempoact.actors.hub.core.registry import Registry
from tempoact.actors.hub.core.states import TRANSITIONS, Event, State
from tempoact.actors.hub.core.stored_journal import StoredJournal
from tempoact.actors.hub.core.versions import Version
from tempoact.actors.messages import client, cluster, local
from tempoact.actors.messages.cluster import RESETS, Cause
from tempoact.actors.node import CancelBulk
from tempoact.errors import Error, describe
from tempoact.transport.wire.codec import Message

_log = logging.getLogger("tempoact.hub")
REMEMBERED_CLOSES = 256


# It hears each event after the change, and the cause of an ABORT, a LOSE or an END.
Listener = Callable[[Session, Event, Error | None], None]
# It hears that a session's chunks have left for its client, or why they never will.
Follower = Callable[[Error | None], None]


class Lifecycle:
    def __init__(self, registry: Registry) -> None:
        self.sessions: dict[str, Session] = {}
        self.by_link: dict[str, dict[str, Session]] = {}
        # Oldest first. A plain dict is slow to find its first entry after many have left.
        self.in_state = {state: OrderedDict[Session, None]() for state in TRANSITIONS}
        self.closed: deque[client.Closed] = deque(maxlen=REMEMBERED_CLOSES)
        self.listeners: list[Listener] = []
        self.hold: Callable[[Session, Message], None] | None = None  # until the store has it
        self.follow: Callable[[Session, Follower], None] = lambda _, then: then(None)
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
        journal = self._new_journal(spec, version, from_init=not spec.is_copy)
        session = Session(spec, link, version, journal, Ledger(self._hub.settings))
        if spec.name is not None:
            session.last_epoch = (spec.attempt + 1) * EPOCHS_PER_ATTEMPT
        self.sessions[session.id] = self.by_link.setdefault(link, {})[session.id] = session
        self.in_state[session.state][session] = None
        return session

    def unpark(self, spec: client.Open, link: str, version: Version, journal: Journal) -> Session:
        session = self.create(spec, link, version)
        session.journal, session.is_resumed, session.epoch = journal, True, session.last_epoch
        return session

    def deliver(self, session: Session, message: Message) -> None:
        """The way to its client."""
        if session.spec.name is not None and self.hold:
            self.hold(session, message)
        else:
            self._out.send(session.link, message)

    def start_afresh(self, session: Session, version: Version) -> None:
        """On this or another version: all that could bring the old state back is dropped."""
        assert session.is_new or session.may_reopen_on(version)
        index = session.ledger.next_index
        from_init = not (index and version.model.has_journal)  # entries count from chunk 0
        session.version = version
        session.journal = self._new_journal(session.spec, version, from_init=from_init)
        session.journal.apply(Cut(index))

    def carry_over(self, session: Session, version: Version) -> None:
        session.version = version
        session.journal.apply(CarryOver(session.ledger.next_index))
        self._hub.counters["carried_over"] += 1

    def relink(self, session: Session, link: str) -> None:
        self._unlink(session)
        session.link = link
        self.by_link.setdefault(link, {})[session.id] = session

    def apply(self, session: Session, event: Event, target: Worker | None = None) -> None:
        """An event that leaves the owner and the epoch as they are."""
        self._change(session, event, session.owner, target)

    def adopt(self, session: Session, worker: Worker, claim: cluster.Claim) -> None:
        # The last hub may have issued epochs that only a worker that is now cut off has heard of.
        session.epoch = max(claim.epoch, session.epoch or self._hub.term.first_epoch)
        session.last_epoch = session.epoch
        session.transfer, session.ledger.handovers = claim.transfer, claim.handovers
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
        session.ledger.handovers = standby.handovers
        if cause in RESETS:
            session.reset_index = session.ledger.next_index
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
        if session.spec.control and session.owner:  # its robot must be able to say why it stops
            self.deliver(session, client.Queued(session.id, why, "lost"))
        self._change(session, Event.LOSE, None, error=Error("handoff_failed", why))

    def end(self, session: Session, reason: client.CloseReason, error: Error) -> None:
        if session.state is not State.ENDED:
            del self.sessions[session.id]
            self._unlink(session)
            self.closed.append(client.Closed(session.id, reason, error.code, error.message))
            self._hub.counters[f"closed_{reason}"] += 1
            self.deliver(session, self.closed[-1])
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
        owner, model, ledger = session.owner, session.model, session.ledger
        assert owner is not None
        is_standby = cause != "resume"
        if cause != "open" or session.spec.attempt:
            self._out.send(GATEWAY, local.ExpectResends(), session.link)
        session.epoch = epoch
        received, limit = ledger.start_epoch()
        here, ahead = ledger.handover_here, ledger.next_handover
        if here and here.cause in RESETS:  # the news may have gone down with an earlier link
            cause = here.cause
        elif ahead:
            cause = "resume"
        order = cluster.Activate(
            session.id,
            session.epoch,
            ledger.next_index,
            received,
            limit,
            session.link,
            ledger.resent_input_id,
            ledger.handovers,
            pending,
            ledger.applied_id,
        )
        rate = session.spec.rate or model.rate
        assigned = client.Assigned(
            session.id,
            session.epoch,
            "snapshot" if cause == "rebuild" else cause,  # as the protocol spells it
            owner.id,
            ledger.next_index,
            rate,
            model.chunk_items,
            rebuilt=cause == "rebuild",
            model=session.spec.model or "",
            version=ahead.earlier_version if ahead else model.fingerprint,
            resumed=None if session.spec.name is None else session.is_resumed,
            actions=model.actions,
        )
        # The next hub adopts only a copy that holds its client's epoch. A standby holds it already.
        if is_standby:
            self.deliver(session, assigned)
        self._hub.tell(owner, order if is_standby else replace(order, assigned=assigned))

    def _new_journal(self, spec: client.Open, version: Version, *, from_init: bool) -> Journal:
        kind = Journal if spec.name is None else StoredJournal
        return kind(version.model.for_rows(spec.rows), self._hub.settings, from_init=from_init)

    def _unlink(self, session: Session) -> None:
        del self.by_link[session.link][session.id]
        if not self.by_link[session.link]:
            del self.by_link[session.link]
