"""The [web] table, and who may come in with which rights."""

import re
import socket
from dataclasses import dataclass, field
from secrets import compare_digest
from typing import Any

from tempoact.errors import Error
from tempoact.transport.address import as_ip, check_exposure, is_loopback, split_host_port
from tempoact.validation import PositiveInt, parse_table

_TOKEN = r"[A-Za-z0-9_.~-]{16,256}"  # too long to guess, and the same inside a URL
_AUTHORITY = re.compile(r"(?P<host>\[[0-9a-f:.]+\]|[a-z0-9_.-]+)(:(?P<port>[0-9]{1,5}|\*))?")


@dataclass(frozen=True)
class Options:
    bind: str = "127.0.0.1:0"
    token: str | None = field(default=None, repr=False)
    operator_token: str | None = field(default=None, repr=False)
    hosts: list[str] = field(default_factory=list)
    max_connections: PositiveInt = 128

    def __post_init__(self) -> None:
        for key in ("token", "operator_token"):
            token = getattr(self, key)
            if token is not None and not re.fullmatch(_TOKEN, token):
                raise ValueError(f"'{key}' must be 16 to 256 letters, digits or _.~-")
        for host in self.hosts:
            match = _AUTHORITY.fullmatch(host.lower())
            if not match or match["port"]:
                raise ValueError(f"'hosts' takes bare host names, not {host!r}")


class Access:
    def __init__(self, table: dict[str, Any], *, hub_has_keys: bool) -> None:
        options = self.options = parse_table(Options, table, "[web]")
        self.host, self.port = split_host_port(options.bind.lower(), "[web]: 'bind'")
        for host in (self.host, *options.hosts):
            remedy = "set 'token' in [web]"
            check_exposure(f"{host}:{self.port}", protected=bool(options.token), remedy=remedy)
        self._names = {name.lower() for name in (self.host, socket.gethostname(), *options.hosts)}
        # The bridge's way into the hub needs no key, so it must not hand out what keys withhold.
        self._all_operate = not (options.token or options.operator_token or hub_has_keys)

    def check_request(self, authority: str, origin: str | None) -> None:
        """Checking Host stops DNS rebinding, and checking Origin stops other sites' pages."""
        match = _AUTHORITY.fullmatch(authority.lower())
        if not (match and self._answers_to(match["host"])):
            raise Error("forbidden", "this host name is not among 'hosts' in [web]")
        if origin not in (None, f"http://{authority}", f"https://{authority}"):
            raise Error("forbidden", "pages from other origins may not connect")

    def admit(self, token: str) -> bool:
        """Return whether the bearer is an operator, or raise if they may not even play."""
        if _matches(token, self.options.operator_token):
            return True
        if self.options.token and not _matches(token, self.options.token):
            raise Error("forbidden", "the token is wrong" if token else "this server needs a token")
        return self._all_operate

    def _answers_to(self, host: str) -> bool:
        if is_loopback(f"{host}:{self.port}"):
            return True
        return bool(self.options.token) and (host in self._names or bool(as_ip(host)))


def _matches(given: str, expected: str | None) -> bool:
    return expected is not None and compare_digest(given.encode(), expected.encode())
