import hashlib
import io
import zlib

import imagecodecs
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

from shardyard_store.formats.images.stable_png import _paeth_rle_png, stable_png


@given(st.integers(1, 200), st.integers(1, 400), st.sampled_from([2, 5, 256]), st.integers(0, 99))
@example(3, 30_000, 256, 0)
def test_other_decoders_give_the_same_pixels(height, width, levels, seed):
    """With few levels, the filter's neighbours often tie."""
    drawn = np.random.default_rng(seed).integers(0, levels, (width, height, 3))
    pixels = (drawn * (255 // (levels - 1))).astype(np.uint8).transpose(1, 0, 2)
    data = _paeth_rle_png(pixels)
    Image.open(io.BytesIO(data)).verify()
    assert np.array_equal(Image.open(io.BytesIO(data)), pixels)
    assert np.array_equal(imagecodecs.png_decode(data), pixels)


@pytest.mark.skipif("ng" in zlib.ZLIB_RUNTIME_VERSION, reason="zlib-ng compresses differently")
def test_a_colourful_image_has_the_bytes_of_the_first_release():
    pixels = (np.arange(150 * 200 * 3) ** 2 // 7 % 61).astype(np.uint8).reshape(150, 200, 3)
    expected = "d4edee91790dcbc2174de6e07f07b8afb98941043600619cfde300dc393a423c"
    assert hashlib.sha256(stable_png(pixels)).hexdigest() == expected


@pytest.mark.parametrize("colour", [(90, 90, 90), (200, 30, 60)])
def test_a_grey_or_flat_image_has_pillows_bytes(colour):
    image, expected = Image.new("RGB", (64, 48), colour), io.BytesIO()
    image.save(expected, format="PNG", compress_level=1)
    assert stable_png(np.asarray(image)) == expected.getvalue()
