"""Who may connect to the hub's socket, and who sent each message."""

from collections.abc import Callable, Container
from functools import lru_cache

import zmq
from zmq.utils.monitor import recv_monitor_message

from tempoact.transport.curve import STRANGER, Authenticator
from tempoact.transport.users import is_own_user

PUBLIC, PRIVATE = b"public", b"private"  # the ZAP domains of its two addresses

_KEY_CHARACTERS = 40
_REMEMBERED_CONNECTIONS = 8192
_SRCFD = int(zmq.SRCFD)


class Senders:
    """A message names only its connection's descriptor, which may be another's by now.

    So each connection is stamped with the number that had closed before it was admitted, and its
    descriptor is believed only if none of those that closed later had the same one.
    """

    def __init__(self, listener: zmq.Socket[bytes], allowed_keys: Container[str]) -> None:
        self._allowed_keys = allowed_keys
        self._closings = 0
        self._last_closing: dict[int, int] = {}  # by descriptor
        self._is_own_user = lru_cache(_REMEMBERED_CONNECTIONS)(self._ask_kernel)
        self._authenticator = Authenticator(listener.context, self._admit)
        self._monitor = listener.context.socket(zmq.PAIR)
        self._monitor.rcvhwm = 0  # a full one would block ZeroMQ's thread, and it is read each turn
        listener.monitor("inproc://closings", zmq.EVENT_DISCONNECTED)
        self._monitor.connect("inproc://closings")
        self._listener = listener
        self.sources: dict[zmq.Socket[bytes], Callable[[], None]] = {
            self._authenticator.socket: self._authenticator.answer,
            self._monitor: self._count_closings,
        }
        """What to call when each of these sockets has a message."""

    def identify(self, frame: zmq.Frame) -> str | None:
        """The sender's public key. Without one: None for this process's user, or else STRANGER."""
        name = str(frame.get("User-Id"))
        if len(name) == _KEY_CHARACTERS:
            return name
        is_own = name == "own" or self._is_own_user(int(name), frame.get(_SRCFD))
        return None if is_own else STRANGER

    def close(self) -> None:
        self._listener.disable_monitor()
        for source in self.sources:
            source.close(linger=0)

    def _admit(self, domain: bytes, address: bytes, key: str) -> str | None:
        if domain == PRIVATE:  # which lets no other user connect
            return "own"
        if key:
            return key if key in self._allowed_keys else None
        self._count_closings()
        # Where ZeroMQ found no address, it notes no descriptor, and the peer could name one.
        return str(self._closings) if address else None

    def _ask_kernel(self, stamp: int, descriptor: int) -> bool:
        is_own = is_own_user(descriptor)
        self._count_closings()  # ZeroMQ reports each before it frees the descriptor
        return is_own and self._last_closing.get(descriptor, 0) <= stamp

    def _count_closings(self) -> None:
        while self._monitor.poll(0):
            self._closings += 1
            self._last_closing[int(recv_monitor_message(self._monitor)["value"])] = self._closings
