"""Checks what clients send. Each function raises a ValueError that names the cause."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from tempoact.kernels.wan.dims import KEYS
from tempoact.kernels.wan.family import Action
from tempoact.kernels.wan.options import Options

MAX_PROMPT_CHARACTERS = 8192
MAX_IMAGE_SIDE = 8192

Image = NDArray[np.uint8]


class Input(NamedTuple):
    action: Action
    prompt: str | None  # None keeps the session's
    event: str


def check_fields(value: Any, what: str, allowed: Collection[str]) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{what} must be a dict, not {type(value).__name__}")
    for key in value:
        if key not in allowed:
            raise ValueError(
                f"{what} has the unknown key {key!r:.40}; it takes {', '.join(allowed)}"
            )
    return value


def parse_input(value: Any, options: Options) -> Input:
    texts = ("prompt", "event") if options.settings.event_len else ("prompt",)
    fields = check_fields(value, "an input", (*options.family.action_fields, *texts))
    action = options.family.read_action(fields)
    prompt = None
    for each in (fields, *_events(fields)):
        prompt = check_text(each["prompt"], "prompt") if "prompt" in each else prompt
    event = fields.get("event")
    return Input(action, prompt, check_text("" if event is None else event, "event"))


def tapped_keys(fields: Mapping[str, Any]) -> str:
    return "".join(check_keys(each.get("keys", ""), "a tap's keys") for each in _events(fields))


def _events(fields: Mapping[str, Any]) -> Sequence[Mapping[str, Any]]:
    """What a client has emitted. These have nothing to do with the `event` text."""
    events = fields.get("events", [])
    if not isinstance(events, list | tuple):
        raise ValueError(f"events must be a list, not {type(events).__name__}")
    for each in events:
        if not (isinstance(each, dict) and each and set(each) <= {"keys", "prompt"}):
            wanted = 'a tap, such as {"keys": "J"}, or a prompt'
            raise ValueError(f"an event must be {wanted}, not {each!r:.40}")
    return events


def check_keys(keys: Any, what: str) -> str:
    if not isinstance(keys, str) or len(keys) > len(KEYS) or not set(keys) <= set(KEYS):
        raise ValueError(
            f"{what} must be a string of up to 8 letters from {KEYS}, not {keys!r:.40}"
        )
    return keys


def check_integer(value: Any, what: str, limit: int) -> int:
    if type(value) is not int or not 0 <= value < limit:
        raise ValueError(f"{what} must be an integer from 0 to {limit - 1}")
    return value


def check_text(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{what} must be a string, not {type(value).__name__}")
    if len(value) > MAX_PROMPT_CHARACTERS:
        raise ValueError(f"{what} is longer than {MAX_PROMPT_CHARACTERS} characters")
    return value


def check_image(value: Any, what: str) -> Image:
    """Return it with an axis of channels: grey or RGB, and then any alpha."""
    if isinstance(value, torch.Tensor) and value.dtype == torch.uint8:
        value = value.cpu().numpy()
    if not isinstance(value, np.ndarray) or value.dtype != np.uint8:
        raise ValueError(
            f"{what} must be a uint8 array, not {getattr(value, 'dtype', type(value))}"
        )
    if value.ndim == 2:
        value = value[..., None]
    if value.ndim != 3 or not 1 <= value.shape[2] <= 4:
        wanted = "[height, width] or [height, width, 1 to 4 channels]"
        raise ValueError(f"{what} must have the shape {wanted}, not {list(value.shape)}")
    if not all(1 <= side <= MAX_IMAGE_SIDE for side in value.shape[:2]):
        raise ValueError(f"{what} must have sides of 1 to {MAX_IMAGE_SIDE} pixels")
    return np.asarray(value)


def check_references(value: Any, options: Options) -> dict[int, Image]:
    """The views by slot. A family that masks each slot by itself takes None for a missing view."""
    count = options.settings.references
    is_stack = isinstance(value, np.ndarray | torch.Tensor) and value.ndim > 0
    if not (is_stack or isinstance(value, list | tuple)) or len(value) != count:
        raise ValueError(f"references must be a list of {count} images")
    return {
        slot: check_image(image, f"references[{slot}]")
        for slot, image in enumerate(value)
        if image is not None or not options.family.references_may_be_missing
    }
