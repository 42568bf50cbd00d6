"""Addresses as people write them."""

import re

from tempoact.errors import Error

_HOST_PORT = re.compile(r"([\w.*-]+|\[[\w:.%]+\]):([0-9]{1,5}|\*)")


def split_host_port(text: str) -> tuple[str, int] | None:
    """None unless the text is HOST:PORT. An IPv6 host keeps its brackets, and port * is 0."""
    match = _HOST_PORT.fullmatch(text)
    if match and (port := int(match[2].replace("*", "0"))) <= 65535:
        return "0.0.0.0" if match[1] == "*" else match[1], port
    return None


def with_scheme(address: object) -> str:
    """The hub's address as ZeroMQ takes it. HOST:PORT means TCP."""
    if isinstance(address, str):
        if "://" in address:
            return address
        if split_host_port(address):
            return f"tcp://{address}"
    form = "write HOST:PORT or tcp://HOST:PORT, as in 127.0.0.1:5870 for loopback"
    raise Error("bad_config", f"{address!r} is not an address: {form}")
