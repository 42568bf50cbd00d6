"""A pool: the workers and the sessions of one named model, with the parts that look after them."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from unicodedata import normalize

from msgspec.structs import replace

from tempoact.actors.actor import Outbox
from tempoact.actors.hub.copies.blame import Blame
from tempoact.actors.hub.copies.moves import Moves
from tempoact.actors.hub.copies.parking import Parking
from tempoact.actors.hub.copies.recovery import Recovery
from tempoact.actors.hub.copies.saves import Saves
from tempoact.actors.hub.copies.snapshots import Snapshots
from tempoact.actors.hub.core.announcements import Announcements
from tempoact.actors.hub.core.journal import AddOlder
from tempoact.actors.hub.core.lifecycle import Lifecycle
from tempoact.actors.hub.core.loads import Loads
from tempoact.actors.hub.core.members import Session, Worker
from tempoact.actors.hub.core.registry import Registry, Term
from tempoact.actors.hub.core.states import State
from tempoact.actors.hub.placement.demand import Demand
from tempoact.actors.hub.placement.placement import Placement
from tempoact.actors.hub.traffic.lateness import Lateness
from tempoact.actors.hub.traffic.relay import Relay
from tempoact.actors.messages import client, cluster
from tempoact.actors.policies.policy import Policy
from tempoact.actors.settings import Settings
from tempoact.errors import Error
from tempoact.transport.wire.codec import Message

_FINGERPRINT_CHARACTERS = 1024


class PoolSpec(NamedTuple):
    settings: Settings
    policy: Policy
    worker_config: dict[str, Any] | None = None  # for the workers that join


class Pool:
    def __init__(
        self, name: str, spec: PoolSpec, out: Outbox, counters: Counter[str], term: Term
    ) -> None:
        self.name = name
        self.worker_config = spec.worker_config
        hub = self.registry = Registry(spec.settings, spec.policy, out, counters, term)
        lifecycle = self.lifecycle = Lifecycle(hub)
        loads = self.loads = Loads(hub, lifecycle)
        self.blame = Blame(hub, lifecycle)
        self.snapshots = Snapshots(hub, lifecycle, loads)
        self.saves = Saves(hub, lifecycle, self.snapshots)
        self.parking = Parking(hub, lifecycle, self.snapshots)
        self.moves = Moves(hub, lifecycle, loads, self.snapshots, self.blame)
        self.placement = Placement(hub, lifecycle, loads, self.moves, self.blame, self.parking)
        self.lateness = Lateness(hub, lifecycle)
        self.announcements = Announcements(lifecycle)
        self.relay = Relay(
            hub, lifecycle, loads, self.moves, self.placement, self.snapshots, self.lateness
        )
        self.recovery = Recovery(lifecycle, self.moves, self.blame)
        self.demand = Demand(hub, loads, self.placement.admission)

    def settle(self) -> None:
        with self.lifecycle.guard(None):
            self.placement.settle()
            self.snapshots.start_due()

    def tick(self) -> None:
        parts = (self.loads, self.saves, self.snapshots, self.parking, self.moves, self.placement)
        for part in parts:
            with self.lifecycle.guard(None):
                part.tick()

    def check_ready(self) -> None:
        hub = self.registry
        if hub.start_failure and not hub.workers:
            raise Error(*hub.start_failure.args)
        if not hub.is_ready:
            self.demand.note_turned_away()
            raise Error("loading", f"the model {self.name!r} is still loading: no worker is ready")

    def open(self, link: str, spec: client.Open) -> None:
        hub, lifecycle = self.registry, self.lifecycle
        self.check_ready()
        parent = lifecycle.session_of(link, spec.parent) if spec.parent is not None else None
        if parent and not parent.epoch:
            raise Error("busy", "the session to fork has not opened yet")
        self.saves.check_copy(spec, parent)
        if parent and parent.model.has_records:  # its rebuilds will begin as its parent's do
            origin = parent.spec
            spec = replace(spec, init=origin.init, seed=origin.seed)
            has_own_base = spec.reseed is not None  # so no later hub may rebuild it from `init`
            spec = replace(spec, snapshot_bytes=origin.snapshot_bytes or int(has_own_base))
        version = parent.version if parent else hub.version_of(spec.fingerprint) or hub.current
        model = version.model
        is_foreign = spec.is_copy and spec.fingerprint not in ("", model.fingerprint)
        is_doubtful = is_foreign and model.may_accept and spec.fingerprint not in model.accepted
        # Workers need not hear more, which could overfill the header of a message to them.
        saved_by = spec.fingerprint[:_FINGERPRINT_CHARACTERS] * is_doubtful
        brief = replace(spec, chunks=[], fingerprint=saved_by, model=self.name)
        brief.rebuilt |= is_foreign  # of a compact save
        if spec.control and spec.control.speed != 1 and not spec.rate:
            brief.rate = spec.control.speed * model.rate
        session = lifecycle.create(brief, link, version)
        try:
            if parent:
                self.saves.fork(parent, session)
            elif spec.snapshot_bytes or spec.at is not None:
                self.saves.expect_upload(session, spec)
            self.placement.admission.request(session)
        except Error as error:
            lifecycle.end(session, "refused", error)

    def hear_worker(self, worker: Worker, message: Message) -> None:
        match message:
            case cluster.Made(chunk):
                if session := _owned(worker, chunk.session, chunk.epoch):
                    self.relay.chunk(session, message)
            case cluster.Suspect():
                self.blame.take_suspect(worker, message)
            case cluster.ChannelKey():
                self.moves.channels.pass_on(worker, message)
            case cluster.ChannelFailed():
                self.moves.fall_back(message.group)
            case _ if session := worker.sessions.get(getattr(message, "session", "")):
                self._hear_about(session, worker, message)

    def _hear_about(self, session: Session, worker: Worker, message: Message) -> None:
        """From a session's owner or its target."""
        exports = self.moves if session.target else self.snapshots
        is_owner = worker is session.owner
        match message:
            case client.Piece():
                exports.add_piece(session, message)
            case cluster.Placed() if self.moves.is_arriving(session, worker, message.transfer):
                self.moves.take_placed(session, message)
            case cluster.Lost() if self.moves.is_arriving(session, worker, message.transfer) or (
                is_owner and session.transfer == message.transfer
            ):
                error = Error(message.code, message.message)
                self.recovery.lose_copy(session, worker, error, guilty=message.guilty)
            case cluster.Entry() if is_owner and session.transfer == message.transfer:
                session.journal.apply(AddOlder(message.index, message.record))
            case cluster.Grown() if is_owner:
                self.loads.note_size(session, message.state_bytes)
            case cluster.Suspended() if session.state is State.SUSPENDING:
                self.placement.suspension.finish(session, message)
            case _ if not _owned(worker, session.id, getattr(message, "epoch", None)):
                pass
            case client.Assigned():
                self.lifecycle.deliver(session, message)
            case client.Grant():
                self.relay.grant(session, message)
            case client.Refused():
                self.relay.refusal(session, message)
            case cluster.Exported():
                exports.begin(session, message)
            case cluster.ExportFailed():
                exports.fail(session, message)


class Pools(dict[str, Pool]):
    """By name. They share the counters, and the ids of sessions and workers."""

    def __init__(self, specs: Mapping[str, PoolSpec], out: Outbox, term: Term) -> None:
        self.counters, self.term = Counter[str](), term
        self.update(
            {name: Pool(name, spec, out, self.counters, term) for name, spec in specs.items()}
        )
        self.first = next(iter(self.values()))

    def named(self, name: str | None) -> Pool:
        pool = self.first if name is None else self.get(normalize("NFC", name))
        if pool is None:
            raise Error("unknown_model", f"no model {name!r:.80}; there are: {self._names()}")
        return pool

    def to_join(self, name: str | None) -> Pool:
        """A worker must not land in the wrong pool for want of a name."""
        if name is None and len(self) > 1:
            raise Error("unknown_model", f"a worker needs --pool, with one of: {self._names()}")
        return self.named(name)

    def to_open(self, spec: client.Open) -> Pool:
        if spec.parent is not None:
            return self.of_session(spec.parent)
        # A save goes to the model that made it.
        return self.having(spec.fingerprint) if spec.model is None else self.named(spec.model)

    def having(self, fingerprint: str) -> Pool:
        """If none has that version, the first will say so."""
        found = (pool for pool in self.values() if pool.registry.version_of(fingerprint))
        return next(found, self.first)

    def of_session(self, session_id: str) -> Pool:
        """If none has the session, the first will say so."""
        for pool in self.values():
            if session_id in pool.lifecycle.sessions:
                return pool
        return self.first

    def session(self, session_id: str) -> Session | None:
        return self.of_session(session_id).lifecycle.sessions.get(session_id)

    def workers(self) -> Iterator[Worker]:
        return (worker for pool in self.values() for worker in pool.registry.workers.values())

    def worker(self, worker_id: str) -> Worker | None:
        found = (pool.registry.workers.get(worker_id) for pool in self.values())
        return next(filter(None, found), None)

    def worker_named(self, worker_id: str) -> Worker:
        if (worker := self.worker(worker_id)) is None:
            known = ", ".join(each.id for each in self.workers()) or "none"
            raise Error("unknown_worker", f"no worker {worker_id!r:.80}; there are: {known:.500}")
        return worker

    def _names(self) -> str:
        return f"{', '.join(self):.1500}"


def _owned(worker: Worker, session_id: str, epoch: int | None) -> Session | None:
    """The fence: what a former owner says, or says late, is not heard."""
    session = worker.sessions.get(session_id)
    return session if session and session.owner is worker and session.epoch == epoch else None
