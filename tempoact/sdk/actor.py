"""The client as an actor. The simulator runs it too.

Its sessions and the operations under way are parts of it. So call their methods, and its own,
only in its turn: from outside, send it an `Invoke`.
"""

import logging
import math
from collections import deque
from collections.abc import Callable, Sequence
from itertools import count

from tempoact.actors.actor import HUB, Actor, Wake
from tempoact.actors.messages import client
from tempoact.actors.node import CancelBulk, Expect, LinkDown, LinkUp, MoveOn
from tempoact.errors import Error
from tempoact.sdk.remote import Action, RemoteSession, Waiters
from tempoact.transport.wire.codec import Fault, Message, Unreadable
from tempoact.transport.wire.link import TICK_S
from tempoact.transport.wire.payload import Payload, check_size

_log = logging.getLogger("tempoact.client")

_MAX_CLOSING_BYTES = 64 * 2**20
_MOVE_EVERY_S = 2.0  # at most, since each leaves a link behind for a lease
_SESSION_BYTES = 16 * 2**10  # that a session holds beside its `init`, generously

_AboutSession = (
    client.Assigned | client.Chunk | client.Closed | client.Grant | client.Queued | client.Refused
)


class Invoke(Message):
    """To the client actor, from its own process: call this action, which must not raise."""

    action: Action


class ClientActor(Actor):
    def __init__(self) -> None:
        super().__init__()
        self.limits: client.Welcome | None = None
        self.fault: Error | None = None
        self.sessions: dict[str, RemoteSession] = {}
        self.replies: dict[int, client.Reply | None] = {}
        self._ready: deque[Action] = deque()  # to be called at the end of the turn
        self.waiters = Waiters(self._ready)  # for the greeting, replies and room to open
        self.timers: dict[Action, float] = {}
        self.stopped = False
        self.is_welcome = False  # the hub has answered on this link
        self.has_several_hubs = False
        self._has_link = True
        self._moved_at = -math.inf
        self._parked: dict[str, RemoteSession] = {}  # named ones that must be asked for again
        self._closing_bytes = 0  # of the sessions whose Close the hub has yet to confirm
        self._request_numbers = count(1)
        self._unreported: dict[str, RemoteSession] = {}

    @property
    def now(self) -> float:
        return self.out.now

    @property
    def can_open(self) -> bool:
        """An open that was given up stays on the link until the hub answers, which it may never."""
        return self._closing_bytes < _MAX_CLOSING_BYTES

    def loyalty_s(self) -> float:
        """Only named sessions can go on at another hub."""
        is_tied = any(each.spec.name is None for each in self.sessions.values())
        return self.limits.lease_s if self.limits and is_tied else 0.0

    def call_at(self, at: float, action: Action) -> None:
        """An action has one timer, which this replaces."""
        self.timers[action] = at
        self.out.wake_at(min(self.timers.values()))

    def ask(self, make_request: Callable[[int], client.Request]) -> int:
        """Send a request, and return the number under which its reply will be in `replies`."""
        request = make_request(next(self._request_numbers))
        self.out.send(HUB, request)
        self.replies[request.request] = None
        return request.request

    def open(self, spec: client.Open, pieces: Sequence[Payload] = ()) -> RemoteSession:
        assert self.limits is not None
        check_size(spec.init.nbytes, self.limits.max_message_bytes)
        self.out.send(HUB, spec)
        for piece in pieces:
            self.out.send(HUB, client.Piece(spec.session, 0, piece))
        return self._add(spec)

    def close(self, session: RemoteSession, *, undo: bool = False) -> None:
        """The session ends here at once, and leaves `sessions` when the hub confirms."""
        if not session.closed:
            self._stop_uploading(session)  # first, or the Close could overtake the Open
            if is_named := session.spec.name is not None:
                session.report()  # so that the next holder is not told a reset again
            self.out.send(HUB, client.Close(session.id, undo and is_named))
            self._closing_bytes += session.spec.init.nbytes + _SESSION_BYTES
            session.end(client.Closed(session.id, "closed", "closed", "the session is closed"))

    def stop(self) -> None:
        """End every session and request without the hub."""
        self.stopped, error = True, Error("closed", "the client is closed")
        for session in list(self.sessions.values()):
            self._end(session, client.Closed(session.id, "closed", error.code, error.message))
        self._fail_requests(error)
        self.timers.clear()

    def receive(self, message: Message, sender: str) -> None:
        if isinstance(message, Invoke):
            self._ready.append(message.action)
        elif isinstance(message, _AboutSession):
            if session := self.sessions.get(message.session):
                self._receive_for_session(session, message)
                session.waiters.wake()
        elif isinstance(message, Wake):
            self._fire_timers()
        else:
            self._receive_for_client(message)
            self.waiters.wake()
        # A lost link is replaced at once, but what is sent between the two would vanish.
        while self._ready and self._has_link:
            self._ready.popleft()()

    def _add(self, spec: client.Open) -> RemoteSession:
        assert self.limits is not None
        session = RemoteSession(self.out, Waiters(self._ready), spec, self.limits)
        self.sessions[spec.session] = session
        return session

    def _fire_timers(self) -> None:
        while self.timers and self._has_link:
            action = min(self.timers, key=self.timers.__getitem__)
            if self.timers[action] > self.now:
                self.out.wake_at(self.timers[action])
                break
            del self.timers[action]
            action()

    def _receive_for_client(self, message: Message) -> None:
        match message:
            case client.Reply() if message.request in self.replies:
                self.replies[message.request] = message
            case client.Welcome():
                self.limits, self.is_welcome = message, True
                self.out.send(HUB, Expect(message.lease_s))
                self._unpark()
            case LinkUp():
                self._has_link = True
                self.out.send(HUB, client.Hello())
                if self.sessions and self.limits:  # which must end if no hub takes them back
                    self.out.send(HUB, Expect(self.limits.lease_s))
                for each in self.sessions.values():
                    if each.id not in self._parked:
                        resume = client.Resume(each.id, each.spec.token, each.epoch, each.received)
                        self.out.send(HUB, resume)
                self._fire_timers()
            case LinkDown():
                self._lose_link(message)
            case Fault() | Unreadable():
                self.fault = Error(message.code, message.message)
                _log.warning("protocol fault: %r", message.message)

    def _receive_for_session(self, session: RemoteSession, message: _AboutSession) -> None:
        if isinstance(message, client.Closed):
            self._take_closed(session, message)
        elif session.closed:
            pass
        elif isinstance(message, client.Chunk):
            if session.take_chunk(message):
                self._unreported[session.id] = session
                if self._report not in self.timers:
                    self.call_at(self.now + TICK_S, self._report)
        elif isinstance(message, client.Grant):
            session.acknowledge(message.ack)
        elif isinstance(message, client.Refused):
            session.take_refusal(message)
        elif isinstance(message, client.Assigned):
            session.assign(message)
            if replaced := self.sessions.get(session.spec.replaces or ""):
                self.close(replaced)  # a named one may be parking, or be unknown to this hub
        else:
            session.queued |= not message.cause
            session.delay = message.cause or "a session is waiting in the admission queue"
            session.is_stranded = message.code == "loading"
            self._consider_leaving(message, message.cause)

    def _take_closed(self, session: RemoteSession, closed: client.Closed) -> None:
        if closed.reason == "parked" and session.outlives_hub:
            session.attached, session.delay = False, closed.message
            self._parked[session.id] = session
            if self._unpark not in self.timers:
                self.call_at(self.now + TICK_S, self._unpark)
        else:
            self._end(session, closed)
        self._consider_leaving(closed, closed.message)

    def _consider_leaving(self, news: client.Closed | client.Queued, cause: str) -> None:
        """A hub that has no worker or room, or is stopping, is left if nothing else needs it."""
        sessions, has_others = self.sessions.values(), self.has_several_hubs
        is_loading = news.code == "loading" and (has_others or self._parked)
        is_full = news.code == "at_capacity" and has_others and self._parked
        if not (is_loading or is_full) or any(each.spec.name is None for each in sessions):
            return
        if isinstance(news, client.Queued):  # requests and opens would wait for a worker too
            is_needed = not has_others or any(x.attached and not x.is_stranded for x in sessions)
        else:
            is_needed = len(self._parked) < len(sessions) or not all(self.replies.values())
        if not is_needed and self.now >= self._moved_at + _MOVE_EVERY_S:
            self._moved_at = self.now
            self.out.send(HUB, MoveOn(cause))

    def _unpark(self) -> None:
        if self.is_welcome:
            for session in self._parked.values():
                if not session.closed:
                    session.ask_again()
            self._parked.clear()

    def _report(self) -> None:
        for session in self._unreported.values():
            session.report_unless_carried()
        self._unreported.clear()

    def _lose_link(self, down: LinkDown) -> None:
        self._has_link, self.is_welcome, self.fault = False, False, None
        error = Error("disconnected", f"the connection to the server was lost: {down.cause}")
        self._fail_requests(error)
        for session in list(self.sessions.values()):
            session.attached = False
            if session.outlives_hub:
                self._parked[session.id] = session
            # After a lease of silence, the server has given the session up.
            elif down.silent or session.closed or not session.assigned:
                self._end(session, client.Closed(session.id, "lost", error.code, error.message))

    def _fail_requests(self, error: Error) -> None:
        for number, reply in self.replies.items():
            self.replies[number] = reply or client.Reply(number, None, error.code, error.message)
        self.waiters.wake()

    def _stop_uploading(self, session: RemoteSession) -> None:
        if not session.assigned:
            self.out.send(HUB, CancelBulk(session.id))

    def _end(self, session: RemoteSession, closed: client.Closed) -> None:
        del self.sessions[session.id]
        if session.closed:
            self._closing_bytes -= session.spec.init.nbytes + _SESSION_BYTES
            self.waiters.wake()
        self._stop_uploading(session)
        self._unreported.pop(session.id, None)
        self._parked.pop(session.id, None)
        session.end(closed)
