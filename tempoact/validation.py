"""Checks a table against a class's annotations: configs, options, profiles, logs and messages.

msgspec does the checking. This adds what people expect: 2.0 counts as a whole number, and an
error names the key in plain words.
"""

import math
import os
import re
import reprlib
import sys
from collections.abc import Collection, Iterable, Mapping
from difflib import get_close_matches
from functools import cache
from typing import Annotated, Any, Literal, TypeVar, cast, get_args, get_origin, get_type_hints

import msgspec
import numpy as np

from tempoact.errors import Code, Error

Table = TypeVar("Table")

Finite = Annotated[float, msgspec.Meta(ge=-sys.float_info.max, le=sys.float_info.max)]
PositiveInt = Annotated[int, msgspec.Meta(gt=0)]
PositiveFloat = Annotated[float, msgspec.Meta(gt=0)]
NonNegativeInt = Annotated[int, msgspec.Meta(ge=0)]
NonNegativeFloat = Annotated[float, msgspec.Meta(ge=0)]

_hints = cache(get_type_hints)
_NOT_FINITE = object()  # fits no annotation, whereas msgspec would take NaN as a float
_NOUNS = {
    "array": "a list",
    "bool": "true or false",
    "float": "a finite number",
    "int": "a whole number",
    "object": "a table",
    "str": "text",
}
# From what msgspec expected to what a value must be. The first that matches is used.
_BOUNDS = {
    r".*e\+308": "a finite number",
    r"`int` >= 1|`float` > 0\.0": "positive",
    r"`\w+` >= (\S+)": r"at least \1",
    r"`\w+` <= (\S+)": r"at most \1",
    r"`str` of length >= 1": "text that is not empty",
    r"`str` of length <= (\d+)": r"text of at most \1 characters",
    r"`array` of length >= 1": "a list that is not empty",
}


def parse_table(
    kind: type[Table],
    table: Mapping[str, Any],
    where: str,
    code: Code = "bad_config",
    *,
    ignore_unknown: bool = False,
) -> Table:
    """Fill a dataclass or a Struct. Its `__post_init__` may refuse the values with a ValueError."""
    hints = _hints(cast(type, kind))
    if not ignore_unknown:
        check_keys(table, hints, where, code)
    values = {key: _normalise_numbers(table[key], hints[key]) for key in hints if key in table}
    try:
        return msgspec.convert(values, kind)
    except msgspec.ValidationError as error:
        raise Error(code, f"{where}: {explain(error, kind, table)}") from None


def explain(error: msgspec.ValidationError, kind: Any, table: Mapping[str, Any] = {}) -> str:
    """Name the key that kept a value from being a `kind`, and say what is wrong with it."""
    problem, _, place = str(error).partition(" - at `$")
    keys = re.findall(r"\.(\w+)", place[-200:])
    if missing := re.fullmatch(r"Object missing required field `(\w+)`", problem):
        return f"'{'.'.join([*keys, missing[1]])}' is missing"
    if expected := _expected(problem, _choices(kind, keys)):
        each = "a list in which each item is " if place.endswith("]`") else ""
        problem = f"must be {each}{expected}"
        if len(keys) == 1 and keys[0] in table:
            problem += f", not {reprlib.repr(table[keys[0]])}"
    return f"'{'.'.join(keys)}' {problem:.500}" if keys else f"{problem:.500}"


def check_keys(
    keys: Iterable[str], known: Collection[str], where: str, code: Code = "bad_config"
) -> None:
    for key in keys:
        if key not in known:
            close = get_close_matches(str(key).lower(), known, n=1)
            hint = f"; did you mean '{close[0]}'?" if close else ""
            raise Error(code, f"{where}: '{key}' is not a known key{hint}")


def as_plain(value: Any) -> Any:
    """A Python value as a TOML file would have given it."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Mapping):
        return {key: as_plain(item) for key, item in value.items()}
    return list(map(as_plain, value)) if isinstance(value, list | tuple) else value


def _normalise_numbers(value: Any, hint: Any) -> Any:
    """Make whole floats ints. msgspec turns them back where a float is wanted."""
    if type(value) is list:
        return [item if type(item) is list else _normalise_numbers(item, hint) for item in value]
    if type(value) is dict and (hints := _fields(hint)):  # a free table stays as it is
        return {key: _normalise_numbers(item, hints.get(key)) for key, item in value.items()}
    if type(value) is int and abs(value) >= 2**64:  # no message could carry it
        return _NOT_FINITE
    if type(value) is not float:
        return value
    if not math.isfinite(value):
        return _NOT_FINITE
    return int(value) if value.is_integer() and abs(value) < 2**63 else value


def _fields(hint: Any) -> Mapping[str, Any]:
    """Those of the class that a hint names, through any lists and optional fields."""
    if get_args(hint):
        return _fields(get_args(hint)[0])
    return _hints(hint) if isinstance(hint, type) else {}


def _expected(problem: str, choices: tuple[Any, ...]) -> str | None:
    if choices:
        return "one of " + ", ".join(map(str, choices))
    for pattern, words in _BOUNDS.items():
        if found := re.fullmatch(f"Expected (?:{pattern})", problem):
            return found.expand(words)
    found = re.match(r"Expected `(\w+)", problem)
    return _NOUNS.get(found[1], found[1]) if found else None


def _choices(hint: Any, keys: list[str]) -> tuple[Any, ...]:
    """The values of the Literal that these keys lead to, through any lists and optional fields."""
    if get_origin(hint) is Literal:
        return get_args(hint)
    if get_args(hint):
        return _choices(get_args(hint)[0], keys)
    if keys and isinstance(hint, type):
        return _choices(_hints(hint).get(keys[0]), keys[1:])
    return ()
