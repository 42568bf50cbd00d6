"""The client as an actor. The simulator runs it too."""

import logging
import math
from collections.abc import Sequence
from itertools import count

from tempoact.actors.actor import HUB, Actor, Wake
from tempoact.actors.messages import client
from tempoact.actors.node import CancelBulk, Expect, LinkDown, LinkUp
from tempoact.errors import Error
from tempoact.sdk.remote import RemoteSession, Watchers
from tempoact.transport.wire.codec import Fault, Message, Unreadable
from tempoact.transport.wire.link import TICK_S
from tempoact.transport.wire.payload import Payload, check_size

_log = logging.getLogger("tempoact.client")

_AboutSession = (
    client.Assigned | client.Chunk | client.Closed | client.Grant | client.Queued | client.Refused
)


class ClientActor(Actor):
    def __init__(self) -> None:
        super().__init__()
        self.limits: client.Welcome | None = None
        self.fault: Error | None = None
        self.sessions: dict[str, RemoteSession] = {}
        self.replies: dict[int, client.Reply | None] = {}
        self.watchers = Watchers()
        self.request_numbers = count(1)
        self._unreported: dict[str, RemoteSession] = {}
        self._report_at = math.inf

    def open(self, spec: client.Open, pieces: Sequence[Payload] = ()) -> RemoteSession:
        assert self.limits is not None
        check_size(spec.init.nbytes, self.limits.max_message_bytes)
        session = self.sessions[spec.session] = RemoteSession(self.out, spec, self.limits)
        self.out.send(HUB, spec)
        for piece in pieces:
            self.out.send(HUB, client.Piece(spec.session, 0, piece))
        return session

    def close(self, session: RemoteSession) -> None:
        """The session ends here at once, and leaves `sessions` when the hub confirms."""
        if not session.closed:
            self._stop_uploading(session)  # first, or the Close could overtake the Open
            self.out.send(HUB, client.Close(session.id))
            session.end(client.Closed(session.id, "closed", "closed", "the session is closed"))
            session.watchers.ring()

    def abandon(self, reason: client.CloseReason, error: Error) -> None:
        """End every session and request without the hub."""
        for session in list(self.sessions.values()):
            self._end(session, client.Closed(session.id, reason, error.code, error.message))
        self._fail_requests(error)

    def wake_at(self) -> float:
        return self._report_at

    def receive(self, message: Message, sender: str) -> None:
        if isinstance(message, _AboutSession):
            if session := self.sessions.get(message.session):
                self._hear_about(session, message)
                session.watchers.ring()
            return
        match message:
            case client.Reply() if message.request in self.replies:
                self.replies[message.request] = message
            case Wake() if self.out.now >= self._report_at:
                for session in self._unreported.values():
                    session.report()
                self._unreported, self._report_at = {}, math.inf
            case client.Welcome():
                self.limits = message
                self.out.send(HUB, Expect(message.lease_s))
            case LinkUp():
                self.out.send(HUB, client.Hello())
                for session in self.sessions.values():
                    token = session.spec.token
                    self.out.send(
                        HUB, client.Resume(session.id, token, session.epoch, session.received)
                    )
            case LinkDown():
                self._lose_link(message)
            case Fault() | Unreadable():
                self.fault = Error(message.code, message.message)
                _log.warning("protocol fault: %r", message.message)
        self.watchers.ring()

    def _hear_about(self, session: RemoteSession, message: _AboutSession) -> None:
        if isinstance(message, client.Closed):
            self._end(session, message)
        elif session.closed:
            pass
        elif isinstance(message, client.Chunk):
            if session.take_chunk(message):
                self._unreported[session.id] = session
                if self._report_at == math.inf:
                    self._report_at = self.out.now + TICK_S
                    self.out.wake_at(self.wake_at())
        elif isinstance(message, client.Grant):
            session.acknowledge(message.ack)
        elif isinstance(message, client.Refused):
            session.take_refusal(message)
        elif isinstance(message, client.Assigned):
            session.assign(message)
        else:
            session.queued = True

    def _lose_link(self, down: LinkDown) -> None:
        error = Error("disconnected", f"the connection to the server was lost: {down.cause}")
        self._fail_requests(error)
        for session in list(self.sessions.values()):
            session.attached = False
            # After a lease of silence, the server has given the session up.
            if down.silent or session.closed or not session.assigned:
                self._end(session, client.Closed(session.id, "lost", error.code, error.message))

    def _fail_requests(self, error: Error) -> None:
        for number, reply in self.replies.items():
            self.replies[number] = reply or client.Reply(number, None, error.code, error.message)
        self.watchers.ring()

    def _stop_uploading(self, session: RemoteSession) -> None:
        if not session.assigned:
            self.out.send(HUB, CancelBulk(session.id))

    def _end(self, session: RemoteSession, closed: client.Closed) -> None:
        del self.sessions[session.id]
        self._stop_uploading(session)
        self._unreported.pop(session.id, None)
        session.end(closed)
        session.watchers.ring()
