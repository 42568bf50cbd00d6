"""Heads and rows as bytes: msgpack, behind a checksum that shows damage."""

from typing import Any, TypeVar
from zlib import crc32

import msgspec

from tempoact.actors.messages.store import damage
from tempoact.transport.wire.payload import Payload

_Value = TypeVar("_Value")
_CHECKSUM_BYTES = 4
_encoder = msgspec.msgpack.Encoder(enc_hook=lambda payload: (payload.header, payload.parts))


def encode(value: object) -> bytearray:
    blob = bytearray()
    _encoder.encode_into(value, blob, _CHECKSUM_BYTES)
    blob[:_CHECKSUM_BYTES] = _checksum(blob)
    return blob


def decode(blob: Any, kind: type[_Value]) -> _Value:
    if not isinstance(blob, bytes) or blob[:_CHECKSUM_BYTES] != _checksum(blob):
        raise damage("a row does not match its checksum")
    try:
        body = memoryview(blob)[_CHECKSUM_BYTES:]
        return msgspec.msgpack.decode(body, type=kind, dec_hook=_as_payload)
    except msgspec.DecodeError as error:
        raise damage(str(error)) from None


def _checksum(blob: bytes | bytearray) -> bytes:
    return crc32(memoryview(blob)[_CHECKSUM_BYTES:]).to_bytes(_CHECKSUM_BYTES, "little")


def _as_payload(_: type, fields: Any) -> Payload:
    header, parts = fields
    return Payload(header, tuple(parts))
