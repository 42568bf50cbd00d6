"""Packets as ZeroMQ frames: a msgpack header, then the parts of the message's payloads."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, ClassVar

import msgpack
import msgspec

from tempoact.errors import Code, Error
from tempoact.transport.wire import payload
from tempoact.transport.wire.payload import Part, Payload
from tempoact.validation import explain

PROTOCOL_VERSION = 1
LINK_TOKEN_BYTES = 16
# A message holds at most two payloads: a chunk, and the input that it applied.
MAX_HEADER_BYTES = 2 * payload.MAX_HEADER_BYTES + 16 * 1024
MAX_FRAMES = 2 * payload.MAX_PARTS + 1
MAX_LIST_ITEMS = 4096  # in a message's own fields


class Message(msgspec.Struct):
    """Its class's name is its type on the wire. Nobody changes one after sending it."""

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


class Beat(Message):
    """An unnumbered sign of life. Its packet's `seq` is that of the last message sent."""

    resend: bool = False


class Reset(Message):
    """Unnumbered: the listener does not know this link, so the dialler must start another."""


class Fault(Message):
    """The answer to a message that could not be read or accepted."""

    code: Code
    message: str


class Unreadable(Message):
    """Stands in for a bad message in a good packet, so that its link stays in step."""

    code: Code
    message: str


class Packet(msgspec.Struct):
    link: bytes  # a secret: whoever holds it continues the link, from any connection
    seq: int
    ack: int
    message: Message


class Codec:
    """Unknown fields are ignored, so that a newer peer may add some."""

    def __init__(self, kinds: Iterable[type[Message]]) -> None:
        known: list[type[Message]] = [Beat, Reset, Fault, *kinds]
        self._kinds = {kind.__name__: kind for kind in known}

    def encode(self, packet: Packet) -> list[Part]:
        frames: list[Part] = [b""]

        def lower(value: Any) -> Any:
            if type(value) is Payload:
                frames.extend(value.parts)
                return value.header, len(value.parts)
            for plain in (float, int, str):
                if isinstance(value, plain):  # a subclass, such as NumPy's float64
                    return plain(value)
            raise TypeError(f"{value!r:.60} is of the wrong type")

        message = packet.message
        name = type(message).__name__
        header = (PROTOCOL_VERSION, packet.link, packet.seq, packet.ack, name, message)
        frames[0] = msgspec.msgpack.encode(header, enc_hook=lower)
        return frames

    def decode(self, frames: Sequence[Part]) -> Packet:
        """Raise Error if not even the envelope can be read."""
        _, link, seq, ack, name, fields = _read_envelope(frames[0])
        try:
            message = self._read_message(name, fields, frames)
        except Error as error:
            message = Unreadable(error.code, error.message)
        return Packet(link, seq, ack, message)

    def _read_message(self, name: str, fields: Any, frames: Sequence[Part]) -> Message:
        kind = self._kinds.get(name)
        if kind is None:
            raise Error("unknown_type", f"unknown message type {name!r:.60}")
        if len(frames) > MAX_FRAMES:
            raise Error("too_large", f"{name} has more than {MAX_FRAMES} frames")
        parts = list(frames[1:])
        try:
            message = msgspec.convert(
                fields, kind, builtin_types=(bytes,), dec_hook=partial(_take_payload, parts)
            )
        except msgspec.ValidationError as error:
            raise Error("bad_message", f"{name}: {explain(error, kind)}") from None
        if parts:
            raise Error("bad_message", f"{name} has {len(parts)} frames that no field names")
        return message


def transcode(message: Message) -> Message:
    """Return the copy that a peer would read, which may be Unreadable."""
    codec = Codec([type(message)])
    return codec.decode(codec.encode(Packet(bytes(LINK_TOKEN_BYTES), 0, 0, message))).message


def _take_payload(parts: list[Part], _: type, field: Any) -> Payload:
    if type(field) is not list or list(map(type, field)) != [bytes, int]:
        raise ValueError("must be [header, number of parts]")
    header, count = field
    if not 0 <= count <= len(parts):
        raise ValueError(f"names {count} parts, but {len(parts)} came with it")
    taken = Payload(header, tuple(parts[:count]))
    del parts[:count]
    payload.check_limits(taken)
    return taken


def _read_envelope(header: Part) -> list[Any]:
    if len(header) > MAX_HEADER_BYTES:
        raise Error("too_large", f"a header of {len(header)} bytes is over {MAX_HEADER_BYTES}")
    try:  # msgspec has no such limits
        envelope = msgpack.unpackb(header, max_array_len=MAX_LIST_ITEMS, max_map_len=64)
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
    return envelope
