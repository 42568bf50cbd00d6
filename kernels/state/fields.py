"""A state as named fields, so that a comparison can leave out those that a copy may renew."""

import re
from collections.abc import Collection
from typing import Any

from tempoact.kernels.state.digests import is_record
from tempoact.kernels.state.ties import find_ties, is_plain_object

WHOLE_STATE = "state"
_MOST_FIELDS, _MOST_IN_TUPLE, _DEPTH = 256, 8, 4
_POSITION = re.compile(r"\[\d+\]")


def fields_of(state: Any, names: Collection[str], spared: Collection[str] = ()) -> dict[str, Any]:
    """Records, objects and a root tuple are taken apart. What may grow is one field."""
    found, waiting, seen = {}, [(WHOLE_STATE, state, _DEPTH)], set[int]()
    for path, value, depth in waiting:  # which grows
        if path in spared:
            continue
        members: dict[str, Any] = {}
        is_root = value is state
        if isinstance(value, dict) and is_record(value, names):
            members = {f"{path}[{key!r}]": value[key] for key in value}
        elif isinstance(value, tuple | list) and is_root and len(value) <= _MOST_IN_TUPLE:
            members = {f"{path}[{position}]": each for position, each in enumerate(value)}
        elif is_plain_object(value) and id(value) not in seen:
            seen.add(id(value))
            members = {f"{path}.{name}": each for name, each in vars(value).items()}
        elif is_plain_object(value):  # as a part that refers back to its parent
            continue
        if members and depth and len(waiting) + len(members) <= _MOST_FIELDS:
            waiting += [(name, members[name], depth - 1) for name in sorted(members)]
        else:
            found[path] = value
    return found


def ties_of(state: Any, spared: Collection[str] = ()) -> list[tuple[str, str]]:
    within = tuple(each + mark for each in spared for mark in ".[")
    return [
        tie
        for tie in ([] if WHOLE_STATE in spared else find_ties(state))
        if name_tie(tie) not in spared and not any(f"{x}.".startswith(within) for x in tie)
    ]


def name_tie(tie: tuple[str, str]) -> str:
    return "the tie between " + " and ".join(sorted(_POSITION.sub("[...]", x) for x in tie))
