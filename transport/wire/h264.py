"""H.264 for the video in a chunk, through PyAV.

A key chunk starts with a key frame in each of its videos. Any other chunk needs all those since
the last key chunk. Every frame that goes into the encoder comes out at once.
"""

import threading
from collections.abc import Sequence
from fractions import Fraction
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import numpy as np

from tempoact.errors import Error, require
from tempoact.transport.wire.video import Video, is_video, to_wire

KEY_INTERVAL_FRAMES = 120  # bounds what a client keeps, and decodes to reach one frame

_LEAST_AV = 17  # 14 cannot open the encoder, and 15 and 16 decode to the wrong colours
_SPS = b"\0\0\1\x67"  # a start code, and the header of a sequence parameter set
# Constrained Baseline is the profile that every browser decodes, and it never reorders frames.
_X264_OPTIONS = {"preset": "veryfast", "tune": "zerolatency,psnr", "profile": "baseline"}
# Key frames come only where we ask. A browser guesses colours that the stream does not name.
_X264_PARAMS = (
    "keyint=infinite:scenecut=0:range=tv:colormatrix=bt709:colorprim=bt709:transfer=iec61966-2-1"
)
_version = cache(version)


def is_available() -> bool:
    """This does not import PyAV, which is slow."""
    return find_spec("av") is not None and _works(_version("av"))


def require_av() -> ModuleType:
    """Another package may have brought an older PyAV than the extra asks for."""
    if not _works((av := require("av", "video")).__version__):
        text = f"PyAV {av.__version__} is too old; install tempoact with its 'video' extra"
        raise Error("missing_extra", text)
    return av


def _works(release: str) -> bool:
    return int(release.partition(".")[0]) >= _LEAST_AV


class Encoder:
    """One session's, which gets its chunks in order."""

    def __init__(self, rate: float, quality: int) -> None:
        self._rate = rate
        self._quality = quality
        self._tracks: dict[tuple[str, int, int], _Track] = {}  # by output, height and width
        self._frames_since_key = 0

    def compress(
        self, data: dict[str, Any], *, key: bool
    ) -> tuple[dict[str, Any], list[str], bool]:
        """Return the data with its videos compressed, their names, and whether it is a key chunk.

        A chunk without video is one, and so is a chunk whose videos differ from the last one's.
        """
        videos = {(name, x.shape[1], x.shape[2]): x for name, x in data.items() if is_video(x)}
        if not videos or videos.keys() != self._tracks.keys():
            self._tracks = {each: _Track(*each[1:], self._rate, self._quality) for each in videos}
            key = True
        key = key or self._frames_since_key >= KEY_INTERVAL_FRAMES
        count = max(map(len, videos.values()), default=0)
        self._frames_since_key = count if key else self._frames_since_key + count
        compressed = {each[0]: self._tracks[each].encode(videos[each], key) for each in videos}
        return data | compressed, list(compressed), key


class _Track:
    def __init__(self, height: int, width: int, rate: float, quality: int) -> None:
        self._av = require_av()
        self._context = context = self._av.CodecContext.create("libx264", "w")
        context.height, context.width = height + height % 2, width + width % 2  # for 4:2:0
        context.pix_fmt = "yuv420p"
        context.framerate = Fraction(min(max(round(rate), 1), 120))  # it only sets the level
        context.time_base = 1 / context.framerate
        context.thread_count = 1
        crf = 51 - 0.37 * quality  # so that the default loses about as much as it does in JPEG
        context.options = _X264_OPTIONS | {"crf": f"{crf:.2f}", "x264-params": _X264_PARAMS}
        self._reformatter = self._av.video.reformatter.VideoReformatter()
        self._count = 0
        self._codec = ""

    def encode(self, frames: np.ndarray, key: bool) -> dict[str, Any]:
        height, width = frames.shape[1:3]
        if height % 2 or width % 2:
            frames = np.pad(frames, ((0, 0), (0, height % 2), (0, width % 2), (0, 0)), "edge")
        units = [self._encode_frame(each, key and not n) for n, each in enumerate(frames)]
        if key:
            self._codec = "avc1." + units[0].partition(_SPS)[2][:3].hex().upper()
        return to_wire(units, self._codec, height, width)

    def _encode_frame(self, rgb: np.ndarray, key: bool) -> bytes:
        frame = self._reformatter.reformat(
            self._av.VideoFrame.from_numpy_buffer(rgb, "rgb24"),
            format="yuv420p",
            dst_colorspace="ITU709",
            dst_color_range="MPEG",
        )
        frame.pts, self._count = self._count, self._count + 1
        if key:
            frame.pict_type = self._av.video.frame.PictureType.I
        [packet] = self._context.encode(frame)
        return bytes(packet)


class Decoder:
    """Decodes one output's chunks in any order and on any thread. In order is the quickest."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._context: Any = None
        self._decoded: Sequence[Video] = ()

    def decode(self, run: Sequence[Video]) -> np.ndarray:
        """Return the frames of the last of these videos, which follow each other from a key one."""
        av, last = require_av(), run[-1]
        with self._lock:
            done = len(self._decoded)
            if not (0 < done < len(run) and run[done - 1] is self._decoded[-1]):
                self._context, done = av.CodecContext.create("h264", "r"), 0
                self._context.thread_count = 1
            self._decoded = ()  # until it has gone well
            try:
                for video in run[done:]:
                    frames = [self._context.decode(av.Packet(unit))[0] for unit in video.frames]
            except (av.FFmpegError, IndexError) as error:
                raise Error("bad_message", f"the video cannot be decoded: {error}") from None
            self._decoded = run
        reformatter = av.video.reformatter.VideoReformatter()
        pictures = (reformatter.reformat(frame, format="rgb24").to_ndarray() for frame in frames)
        return np.stack([picture[: last.height, : last.width] for picture in pictures])
