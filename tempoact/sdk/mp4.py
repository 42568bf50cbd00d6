"""H.264 chunks into an MP4 file, without encoding them again."""

import io
import math
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from fractions import Fraction
from itertools import chain, dropwhile
from pathlib import Path
from typing import BinaryIO

from tempoact.errors import Error, explaining_os_errors
from tempoact.sdk import arguments
from tempoact.transport.wire.h264 import require_av
from tempoact.transport.wire.video import Video

_TICKS_PER_S = 90_000
# Fragments of half a second, which play as they are. Closing makes an ordinary MP4 of them.
_MUXER = {"movflags": "hybrid_fragmented", "frag_duration": "500000", "flush_packets": "1"}


def write_mp4(file: str | os.PathLike[str] | BinaryIO, videos: Iterable[Video], rate: float) -> int:
    """Write one output's `Video`s to an MP4 file as they come, and return the number of frames.

    `file` is a path or a binary file, and `rate` is in frames a second. Videos before the first key
    one are left out. The file plays up to its last second, even after a kill or a full disk.
    """
    av, rate = require_av(), arguments.plain(rate)
    if not (isinstance(rate, int | float) and 0 < rate <= _TICKS_PER_S):
        raise Error("bad_input", f"rate must be a number of frames a second, not {rate!r:.60}")
    playable = dropwhile(lambda video: not video.key, _checked(videos))
    if (first := next(playable, None)) is None:
        raise Error("bad_input", "none of the videos is a key one, so none can be decoded")
    count, interruption = 0, None
    with (
        explaining_os_errors("bad_input", f"write {file}"),
        # PyAV would take some names for addresses.
        _recording(file) if isinstance(file, str | os.PathLike) else nullcontext(file) as target,
        _Fragments(target) as fragments,
        av.open(io.BytesIO(first.frames[0]), format="h264") as sample,
        av.open(fragments, "w", format="mp4", options=_MUXER) as mp4,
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
                    fragments.confirm()
                    count += 1
        except BaseException as error:  # what there is so far is still worth keeping
            interruption = error
    if interruption:
        raise interruption
    return count


class _Fragments:
    """What the muxer writes to. Half a fragment is cut off again, as players would fail on it."""

    def __init__(self, file: BinaryIO) -> None:
        file.flush()
        self._file: BinaryIO = getattr(file, "raw", file)  # a buffer would keep what has failed
        self._failure: OSError | None = None
        self._whole_bytes = self._file.tell()
        self._has_frames = False
        self._rewrites: list[tuple[int, bytes]] = []
        self.seek, self.tell = self._file.seek, self._file.tell

    def write(self, data: bytes) -> None:
        if (at := self.tell()) < self._whole_bytes:  # it hides the fragments, so it has to be last
            self._rewrites.append((at, data))
            self.seek(at + len(data))
            return
        self._has_frames = self._has_frames or b"moof" in data
        try:
            while data and not self._failure:
                data = data[self._file.write(data) :]
        except OSError as error:
            self._failure = error

    def confirm(self) -> None:
        """Call this between two frames, when the muxer has written only whole fragments."""
        if self._failure:
            raise self._failure
        if self._has_frames:
            self._whole_bytes = self._file.tell()

    def __enter__(self) -> "_Fragments":
        return self

    def __exit__(self, *_: object) -> None:
        if self._failure:
            self._file.truncate(self._whole_bytes)
            raise self._failure
        for at, data in self._rewrites:
            self.seek(at)
            self._file.write(data)
        self.seek(0, os.SEEK_END)


@contextmanager
def _recording(name: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """An older file waits beside the new one. If that cannot be finished, they change places."""
    path, tag = Path(os.path.realpath(name)), secrets.token_hex(4)  # a link stays a link
    older, unfinished = (
        path.with_name(f"{path.stem:.40}.{kind}-{tag}.mp4") for kind in ("older", "unfinished")
    )
    if has_older := path.is_file():
        path.rename(older)
    try:
        with path.open("wb") as file:
            if has_older:
                shutil.copymode(older, path)
            yield file
            if has_older:
                os.fsync(file)
    except BaseException as error:
        if path.is_file() and not path.stat().st_size:
            path.unlink()
        if has_older:
            if path.exists():
                path.rename(unfinished)
                if isinstance(error, OSError):
                    error.strerror = f"{error.strerror}; what was recorded is in {unfinished}"
            older.replace(path)
        raise
    older.unlink(missing_ok=True)


def _checked(videos: Iterable[Video]) -> Iterator[Video]:
    for video in videos:
        if not isinstance(video, Video) or video.codec == "jpeg":
            text = 'an MP4 takes values of `chunk.videos` from a session with encoding="h264"'
            raise Error("bad_input", f"{text}, not {video!r:.80}")
        yield video
