"""JPEG for the video in a chunk: arrays of uint8 [n, height, width, 3]."""

from itertools import accumulate
from typing import Any

import numpy as np

from tempoact.errors import require

_QUALITY = 85


def compress(data: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Replace each video by {"sizes", "bytes"}: its frames' files, end to end."""
    simplejpeg = require("simplejpeg", "server")
    keys = [key for key, value in data.items() if _is_video(value)]
    compressed = dict(data)
    for key in keys:
        files = [simplejpeg.encode_jpeg(frame, _QUALITY, "RGB", "420") for frame in data[key]]
        joined = np.frombuffer(b"".join(files), np.uint8)
        compressed[key] = {"sizes": list(map(len, files)), "bytes": joined}
    return compressed, keys


def split_files(video: dict[str, Any]) -> list[np.ndarray]:
    return np.split(video["bytes"], list(accumulate(video["sizes"]))[:-1])


def decompress(data: dict[str, Any], keys: list[str]) -> dict[str, Any]:
    simplejpeg = require("simplejpeg", "server")
    return data | {
        key: np.stack([simplejpeg.decode_jpeg(file, "RGB") for file in split_files(data[key])])
        for key in keys
    }


def _is_video(value: Any) -> bool:
    return (
        isinstance(value, np.ndarray)
        and value.dtype == np.uint8
        and value.ndim == 4
        and value.shape[3] == 3
        and value.size > 0
    )
