"""What an input asks of a vector. This is public: see docs/reference/protocol.md."""

from collections import Counter
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from tempoact.actors.messages.client import MOST_ROWS
from tempoact.actors.worker.inputs import read_input
from tempoact.errors import Error
from tempoact.transport.wire.payload import MAX_PARTS, Payload, unpack

_MOST_LISTED_BYTES = 2**20  # outside arrays, in all of a step's packed lists
_Frames = Annotated[list[bytes], Meta(min_length=1, max_length=1 + MAX_PARTS)]
_PACKED_LIST = msgspec.msgpack.Decoder(Annotated[list[_Frames], Meta(max_length=MOST_ROWS)])


class Step(Struct, tag_field="do", tag="step"):
    value: Any


class Reset(Struct, tag_field="do", tag="reset"):
    rows: list[int]
    seeds: list[int] | None = None


class Copy(Struct, tag_field="do", tag="copy"):
    sources: list[int]
    rows: list[int]
    seeds: list[int] | None = None


Command = Step | Reset | Copy


def read_command(value: Payload, count: int) -> Command:
    """For a vector of `count` rows."""
    try:
        command: Command = msgspec.convert(read_input(value, ()), Command)
    except msgspec.ValidationError as error:
        text = "a vector's input must be a step, a reset or a copy"
        raise Error("bad_input", f"{text}: {error!s:.200}") from None
    if isinstance(command, Step):
        return Step(_Lists().unpack(command.value))
    rows = command.rows
    sources = command.sources if isinstance(command, Copy) else rows
    for row in (each for each in (*rows, *sources) if not 0 <= each < count):
        raise Error("bad_input", f"there is no row {row}: the vector has rows 0 to {count - 1}")
    for row in (each for each, times in Counter(rows).items() if times > 1):
        raise Error("bad_input", f"row {row} is given more than once")
    for name, given in (("sources", sources), ("seeds", command.seeds)):
        if given is not None and len(given) != len(rows):
            raise Error("bad_input", f"{len(rows)} rows need as many {name}, not {len(given)}")
    return command


class _Lists:
    """Undoes `pack_list`, within a bound on the work that one input may cause."""

    def __init__(self) -> None:
        self._nbytes = 0

    def unpack(self, column: Any) -> Any:
        if type(column) is dict:
            return {key: self.unpack(each) for key, each in column.items()}
        if type(column) is not bytes:
            return column
        try:
            listed = _PACKED_LIST.decode(column)
        except msgspec.DecodeError:  # the user's own bytes, which `split` refuses by name
            return column
        self._nbytes += sum(len(frames[0]) + len(frames) for frames in listed)
        if self._nbytes > _MOST_LISTED_BYTES:
            text = f"the rows' inputs have over {_MOST_LISTED_BYTES} bytes outside arrays"
            raise Error("too_large", text)
        return [unpack(Payload(header, tuple(parts))) for header, *parts in listed]
