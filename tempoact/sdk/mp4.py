"""H.264 chunks into an MP4 file, without encoding them again."""

import io
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from fractions import Fraction
from itertools import chain, dropwhile
from typing import BinaryIO

from tempoact.errors import Error, explaining_os_errors, require
from tempoact.files import replacing
from tempoact.sdk import arguments
from tempoact.transport.wire.video import Video

_TICKS_PER_S = 90_000


def write_mp4(file: str | os.PathLike[str] | BinaryIO, videos: Iterable[Video], rate: float) -> int:
    """Write one output's videos as they come, from the first key one on. Return the frame count.

    The file is finished, and plays, even if `videos` raises or is interrupted. It replaces an
    older file only then.
    """
    av, rate = require("av", "video"), arguments.plain(rate)
    if not (isinstance(rate, int | float) and 0 < rate <= _TICKS_PER_S):
        raise Error("bad_input", f"rate must be a number of frames a second, not {rate!r:.60}")
    playable = dropwhile(lambda video: not video.key, _checked(videos))
    if (first := next(playable, None)) is None:
        raise Error("bad_input", "none of the videos is a key one, so none can be decoded")
    count, interruption = 0, None
    with (
        explaining_os_errors("bad_input", f"write {file}"),
        # PyAV would take some names for addresses.
        replacing(file, "bad_input")
        if isinstance(file, str | os.PathLike)
        else nullcontext(file) as target,
        av.open(io.BytesIO(first.frames[0]), format="h264") as sample,
        av.open(target, "w", format="mp4") as mp4,
    ):
        stream = mp4.add_stream_from_template(sample.streams.video[0])
        stream.time_base = Fraction(1, _TICKS_PER_S)
        try:
            for video in chain([first], playable):
                if (video.width, video.height) != (first.width, first.height):
                    sizes = f"{first.width}×{first.height} to {video.width}×{video.height}"
                    raise Error("bad_input", f"the frames change from {sizes}; an MP4 has one size")
                for n, unit in enumerate(video.frames):
                    packet = av.Packet(unit)
                    packet.stream, packet.time_base = stream, Fraction(1, _TICKS_PER_S)
                    packet.pts = packet.dts = math.floor(count * _TICKS_PER_S / rate)
                    packet.duration = math.floor(_TICKS_PER_S / rate)
                    packet.is_keyframe = video.key and not n
                    mp4.mux(packet)
                    count += 1
        except BaseException as error:  # what there is so far is still worth keeping
            interruption = error
    if interruption:
        raise interruption
    return count


def _checked(videos: Iterable[Video]) -> Iterator[Video]:
    for video in videos:
        if not isinstance(video, Video) or video.codec == "jpeg":
            text = 'an MP4 takes values of `chunk.videos` from a session with encoding="h264"'
            raise Error("bad_input", f"{text}, not {video!r:.80}")
        yield video
