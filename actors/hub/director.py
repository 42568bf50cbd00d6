"""The director: hands each message to the part of the hub that deals with it."""

from typing import Any

import orjson
from msgspec.structs import replace

from tempoact.actors.actor import DIRECTOR, DRIVER, Actor, Wake
from tempoact.actors.hub.adoption import Adoption
from tempoact.actors.hub.autoscaler import Autoscaler
from tempoact.actors.hub.blame import Blame
from tempoact.actors.hub.fleet import Fleet
from tempoact.actors.hub.gateway import refusal
from tempoact.actors.hub.lifecycle import Lifecycle, Session, State
from tempoact.actors.hub.loads import Loads
from tempoact.actors.hub.moves import Moves
from tempoact.actors.hub.placement import Placement
from tempoact.actors.hub.recovery import Recovery
from tempoact.actors.hub.registry import Registry, Requester
from tempoact.actors.hub.relay import Relay
from tempoact.actors.hub.saves import Saves
from tempoact.actors.hub.snapshots import Snapshots
from tempoact.actors.hub.status import describe_server
from tempoact.actors.hub.workers import Worker
from tempoact.actors.messages import client, cluster, local
from tempoact.actors.node import HangUp, LinkDown
from tempoact.actors.policies.policy import Policy
from tempoact.actors.settings import Settings
from tempoact.errors import Error
from tempoact.transport.wire.codec import Message
from tempoact.transport.wire.link import TICK_S
from tempoact.transport.wire.payload import pack

# These change nobody's place, and are too frequent to look for work after each.
_ROUTINE = (client.Input, client.Report, client.Grant, cluster.Made, cluster.Entry, cluster.Stats)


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
        self._worker_config = worker_config
        hub = self.registry = Registry(settings, policy, self.out)
        lifecycle = self.lifecycle = Lifecycle(hub)
        loads = self.loads = Loads(hub, lifecycle)
        self.blame = Blame(hub, lifecycle)
        self.snapshots = Snapshots(hub, lifecycle, loads)
        self._saves = Saves(hub, lifecycle, self.snapshots)
        self._moves = Moves(hub, lifecycle, loads, self.snapshots, self.blame)
        self._placement = Placement(hub, lifecycle, loads, self._moves)
        self._relay = Relay(hub, lifecycle, loads, self._moves, self._placement, self.snapshots)
        self._adoption = Adoption(hub, lifecycle, loads)
        self._recovery = Recovery(lifecycle, self._moves, self.blame)
        autoscaler = Autoscaler(hub, loads, self._placement.admission)
        self._fleet = Fleet(
            hub, lifecycle, self._recovery, autoscaler, fence_own_workers=fence_own_workers
        )

    def status(self, only_link: str | None = None) -> dict[str, Any]:
        return describe_server(self.registry, self.lifecycle, self.loads, self._moves, only_link)

    def receive(self, message: Message, sender: str) -> None:
        self.loads.expire_activity()
        try:
            self._hear(message, sender)
        except Exception as bug:
            self._contain(bug, message, sender)
        if not isinstance(message, _ROUTINE):
            with self.lifecycle.guard(None):
                self._placement.settle()
                self.snapshots.start_due()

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
        own = worker.sessions if worker else self.lifecycle.by_link.get(sender, {})
        subject = message.chunk if isinstance(message, cluster.Made) else message
        session = own.get(getattr(subject, "session", ""))
        error = self.lifecycle.contain(bug, session)
        unanswered = isinstance(message, client.Open | client.Resume) and not session
        if unanswered or isinstance(message, client.Request):
            self.out.send(sender, refusal(message, error))

    def _hear_driver(self, message: Message, *, starting: bool) -> None:
        match message:
            case Wake():
                self.out.wake_at(self.out.now + TICK_S)
                if starting:
                    self._fleet.start()
                for part in (
                    self._fleet,
                    self._adoption,
                    self._saves,
                    self.snapshots,
                    self._moves,
                    self._placement,
                ):
                    with self.lifecycle.guard(None):
                        part.tick()
            case local.WorkerExited():
                self._fleet.exited(message)
            case local.Shutdown():
                # Workers that were started separately keep their sessions for the next hub.
                for session in list(self.lifecycle.sessions.values()):
                    if session.owner is None or session.owner.incarnation:
                        error = Error("closed", "the server shut down")
                        self.lifecycle.end(session, "shutdown", error)

    def _hear_client(self, link: str, message: Message) -> None:
        lifecycle = self.lifecycle
        match message:
            case client.Input():
                self._relay.input(lifecycle.session_of(link, message.session), message)
            case client.Report():
                # A report may cross the session's end on the wire, which is nobody's mistake.
                if message.session in lifecycle.sessions:
                    self._relay.report(lifecycle.session_of(link, message.session), message)
            case client.Refused():  # the gateway's copy
                self._relay.stop_awaiting(link, message)
            case client.Open():
                self._open(link, message)
            case client.Close():
                self._adoption.forget_client(link, message.session)
                closed = Error("closed", "the client closed the session")
                if message.session in lifecycle.sessions:
                    lifecycle.end(lifecycle.session_of(link, message.session), "closed", closed)
                else:
                    self.out.send(link, client.Closed(message.session, "closed", *closed.args))
            case client.Piece() if message.session in lifecycle.sessions:
                self._saves.add_upload(lifecycle.session_of(link, message.session), message)
            case client.Resume():
                self._adoption.resume(link, message)
            case client.Request():
                self._serve_request(Requester(link, message.request), message)
            case cluster.Join():
                self._fleet.join(link, message)
            case LinkDown():
                text = f"the client's lease ended: {message.cause}"
                self._forget_client(link, "lease_expired", Error("closed", text))

    def _serve_request(self, requester: Requester, request: client.Request) -> None:
        hub, lifecycle, link = self.registry, self.lifecycle, requester.link
        match request:
            case client.Status():
                status = self.status(link if request.own_sessions_only else None)
                hub.answer(requester, pack(orjson.dumps(status)))  # it may outgrow a header
            case client.Describe():
                if not hub.has_model:
                    raise Error("loading", "the server is still loading its model")
                hub.answer(requester, hub.model.about)
            case client.Migrate():
                if request.session not in lifecycle.sessions:
                    raise Error("unknown_session", f"no session {request.session!r:.80}")
                target = hub.worker_named(request.worker)
                self._placement.migrate(lifecycle.sessions[request.session], target, requester)
            case client.Drain(undo=True):
                self._placement.drains.undo(hub.worker_named(request.worker), requester)
            case client.Drain():
                self._placement.drains.start(hub.worker_named(request.worker), requester)
            case client.Save():
                self._saves.save(lifecycle.session_of(link, request.session), request, requester)
            case client.Fetch():
                session = lifecycle.session_of(link, request.session)
                hub.answer(requester, self._saves.fetch(session, request))
            case client.Configure():
                hub.answer(requester, pack(self._worker_config))
            case client.Goodbye():
                self._forget_client(link, "closed", Error("closed", "the client left"))
                hub.answer(requester)
                self.out.send(link, HangUp("it said goodbye"))

    def _open(self, link: str, spec: client.Open) -> None:
        hub, lifecycle = self.registry, self.lifecycle
        if spec.session in lifecycle.sessions:
            raise Error("bad_message", f"the session id {spec.session} is in use")
        if hub.start_failure and not hub.workers:
            raise Error(*hub.start_failure.args)
        if not any(worker.ready for worker in hub.workers.values()):
            raise Error("loading", "the server is still loading: no worker is ready")
        parent = lifecycle.session_of(link, spec.parent) if spec.parent is not None else None
        if parent and not parent.epoch:
            raise Error("busy", "the session to fork has not opened yet")
        if spec.snapshot_bytes:
            self.snapshots.check_room(spec.snapshot_bytes)
        if parent and hub.model.has_records:  # its rebuilds will begin as its parent's do
            origin = parent.spec
            spec = replace(spec, init=origin.init, seed=origin.seed)
            spec = replace(spec, snapshot_bytes=origin.snapshot_bytes)
        self._adoption.dismiss(spec.session)
        # Workers need not hear these, which could overfill the header of a message to them.
        session = lifecycle.create(replace(spec, chunks=[], fingerprint=""), link)
        try:
            if parent:
                self._saves.fork(parent, session)
            elif spec.snapshot_bytes or spec.at is not None:
                self._saves.expect_upload(session, spec)
            self._placement.admission.request(session)
        except Error as error:
            lifecycle.end(session, "refused", error)

    def _forget_client(self, link: str, reason: client.CloseReason, error: Error) -> None:
        self._adoption.forget_client(link)
        for session in list(self.lifecycle.by_link.get(link, {}).values()):
            with self.lifecycle.guard(session):
                self.lifecycle.end(session, reason, error)

    def _hear_worker(self, worker: Worker, message: Message) -> None:
        match message:
            case cluster.Made(chunk):
                if session := _owned(worker, chunk.session, chunk.epoch):
                    self._relay.chunk(session, message)
            case cluster.Stats():
                self._fleet.take_stats(worker, message)
            case cluster.Suspect():
                self.blame.take_suspect(worker, message)
            case cluster.ChannelKey():
                self._moves.channels.pass_on(worker, message)
            case cluster.ChannelFailed():
                self._moves.fall_back(message.group)
            case cluster.Claim():
                self._adoption.claim(worker, message)
            case cluster.Ready():
                self._fleet.ready(worker, message)
                self._adoption.pair_all(worker)
            case cluster.Failed(code, text):  # "closed" if it was asked to stop
                self._fleet.fail(worker, Error(code, text), crashed=code != "closed")
            case LinkDown():
                self._fleet.fail(worker, Error("lost", message.cause), crashed=message.silent)
            case _:
                session_id = getattr(message, "session", "")
                if isinstance(message, cluster.Lost):
                    self._adoption.dismiss(session_id, worker)
                if session := worker.sessions.get(session_id):
                    self._hear_about(session, worker, message)

    def _hear_about(self, session: Session, worker: Worker, message: Message) -> None:
        """From a session's owner or its target."""
        exports = self._moves if session.target else self.snapshots
        is_owner = worker is session.owner
        match message:
            case client.Piece():
                exports.add_piece(session, message)
            case cluster.Placed() if self._moves.is_arriving(session, worker, message.transfer):
                self._moves.take_placed(session, message)
            case cluster.Lost() if self._moves.is_arriving(session, worker, message.transfer) or (
                is_owner and session.transfer == message.transfer
            ):
                error = Error(message.code, message.message)
                self._recovery.lose_copy(session, worker, error, guilty=message.guilty)
            case cluster.Entry() if is_owner and session.transfer == message.transfer:
                session.journal.entries.add_older(message.index, message.value)
            case cluster.Grown() if is_owner:
                self.loads.note_size(session, message.state_bytes)
            case cluster.Suspended() if session.state is State.SUSPENDING:
                self._placement.suspension.finish(session, done=message.done)
            case _ if not _owned(worker, session.id, getattr(message, "epoch", None)):
                pass
            case client.Grant():
                self._relay.grant(session, message)
            case client.Refused():
                self._relay.refusal(session, message)
            case cluster.Exported():
                exports.begin(session, message)
            case cluster.ExportFailed():
                exports.fail(session, message)


def _owned(worker: Worker, session_id: str, epoch: int | None) -> Session | None:
    """The fence: what a former owner says, or says late, is not heard."""
    session = worker.sessions.get(session_id)
    return session if session and session.owner is worker and session.epoch == epoch else None
