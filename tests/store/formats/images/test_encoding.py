import io

import numpy as np
import pytest
from PIL import Image

from shardyard_store.errors import SampleError
from shardyard_store.formats.images.encoding import encode_pixels
from shardyard_store.formats.images.stable_png import stable_png

NOISE = np.random.default_rng(0).integers(0, 24, (120, 160, 3), np.uint8)
GRADIENT = np.add.outer(np.arange(120), np.arange(160))[..., None] * [1, 2, 3] // 4
PHOTO = GRADIENT.astype(np.uint8) + NOISE


@pytest.mark.parametrize("pixels", [PHOTO[::-1], PHOTO.transpose(1, 0, 2), PHOTO[5:9, 3:, ::-1]])
def test_png_takes_pixels_of_any_strides(pixels):
    assert np.array_equal(Image.open(io.BytesIO(encode_pixels(pixels, "png")[1])), pixels)


@pytest.mark.parametrize(
    "pixels", [PHOTO, PHOTO[..., [0, 0, 0]], np.tile(PHOTO[:, :8], (1, 60, 1))]
)
def test_png_is_as_small_as_the_stable_encoders(pixels):
    assert len(encode_pixels(pixels, "png")[1]) <= 1.03 * len(stable_png(pixels))


def test_a_side_beyond_libpngs_limit_is_refused():
    with pytest.raises(SampleError, match="at most 1,000,000 pixels a side; choose raw"):
        encode_pixels(np.zeros((1, 1_000_001, 3), np.uint8), "png")
