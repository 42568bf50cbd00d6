"""Packets as ZeroMQ frames: a msgpack header, then the parts of the message's payloads."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Annotated, Any, ClassVar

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
MAX_BUNDLE_PACKETS = 64


class Message(msgspec.Struct):
    """Its class's name is its type on the wire. Nobody changes one after sending it."""

    bulk: ClassVar[bool] = False
    """Whether the message waits for room on its link, and lets all others overtake it."""

    large_reply: ClassVar[bool] = False
    """Whether the message is served only once its link has room for a large reply."""

    backlog_bytes: ClassVar[int] = 256
    """What it counts against a link's backlog. Data under credit has bounds of its own."""

    reply_bytes: ClassVar[int] = 0
    """What it takes of its link's room for replies, until it is acknowledged."""

    chunk_bytes: ClassVar[int] = 0
    """What it holds of a model's output, until it is acknowledged."""


class Beat(Message):
    """An unnumbered sign of life. Its packet's `seq` is that of the last message sent."""

    resend: bool = False
    bundles: bool = False  # its sender can read a Bundle


_Frames = Annotated[list[bytes], msgspec.Meta(min_length=1)]


class Bundle(Message):
    """Unnumbered: small packets that share one ZeroMQ message, and so its system calls."""

    packets: Annotated[list[_Frames], msgspec.Meta(max_length=MAX_BUNDLE_PACKETS)]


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


class Packet(msgspec.Struct, gc=False):
    link: bytes  # a secret: whoever holds it continues the link, from any connection
    seq: int
    ack: int
    message: Message
    may_bundle: bool = False  # not on the wire


class _Versioned(msgspec.Struct, array_like=True):
    """What the header of every version starts with."""

    version: int


_Token = Annotated[bytes, msgspec.Meta(min_length=LINK_TOKEN_BYTES, max_length=LINK_TOKEN_BYTES)]
_Count = Annotated[int, msgspec.Meta(ge=0)]
# Skipping the fields proves that they are whole, before any length in them is believed.
_read_header = msgspec.msgpack.Decoder(tuple[int, _Token, _Count, _Count, str, msgspec.Raw]).decode
_UNREADABLE = (ValueError, TypeError, RecursionError)


class Codec:
    """For one thread at a time. Unknown fields are ignored, so that a newer peer may add some."""

    def __init__(self, kinds: Iterable[type[Message]]) -> None:
        parts: list[Part] = []
        self._parts = parts  # of the packet at hand
        self._encode = msgspec.msgpack.Encoder(enc_hook=partial(_lower, parts)).encode
        known: list[type[Message]] = [Beat, Bundle, Reset, Fault, *kinds]
        self._decoders = {
            kind.__name__: msgspec.msgpack.Decoder(kind, dec_hook=partial(_take_payload, parts))
            for kind in known
        }

    def encode(self, packet: Packet) -> list[Part]:
        message = packet.message
        name = type(message).__name__
        try:
            header = (PROTOCOL_VERSION, packet.link, packet.seq, packet.ack, name, message)
            return [self._encode(header), *self._parts]
        finally:
            self._parts.clear()

    def decode(self, frames: Sequence[Part]) -> Packet:
        """Raise Error if not even the envelope can be read."""
        header = frames[0]
        if len(header) > MAX_HEADER_BYTES:
            raise Error("too_large", f"a header of {len(header)} bytes is over {MAX_HEADER_BYTES}")
        try:
            version, link, seq, ack, name, fields = _read_header(header)
        except _UNREADABLE:
            version = None
        if version != PROTOCOL_VERSION:
            raise _explain_header(header)
        parts, decoder = self._parts, self._decoders.get(name)
        try:
            if decoder is None:
                raise Error("unknown_type", f"unknown message type {name!r:.60}")
            if len(frames) > MAX_FRAMES:
                raise Error("too_large", f"{name} has more than {MAX_FRAMES} frames")
            parts += frames[1:]
            message = decoder.decode(fields)
            if parts:
                raise Error("bad_message", f"{name} has {len(parts)} frames that no field names")
        except (Error, *_UNREADABLE) as error:
            parts.clear()
            message = _explain_message(name, decoder and decoder.type, error)
        return Packet(link, seq, ack, message)


def transcode(message: Message) -> Message:
    """Return the copy that a peer would read, which may be Unreadable."""
    codec = Codec([type(message)])
    return codec.decode(codec.encode(Packet(bytes(LINK_TOKEN_BYTES), 0, 0, message))).message


def _lower(parts: list[Part], value: Any) -> Any:
    if type(value) is Payload:
        parts += value.parts
        return value.header, len(value.parts)
    return payload.plain_scalar(value)


def _take_payload(parts: list[Part], _: type, field: Any) -> Payload:
    header, count = field if type(field) is list and len(field) == 2 else (None, None)
    if type(header) is not bytes or type(count) is not int:
        raise ValueError("must be [header, number of parts]")
    if not 0 <= count <= len(parts):
        raise ValueError(f"names {count} parts, but {len(parts)} came with it")
    if not count:
        return Payload(header)
    taken = Payload(header, tuple(parts[:count]))
    del parts[:count]
    return taken


def _explain_message(name: str, kind: Any, error: BaseException) -> Unreadable:
    if isinstance(error, Error):
        return Unreadable(error.code, error.message)
    if isinstance(error, msgspec.ValidationError):
        return Unreadable("bad_message", f"{name}: {explain(error, kind)}")
    return Unreadable("bad_message", f"{name} cannot be read: {error!s:.100}")


def _explain_header(header: Part) -> Error:
    try:
        version = msgspec.msgpack.decode(header, type=_Versioned).version
    except msgspec.ValidationError:
        return Error("bad_message", "the header must be a msgpack list that starts with a version")
    except _UNREADABLE as error:
        return Error("bad_message", f"the header is not msgpack: {error!s:.100}")
    if version != PROTOCOL_VERSION:
        text = f"protocol version {version} is unknown; this side speaks {PROTOCOL_VERSION}"
        return Error("unsupported_version", text)
    text = "the header must be [version, link, seq, ack, type, fields]"
    return Error(
        "bad_message", f"{text}; link needs {LINK_TOKEN_BYTES} bytes; seq and ack count up"
    )
