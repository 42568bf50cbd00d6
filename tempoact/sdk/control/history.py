"""The observations of the last few steps as one, since the server is sent only some of them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tempoact.errors import Error
from tempoact.sdk.control.buffer import Moment
from tempoact.sdk.control.observations import refusal, thaw
from tempoact.sdk.control.options import ControlOptions

_NOT_NUMBERS = (str, bytes, type(None))


def stack_history(
    newest: dict[str, Any], older: dict[int, Any], moment: Moment, options: ControlOptions
) -> dict[str, Any]:
    """Give each array a first axis of steps. `older` has their frozen observations.

    An episode's first stands in for the steps before it, and none for any other.
    """
    history, first = options.history, moment.episode.first_step or 0
    counts = history if isinstance(history, Mapping) else dict.fromkeys(newest, history or 1)
    stacked = dict(newest)
    for key, count in counts.items():
        if key not in newest:
            raise Error("bad_input", f"history names {key!r}, which the observation lacks")
        if isinstance(newest[key], _NOT_NUMBERS):
            continue
        steps = [max(first, moment.step - back) for back in reversed(range(count))]
        values = {x: _recall(older, x, key, options) for x in set(steps) if x < moment.step}
        stacked[key] = _stack([values.get(step, newest[key]) for step in steps], (key,))
    return stacked


def _recall(older: dict[int, Any], step: int, key: str, options: ControlOptions) -> Any:
    frozen = older.get(step, {})
    frozen = frozen if isinstance(frozen, dict) else {"observation": frozen}
    try:
        if key not in frozen:
            raise refusal((key,), "is missing")
        return thaw({key: frozen[key]}, options.allow_nonfinite)[key]
    except Error as error:
        raise Error(error.code, f"the history needs step {step}, where {error.message}") from None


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
