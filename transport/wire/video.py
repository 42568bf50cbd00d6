"""The video in a chunk: arrays of uint8 [n, height, width, 3], which can travel compressed."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np

DEFAULT_QUALITY = 85


@dataclass(frozen=True)
class Video:
    """One output's frames in one chunk, as the worker compressed them."""

    codec: str
    """Either `"jpeg"`, or H.264's name in WebCodecs, such as `"avc1.42C01E"`."""
    width: int
    """The frames' width. H.264 repeats the last column if this is odd, so crop to it."""
    height: int
    """The frames' height, for which the same holds."""
    key: bool
    """Whether it can be decoded without the chunks before it."""
    frames: list[bytes] = field(repr=False)
    """One JPEG file for each frame, or one H.264 access unit in Annex B's format."""


def is_video(value: Any) -> bool:
    return (
        isinstance(value, np.ndarray)
        and value.dtype == np.uint8
        and value.ndim == 4
        and value.shape[3] == 3
        and value.size > 0
    )


def to_wire(frames: Sequence[bytes], codec: str, height: int, width: int) -> dict[str, Any]:
    """The frames go end to end, since a payload has room for only so many parts."""
    joined = np.frombuffer(b"".join(frames), np.uint8)
    about = {"codec": codec, "width": width, "height": height}
    return {"sizes": list(map(len, frames)), "bytes": joined, **about}


def split_frames(sent: dict[str, Any]) -> list[np.ndarray]:
    return np.split(sent["bytes"], list(accumulate(sent["sizes"]))[:-1])


def from_wire(sent: dict[str, Any], *, key: bool) -> Video:
    frames = [frame.tobytes() for frame in split_frames(sent)]
    return Video(sent["codec"], sent["width"], sent["height"], key, frames)
