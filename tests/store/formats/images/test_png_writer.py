import io

import imagecodecs
import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

from shardyard_store.formats.images.png_writer import photograph_as_png


@given(st.integers(1, 200), st.integers(1, 400), st.sampled_from([2, 5, 256]), st.integers(0, 99))
@example(3, 30_000, 256, 0)
def test_other_decoders_give_the_same_pixels(height, width, levels, seed):
    """With few levels, the filter's neighbours often tie."""
    drawn = np.random.default_rng(seed).integers(0, levels, (width, height, 3))
    pixels = (drawn * (255 // (levels - 1))).astype(np.uint8).transpose(1, 0, 2)
    data = photograph_as_png(pixels)
    Image.open(io.BytesIO(data)).verify()
    assert np.array_equal(Image.open(io.BytesIO(data)), pixels)
    assert np.array_equal(imagecodecs.png_decode(data), pixels)
