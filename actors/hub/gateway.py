"""The gateway hears every link first, and decides who may say what, how much and how often."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from re import fullmatch
from typing import Literal

from msgspec.structs import replace

from tempoact.actors.actor import DIRECTOR, Actor
from tempoact.actors.messages import client, cluster, kinds_in, local
from tempoact.actors.node import Expect, HangUp, LinkDown, LinkUp, Receipt, Unread
from tempoact.actors.settings import Settings
from tempoact.errors import Error
from tempoact.transport.curve import STRANGER, Role
from tempoact.transport.wire.codec import Fault, Message, Unreadable
from tempoact.transport.wire.payload import check_size

_Role = Role | Literal["revoked"] | None

_CLIENT = frozenset[type[Message]](
    {
        client.Close,
        client.Delete,
        client.Describe,
        client.Fetch,
        client.Goodbye,
        client.Input,
        client.Names,
        client.Open,
        client.Piece,
        client.Ping,
        client.Report,
        client.Resume,
        client.Save,
        client.Status,
    }
)
# What each role may send after Hello. The server's own user has no role, and may do anything.
_RIGHTS: dict[_Role, frozenset[type[Message]]] = {
    "client": _CLIENT,
    "operator": _CLIENT | {client.Drain, client.Migrate},
    "worker": frozenset({client.Configure, client.Goodbye}),
    None: _CLIENT | {client.Configure, client.Drain, client.Migrate},
}
_SUPERVISOR = frozenset[type[Message]]({cluster.Child, cluster.StartFailed, client.Drain})
_AFTER_JOIN = frozenset[type[Message]](
    {*kinds_in(cluster), client.Assigned, client.Grant, client.Piece, client.Refused}
).difference({cluster.Supervise}, _SUPERVISOR)
# These finish what has begun, so a refusal would only lose it. Each has a bound of its own.
_UNMETERED = (
    client.Close,
    client.Fetch,
    client.Goodbye,
    client.Piece,
    client.Report,
    client.Resume,
)
STATUS_COST = 20  # messages' worth: a status walks every session
_NAME = r"[A-Za-z0-9_.-]{1,64}"
_UNREAD_MESSAGES = 16
_MOST_CREDIT_S = 1e9
_MOST_CHUNKS = 2**53
_RATES = (1e-3, 1e6)
_WEIGHTS = (0.01, 100)


@dataclass
class _Peer:
    key: str | None
    role: _Role
    allowance: float  # messages, refilled at the rate limit up to one second's worth
    allowance_at: float
    # What overflowed the allowance. A stall or a new epoch bunches inputs that were made in time.
    spare_inputs: float = 0.0
    rights: frozenset[type[Message]] = frozenset()
    is_server: bool = False  # a worker or a supervisor, whose messages are not metered
    unread_bytes: int = 0
    # For each refusal of an input that it has yet to acknowledge, the inputs that came next.
    held: deque[list[client.Input]] = field(default_factory=deque)
    held_bytes: int = 0


class Gateway(Actor):
    def __init__(
        self,
        settings: Settings,
        roles: Mapping[str, Role],
        has_spare_descriptors: Callable[[], bool] = lambda: True,
        *,
        is_open: bool = False,
    ) -> None:
        """A stranger may only be a client, unless the hub `is_open` to all."""
        super().__init__()
        self._settings = settings
        self._roles = roles
        self._is_open = is_open
        self._has_spare_descriptors = has_spare_descriptors
        self._peers: dict[str, _Peer] = {}
        # The most that a client keeps for a session: events, steps, and streamed inputs.
        self._backlog_inputs = client.EVENT_WINDOW + 2 * settings.input_window + 2

    def receive(self, message: Message, sender: str) -> None:
        peer = self._peers.get(sender)
        if isinstance(message, LinkUp):
            allowance = self._settings.max_messages_per_s
            self._peers[sender] = _Peer(
                message.key, self._role_of(message.key), allowance, self.out.now
            )
        elif isinstance(message, local.RolesChanged):
            for link, each in self._peers.items():
                if each.role != self._role_of(each.key):
                    self.out.send(link, HangUp("its key was revoked, or given another role"))
        elif peer is None:
            return
        elif isinstance(message, LinkDown):
            del self._peers[sender]
            self.out.send(DIRECTOR, message, sender)
        elif isinstance(message, Unread):
            peer.unread_bytes = message.nbytes
        elif isinstance(message, Receipt):
            for released in peer.held.popleft():
                peer.held_bytes -= released.value.nbytes
                self.out.send(DIRECTOR, released, sender)
        elif isinstance(message, local.ExpectResends):
            self._add_spare(peer, self._backlog_inputs)
        elif peer.is_server and type(message) in peer.rights:
            self.out.send(DIRECTOR, message, sender)
        else:
            try:
                self._screen(message, sender, peer)
            except Error as error:
                self.out.send(sender, answer := refusal(message, error))
                if may_be_awaited(message):
                    self.out.send(DIRECTOR, answer, sender)
                if isinstance(message, client.Input):
                    self.out.send(sender, Receipt())
                    peer.held.append([])

    def _role_of(self, key: str | None) -> _Role:
        if key == STRANGER:
            return None if self._is_open else "client"
        return None if key is None else self._roles.get(key, "revoked")

    def _screen(self, message: Message, sender: str, peer: _Peer) -> None:
        if isinstance(message, Unreadable):
            raise Error(message.code, message.message)
        if isinstance(session := getattr(message, "session", None), str) and len(session) > 64:
            self.out.send(sender, Fault("bad_message", f"a session id must match {_NAME}"))
            return  # the usual refusal would echo it
        if not peer.rights:
            self._greet(message, sender, peer)
            return
        if type(message) not in peer.rights:
            is_joining = isinstance(message, client.Configure)  # which a worker sends first
            deed = "join as a worker" if is_joining else f"send {type(message).__name__}"
            raise _forbid(peer, deed)
        if not isinstance(message, _UNMETERED):
            self._meter(peer, message)
        self._check(message, peer)
        if isinstance(message, client.Ping):
            self.out.send(sender, client.Reply(message.request))
            return
        if peer.held and isinstance(message, client.Input):
            self._hold(message, peer)
            return
        if isinstance(message, client.Status) and peer.role == "client":
            message = replace(message, own_sessions_only=True)
        self.out.send(DIRECTOR, message, sender)

    def _hold(self, later: client.Input, peer: _Peer) -> None:
        """If a refusal is lost, its input is sent again. After a later one, it would be ignored."""
        if peer.held_bytes > self._settings.max_connection_bytes:
            raise Error("busy", "this client has not acknowledged the refusal of an earlier input")
        peer.held[-1].append(later)
        peer.held_bytes += later.value.nbytes

    def _greet(self, message: Message, sender: str, peer: _Peer) -> None:
        settings = self._settings
        if peer.role == "revoked":  # its connection was admitted before that
            raise Error("forbidden", "this key has been revoked")
        if isinstance(message, client.Hello):
            if not self._has_spare_descriptors():  # the last ones are for restarting workers
                text = "the server has too many open files: raise its limit (ulimit -n)"
                raise Error("at_capacity", text)
            peer.rights = _RIGHTS[peer.role]
            key = None if peer.key == STRANGER else peer.key
            identity = local.Identity(key, peer.role or "operator", peer.key is None)
            self.out.send(DIRECTOR, identity, sender)
            self.out.send(sender, Expect(settings.lease_s))
            welcome = client.Welcome(
                settings.input_window,
                settings.buffer_chunks,
                settings.max_message_bytes,
                settings.lease_s,
                client.REVISION,
            )
            self.out.send(sender, welcome)
        elif isinstance(message, cluster.Supervise) and peer.key is None:
            peer.rights, peer.is_server = _SUPERVISOR, True
            self.out.send(sender, Expect(None))
            self.out.send(DIRECTOR, message, sender)
        elif not isinstance(message, cluster.Join):
            raise Error("bad_message", f"a link starts with Hello, not {type(message).__name__}")
        elif peer.role not in (None, "worker"):
            raise _forbid(peer, "join as a worker")
        else:
            _check_name(message.worker, "a worker id")
            peer.rights, peer.is_server = _AFTER_JOIN, True
            self.out.send(DIRECTOR, message, sender)

    def _meter(self, peer: _Peer, message: Message) -> None:
        limit, now = self._settings.max_messages_per_s, self.out.now
        earned = peer.allowance + (now - peer.allowance_at) * limit
        peer.allowance, peer.allowance_at = min(limit, earned), now
        self._add_spare(peer, earned - peer.allowance)
        cost = STATUS_COST if isinstance(message, client.Status) else 1
        if isinstance(message, client.Input) and peer.spare_inputs >= 1:
            peer.spare_inputs -= 1
        elif peer.allowance >= min(cost, limit):
            peer.allowance -= cost
        else:
            raise Error("rate_limited", f"a client may send {limit:g} messages a second")

    def _add_spare(self, peer: _Peer, inputs: float) -> None:
        most = self._settings.max_sessions * self._backlog_inputs
        peer.spare_inputs = min(most, peer.spare_inputs + inputs)

    def _check(self, message: Message, peer: _Peer) -> None:
        if isinstance(message, client.Input):
            check_size(message.value.nbytes, self._settings.max_message_bytes)
        elif isinstance(message, client.Report):
            if not 0 <= (message.credit_s or 0) <= _MOST_CREDIT_S:
                raise Error("bad_message", f"credit_s must lie between 0 and {_MOST_CREDIT_S:g}")
        elif isinstance(message, client.Open):
            check_size(message.init.nbytes, self._settings.max_message_bytes)
            _check_name(message.session, "a session id")
            if not 16 <= len(message.token) <= 64:
                raise Error("bad_message", "a session's token has 16 to 64 bytes")
            if message.rate is not None and not _RATES[0] <= message.rate <= _RATES[1]:
                raise Error("bad_input", f"rate must lie between {_RATES[0]:g} and {_RATES[1]:g}")
            if message.name is not None and message.reopen:
                raise Error("bad_input", "a named session keeps its state, so it cannot `reopen`")
            if message.control:
                _check_control(message.control)
            if message.rows and (message.control or message.encoding != "raw"):
                raise Error("bad_input", "a vector takes neither `control` nor an `encoding`")
            if message.snapshot_bytes < 0:
                raise Error("bad_message", "snapshot_bytes is negative")
            if not 0 <= (message.at or 0) < _MOST_CHUNKS:
                raise Error("bad_input", f"at must be a chunk index, not {message.at}")
            # A closed session's chunks are under no credit, so opening more could pile them up.
            allowance_bytes = _UNREAD_MESSAGES * self._settings.max_message_bytes
            if peer.unread_bytes > self._settings.max_connection_bytes + allowance_bytes:
                raise Error("busy", f"this client has {peer.unread_bytes} bytes of chunks unread")


def may_be_awaited(message: Message) -> bool:
    """Whether a new owner could be waiting for it, and so must hear if it is refused."""
    return isinstance(message, client.Input) and message.mode != "event"


def refusal(message: Message, error: Error) -> Message:
    """The answer that tells a client why `message` was not accepted."""
    match message:
        case client.Input():
            return client.Refused(
                message.session, message.epoch, message.id, error.code, error.message, by_hub=True
            )
        case client.Open():
            return client.Closed(message.session, "refused", *error.args)
        case client.Resume():
            return client.Closed(message.session, "lost", *error.args)
        case client.Request():
            return client.Reply(message.request, None, *error.args)
    return Fault(*error.args)


def _forbid(peer: _Peer, deed: str) -> Error:
    if peer.role and peer.key == STRANGER:
        text = f"without keys, only the user who runs the server may {deed}, from its host"
        return Error("forbidden", f"{text}: be that user, or use keys (see tempoact keygen)")
    who = f"a key with the role '{peer.role}'" if peer.role else "a client"
    return Error("forbidden", f"{who} may not {deed}")


def _check_control(control: client.Control) -> None:
    if control.horizon is not None and control.horizon < 1:
        raise Error("bad_input", f"horizon must be at least 1, not {control.horizon}")
    if not _WEIGHTS[0] <= control.weight <= _WEIGHTS[1]:
        text = f"weight must lie between {_WEIGHTS[0]:g} and {_WEIGHTS[1]:g}"
        raise Error("bad_input", f"{text}, not {control.weight:g}")


def _check_name(name: str, what: str) -> None:
    if not fullmatch(_NAME, name):
        raise Error("bad_message", f"{what} must match {_NAME}, unlike {name!r:.80}")
