"""A session's state as a safetensors file, in pieces small enough to send.

The file is the header's length, the header (JSON: our metadata and a table of tensors), and the
tensors' bytes. Its checksum is the SHA-256 of all that, with the checksum's own digits as zeros.

These functions run beside a real-time loop, on states of gigabytes. The safetensors library holds
the GIL while it copies, so the format is written and read here, and every pass over the data is a
call that lets the GIL go.
"""

import hashlib
import os
import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from tempoact.errors import Error, explaining_os_errors
from tempoact.files import replacing
from tempoact.kernels.state.leaves import ALIGNMENT_BYTES, Leaf, LeafSpec, copy_to_host, host_buffer
from tempoact.kernels.state.skeletons import leaf_specs

FORMAT = "tempoact.snapshot"
VERSION = 1
PIECE_BYTES = 2**20
MAX_HEADER_BYTES = 32 * 2**20  # a leaf takes about 180

Piece = bytes | memoryview

_LENGTH_BYTES = 8
_BLANK_CHECKSUM = b"0" * 64
_NUMBER = re.compile("[0-9]{1,19}")
_DTYPES = {
    name: code
    for code, names in {
        "BOOL": ("|b1", "torch.bool"),
        "U8": ("|u1", "torch.uint8"),
        "U16": ("<u2", "torch.uint16"),
        "U32": ("<u4", "torch.uint32"),
        "U64": ("<u8", "torch.uint64"),
        "I8": ("|i1", "torch.int8"),
        "I16": ("<i2", "torch.int16"),
        "I32": ("<i4", "torch.int32"),
        "I64": ("<i8", "torch.int64"),
        "F16": ("<f2", "torch.float16"),
        "F32": ("<f4", "torch.float32"),
        "F64": ("<f8", "torch.float64"),
        "BF16": ("torch.bfloat16",),
        "F8_E4M3": ("torch.float8_e4m3fn",),
        "F8_E5M2": ("torch.float8_e5m2",),
    }.items()
    for name in names
}


@dataclass(frozen=True, slots=True)
class Decoded:
    """What `unflatten` needs to rebuild a state, and the index of the chunk it makes next."""

    skeleton: str
    buffers: list[np.ndarray]
    index: int


class Encoder:
    """Makes one snapshot in two passes, of which only `fill` needs the state to stand still."""

    def __init__(self, skeleton: str, *, fingerprint: str, index: int) -> None:
        self.specs = leaf_specs(skeleton)
        self._table = _tensor_table(self.specs)
        metadata = {
            "format": FORMAT,
            "version": str(VERSION),
            "checksum": _BLANK_CHECKSUM.decode(),  # before any text that could look like it
            "fingerprint": str(fingerprint),  # it may be a subclass, such as NumPy's
            "index": str(index),
            "skeleton": skeleton,
        }
        self._head = _write_head({"__metadata__": metadata, **self._table})
        self.nbytes = len(self._head) + _data_bytes(self._table)

    def fill(self, buffer: np.ndarray, leaves: Sequence[Leaf]) -> None:
        """Write the first `nbytes` of `buffer`. Whatever wrote the leaves must have finished."""
        buffer.data[: len(self._head)] = self._head
        data = buffer[len(self._head) :]
        for spec, leaf in zip(self.specs, leaves, strict=True):
            start, end = self._table[spec.path]["data_offsets"]
            copy_to_host(leaf, data[start:end])

    def seal(self, buffer: np.ndarray) -> list[memoryview]:
        """Add the checksum to a filled buffer, and return the snapshot as views of it."""
        file = buffer[: self.nbytes]
        checksum = hashlib.sha256(file.data).hexdigest().encode()
        blank = self._head.index(_BLANK_CHECKSUM)
        file.data[blank : blank + len(checksum)] = checksum
        return _split(file)


def encode(
    skeleton: str, leaves: Sequence[Leaf], *, fingerprint: str, index: int
) -> list[memoryview]:
    """Copy a flattened state into a snapshot, in one go."""
    encoder = Encoder(skeleton, fingerprint=fingerprint, index=index)
    buffer = host_buffer(encoder.nbytes)
    encoder.fill(buffer, leaves)
    return encoder.seal(buffer)


def decode(pieces: Sequence[Piece], *, fingerprint: str) -> Decoded:
    """Check a snapshot from anywhere, cut in any way, and copy out its leaves' bytes."""
    reader = _Reader(pieces)
    head = _read_head(reader)
    metadata, table = _parse_header(head[_LENGTH_BYTES:])
    specs = leaf_specs(metadata["skeleton"])
    expected = _tensor_table(specs)
    if table != expected or len(expected) != len(specs):
        raise _bad("is corrupt: its tensors are not those that its skeleton describes")
    if excess_bytes := reader.left_bytes - _data_bytes(expected):
        if excess_bytes < 0:
            raise _bad(f"is truncated: its last {-excess_bytes} bytes are missing")
        raise _bad(f"is corrupt: {excess_bytes} bytes follow its end")

    checksum = metadata["checksum"]
    digest = hashlib.sha256(head.replace(checksum.encode(), _BLANK_CHECKSUM, 1))
    buffers = {}
    for path, entry in expected.items():
        start, end = entry["data_offsets"]
        buffers[path] = reader.read(end - start)
        digest.update(buffers[path].data)
    if digest.hexdigest() != checksum:
        raise _bad("is corrupt: its checksum does not match")
    # After the checksum, so that a damaged fingerprint is not blamed on another model.
    if metadata["fingerprint"] != fingerprint:
        text = f"{metadata['fingerprint']!r:.200}, not {fingerprint!r}"
        raise _bad(f"is of another model: {text}; its weights or its options differ")
    return Decoded(
        metadata["skeleton"], [buffers[spec.path] for spec in specs], int(metadata["index"])
    )


def read_metadata(pieces: Sequence[Piece]) -> dict[str, str]:
    """From the header alone, so it has not been checked."""
    return _parse_header(_read_head(_Reader(pieces))[_LENGTH_BYTES:])[0]


def read_fingerprint(pieces: Sequence[Piece]) -> str:
    return read_metadata(pieces)["fingerprint"]


def write_file(path: str | os.PathLike[str], pieces: Sequence[Piece]) -> None:
    """Replace `path` with the whole snapshot, readable by its owner alone, or leave it as it is."""
    with replacing(path, "bad_snapshot", private=True) as file:
        file.writelines(pieces)


def read_file(path: str | os.PathLike[str]) -> list[memoryview]:
    """Return a file as pieces. Only `decode` tells whether they are a snapshot."""
    with explaining_os_errors("bad_snapshot", f"read {path}"), Path(path).open("rb") as file:
        buffer = host_buffer(os.fstat(file.fileno()).st_size)
        return _split(buffer[: file.readinto(buffer.data)])


class _Reader:
    """Reads across the boundaries between pieces."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self._pieces = deque(pieces)
        self.left_bytes = sum(map(len, pieces))

    def read(self, nbytes: int) -> np.ndarray:
        if nbytes > self.left_bytes:
            raise _bad("is truncated: it ends within its header")
        self.left_bytes -= nbytes
        buffer = unfilled = host_buffer(nbytes)
        while unfilled.size:
            piece = memoryview(self._pieces.popleft())
            if len(piece) > unfilled.size:
                self._pieces.appendleft(piece[unfilled.size :])
                piece = piece[: unfilled.size]
            np.copyto(unfilled[: len(piece)], np.frombuffer(piece, np.uint8))
            unfilled = unfilled[len(piece) :]
        return buffer


def _write_head(contents: dict[str, Any]) -> bytes:
    header = msgspec.json.encode(contents)
    header += b" " * (-(_LENGTH_BYTES + len(header)) % ALIGNMENT_BYTES)
    if len(header) > MAX_HEADER_BYTES:
        raise Error(
            "too_large",
            f"{len(header)} bytes of the state lie outside arrays; the limit is {MAX_HEADER_BYTES}",
        )
    return len(header).to_bytes(_LENGTH_BYTES, "little") + header


def _read_head(reader: _Reader) -> bytes:
    length = reader.read(_LENGTH_BYTES).tobytes()
    header_bytes = int.from_bytes(length, "little")
    if header_bytes > MAX_HEADER_BYTES:
        raise _bad("is not a tempoact snapshot: it does not begin as a safetensors file does")
    return length + reader.read(header_bytes).tobytes()


def _parse_header(header: bytes) -> tuple[dict[str, str], dict[str, Any]]:
    try:
        table = msgspec.json.decode(header)
    except (ValueError, RecursionError):
        raise _bad("is corrupt or not a tempoact snapshot: its header is not JSON") from None
    metadata = table.pop("__metadata__", None) if type(table) is dict else None
    if type(metadata) is not dict or metadata.get("format") != FORMAT:
        raise _bad(f"is not a tempoact snapshot: its metadata lacks the format {FORMAT!r}")

    # The version comes first, as a newer one may change everything else.
    for name in ("version", "index", "checksum", "fingerprint", "skeleton"):
        value = metadata.get(name)
        if type(value) is not str or (
            name in ("version", "index") and not _NUMBER.fullmatch(value)
        ):
            raise _bad(f"is corrupt: its metadata has no valid {name}")
        if name == "version" and int(value) != VERSION:
            age = "newer" if int(value) > VERSION else "older"
            raise _bad(f"has format version {value}, {age} than this tempoact reads ({VERSION})")
    return metadata, table


def _tensor_table(specs: list[LeafSpec]) -> dict[str, Any]:
    """Lay the leaves out. The format allows no gaps, so the strictest alignments go first."""
    table = {}
    start = 0
    for spec in sorted(specs, key=lambda spec: -((size := spec.item_bytes) & -size)):
        end = start + spec.nbytes
        # What safetensors has no name for, such as complex numbers, is listed as its bytes.
        dtype = _DTYPES.get(spec.dtype)
        table[spec.path] = {
            "dtype": dtype or "U8",
            "shape": [*spec.shape] if dtype else [*spec.shape, spec.item_bytes],
            "data_offsets": [start, end],
        }
        start = end
    return table


def _data_bytes(table: dict[str, Any]) -> int:
    return max((entry["data_offsets"][1] for entry in table.values()), default=0)


def _split(file: np.ndarray) -> list[memoryview]:
    whole = file.data.toreadonly()
    return [whole[start : start + PIECE_BYTES] for start in range(0, len(whole), PIECE_BYTES)]


def _bad(why: str) -> Error:
    return Error("bad_snapshot", f"the file {why}")
