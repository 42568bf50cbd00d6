"""msgspec's validation errors, in words for someone who has never heard of it."""

import re
import sys
from typing import Annotated, Any, get_args, get_type_hints

import msgspec

Finite = Annotated[float, msgspec.Meta(ge=-sys.float_info.max, le=sys.float_info.max)]

_NOUNS = {
    "array": "a list",
    "bool": "true or false",
    "float": "a finite number",
    "int": "a whole number",
    "object": "a table",
    "str": "text",
}


def explain(error: msgspec.ValidationError, kind: Any) -> str:
    """Name the key that kept a value from being a `kind`, and say what is wrong with it."""
    problem, _, place = str(error).partition(" - at `$")
    keys = re.findall(r"\.(\w+)", place[-200:])
    if found := re.fullmatch(r"Object missing required field `(\w+)`", problem):
        keys, problem = [*keys, found[1]], "is missing"
    elif found := re.match(r"Expected `(\w+)[^,]*(?:, got `(\w+)`)?", problem):
        expected, got = (_NOUNS.get(name, name) for name in found.groups())
        problem = f"must be {expected}" + (f", not {got}" if got else "")
    elif found := re.match(r"Invalid enum value (.{,60})", problem):
        for key in keys:
            kind = get_type_hints(kind).get(key) if isinstance(kind, type) else None
        if (choices := get_args(kind)) and all(isinstance(each, str) for each in choices):
            problem = f"must be one of {', '.join(choices)}, not {found[1]}"
    return f"'{'.'.join(keys)}' {problem:.500}" if keys else f"{problem:.500}"
