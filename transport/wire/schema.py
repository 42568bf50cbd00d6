"""Checked conversion between annotated dataclasses and plain maps.

The annotations are the one schema of both messages and configs.
"""

import dataclasses
import math
import reprlib
import types
from collections.abc import Callable
from functools import cache
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

from tempoact.transport.wire.payload import Part, Payload, check_limits

Convert = Callable[[Any, list[Part]], Any]

_ABSENT = object()
_PLAIN = {kind: kind for kind in (bool, bytes, int, str)}
_NOUNS = {
    bool: "true or false",
    bytes: "bytes",
    dict: "a table",
    float: "a finite number",
    int: "a whole number",
    list: "a list",
    str: "text",
}


class SchemaError(ValueError):
    """A value does not fit its annotation. `path` names the field."""

    def __init__(self, problem: str, path: str = "") -> None:
        super().__init__(f"'{path}' {problem}" if path else problem)
        self.problem = problem
        self.path = path


class Converter(NamedTuple):
    """`dump` appends payloads' parts to a list, and `load` pops them from its end."""

    dump: Convert | None  # None if the value is plain already
    load: Convert


@cache
def converter(annotation: Any, whole_floats: bool = False) -> Converter:
    """`whole_floats` takes 2.0 or 1e9 for an int, as people write them. Messages may not."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if annotation is Payload:
        return Converter(_dump_payload, _load_payload)
    if isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
        return _record(annotation, whole_floats)
    if origin in (Union, types.UnionType):
        (present,) = (argument for argument in arguments if argument is not type(None))
        return _optional(converter(present, whole_floats))
    if origin is Literal:
        return _choice(arguments)
    if origin is list:
        return _list(converter(arguments[0], whole_floats))
    if annotation is float:
        return Converter(None, _load_float)
    if annotation is int and whole_floats:
        return Converter(None, _load_whole)
    return _exact(origin or annotation)


def _mismatch(expected: str, value: Any) -> SchemaError:
    return SchemaError(f"must be {expected}, not {reprlib.repr(value)}")


def _exact(kind: type) -> Converter:
    def load(value: Any, _: list[Part]) -> Any:
        if type(value) is not kind:
            raise _mismatch(_NOUNS[kind], value)
        return value

    return Converter(None, load)


def _load_float(value: Any, _: list[Part]) -> float:
    if type(value) not in (float, int) or not math.isfinite(value):
        raise _mismatch(_NOUNS[float], value)
    return float(value)


def _load_whole(value: Any, _: list[Part]) -> int:
    if type(value) is int or (type(value) is float and value.is_integer() and abs(value) < 2**63):
        return int(value)
    raise _mismatch(_NOUNS[int], value)


def _choice(choices: tuple[str, ...]) -> Converter:
    def load(value: Any, _: list[Part]) -> Any:
        if value not in choices:
            raise _mismatch("one of " + ", ".join(choices), value)
        return value

    return Converter(None, load)


def _optional(present: Converter) -> Converter:
    dump, load = present
    return Converter(
        dump and (lambda value, parts: None if value is None else dump(value, parts)),
        lambda value, parts: None if value is None else load(value, parts),
    )


def _list(item: Converter) -> Converter:
    dump, load_item = item

    def load(value: Any, parts: list[Part]) -> list[Any]:
        if type(value) is not list:
            raise _mismatch(_NOUNS[list], value)
        return [load_item(each, parts) for each in value]

    return Converter(dump and (lambda value, parts: [dump(each, parts) for each in value]), load)


def _record(kind: type, whole_floats: bool) -> Converter:
    hints = get_type_hints(kind)
    fields = dataclasses.fields(kind)
    names = [field.name for field in fields]
    converters = {name: converter(hints[name], whole_floats) for name in names}
    dumps = [(name, each.dump) for name, each in converters.items() if each.dump]
    loads = [(name, _PLAIN.get(hints[name]), each.load) for name, each in converters.items()]
    required = {
        field.name
        for field in fields
        if field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING
    }

    def dump(record: Any, parts: list[Part]) -> dict[str, Any]:
        plain = {name: getattr(record, name) for name in names}
        for name, dump_field in dumps:
            plain[name] = dump_field(plain[name], parts)
        return plain

    def load(given: Any, parts: list[Part]) -> Any:
        """Unknown keys are ignored, so that a newer peer may add fields."""
        if type(given) is not dict:
            raise _mismatch(_NOUNS[dict], given)
        values = {}
        for name, plain_type, load_field in loads:
            value = given.get(name, _ABSENT)
            if type(value) is plain_type:  # most fields, which this spares a call
                values[name] = value
            elif value is not _ABSENT:
                try:
                    values[name] = load_field(value, parts)
                except SchemaError as error:
                    path = f"{name}.{error.path}" if error.path else name
                    raise SchemaError(error.problem, path) from None
            elif name in required:
                raise SchemaError("is missing", name)
        return kind(**values)

    return Converter(dump, load)


def _dump_payload(payload: Payload, parts: list[Part]) -> tuple[bytes, int]:
    parts.extend(payload.parts)
    return payload.header, len(payload.parts)


def _load_payload(value: Any, parts: list[Part]) -> Payload:
    if type(value) is not list or list(map(type, value)) != [bytes, int]:
        raise _mismatch("[header, number of parts]", value)
    header, count = value
    if not 0 <= count <= len(parts):
        raise SchemaError(f"names {count} parts, but {len(parts)} came with it")
    payload = Payload(header, tuple([parts.pop() for _ in range(count)]) if count else ())
    check_limits(payload)
    return payload
