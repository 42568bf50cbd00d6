"""The observations of the last few steps as one, since the server is sent only some of them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tempoact.errors import Error
from tempoact.sdk.control.observations import refusal

_NOT_NUMBERS = (str, bytes, type(None))


def stack_history(
    by_step: dict[int, dict[str, Any]], history: int | Mapping[str, int]
) -> dict[str, Any]:
    """Give each array a first axis of steps. The next observation stands in for a missing one."""
    last = max(by_step)
    stacked = dict(by_step[last])
    counts = history if isinstance(history, Mapping) else dict.fromkeys(stacked, history)
    for key, count in counts.items():
        if key not in stacked:
            raise Error("bad_input", f"history names {key!r}, which the observation lacks")
        known = [step for step in sorted(by_step) if key in by_step[step]]
        steps = [next(each for each in known if each > last - n) for n in range(count, 0, -1)]
        stacked[key] = _stack([by_step[step][key] for step in steps], (key,))
    return stacked


def _stack(values: list[Any], path: tuple[Any, ...]) -> Any:
    newest = values[-1]
    if isinstance(newest, _NOT_NUMBERS):
        return newest
    try:
        if isinstance(newest, dict):
            return {key: _stack([each[key] for each in values], (*path, key)) for key in newest}
        if isinstance(newest, list) and any(isinstance(x, (dict, *_NOT_NUMBERS)) for x in newest):
            return [_stack([each[i] for each in values], (*path, i)) for i in range(len(newest))]
        array = np.array(values)
    except (LookupError, TypeError, ValueError):
        raise refusal(path, "changes its shape between steps, so it can have no history") from None
    array.flags.writeable = False  # which spares it a copy
    return newest if array.dtype.kind == "U" else array
