"""Tickets: what a site's own server says about one of its players, signed as a JWT."""

import hashlib
import math
import time
from typing import Annotated, Any, Literal, cast

from msgspec import Meta, Struct

from tempoact.errors import Error
from tempoact.validation import PositiveInt, parse_table

MIN_SECRET_CHARACTERS = 32  # as long as HS256's hash
DIGEST_CHARACTERS = 32

_SKEW_S = 60.0  # by which the clock of a ticket's signer may be ahead
_LATEST_EXP = 1e11  # in the year 5138. Counted in milliseconds, today is later

Right = Literal["play", "watch"]


class Visitor(Struct, frozen=True):
    """Without a ticket, a visitor has no name and no quota."""

    name: str = ""
    right: Right = "play"
    max_sessions: float = math.inf
    expires_at: float = math.inf  # Unix time
    model: str = ""
    player: str = ""  # whom their worlds belong to
    is_guest: bool = False  # they can come again as another player, where others are known


class _Claims(Struct):
    sub: Annotated[str, Meta(min_length=1, max_length=128)]
    exp: float
    nbf: float = 0.0
    right: Right = "play"
    sessions: PositiveInt = 1
    model: str = ""


def read_ticket(ticket: str, secret: str) -> Visitor:
    import jwt  # slow where cryptography is installed, and most servers take no tickets

    try:
        unchecked = {"verify_iat": False, "verify_nbf": False, "verify_exp": False}
        fields = jwt.decode(ticket, secret, algorithms=["HS256"], options=cast(Any, unchecked))
    except (jwt.InvalidSignatureError, jwt.InvalidAlgorithmError):
        raise Error("forbidden", "the ticket was not signed with this server's secret") from None
    except jwt.DecodeError:
        raise Error("forbidden", "the ticket is not valid: it is not a whole JWT") from None
    except jwt.InvalidTokenError as error:
        raise Error("forbidden", f"the ticket is not valid: {error!s:.200}") from None
    claims = parse_table(_Claims, fields, "the ticket", "forbidden", ignore_unknown=True)
    _check_times(claims)
    name = claims.sub.encode(errors="replace").decode()  # JSON can hold half a character
    player = digest("ticket", claims.sub)
    return Visitor(name, claims.right, claims.sessions, claims.exp, claims.model, player)


def expired() -> Error:
    return Error("forbidden", "the ticket has expired")


def digest(kind: str, text: str) -> str:
    """Any text as part of a name. A browser's secret cannot pass for a ticket's `sub`."""
    data = f"{kind}:{text}".encode(errors="surrogatepass")
    return hashlib.sha256(data).hexdigest()[:DIGEST_CHARACTERS]


def _check_times(claims: _Claims) -> None:
    now = time.time()
    for claim, value in (("exp", claims.exp), ("nbf", claims.nbf)):
        if not value < _LATEST_EXP:
            text = f"the ticket's '{claim}' must be a Unix time in seconds, not in milliseconds"
            raise Error("forbidden", text)
    if claims.exp <= now:
        raise expired()
    if claims.nbf > now + _SKEW_S:
        text = f"the ticket is not valid for another {claims.nbf - now:.0f} s"
        raise Error("forbidden", f"{text}: the site's clock or this server's may be wrong")
