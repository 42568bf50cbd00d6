"""How far a rewind goes."""

from collections.abc import Sequence
from typing import Any

from tempoact.store.worlds import Moment


def is_steering(value: dict[str, Any]) -> bool:
    """Whether an input holds a key or moves an axis. A text that stays in force does neither."""
    return bool(value.get("keys")) or any(x for x in value.values() if isinstance(x, int | float))


def count_kept(past: Sequence[Moment], frames: float) -> int:
    """How many moments are left after going back by so many steered frames.

    Standing still does not count, or going back would often change nothing that the player sees.
    But a world may move by itself, so it goes back by at least that many frames of any kind.
    """
    kept, all_frames, steered_frames = len(past), 0, 0
    for position in reversed(range(len(past))):
        _, items, is_steered = past[position]
        if all_frames < frames or (is_steered and steered_frames < frames):
            kept = position
        all_frames += items
        steered_frames += items * is_steered
    return kept
