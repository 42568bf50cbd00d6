"""Small pictures of what the bridge's sessions are showing, for operators to see."""

import base64
import io
import time
from dataclasses import replace
from typing import Literal

from PIL import Image

from tempoact.bridges.web.pictures import shrink
from tempoact.errors import Error
from tempoact.sdk.results import Chunk
from tempoact.transport.wire import h264

_MOST_FOLLOWED_PIXELS = 256 * 256  # of larger H.264, which is slow to decode, only key frames show


class Screen:
    """Nothing is decoded unless somebody asks for a preview."""

    def __init__(self, player: Literal["browser", "simulated"]) -> None:
        self.player = player
        self._chunk: Chunk | None = None
        self._rate = self._since = 0.0
        self._previews: dict[int, str | None] = {}  # of that chunk's frames

    def play(self, chunk: Chunk, rate: float) -> None:
        video = next(iter(chunk.videos.values()), None)
        if video is None:
            return
        if video.codec != "jpeg" and video.width * video.height > _MOST_FOLLOWED_PIXELS:
            if not video.key:
                return
            rate = 0.0
        self._chunk, self._rate, self._since, self._previews = chunk, rate, time.monotonic(), {}

    def preview(self) -> str | None:
        """A JPEG file in base 64."""
        if self._chunk is None:
            return None
        offset = min(int((time.monotonic() - self._since) * self._rate), self._chunk.items - 1)
        if offset not in self._previews:
            try:
                file = shrink(self._read_frame(self._chunk, offset))
                self._previews[offset] = base64.b64encode(file).decode()
            except Error:  # such as a missing PyAV, which the players themselves do not need here
                self._previews[offset] = None
        return self._previews[offset]

    def _read_frame(self, chunk: Chunk, offset: int) -> Image.Image:
        name, video = next(iter(chunk.videos.items()))
        if video.codec == "jpeg":
            return Image.open(io.BytesIO(video.frames[offset]))
        if self._rate:
            return Image.fromarray(chunk.data[name][offset])
        return Image.fromarray(h264.Decoder().decode([replace(video, frames=video.frames[:1])])[0])
