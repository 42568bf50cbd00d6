"""What an input asks of a vector. This is public: see docs/protocol.md."""

from collections import Counter
from typing import Any

import msgspec
from msgspec import Struct

from tempoact.actors.worker.inputs import read_input
from tempoact.errors import Error
from tempoact.transport.wire.payload import Payload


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
        return command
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
