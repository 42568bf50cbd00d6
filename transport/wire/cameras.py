"""JPEG for the camera images in an input: uint8 [..., height, width, 3], or with the 3 first."""

import math
from itertools import accumulate
from typing import Any

import numpy as np

from tempoact.arrays import upright
from tempoact.errors import Error, require
from tempoact.transport.wire.payload import Images, Part

MAX_DECODED_BYTES = 64 * 2**20  # of one input's images, which a small file could otherwise exceed
_QUALITY = 90
_TAGS_BYTES = 4096  # EXIF begins right after the first marker, or the second
_SIDES = range(16, 65_501)  # anything smaller is more likely a table than a picture


def compress(value: Any, given: Any = None) -> Any:
    """Replace every array of images, at any depth.

    If the value has stacks of steps, `given` is one step of it. Three masks would else pass for
    the colours of a picture.
    """
    given = value if given is None else given
    if isinstance(value, dict):
        return {key: compress(each, given[key]) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(compress, value, given))
    if not (_are_pictures(value) and _are_pictures(given)):
        return value
    encode = require("simplejpeg", "jpeg").encode_jpeg
    files = [encode(np.ascontiguousarray(each), _QUALITY, "RGB", "420") for each in _split(value)]
    return Images(list(value.shape), list(map(len, files)), b"".join(files))


class Decoder:
    """For `unpack`, and for one value only."""

    def __init__(self) -> None:
        self._decoded_bytes = 0

    def __call__(self, images: Images) -> np.ndarray:
        shape, sizes = images.shape, images.sizes
        if not all(type(each) is int and each > 0 for each in (*shape, *sizes)):
            raise ValueError("the shape and sizes of JPEG images must be positive whole numbers")
        self._decoded_bytes += math.prod(shape)
        if self._decoded_bytes > MAX_DECODED_BYTES:
            raise Error("too_large", f"the images decode to more than {MAX_DECODED_BYTES} bytes")
        if not _is_images(shape):
            raise ValueError(f"{shape} is not the shape of colour images")
        if len(sizes) != math.prod(shape[:-3]) or sum(sizes) != len(images.files):
            raise ValueError(f"{len(sizes)} JPEG files of these sizes do not make {shape}")
        array, files = np.empty(shape, np.uint8), memoryview(images.files)
        for image, size, end in zip(_split(array), sizes, accumulate(sizes), strict=True):
            image[:] = _decode(files[end - size : end], image.shape)
        array.flags.writeable = False
        return array


def _decode(file: Part, shape: tuple[int, ...]) -> Any:
    simplejpeg = require("simplejpeg", "jpeg")
    height, width, *_ = simplejpeg.decode_jpeg_header(file)
    if {height, width} == {*shape[:2]}:  # before it is decoded, as a small file can claim any size
        pixels = simplejpeg.decode_jpeg(file, "RGB")
        if (at := bytes(file[:_TAGS_BYTES]).find(b"Exif\0\0")) >= 0:
            photo = require("PIL.Image", "server").fromarray(pixels)
            photo.info["exif"] = bytes(file[at:])
            pixels = np.asarray(upright(photo))
        if pixels.shape == shape:
            return pixels
        height, width, _ = pixels.shape
    raise ValueError(f"a JPEG file of {width}x{height} stands for {shape[1]}x{shape[0]}")


def _are_pictures(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_are_pictures, value))
    return isinstance(value, np.ndarray) and value.dtype == np.uint8 and _is_images(value.shape)


def _is_images(shape: Any) -> bool:
    if len(shape) < 3 or 0 in shape:
        return False
    first, middle, last = shape[-3:]
    return middle in _SIDES and ((last == 3 and first in _SIDES) or (first == 3 and last in _SIDES))


def _split(array: np.ndarray) -> np.ndarray:
    """A view as [images, height, width, 3]."""
    images = array.reshape(-1, *array.shape[-3:])
    return images if array.shape[-1] == 3 else images.transpose(0, 2, 3, 1)
