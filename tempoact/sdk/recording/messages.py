"""What a recording holds. Each kind of message has an MCAP channel, and is a msgpack map."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from tempoact.actors.messages import client
from tempoact.sdk.results import Reset
from tempoact.transport.wire.payload import Payload

FORMAT_VERSION = 1
METADATA_NAME = "tempoact"  # of the MCAP metadata whose "version" is that


class About(Struct):
    """The first message."""

    kind: Literal["episode", "session"]
    model: str
    version: str
    label: str
    rate: float  # of the ticks, or of the items
    init: Payload | None  # None, like the seed, if the state did not begin from it
    seed: int | None
    episode: int | None = None
    name: str | None = None
    encoding: client.Encoding = "raw"
    quality: int | None = None


class Actions(Struct):
    """A chunk of a control loop, just before the first tick that played it."""

    index: int
    step: int
    version: str
    reset: Reset | None
    timing: dict[str, int | float]
    data: Payload


class Tick(Struct):
    number: int  # counts the rows from 0, including those that were dropped
    observation: Payload | None
    action: Payload | None
    step: int
    starved: bool
    reason: str | None
    error: tuple[str, str] | None
    age_s: float
    chunk: int | None  # the index of the last Actions
    omitted: str = ""  # why a value is None


class Step(Struct):
    """A chunk of a session, as it arrived."""

    number: int
    input: Payload | None  # as the model got it, if the client knows that
    chunk: client.Chunk
    reset: Reset | None
    version: str


class End(Struct):
    rows: int
    dropped: int


Entry = About | Actions | Tick | Step | End
TOPICS: dict[type[Entry], str] = {
    About: "about",
    Actions: "actions",
    Tick: "tick",
    Step: "step",
    End: "end",
}


def _lower(value: Any) -> Any:
    return value.header, *value.parts


def _lift(_: type, field: Any) -> Payload:
    if not (type(field) is list and field and all(type(each) is bytes for each in field)):
        raise ValueError("must be a value's header and parts")
    return Payload(field[0], tuple(field[1:]))


def encode(entry: Entry) -> bytes:
    return msgspec.msgpack.encode(entry, enc_hook=_lower)


def decode(data: bytes, kind: type[Entry]) -> Entry:
    entry: Entry = msgspec.msgpack.decode(data, type=kind, dec_hook=_lift)
    return entry
