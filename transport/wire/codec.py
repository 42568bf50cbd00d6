"""Packets as ZeroMQ frames: a msgpack header, then the parts of the message's payloads."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import msgpack

from tempoact.errors import Code, Error
from tempoact.transport.wire import payload
from tempoact.transport.wire.payload import Part
from tempoact.transport.wire.schema import SchemaError, converter

PROTOCOL_VERSION = 1
LINK_TOKEN_BYTES = 16
# A message holds at most two payloads: a chunk, and the input that it applied.
MAX_HEADER_BYTES = 2 * payload.MAX_HEADER_BYTES + 16 * 1024
MAX_FRAMES = 2 * payload.MAX_PARTS + 1


class Message:
    """A dataclass whose name is its type on the wire. Nobody changes one after sending it."""

    __slots__ = ()

    bulk: ClassVar[bool] = False
    """Whether the message waits for room on its link, and lets all others overtake it."""

    large_reply: ClassVar[bool] = False
    """Whether the message is served only once its link has room for a large reply."""

    def backlog_bytes(self) -> int:
        """What it counts against a link's backlog. Data under credit has bounds of its own."""
        return 256

    def reply_bytes(self) -> int:
        """What it takes of its link's room for replies, until it is acknowledged."""
        return 0

    def chunk_bytes(self) -> int:
        """What it holds of a model's output, until it is acknowledged."""
        return 0


@dataclass(slots=True)
class Beat(Message):
    """An unnumbered sign of life. Its packet's `seq` is that of the last message sent."""

    resend: bool = False


@dataclass(slots=True)
class Reset(Message):
    """Unnumbered: the listener does not know this link, so the dialler must start another."""


@dataclass(slots=True)
class Fault(Message):
    """The answer to a message that could not be read or accepted."""

    code: Code
    message: str


@dataclass(slots=True)
class Unreadable(Message):
    """Stands in for a bad message in a good packet, so that its link stays in step."""

    code: Code
    message: str


@dataclass(slots=True)
class Packet:
    link: bytes  # a secret: whoever holds it continues the link, from any connection
    seq: int
    ack: int
    message: Message


class Codec:
    """For one thread at a time."""

    def __init__(self, kinds: Iterable[type[Message]]) -> None:
        self._converters = {kind.__name__: converter(kind) for kind in (Beat, Reset, Fault, *kinds)}
        self._pack = msgpack.Packer().pack  # making one costs as much as using it

    def encode(self, packet: Packet) -> list[Part]:
        frames: list[Part] = [b""]
        name = type(packet.message).__name__
        dump = self._converters[name].dump
        assert dump is not None
        fields = dump(packet.message, frames)
        frames[0] = self._pack(
            (PROTOCOL_VERSION, packet.link, packet.seq, packet.ack, name, fields)
        )
        return frames

    def decode(self, frames: Sequence[Part]) -> Packet:
        """Raise Error if not even the envelope can be read."""
        link, seq, ack, name, fields = _read_envelope(frames[0])
        try:
            message = self._read_message(name, fields, frames)
        except Error as error:
            message = Unreadable(error.code, error.message)
        return Packet(link, seq, ack, message)

    def _read_message(self, name: str, fields: Any, frames: Sequence[Part]) -> Message:
        if name not in self._converters:
            raise Error("unknown_type", f"unknown message type {name!r:.60}")
        if len(frames) > MAX_FRAMES:
            raise Error("too_large", f"{name} has more than {MAX_FRAMES} frames")
        parts = list(frames[:0:-1])
        try:
            message: Message = self._converters[name].load(fields, parts)
        except SchemaError as error:
            raise Error("bad_message", f"{name}: {error}") from None
        if parts:
            raise Error("bad_message", f"{name} has {len(parts)} frames that no field names")
        return message


def _read_envelope(header: Part) -> list[Any]:
    if len(header) > MAX_HEADER_BYTES:
        raise Error("too_large", f"a header of {len(header)} bytes is over {MAX_HEADER_BYTES}")
    try:
        envelope = msgpack.unpackb(header, max_array_len=4096, max_map_len=64)
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        cause = str(error) or repr(error)
        raise Error("bad_message", f"the header is not msgpack: {cause:.100}") from None
    if type(envelope) is not list or not envelope or type(envelope[0]) is not int:
        raise Error("bad_message", "the header must be a list that starts with a version")
    if envelope[0] != PROTOCOL_VERSION:
        raise Error(
            "unsupported_version",
            f"protocol version {envelope[0]} is unknown; this side speaks {PROTOCOL_VERSION}",
        )
    if list(map(type, envelope)) != [int, bytes, int, int, str, dict]:
        raise Error("bad_message", "the header must be [version, link, seq, ack, type, fields]")
    if len(envelope[1]) != LINK_TOKEN_BYTES or envelope[2] < 0 or envelope[3] < 0:
        raise Error("bad_message", f"link needs {LINK_TOKEN_BYTES} bytes; seq and ack count up")
    return envelope[1:]
