"""Which Unix user is at the other end of a connection. Linux tells, so a peer proves nothing."""

import os
import socket
import struct

from tempoact.transport.address import split_host_port

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_ESTABLISHED = 1
_ANY = 2**32 - 1
# See sock_diag(7): a netlink header, and then inet_diag_req_v2 or inet_diag_msg.
_REQUEST = struct.Struct("=IHHII BBxxI 2s2s16s16sIII")
_ANSWER = struct.Struct("=4xH10x xB2x 48x 12xI")
_CREDENTIALS = struct.Struct("=iII")


def is_own_user(descriptor: int) -> bool:
    """Whether a connected socket's other end is on this host, and belongs to this user."""
    try:
        connection = socket.socket(fileno=descriptor)
        try:
            return _user_of_peer(connection) == os.geteuid()
        finally:
            connection.detach()
    except (OSError, AttributeError):  # it has closed, or this is not Linux
        return False


def is_served_by_own_user(address: str, timeout_s: float) -> bool:
    """The same for the hub at a tcp:// or ipc:// address."""
    scheme, _, place = address.partition("://")
    if scheme == "ipc":
        probe = socket.socket(socket.AF_UNIX)
    else:
        host, port = split_host_port(place, "an address")
        probe = socket.create_connection((host.strip("[]"), port), timeout_s)
    with probe:
        if scheme == "ipc":
            probe.connect("\0" + place[1:] if place.startswith("@") else place)
        probe.recv(1)  # of ZeroMQ's greeting: a connection has no user until it is accepted
        return _user_of_peer(probe) == os.geteuid()


def _user_of_peer(connection: socket.socket) -> int | None:
    family = connection.family
    if family == socket.AF_UNIX:
        told = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        return int(_CREDENTIALS.unpack(told)[1])
    ends = connection.getpeername(), connection.getsockname()
    ports = (end[1].to_bytes(2, "big") for end in ends)
    hosts = (socket.inet_pton(family, end[0]) for end in ends)
    header = _REQUEST.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0
    request = _REQUEST.pack(
        *header, family, socket.IPPROTO_TCP, _ANY, *ports, *hosts, 0, _ANY, _ANY
    )
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(request)
        kind, state, user = _ANSWER.unpack_from(kernel.recv(4096, socket.MSG_DONTWAIT))
    # A socket that is closing is shown as root's, and one that has gone as its port's listener.
    return user if (kind, state) == (_SOCK_DIAG_BY_FAMILY, _ESTABLISHED) else None
