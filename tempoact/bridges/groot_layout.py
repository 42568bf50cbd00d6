"""GR00T's batch axis: a request may carry several environments, and each is a session."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tempoact.bridges.dialects import Budget, name_of
from tempoact.errors import Error

_BATCHED_RANKS = {"state": 3, "video": 5}  # (N, T, D) and (N, T, H, W, 3)


def count_environments(observation: dict[str, Any]) -> int | None:
    """The length of the batch axis, or None if the observation has none."""
    return next(_batch_lengths(observation), None)


def split(
    observation: dict[str, Any], shared: dict[str, Any], count: int, budget: Budget
) -> list[Any]:
    """Take the first axis off every array and list. Each environment gets all other values."""

    def take_row(value: Any, row: int, path: tuple[str, ...]) -> Any:
        if isinstance(value, dict):
            return {key: take_row(item, row, (*path, key)) for key, item in value.items()}
        if not (isinstance(value, list) or _has_rows(value)):
            return value
        if len(value) != count:
            text = f"{name_of(path)} has {len(value)} rows, but the batch has {count} environments"
            raise Error("bad_input", text)
        return value[row]

    return [_charged(take_row(observation, row, ()) | shared, budget) for row in range(count)]


def separate(output: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """An output's arrays are the action, and the rest is its info."""
    action = {key: value for key, value in output.items() if _has_rows(value)}
    return action, {key: value for key, value in output.items() if key not in action}


def stack(outputs: Sequence[dict[str, Any]]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The action with its batch axis back, and the info as a list for each key."""
    actions, infos = zip(*map(separate, outputs), strict=True)
    shapes = [{key: array.shape for key, array in action.items()} for action in actions]
    for other in shapes:
        if other != shapes[0]:
            raise Error("model_error", f"environments' actions differ: {shapes[0]} and {other}")
    return (
        {key: np.stack([action[key] for action in actions]) for key in actions[0]},
        {key: [info.get(key) for info in infos] for each in infos for key in each},
    )


def _charged(value: Any, budget: Budget) -> Any:
    """What the environments share is copied for each of them, when it is sent."""
    budget.spend(1, len(value) if isinstance(value, str | bytes) else getattr(value, "nbytes", 0))
    if isinstance(value, dict):
        budget.spend(0, sum(map(len, value)))
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            _charged(each, budget)
    return value


def _batch_lengths(observation: dict[str, Any]) -> Iterator[int]:
    for key, value in observation.items():
        rank = _BATCHED_RANKS.get(str(key).partition(".")[0])
        for array in value.values() if isinstance(value, dict) else [value]:
            if isinstance(array, np.ndarray) and array.ndim == rank:
                yield len(array)


def _has_rows(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.ndim > 0
