"""Addresses as people write them, and the rule for those that other hosts can reach."""

import re
import socket
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address

from tempoact.errors import Error

LOOPBACK = "127.0.0.1"
_HOST_PORT = re.compile(r"([\w.*-]+|\[[\w:.%]+\]):([0-9]{1,5}|\*)")
_MAX_PORT = 65535


def split_host_port(text: str, name: str) -> tuple[str, int]:
    """Read the setting `name`. An IPv6 host keeps its brackets, and port * is 0."""
    match = _HOST_PORT.fullmatch(text)
    if match and (port := int(match[2].replace("*", "0"))) <= _MAX_PORT:
        return "0.0.0.0" if match[1] == "*" else match[1], port
    form = "HOST:PORT, such as 127.0.0.1:8000 for loopback"
    raise Error("bad_config", f"{name} must be {form}, not {text!r}")


def with_scheme(address: object) -> str:
    """The hub's address as ZeroMQ takes it. HOST:PORT means TCP."""
    if isinstance(address, str):
        if "://" in address:
            return address
        with suppress(Error):
            split_host_port(address, "an address")
            return f"tcp://{address}"
    form = "write HOST:PORT or tcp://HOST:PORT, as in 127.0.0.1:5870 for loopback"
    raise Error("bad_config", f"{address!r} is not an address: {form}")


def with_schemes(addresses: object) -> list[str]:
    """One hub's address, or those of several."""
    if isinstance(addresses, list | tuple) and addresses:
        several = list(map(with_scheme, addresses))
        for each in several:  # now, and not only when its turn comes
            if not each.startswith(("ipc://", "inproc://")):
                split_host_port(each.removeprefix("tcp://"), "an address")
        return several
    return [with_scheme(addresses)]


def as_ip(host: str) -> IPv4Address | IPv6Address | None:
    """None for a name, which is never looked up."""
    try:
        return ip_address(host.strip("[]"))
    except ValueError:
        return None


def family_of(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def is_loopback(address: str) -> bool:
    """Whether only this host can reach a ZeroMQ address, a URL or a bare HOST:PORT."""
    if address.startswith(("inproc://", "ipc://")):
        return True
    host = _host_of(address)
    return ip.is_loopback if (ip := as_ip(host)) else host == "localhost"


def check_exposure(address: str, *, protected: bool, remedy: str) -> None:
    if not protected and not is_loopback(address):
        raise Error("bad_config", f"{address} is not a loopback address: {remedy}")


def host_towards(address: str) -> str:
    """This host's IP address on the way to a hub, which other workers can then reach too."""
    host = _host_of(address)
    if is_loopback(address) or host == "*" or ((ip := as_ip(host)) and ip.is_unspecified):
        return LOOPBACK
    try:
        with socket.socket(family_of(host), socket.SOCK_DGRAM) as probe:
            probe.connect((host, 1))  # only picks a route: nothing is sent
            return str(probe.getsockname()[0])
    except OSError:
        return LOOPBACK


def _host_of(address: str) -> str:
    return address.rpartition("://")[2].rsplit(":", 1)[0].strip("[]")
