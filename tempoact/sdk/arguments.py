"""Callers' arguments, checked and turned into the plain types and messages of the client."""

import math
import secrets
from typing import Any, TypeVar

from msgspec.structs import replace

from tempoact.actors.messages import client
from tempoact.errors import Error
from tempoact.transport.wire.codec import Message, Unreadable, transcode
from tempoact.transport.wire.payload import pack

_Checked = TypeVar("_Checked", bound=Message)


def plain(value: Any) -> Any:
    """A NumPy or torch scalar as Python's. A float32 would round the clock that it is added to."""
    return value.item() if getattr(value, "ndim", None) == 0 else value


def whole(value: Any) -> Any:
    """A whole number as an int, however it is written. The caller refuses anything else."""
    value = plain(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def seconds(timeout: Any) -> float:
    timeout = plain(timeout)
    if not isinstance(timeout, int | float) or math.isnan(timeout):
        raise Error("bad_input", f"timeout must be a number of seconds, not {timeout!r:.60}")
    return timeout


def checked(message: _Checked) -> _Checked:
    """Catch a caller's wrong argument here, where the error can be raised to that caller."""
    try:
        copy = transcode(message)
    except (Error, OverflowError, TypeError, UnicodeEncodeError) as error:
        raise Error("bad_input", f"an argument is out of range or not sendable: {error}") from None
    if isinstance(copy, Unreadable):
        raise Error("bad_input", copy.message.partition(": ")[2])
    return message


def new_spec(init: Any = None, **options: Any) -> client.Open:
    values = {key: plain(each) for key, each in options.items()}
    values["seed"] = whole(values.get("seed", 0))
    values["quality"] = whole(values.get("quality"))
    return checked(renamed(client.Open("", b"", pack(init), **values)))


def renamed(spec: client.Open) -> client.Open:
    return replace(spec, session=secrets.token_hex(8), token=secrets.token_bytes(16))


def form(given: Any) -> tuple[int, int]:
    numbers = list(map(whole, given)) if isinstance(given, list | tuple) else []
    if len(numbers) != 2 or not all(type(each) is int and abs(each) < 2**53 for each in numbers):
        raise Error("bad_input", f"a form is (items, effort), not {given!r:.60}")
    return numbers[0], numbers[1]


def chunk_index(at: Any) -> int | None:
    at = whole(at)
    if at is not None and (type(at) is not int or not 0 <= at < 2**53):
        raise Error("bad_input", f"at must be a chunk's index, not {at!r:.60}")
    return at
