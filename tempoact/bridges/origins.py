"""Which web pages may reach a bridge. A browser lets any page try, even on loopback."""

import re
from collections.abc import Callable, Collection, Iterable

from tempoact.errors import Error

_AUTHORITY = re.compile(r"(?P<host>\[[0-9a-f:.]+\]|[a-z0-9_.-]+)(:(?P<port>[0-9]{1,5}|\*))?")


def check_host_names(hosts: Iterable[str]) -> None:
    for host in hosts:
        match = _AUTHORITY.fullmatch(host.lower())
        if not match or match["port"]:
            raise ValueError(f"'hosts' takes bare host names, not {host!r}")


def check_request(
    authority: str,
    origin: str | None,
    is_own: Callable[[str], bool],
    table: str,
    sites: Collection[str] | None = None,
) -> None:
    """Checking Host stops DNS rebinding, and checking Origin stops the pages of other `sites`."""
    match = _AUTHORITY.fullmatch(authority := authority.lower())
    if not (match and is_own(match["host"])):
        raise Error("forbidden", f"this host name is not among 'hosts' in {table}")
    if origin is None or origin.lower() in (f"http://{authority}", f"https://{authority}"):
        return
    if sites is None:
        raise Error("forbidden", "pages from other origins may not connect")
    if origin not in sites:
        raise Error("forbidden", f"{origin!r:.200} is not among 'origins' in {table}")
