"""JPEG for the video in a chunk. Each frame stands alone."""

from typing import Any

import numpy as np

from tempoact.errors import require
from tempoact.transport.wire.video import DEFAULT_QUALITY, is_video, split_frames, to_wire


def compress(
    data: dict[str, Any], quality: int = DEFAULT_QUALITY
) -> tuple[dict[str, Any], list[str]]:
    """Return the data with each video compressed, and the keys that hold those."""
    simplejpeg = require("simplejpeg", "jpeg")
    keys = [key for key, value in data.items() if is_video(value)]
    compressed = dict(data)
    for key in keys:
        files = [simplejpeg.encode_jpeg(frame, quality, "RGB", "420") for frame in data[key]]
        compressed[key] = to_wire(files, "jpeg", *data[key].shape[1:3])
    return compressed, keys


def decompress(data: dict[str, Any], keys: list[str]) -> dict[str, Any]:
    simplejpeg = require("simplejpeg", "jpeg")
    return data | {
        key: np.stack([simplejpeg.decode_jpeg(file, "RGB") for file in split_frames(data[key])])
        for key in keys
    }
