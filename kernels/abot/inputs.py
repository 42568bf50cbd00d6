"""Checks what clients send. Each function raises a ValueError that names the cause."""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tempoact.kernels.abot.dims import KEYS

MAX_PROMPT_CHARACTERS = 8192
MAX_IMAGE_SIDE = 8192

Image = NDArray[np.uint8]


def check_fields(value: Any, what: str, allowed: Collection[str]) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{what} must be a dict, not {type(value).__name__}")
    for key in value:
        if key not in allowed:
            raise ValueError(
                f"{what} has the unknown key {key!r:.40}; it takes {', '.join(allowed)}"
            )
    return value


def parse_input(value: Any) -> tuple[int, str | None]:
    """The key state, in which bit i stands for KEYS[i], and the prompt if there is one."""
    fields = check_fields(value, "an input", ("keys", "prompt"))
    keys = fields.get("keys")
    if not isinstance(keys, str) or len(keys) > len(KEYS) or not set(keys) <= set(KEYS):
        raise ValueError(f"keys must be a string of up to 8 letters from {KEYS}, not {keys!r:.40}")
    action = sum(1 << bit for bit, key in enumerate(KEYS) if key in keys)
    return action, check_prompt(fields["prompt"]) if "prompt" in fields else None


def check_prompt(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"prompt must be a string, not {type(value).__name__}")
    if len(value) > MAX_PROMPT_CHARACTERS:
        raise ValueError(f"prompt is longer than {MAX_PROMPT_CHARACTERS} characters")
    return value


def check_image(value: Any, what: str) -> Image:
    if isinstance(value, torch.Tensor) and value.dtype == torch.uint8:
        value = value.cpu().numpy()
    if not isinstance(value, np.ndarray) or value.dtype != np.uint8:
        raise ValueError(
            f"{what} must be a uint8 array, not {getattr(value, 'dtype', type(value))}"
        )
    if value.ndim != 3 or value.shape[2] != 3:
        raise ValueError(f"{what} must have the shape [height, width, 3], not {list(value.shape)}")
    if not all(1 <= side <= MAX_IMAGE_SIDE for side in value.shape[:2]):
        raise ValueError(f"{what} must have sides of 1 to {MAX_IMAGE_SIDE} pixels")
    return value


def check_references(value: Any, count: int) -> list[Image]:
    is_stack = isinstance(value, np.ndarray | torch.Tensor) and value.ndim > 0
    if not (is_stack or isinstance(value, list | tuple)) or len(value) != count:
        raise ValueError(f"references must be a list of {count} images")
    return [check_image(image, f"references[{index}]") for index, image in enumerate(value)]
