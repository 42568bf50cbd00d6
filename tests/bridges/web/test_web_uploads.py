"""An uploaded picture is what a viewer would show of its file."""

import io

import numpy as np
import pytest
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


@pytest.mark.parametrize(
    ("pixels", "options"),
    [
        (np.uint8([[[0, 90, 0, 0], [20, 20, 20, 255]]]), {}),
        (np.uint8([[[90, 0], [20, 255]]]), {}),
        (np.uint8([[[0, 90, 0], [20, 20, 20]]]), {"transparency": (0, 90, 0)}),
        (np.uint8([[90, 20]]), {"transparency": 90}),
        (np.uint16([[9000, 20 * 257]]), {"transparency": 9000}),
    ],
)
def test_transparency_is_laid_over_white(pixels, options):
    assert uploaded(pixels, **options).tolist() == [[[255] * 3, [20] * 3]]
