"""Pictures on their way in from a page, and out to one."""

import io
from collections.abc import Sequence
from typing import IO

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import Image

from tempoact.arrays import over_white, upright
from tempoact.errors import Error
from tempoact.sdk.mp4 import write_mp4
from tempoact.transport.wire import h264, jpeg
from tempoact.transport.wire.video import DEFAULT_QUALITY, Video, from_wire

MAX_IMAGE_SIDE = 2048
MAX_IMAGE_BYTES = 4 * 2**20

_THUMBNAIL_SIZE = (160, 160)  # at most


def decode_upload(file: IO[bytes]) -> NDArray[np.uint8]:
    """A small file can describe a huge picture, so its size is checked before it is decoded."""
    if file.seek(0, io.SEEK_END) > MAX_IMAGE_BYTES:
        raise Error("too_large", f"the image may have {MAX_IMAGE_BYTES} bytes at most")
    too_large = Error("too_large", f"the image's sides may have {MAX_IMAGE_SIDE} pixels at most")
    try:
        with Image.open(file, formats=("JPEG", "PNG")) as image:
            if max(image.size) > MAX_IMAGE_SIDE:
                raise too_large
            shown = upright(image)
            if shown.mode == "I;16":  # which `convert` would clip
                levels = np.asarray(shown)
                is_clear = levels == shown.info.get("transparency", -1)
                shown = Image.fromarray(np.where(is_clear, 255, levels >> 8).astype(np.uint8))
            return np.asarray(over_white(shown).convert("RGB"))
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, SyntaxError, ValueError):
        raise Error("bad_input", "the image is not a readable JPEG or PNG file") from None


def as_jpeg(decoder: h264.Decoder, run: Sequence[Video], count: int) -> list[bytes]:
    """The last frames of a run of H.264, for a page that cannot decode it."""
    if not count:
        return []
    compressed, _ = jpeg.compress({"frames": decoder.decode(run)[-count:]}, DEFAULT_QUALITY)
    return from_wire(compressed["frames"], key=True).frames


def make_thumbnail(run: Sequence[Video]) -> bytes:
    """A small JPEG file of the last frame."""
    if run[-1].codec == "jpeg":
        return shrink(Image.fromarray(simplejpeg.decode_jpeg(run[-1].frames[-1], "RGB")))
    return shrink(Image.fromarray(h264.Decoder().decode(run)[-1]))


def shrink(image: Image.Image) -> bytes:
    image.thumbnail(_THUMBNAIL_SIZE, reducing_gap=1)
    image.save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def make_clip(videos: Sequence[Video], rate: float) -> bytes:
    """An MP4 file. Few programs play JPEG frames in one, so those are encoded again."""
    if not videos:
        raise Error("bad_input", "this world has shown nothing yet")
    if videos[0].codec == "jpeg":
        encoder = h264.Encoder(rate, DEFAULT_QUALITY)
        videos = [_as_h264(encoder, video) for video in videos]
    write_mp4(file := io.BytesIO(), videos, rate)
    return file.getvalue()


def _as_h264(encoder: h264.Encoder, video: Video) -> Video:
    frames = np.stack([simplejpeg.decode_jpeg(file, "RGB") for file in video.frames])
    compressed, _, key = encoder.compress({"frames": frames}, key=False)
    return from_wire(compressed["frames"], key=key)
