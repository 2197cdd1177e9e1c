"""A JPEG that is kept is checked at a reduced size. That must find all that a loader would."""

import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from shardyard_assets.recipes.images.encoding import encode_image
from shardyard_store.errors import SampleError
from shardyard_store.formats.images.decoding import decode_image
from tests.loaders.data import pixels


def verdict(decode):
    try:
        return decode()
    except SampleError:
        return "rejected"


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"subsampling": 0}])
@settings(max_examples=150)
@given(st.data())
def test_the_check_rejects_just_what_a_full_decoding_does(options, data):
    file = io.BytesIO()
    Image.fromarray(pixels(1, 70, 45)).save(file, "JPEG", **options)
    jpeg = bytearray(file.getvalue())
    start = data.draw(st.integers(jpeg.index(b"\xff\xda"), len(jpeg)))
    jpeg[start : start + data.draw(st.sampled_from([0, 1, 9, 9999]))] = data.draw(
        st.binary(max_size=3)
    )

    def checked():
        image = encode_image(bytes(jpeg), "keep")
        return image.height, image.width

    assert verdict(checked) == verdict(lambda: decode_image(bytes(jpeg)).shape[:2])
