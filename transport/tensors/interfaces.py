"""This host's network interfaces, as NCCL finds them: through Linux's getifaddrs."""

import ctypes
import socket
from ipaddress import IPv4Address, IPv6Address

# For each IP version: its family, and where its sockaddr holds the address.
_LAYOUTS = {4: (socket.AF_INET, 4), 6: (socket.AF_INET6, 8)}


class _Entry(ctypes.Structure):
    """The start of a struct ifaddrs."""

    _fields_ = (
        ("next", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("flags", ctypes.c_uint),
        ("sockaddr", ctypes.c_void_p),
    )


def interface_with(address: IPv4Address | IPv6Address) -> str | None:
    """The name of the interface that has this address."""
    family, offset = _LAYOUTS[address.version]
    libc, first = ctypes.CDLL(None), ctypes.c_void_p()
    if libc.getifaddrs(ctypes.byref(first)):
        return None
    try:
        pointer = first.value
        while pointer:
            entry = _Entry.from_address(pointer)
            if (
                entry.sockaddr
                and ctypes.c_ushort.from_address(entry.sockaddr).value == family
                and ctypes.string_at(entry.sockaddr + offset, len(address.packed)) == address.packed
            ):
                return str(entry.name.decode())
            pointer = entry.next
        return None
    finally:
        libc.freeifaddrs(first)
