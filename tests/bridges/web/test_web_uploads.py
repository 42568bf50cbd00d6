"""An uploaded picture is what a viewer would show of its file."""

import io

import numpy as np
from PIL import Image

from tempoact.bridges.web.pictures import decode_upload

LEVELS = np.arange(0, 240, 20, dtype=np.uint8).reshape(3, 4)


def uploaded(pixels, **options):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG", **options)
    return decode_upload(file)


def test_a_photo_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    np.testing.assert_array_equal(uploaded(LEVELS, exif=exif), uploaded(np.rot90(LEVELS, -1)))


def test_sixteen_bits_are_scaled_and_not_clipped():
    np.testing.assert_allclose(uploaded(LEVELS * np.uint16(257)), uploaded(LEVELS) + 0.0, atol=1)
