"""Tickets: what a site's own server says about one of its players, signed as a JWT."""

import math
from typing import Annotated, Literal

from msgspec import Meta, Struct

from tempoact.errors import Error
from tempoact.validation import PositiveInt, parse_table

MIN_SECRET_CHARACTERS = 32  # as long as HS256's hash

Right = Literal["play", "watch"]


class Visitor(Struct, frozen=True):
    """Without a ticket, a visitor has no name and no quota."""

    name: str = ""
    right: Right = "play"
    max_sessions: float = math.inf
    expires_at: float = math.inf  # Unix time
    model: str = ""


class _Claims(Struct):
    sub: Annotated[str, Meta(min_length=1, max_length=128)]
    exp: float
    right: Right = "play"
    sessions: PositiveInt = 1
    model: str = ""


def read_ticket(ticket: str, secret: str) -> Visitor:
    import jwt  # slow where cryptography is installed, and most servers take no tickets

    try:
        # A ticket that was signed a moment ago, by a clock that is ahead, is a good one.
        fields = jwt.decode(ticket, secret, algorithms=["HS256"], options={"verify_iat": False})
    except jwt.ExpiredSignatureError:
        raise expired() from None
    except (jwt.InvalidSignatureError, jwt.InvalidAlgorithmError):
        raise Error("forbidden", "the ticket was not signed with this server's secret") from None
    except jwt.InvalidTokenError as error:
        raise Error("forbidden", f"the ticket is not valid: {error!s:.200}") from None
    claims = parse_table(_Claims, fields, "the ticket", "forbidden", ignore_unknown=True)
    name = claims.sub.encode(errors="replace").decode()  # JSON can hold half a character
    return Visitor(name, claims.right, claims.sessions, claims.exp, claims.model)


def expired() -> Error:
    return Error("forbidden", "the ticket has expired")
