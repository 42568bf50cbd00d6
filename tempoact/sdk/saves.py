"""Saved sessions as files.

A full save is the snapshot that a worker made. A compact save holds the session's opening arguments
and its kept records. It is written as a snapshot too, with `COMPACT` where a model's fingerprint
would be, and so has the same checksum and the same checks.
"""

import os
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

from msgspec import Meta, MsgspecError, Struct, ValidationError, convert, field, json

from tempoact.actors.messages.client import MOST_ROWS
from tempoact.actors.pieces import as_parts, as_payloads
from tempoact.errors import Error
from tempoact.kernels.state import snapshot
from tempoact.kernels.state.skeletons import flatten, unflatten
from tempoact.transport.wire.payload import Payload, pack, unpack

_COMPACT = "tempoact.compact-save/"
COMPACT = _COMPACT + "1"
_LONGEST_HINT = 4096
_KEPT = ("fingerprint", "seed", "chunks", "rebuilt")  # of what a compact save came with

Path = str | os.PathLike[str]


class Saved(NamedTuple):
    """What a save came with from the hub, or the fields of the Open that restores it."""

    fields: dict[str, Any]
    pieces: Sequence[Payload]


class _Compact(Struct):
    fingerprint: str
    seed: int
    init: Any
    chunks: list[int]
    records: list[Any]
    rebuilt: bool = False  # its session had been, and no chunk had yet said so


class _Notes(Struct):
    rows: Annotated[int, Meta(ge=0, le=MOST_ROWS)] = 0


class _Skeleton(Struct):
    notes: _Notes = field(default_factory=_Notes)


def write(path: Path, saved: Saved) -> None:
    snapshot.write_file(path, encode(saved))


def read(path: Path) -> Saved:
    parts = snapshot.read_file(path)
    if not any(parts):
        raise Error("bad_snapshot", f"{path} is empty")
    return decode(parts)


def is_compact(fingerprint: str) -> bool:
    return fingerprint.startswith(_COMPACT)


def encode(saved: Saved) -> Sequence[snapshot.Piece]:
    fields, pieces = saved
    if "chunks" not in fields:
        return as_parts(pieces)
    init, *records = map(unpack, pieces)
    tree = {name: fields[name] for name in _KEPT if name in fields}
    skeleton, leaves = flatten(tree | {"init": init, "records": records})
    return snapshot.encode(skeleton, leaves, fingerprint=COMPACT, index=fields["index"])


def decode(parts: Sequence[snapshot.Piece]) -> Saved:
    metadata = snapshot.read_metadata(parts)
    if not is_compact(kind := metadata["fingerprint"]):
        # The fingerprint only leads to the right workers, which check the file's own.
        fields = {"snapshot_bytes": sum(map(len, parts)), "fingerprint": kind[:_LONGEST_HINT]}
        return Saved(fields | {"rows": _count_rows(metadata["skeleton"])}, as_payloads(parts))
    if kind != COMPACT:
        raise Error("bad_snapshot", f"the file is a {kind:.60}, and this tempoact reads {COMPACT}")
    decoded = snapshot.decode(parts, fingerprint=COMPACT)
    try:
        save = convert(unflatten(decoded.skeleton, decoded.buffers, "cpu", ties=False), _Compact)
        records = [pack(each) for _, each in zip(save.chunks, save.records, strict=True)]
    except (ValidationError, ValueError, Error) as error:
        raise Error("bad_snapshot", f"the file is a corrupt compact save: {error}") from None
    fields = {name: getattr(save, name) for name in (*_KEPT, "init")}
    return Saved(fields | {"at": decoded.index}, records)


def _count_rows(skeleton: str) -> int:
    try:
        return json.decode(skeleton, type=_Skeleton).notes.rows
    except (MsgspecError, RecursionError):
        return 0  # a worker will say how the file is corrupt
