"""The director: hands each message to the pool, or the part of the hub, that deals with it."""

from collections.abc import Mapping
from typing import Any

import msgspec

from tempoact.actors.actor import DIRECTOR, DRIVER, STORE, Actor, Wake
from tempoact.actors.hub.core.members import Worker
from tempoact.actors.hub.core.registry import Requester, Term
from tempoact.actors.hub.gateway import may_be_awaited, refusal
from tempoact.actors.hub.names.names import Names
from tempoact.actors.hub.pools.adoption import Adoption
from tempoact.actors.hub.pools.fleet import Fleet, check_release
from tempoact.actors.hub.pools.opens import open_session
from tempoact.actors.hub.pools.pool import Pool, Pools, PoolSpec
from tempoact.actors.hub.pools.roster import Roster
from tempoact.actors.hub.status import describe_server
from tempoact.actors.messages import client, cluster, local, store
from tempoact.actors.node import HangUp, LinkDown
from tempoact.errors import Error
from tempoact.transport.wire.codec import Message
from tempoact.transport.wire.link import next_tick
from tempoact.transport.wire.payload import pack

# These change nobody's place, and are too frequent to look for work after each.
_ROUTINE = (client.Input, client.Report, client.Grant, cluster.Made, cluster.Entry, cluster.Stats)
_STORING = (local.Flush, store.Answer)


class Director(Actor):
    def __init__(self, pools: Mapping[str, PoolSpec], term: int) -> None:
        super().__init__()
        self.pools = Pools(pools, self.out, Term(term))
        self.identities: dict[str, local.Identity] = {}  # of the clients, by link
        self._adoption = Adoption(self.pools, self.out)
        self.names = Names(self.pools, self._adoption, self.out)
        self._fleet = Fleet(self.pools, self.out)
        self._roster = Roster(self.pools, self._fleet, self.out)

    def status(
        self, only_link: str | None = None, late_chunks_of: str | None = None
    ) -> dict[str, Any]:
        return describe_server(self.pools, only_link, late_chunks_of)

    def receive(self, message: Message, sender: str) -> None:
        for pool in self.pools.values():
            pool.loads.expire_activity()
        try:
            self._hear(message, sender)
        except Exception as bug:
            self._contain(bug, message, sender)
        if not isinstance(message, _ROUTINE) and (
            self.names.settle() or not isinstance(message, _STORING)
        ):
            for pool in self.pools.values():
                pool.settle()
            if self.names.is_stopping and not self.names.commits.by_name:
                self.out.send(DRIVER, local.Shutdown())

    def _hear(self, message: Message, sender: str) -> None:
        if worker := self._fleet.by_link.get(sender):
            self._hear_worker(worker, message)
        elif sender in (DIRECTOR, DRIVER, STORE):
            self._hear_driver(message)
        elif isinstance(message, LinkDown) and sender in self._fleet.by_heartbeat:
            self._fleet.want_heartbeat(self._fleet.by_heartbeat[sender])
        else:
            try:
                self._hear_client(sender, message)
            except Error as error:
                self.out.send(sender, answer := refusal(message, error))
                if may_be_awaited(message):
                    self._hear_client(sender, answer)

    def _contain(self, bug: Exception, message: Message, sender: str) -> None:
        """End the sender's session that the message was about, and answer the message."""
        session_id = getattr(message, "session", "")
        lifecycle = self.pools.of_session(session_id).lifecycle
        worker = self._fleet.by_link.get(sender)
        session = (worker.sessions if worker else lifecycle.by_link.get(sender, {})).get(session_id)
        error = lifecycle.contain(bug, session)
        unanswered = isinstance(message, client.Open | client.Resume) and not session
        if unanswered or isinstance(message, client.Request):
            self.out.send(sender, refusal(message, error))

    def _hear_driver(self, message: Message) -> None:
        match message:
            case local.Flush():
                self.names.commits.flush()
            case store.Answer():
                self.names.take_answer(message)
            case Wake():
                self.out.wake_at(next_tick(self.out.now))
                for part in (self._fleet, self._adoption, self.names, self._roster):
                    with self.pools.first.lifecycle.guard(None):
                        part.tick()
                for pool in self.pools.values():
                    pool.tick()
            case local.Shutdown():
                # The supervisor's workers stop too. Others keep their sessions for the next hub.
                self.names.stop()
                error = Error("closed", "the server shut down")
                for pool in self.pools.values():
                    for session in list(pool.lifecycle.sessions.values()):
                        owner = session.owner
                        if session.spec.name is not None or owner is None or owner.incarnation:
                            pool.parking.release(session, "shutdown", error)

    def _hear_client(self, link: str, message: Message) -> None:
        pool = self.pools.of_session(getattr(message, "session", None) or "")
        lifecycle = pool.lifecycle
        match message:
            case client.Input():
                pool.relay.input(lifecycle.session_of(link, message.session), message)
            case client.Report():
                # A report may cross the session's end on the wire, which is nobody's mistake.
                if message.session in lifecycle.sessions:
                    sender = lifecycle.session_of(link, message.session)
                    pool.relay.report(sender, message, self.names.commits.lead_s)
            case client.Refused():  # the gateway's copy, or our own
                pool.relay.stop_awaiting(link, message)
            case client.Open() | client.Resume() if message.name is not None:
                self.names.open(link, self.identities[link], message)
            case client.Open():
                self.names.check_id(message.session)
                open_session(self.pools, self._adoption, link, message)
            case client.Close() if message.undo and self.names.has_begun(link, message.session):
                self.names.undo(message.session)
            case client.Close():
                is_waiting = self._adoption.is_waiting(link, message.session)
                self._adoption.forget_client(link, message.session)
                self.names.forget_client(link, message.session)
                closed = Error("closed", "the client closed the session")
                session = lifecycle.sessions.get(message.session)
                is_waiting |= bool(session and session.spec.name and session.link != link)
                if session and not is_waiting:
                    pool.parking.release(lifecycle.session_of(link, session.id), "closed", closed)
                else:
                    self.out.send(link, client.Closed(message.session, "closed", *closed.args))
            case client.Piece() if message.session in lifecycle.sessions:
                pool.saves.add_upload(lifecycle.session_of(link, message.session), message)
            case client.Resume():
                self._adoption.resume(link, message)
            case client.Request():
                self._serve_request(pool, Requester(link, message.request), message)
            case cluster.Join():
                self._fleet.join(link, message)
            case cluster.Supervise():
                self._roster.attach(link)
            case cluster.Child():
                self._roster.take_child(message)
            case cluster.StartFailed():
                self._roster.take_failure(message)
            case local.Identity():
                self.identities[link] = message
            case LinkDown():
                self.identities.pop(link, None)
                text = f"the client's lease ended: {message.cause}"
                self._forget_client(link, "lease_expired", Error("closed", text))

    def _serve_request(self, pool: Pool, requester: Requester, request: client.Request) -> None:
        """`pool` is that of the session, if the request names one."""
        pools, lifecycle, link = self.pools, pool.lifecycle, requester.link
        answer = pool.registry.answer
        match request:
            case client.Status():
                status = self.status(
                    link if request.own_sessions_only else None, request.late_chunks_of
                )
                answer(requester, pack(msgspec.json.encode(status)))  # it may outgrow a header
            case client.Describe():
                hub = pools.named(request.model).registry
                if not hub.versions:
                    raise Error("loading", "the server is still loading its model")
                answer(requester, hub.current.model.about)
            case client.Migrate():
                if request.session not in lifecycle.sessions:
                    raise Error("unknown_session", f"no session {request.session!r:.80}")
                if (target := pools.worker_named(request.worker)).pool != pool.name:
                    raise Error("handoff_failed", f"worker {target.id} serves another model")
                pool.placement.migrate(lifecycle.sessions[request.session], target, requester)
            case client.Drain():
                worker = pools.worker_named(request.worker)
                drains = pools[worker.pool].placement.drains
                (drains.undo if request.undo else drains.start)(worker, requester)
            case client.Save():
                pool.saves.save(lifecycle.session_of(link, request.session), request, requester)
            case client.Fetch():
                session = lifecycle.session_of(link, request.session)
                answer(requester, pool.saves.fetch(session, request))
            case client.Names():
                self.names.catalog.list_names(requester, self.identities[link], request)
            case client.Delete():
                self.names.catalog.delete(requester, self.identities[link], request)
            case client.Configure():
                check_release("this worker", request.release)
                answer(requester, pack(pools.to_join(request.model).worker_config))
            case client.Goodbye():
                self._forget_client(link, "closed", Error("closed", "the client left"))
                answer(requester)
                self.out.send(link, HangUp("it said goodbye"))

    def _forget_client(self, link: str, reason: client.CloseReason, error: Error) -> None:
        self._adoption.forget_client(link)
        self.names.forget_client(link)
        for pool in self.pools.values():
            pool.placement.admission.forget_client(link)
            for session in list(pool.lifecycle.by_link.get(link, {}).values()):
                with pool.lifecycle.guard(session):
                    pool.parking.release(session, reason, error)

    def _hear_worker(self, worker: Worker, message: Message) -> None:
        match message:
            case cluster.Stats():
                self._fleet.take_stats(worker, message)
            case cluster.Leave():
                self.pools[worker.pool].placement.drains.leave(worker)
            case cluster.Accepts(fingerprint, answer) if worker.version:
                worker.version.accepts[fingerprint] = answer
                self.names.retry_waiting()
            case cluster.Claim():
                self._adoption.claim(worker, message)
            case cluster.Ready():
                self._fleet.ready(worker, message)
                self._adoption.pair_all(worker)
                self.names.retry_waiting()
                self._roster.tick()
            case cluster.Failed(code, text):  # "closed" if it was asked to stop
                self._fleet.fail(worker, Error(code, text))
                self._roster.tick()
            case LinkDown():
                self._fleet.fail(worker, Error("lost", message.cause), crashed=message.silent)
            case _:
                if isinstance(message, cluster.Lost):
                    self._adoption.dismiss(message.session, worker)
                self.pools[worker.pool].hear_worker(worker, message)
