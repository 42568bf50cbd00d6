"""Pictures on their way in from a page, and out to one."""

import base64
import io
import time
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from tempoact.errors import Error
from tempoact.sdk.results import Chunk
from tempoact.transport.wire import jpeg
from tempoact.transport.wire.payload import unpack

MAX_IMAGE_SIDE = 2048
_MAX_PREVIEW_BYTES = 32 * 2**10  # a status carries one for each session, several times a second


def decode_upload(encoded: str) -> NDArray[np.uint8]:
    """A small file can describe a huge picture, so its size is checked before it is decoded."""
    too_large = Error("too_large", f"the image's sides may have {MAX_IMAGE_SIDE} pixels at most")
    try:
        file = io.BytesIO(base64.b64decode(encoded, validate=True))
        with Image.open(file, formats=("JPEG", "PNG")) as image:
            if max(image.size) > MAX_IMAGE_SIDE:
                raise too_large
            return np.asarray(image.convert("RGB"))
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, SyntaxError, ValueError):
        raise Error("bad_input", "the image is not a readable JPEG or PNG file") from None


def jpeg_files(chunk: Chunk) -> list[bytes]:
    """The frames of the chunk's first video, as the worker compressed them."""
    message = chunk._message
    if not message.jpeg:
        raise Error("model_error", "the model's output has no uint8 array [n, height, width, 3]")
    return [file.tobytes() for file in jpeg.split_files(unpack(message.data)[message.jpeg[0]])]


@dataclass
class Screen:
    """Roughly what one of this bridge's sessions is showing, for operators to see."""

    player: Literal["browser", "simulated"]
    _files: list[bytes] = field(default_factory=list)
    _rate: float = 0.0
    _since: float = 0.0

    def play(self, files: list[bytes], rate: float) -> None:
        self._files, self._rate, self._since = files, rate, time.monotonic()

    def preview(self) -> str | None:
        shown = self._files[: 1 + int((time.monotonic() - self._since) * self._rate)]
        if not shown or len(shown[-1]) > _MAX_PREVIEW_BYTES:
            return None
        return base64.b64encode(shown[-1]).decode()
