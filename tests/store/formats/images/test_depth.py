import imagecodecs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardyard_store.errors import SampleError
from shardyard_store.formats.images.any_format import DecodeOptions, decode_any
from shardyard_store.formats.images.decoding import decode_image
from shardyard_store.formats.images.depth import to_8_bits
from shardyard_store.formats.images.encoding import suffix_if_kept
from tests.odd_images import GREY, RGB, as_rgb, by_pillow, png, saved, tiff, turned


def netpbm(values, white=65535, plain=False):
    magic = (2 if plain else 5) + (values.ndim == 3)
    body = " ".join(map(str, values.flat)).encode() if plain else values.astype(">u2").tobytes()
    return b"P%d\n# 7 8\n56 40\n%d\n" % (magic, white) + body


def with_alpha(values):
    return np.dstack([values, np.full(values.shape[:2], 65535, np.uint16)])


def planar(values):
    if values.ndim == 2:
        return tiff(values)
    return tiff(np.moveaxis(values, 2, 0).copy(), planarconfig="separate")


WRITERS = {
    "png": png,
    "png with alpha": lambda values: png(with_alpha(values)),
    "tiff": tiff,
    "big-endian tiff": lambda values: tiff(values, byteorder=">", compression="lzw"),
    "planar tiff": planar,
    "bigtiff": lambda values: tiff(values, bigtiff=True),
    "netpbm": netpbm,
    "plain netpbm": lambda values: netpbm(values, plain=True),
    "jpeg 2000": lambda values: imagecodecs.jpeg2k_encode(values, level=0),
    "jpeg xl": lambda values: imagecodecs.jpegxl_encode(values, lossless=True, effort=1),
    "jpeg-ls": imagecodecs.jpegls_encode,
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
@pytest.mark.parametrize("pixels", [GREY, RGB], ids=["grey", "rgb"])
def test_fewer_bits_held_in_16(write, pixels):
    for spare, assumed in {0: 255, 2: 1023, 4: 4095, 8: None}.items():
        data = bytes(write(pixels.astype(np.uint16) << spare))
        decoded = decode_any(data, DecodeOptions())
        assert np.abs(decoded.pixels.astype(int) - as_rgb(pixels)).max() <= (spare == 8)
        assert decoded.assumed_max == assumed
        assert np.array_equal(decode_image(data), decoded.pixels)
    given = decode_any(bytes(write(pixels.astype(np.uint16))), DecodeOptions((0, 1023)))
    assert (given.assumed_max, given.portable) == (None, None)
    assert np.array_equal(given.pixels, as_rgb(pixels) // 4)


@pytest.mark.parametrize("dtype", ["i1", "i2", "i4", "u4", "i8", "f2", "f4", "f8"])
@pytest.mark.parametrize("options", [{}, {"byteorder": ">", "compression": "deflate"}])
def test_values_that_fit_8_bits_stay_as_they_are(dtype, options):
    for pixels in (GREY // 2, RGB // 2, GREY // 64):
        assert np.array_equal(decode_image(tiff(pixels.astype(dtype), **options)), as_rgb(pixels))


@pytest.mark.parametrize(
    "data", [tiff(GREY / 255), tiff(np.float32(GREY / 255)), saved("PPM", np.float32(GREY / 255))]
)
def test_floats_from_0_to_1_are_scaled(data):
    assert np.array_equal(decode_image(data), as_rgb(GREY))


def test_floats_may_overshoot_as_resampling_leaves_them():
    for white in (1, 255):
        assert to_8_bits(np.array([[-0.05, 0.4, 1.05]]) * white).values.tolist() == [[0, 102, 255]]


@pytest.mark.parametrize(
    "values",
    [
        GREY.astype("i2") * 16 - 1024,
        GREY.view("i1"),
        GREY.astype("u4") << 24,
        GREY.astype("i4") << 12,
        np.float32(GREY / 127.5 - 1),
        np.float32(GREY / 100),
        np.float32(GREY / 1e7),
        np.float32(np.where(GREY, GREY, np.nan)),
        np.float32(np.where(GREY, GREY, np.inf)),
    ],
)
def test_values_in_no_usual_range_need_it_given(values):
    with pytest.raises(SampleError, match="pixel_range"):
        decode_image(tiff(values))
    finite = values[np.isfinite(values)]
    options = DecodeOptions((finite.min().item(), finite.max().item()))
    pixels = decode_any(tiff(values), options).pixels[..., 0]
    expected = np.interp(np.nan_to_num(values), options.pixel_range, (0, 255))
    assert np.abs(pixels - expected).max() <= 1


@given(st.lists(st.integers(0, 65535), min_size=1), st.sampled_from(["u2", "i4", "f4"]))
def test_no_image_turns_black_and_order_is_kept(numbers, dtype):
    numbers.sort()
    scaled = to_8_bits(np.array([numbers], dtype)).values[0].tolist()
    assert scaled == sorted(scaled)
    assert scaled[-1] >= min(numbers[-1], 16)


def test_a_depth_that_the_header_declares_is_trusted():
    dark = GREY.astype(np.uint16) // 2
    for data in (netpbm(dark, 4095), imagecodecs.jpeg2k_encode(dark, level=0, bitspersample=12)):
        assert np.abs(decode_image(bytes(data))[..., 0] - dark / 16).max() <= 1


def test_a_jpeg_of_12_bits():
    data = bytes(imagecodecs.jpeg8_encode(GREY.astype(np.uint16) << 4, 100, bitspersample=12))
    assert np.abs(decode_image(data)[..., 0].astype(int) - GREY).max() <= 1
    with pytest.raises(SampleError, match="truncated"):
        decode_image(data[:-300])


def test_deep_images_are_turned_upright():
    for format in ("PNG", "TIFF"):
        data = saved(format, GREY.astype(np.uint16), **turned(6))
        assert np.array_equal(decode_image(data), as_rgb(np.rot90(GREY, -1)))


def test_a_deep_png_is_kept_only_if_other_programs_read_it_alike():
    bright, dark = png(RGB.astype(np.uint16) * 257), png(RGB.astype(np.uint16))
    assert np.array_equal(decode_image(bright), by_pillow(bright))
    found = map(suffix_if_kept, (bright, dark, png(GREY.astype(np.uint16) * 257)))
    assert list(found) == ["png", None, None]
