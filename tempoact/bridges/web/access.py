"""The [web] table, and who may come in with which rights."""

import logging
import re
import socket
from dataclasses import dataclass, field
from secrets import compare_digest
from typing import Annotated, Any, Literal

from msgspec import Meta

from tempoact.bridges.options import check_secret
from tempoact.bridges.origins import check_host_names, check_request
from tempoact.bridges.web.tickets import MIN_SECRET_CHARACTERS, Visitor, read_ticket
from tempoact.errors import Error
from tempoact.transport.address import as_ip, check_exposure, is_loopback, split_host_port
from tempoact.validation import NonNegativeInt, PositiveFloat, PositiveInt, parse_table

_log = logging.getLogger("tempoact.bridges")
_TOKEN = r"[A-Za-z0-9_.~-]{16,256}"  # too long to guess, and the same inside a URL
_ORIGIN = re.compile(r"https?://(\[[0-9a-f:.]+\]|[a-z0-9_.-]+)(:[0-9]{1,5})?")


@dataclass(frozen=True)
class Options:
    """The table `[web]` starts the page and its bridge. See docs/web.md."""

    bind: str = "127.0.0.1:0"
    """The page's `HOST:PORT`. Port 0 is any free one."""
    token: str | None = field(default=None, repr=False)
    """A secret of at least 16 characters that lets its bearer play, and look at `/server`."""
    operator_token: str | None = field(default=None, repr=False)
    """A token that also gives operator rights. Once any token, `ticket_secret` or the server's
    `keys` is set, it is the only way to get them."""
    hosts: list[str] = field(default_factory=list)
    """The names by which browsers reach the page, besides IP addresses, `localhost` and the
    machine's own. This key needs `token` or `ticket_secret`."""
    max_connections: PositiveInt = 128
    """The most open connections of any kind. Further ones are closed."""
    ticket_secret: str | None = field(default=None, repr=False)
    """A secret of at least 32 characters with which your site signs tickets. See
    docs/web.md#tickets."""
    origins: list[str] = field(default_factory=list)
    """Other sites, such as `https://www.example.org`, whose pages may play and may frame the
    page."""
    max_watchers: NonNegativeInt = 16
    """The most watchers of one world."""
    max_save_bytes: NonNegativeInt = 32 * 2**20
    """The largest save that a player may download or open."""
    encoding: Literal["h264", "jpeg"] | None = None
    """How frames are compressed. The default is `"h264"` if the `video` extra is installed. A
    browser without WebCodecs gets JPEG, and browsers offer WebCodecs only over HTTPS and on
    `localhost`."""
    quality: Annotated[int, Meta(ge=1, le=100)] | None = None
    """The quality of that compression. The default is 85."""
    kept_worlds: Annotated[int, Meta(ge=0, le=1000)] = 20
    """The most worlds that are kept for one player. Those that were never steered, or were left by
    a rewind, make room first, and then the oldest. With 0, nothing is written to disk."""
    kept_s: PositiveFloat = 30 * 86_400.0
    """How long a world is kept after it was last played. `store_expiry_s` applies if it is
    shorter."""
    kept_bytes: PositiveInt = 8 * 2**30
    """The most that all players' worlds may take, up to half of `store_bytes`. A player with more
    than two worlds gets a sixteenth of it at most."""
    record: Annotated[str, Meta(min_length=1)] | None = None
    """A folder that gets a recording of each stay in a world. This needs the `record` extra. The
    page tells its players, and deleting a world does not delete its recordings."""
    record_bytes: PositiveInt = 16 * 2**30
    """The size of that folder at which recording stops, until you take files away."""

    def __post_init__(self) -> None:
        for key in ("token", "operator_token"):
            token = getattr(self, key)
            if token is not None and not re.fullmatch(_TOKEN, token):
                raise ValueError(f"'{key}' must be 16 to 256 letters, digits or _.~-")
        for key in ("token", "operator_token", "ticket_secret"):
            check_secret(key, getattr(self, key))
        check_host_names(self.hosts)
        if self.ticket_secret is not None and len(self.ticket_secret) < MIN_SECRET_CHARACTERS:
            raise ValueError(f"'ticket_secret' needs at least {MIN_SECRET_CHARACTERS} characters")
        for origin in self.origins:
            if not _ORIGIN.fullmatch(_as_browsers_send(origin)):
                raise ValueError(
                    f"'origins' takes the likes of https://example.org, not {origin!r}"
                )


class Access:
    def __init__(self, table: dict[str, Any], *, hub_has_keys: bool) -> None:
        options = self.options = parse_table(Options, table, "[web]")
        self.host, self.port = split_host_port(options.bind.lower(), "[web]: 'bind'")
        self.origins = list(map(_as_browsers_send, options.origins))
        self._protected = bool(options.token or options.ticket_secret)
        for host in (self.host, *options.hosts):
            remedy = "set 'token' or 'ticket_secret' in [web]"
            check_exposure(f"{host}:{self.port}", protected=self._protected, remedy=remedy)
        self._has_warned = False
        self._names = {name.lower() for name in (self.host, socket.gethostname(), *options.hosts)}
        # The bridge's way into the hub needs no key, so it must not hand out what keys withhold.
        self._own_user_operates = not (self._protected or options.operator_token or hub_has_keys)

    def check_request(self, authority: str, origin: str | None, *, for_sites: bool = False) -> None:
        sites = self.origins if for_sites else None
        check_request(authority, None, self._answers_to, "[web]")
        try:
            check_request(authority, origin, self._answers_to, "[web]", sites)
        except Error as error:
            hint = "If that is this server's own page, its proxy must pass on Host with its port"
            raise Error(error.code, f"{error.message}. {hint}") from None
        is_plain = origin == f"http://{authority}"
        if is_plain and not (
            self._has_warned or is_loopback(authority) or is_loopback(f"{authority}:80")
        ):
            self._has_warned = True
            _log.warning("a page came from %s without TLS, so the network can read tokens", origin)

    def admit(self, token: str, *, is_own_user: bool = False) -> bool:
        """Return whether the bearer is an operator, or raise if they may not even look."""
        if _matches(token, self.options.operator_token):
            return True
        if self._protected and not _matches(token, self.options.token):
            raise Error("forbidden", "the token is wrong" if token else "this server needs a token")
        return is_own_user and self._own_user_operates

    def identify(
        self, token: str, ticket: str, *, watches: bool, is_own_user: bool = False
    ) -> Visitor:
        """Who has come to play, or to watch a player."""
        secret = self.options.ticket_secret
        if secret and ticket:
            return read_ticket(ticket, secret)
        if secret and not token:
            raise Error("forbidden", "this server needs a ticket")
        if ticket and self._protected and not token:
            raise Error("forbidden", "this server takes no tickets: [web] has no 'ticket_secret'")
        if watches and not secret:  # the link is enough, or sharing it would share the token
            return Visitor(right="watch")
        is_operator = self.admit(token, is_own_user=is_own_user)
        return Visitor(is_guest=not is_operator and (bool(secret) or self._own_user_operates))

    def _answers_to(self, host: str) -> bool:
        if is_loopback(f"{host}:{self.port}"):
            return True
        return self._protected and (host in self._names or bool(as_ip(host)))


def _as_browsers_send(origin: str) -> str:
    """People copy an origin from the address bar."""
    origin = origin.strip().lower().removesuffix("/")
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")


def _matches(given: str, expected: str | None) -> bool:
    return expected is not None and compare_digest(given.encode(), expected.encode())
