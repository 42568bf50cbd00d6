"""The director: hands each message to the part of the hub that deals with it."""

from typing import Any

import orjson

from tempoact.actors.actor import DIRECTOR, DRIVER, Actor, Wake
from tempoact.actors.hub import blame
from tempoact.actors.hub.fleet import Fleet
from tempoact.actors.hub.gateway import refusal
from tempoact.actors.hub.ownership import Ownership
from tempoact.actors.hub.placement import Placement
from tempoact.actors.hub.records import Requester, SessionRecord, WorkerRecord
from tempoact.actors.hub.registry import Registry
from tempoact.actors.hub.relay import Relay
from tempoact.actors.hub.reunion import Reunion
from tempoact.actors.hub.snapshots import Snapshots
from tempoact.actors.hub.status import describe_server
from tempoact.actors.messages import client, cluster, local
from tempoact.actors.node import HangUp, LinkDown
from tempoact.actors.policies.policy import Policy
from tempoact.actors.settings import Settings
from tempoact.errors import Error
from tempoact.transport.wire.codec import Message
from tempoact.transport.wire.link import TICK_S
from tempoact.transport.wire.payload import pack

# These change nobody's place, and are too frequent to look for work after each.
_ROUTINE = (client.Input, client.Report, client.Grant, cluster.Made, cluster.Stats)
_SUSPENSION_RETRY_S = 1.0
_FROM_OWNER = (
    client.Grant,
    client.Refused,
    cluster.Exported,
    cluster.ExportFailed,
    cluster.Suspended,
)


class Director(Actor):
    def __init__(
        self,
        settings: Settings,
        policy: Policy,
        worker_config: dict[str, Any] | None = None,
        *,
        fence_own_workers: bool = True,
    ) -> None:
        """Workers that are threads of this process can be slow, but never unreachable."""
        super().__init__()
        hub = self.registry = Registry(settings, self.out)
        self._worker_config = worker_config
        self._ownership = Ownership(hub)
        self._fleet = Fleet(hub, self._ownership, fence_own_workers=fence_own_workers)
        self._placement = Placement(hub, self._ownership, policy)
        self._snapshots = Snapshots(hub, self._ownership)
        self._reunion = Reunion(hub, self._ownership)
        self._relay = Relay(hub, self._ownership, self._placement, self._snapshots)

    def receive(self, message: Message, sender: str) -> None:
        self.registry.expire_activity()
        try:
            self._hear(message, sender)
        except Exception as bug:
            self._contain(bug, message, sender)
        if not isinstance(message, _ROUTINE):
            with self._ownership.guard(None):
                self._placement.settle()
                self._snapshots.start_due()

    def _hear(self, message: Message, sender: str) -> None:
        if worker := self._fleet.by_link.get(sender):
            self._hear_worker(worker, message)
        elif sender in (DIRECTOR, DRIVER):
            self._hear_driver(message, starting=sender == DRIVER)
        elif isinstance(message, LinkDown) and sender in self._fleet.by_heartbeat:
            self._fleet.want_heartbeat(self._fleet.by_heartbeat[sender])
        else:
            try:
                self._hear_client(sender, message)
            except Error as error:
                self.out.send(sender, answer := refusal(message, error))
                if isinstance(answer, client.Refused):
                    self._relay.stop_awaiting(sender, answer)

    def _contain(self, bug: Exception, message: Message, sender: str) -> None:
        """End the sender's session that the message was about, and answer the message."""
        worker = self._fleet.by_link.get(sender)
        own = worker.sessions if worker else self.registry.by_link.get(sender, {})
        subject = message.chunk if isinstance(message, cluster.Made) else message
        session = own.get(getattr(subject, "session", ""))
        error = self._ownership.contain(bug, session)
        unanswered = isinstance(message, client.Open | client.Resume) and not session
        if unanswered or isinstance(message, client.Request):
            self.out.send(sender, refusal(message, error))

    def _hear_driver(self, message: Message, *, starting: bool) -> None:
        match message:
            case Wake():
                self.out.wake_at(self.out.now + TICK_S)
                if starting:
                    self._fleet.start()
                for part in (self._fleet, self._reunion, self._snapshots, self._placement):
                    with self._ownership.guard(None):
                        part.tick()
            case local.WorkerExited():
                self._fleet.exited(message)
            case local.Shutdown():
                # Workers that were started separately keep their sessions for the next hub.
                for session in list(self.registry.sessions.values()):
                    if session.owner is None or session.owner.incarnation:
                        error = Error("closed", "the server shut down")
                        self._ownership.end(session, "shutdown", error)

    def _hear_client(self, link: str, message: Message) -> None:
        hub = self.registry
        match message:
            case client.Input():
                self._relay.input(hub.session_of(link, message.session), message)
            case client.Report():
                # A report may cross the session's end on the wire, which is nobody's mistake.
                if message.session in hub.sessions:
                    self._relay.report(hub.session_of(link, message.session), message)
            case client.Refused():  # the gateway's copy
                self._relay.stop_awaiting(link, message)
            case client.Open():
                self._open(link, message)
            case client.Close():
                self._reunion.forget_client(link, message.session)
                closed = Error("closed", "the client closed the session")
                if message.session in hub.sessions:
                    self._ownership.end(hub.session_of(link, message.session), "closed", closed)
                else:
                    self.out.send(link, client.Closed(message.session, "closed", *closed.args))
            case client.Piece() if message.session in hub.sessions:
                self._snapshots.add_upload(hub.session_of(link, message.session), message)
            case client.Resume():
                self._reunion.resume(link, message)
            case client.Request():
                self._serve_request(Requester(link, message.request), message)
            case cluster.Join():
                self._fleet.join(link, message)
            case LinkDown():
                text = f"the client's lease ended: {message.cause}"
                self._forget_client(link, "lease_expired", Error("closed", text))

    def _serve_request(self, requester: Requester, request: client.Request) -> None:
        hub, link = self.registry, requester.link
        match request:
            case client.Status():
                status = describe_server(hub, link if request.own_sessions_only else None)
                hub.answer(requester, pack(orjson.dumps(status)))  # it may outgrow a header
            case client.Describe():
                if hub.model is None:
                    raise Error("loading", "the server is still loading its model")
                hub.answer(requester, hub.model.about)
            case client.Migrate():
                if request.session not in hub.sessions:
                    raise Error("unknown_session", f"no session {request.session!r:.80}")
                target = hub.worker_named(request.worker)
                self._placement.migrate(hub.sessions[request.session], target, requester)
            case client.Drain():
                self._placement.drain(
                    hub.worker_named(request.worker), requester, undo=request.undo
                )
            case client.Save():
                self._snapshots.want(hub.session_of(link, request.session), requester)
            case client.Fetch():
                session = hub.session_of(link, request.session)
                hub.answer(requester, self._snapshots.fetch(session, request))
            case client.Configure():
                hub.answer(requester, pack(self._worker_config))
            case client.Goodbye():
                self._forget_client(link, "closed", Error("closed", "the client left"))
                hub.answer(requester)
                self.out.send(link, HangUp("it said goodbye"))

    def _open(self, link: str, spec: client.Open) -> None:
        hub = self.registry
        if spec.session in hub.sessions:
            raise Error("bad_message", f"the session id {spec.session} is in use")
        if hub.start_failure and not hub.workers:
            raise Error(*hub.start_failure.args)
        if not any(worker.ready for worker in hub.workers.values()):
            raise Error("loading", "the server is still loading: no worker is ready")
        parent = hub.session_of(link, spec.parent) if spec.parent is not None else None
        if parent and not parent.epoch:
            raise Error("busy", "the session to fork has not opened yet")
        if spec.snapshot_bytes:
            self._snapshots.check_room(spec.snapshot_bytes)
        self._reunion.dismiss(spec.session)
        session = hub.new_session(spec, link)
        try:
            if parent:
                session.awaits_parent = True
                self._snapshots.want(parent, session)
            elif spec.snapshot_bytes:
                session.upload = hub.new_snapshot(spec.snapshot_bytes)
            self._placement.admit(session)
        except Error as error:
            self._ownership.end(session, "refused", error)

    def _forget_client(self, link: str, reason: client.CloseReason, error: Error) -> None:
        self._reunion.forget_client(link)
        for session in list(self.registry.by_link.get(link, {}).values()):
            with self._ownership.guard(session):
                self._ownership.end(session, reason, error)

    def _hear_worker(self, worker: WorkerRecord, message: Message) -> None:
        match message:
            case cluster.Made(chunk):
                if session := _owned(worker, chunk.session, chunk.epoch):
                    self._relay.chunk(session, message)
            case cluster.Stats():
                self._fleet.take_stats(worker, message)
            case client.Piece() if session := worker.sessions.get(message.session):
                self._snapshots.add_piece(session, message)
            case cluster.Placed() if session := _arriving(
                worker, message.session, message.placement
            ):
                self._ownership.commit(session, message)
            case cluster.Lost():
                self._lose(worker, message)
            case cluster.Suspect():
                blame.take_suspect(self.registry, worker, message)
            case cluster.ChannelKey():
                self._ownership.relay(worker, message)
            case cluster.ChannelFailed():
                self._ownership.fall_back_to_pieces(message.group)
            case cluster.Claim():
                self._reunion.claim(worker, message)
            case cluster.Ready():
                self._fleet.ready(worker, message)
                self._reunion.pair_all(worker)
            case cluster.Failed():
                if message.code == "closed":  # it was asked to stop
                    worker.suspect_call = None
                self._fleet.fail(worker, Error(message.code, message.message))
            case LinkDown():
                if not message.silent:  # it lives, so no call has killed it
                    worker.suspect_call = None
                self._fleet.fail(worker, Error("lost", message.cause))
            case _ if isinstance(message, _FROM_OWNER):
                self._hear_owner(worker, message)

    def _hear_owner(self, worker: WorkerRecord, message: Any) -> None:
        session = worker.sessions.get(message.session)
        if session is None or session.owner is not worker:
            return
        match message:
            case cluster.Suspended() if session.residency == "suspending":
                session.residency = "suspended" if message.done else "resident"
                session.input_at = self.out.now  # so that a refusal is not met by another try
                if not message.done:  # nor by one under pressure
                    session.active_until = self.out.now + _SUSPENSION_RETRY_S
                self.registry.recount(session)
                self.registry.counters["suspensions"] += message.done
            case _ if message.epoch != session.epoch:
                pass
            case client.Grant():
                self._relay.grant(session, message)
            case client.Refused():
                self._relay.refusal(session, message)
            case cluster.Exported():
                self._snapshots.begin(session, message)
            case cluster.ExportFailed():
                self._snapshots.fail(session, message)

    def _lose(self, worker: WorkerRecord, lost: cluster.Lost) -> None:
        self._reunion.dismiss(lost.session, worker)
        session = worker.sessions.get(lost.session)
        if session and (
            _arriving(worker, lost.session, lost.placement)
            or (session.owner is worker and session.placement == lost.placement)
        ):
            error = Error(lost.code, lost.message)
            self._ownership.lose_copy(session, worker, error, guilty=lost.guilty)


def _owned(worker: WorkerRecord, session_id: str, epoch: int) -> SessionRecord | None:
    """The fence: what a former owner says, or says late, is not heard."""
    session = worker.sessions.get(session_id)
    return session if session and session.owner is worker and session.epoch == epoch else None


def _arriving(worker: WorkerRecord, session_id: str, placement: int) -> SessionRecord | None:
    session = worker.sessions.get(session_id)
    move = session and session.move
    return session if move and move.target is worker and move.placement == placement else None
