"""Intact pixels are accepted whatever lies beside them, and damaged ones are not."""

import struct
import tracemalloc
import zlib

import imagecodecs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardyard_store.errors import SampleError
from shardyard_store.formats.images.any_format import DecodeOptions, decode_any
from shardyard_store.formats.images.decoding import EncodedImage, decode_image
from tests.odd_images import (
    GREY,
    RGB,
    as_rgb,
    by_pillow,
    chunk,
    saved,
    turned,
    with_segment,
    with_stray_bytes,
)

LENIENT = DecodeOptions(accept_stray_bytes=True)
PNG, LARGE = saved("PNG"), zlib.compress(bytes(5 << 20))
JPEGS = {
    "baseline": saved("JPEG"),
    "progressive": saved("JPEG", progressive=True),
    "restarts": saved("JPEG", restart_marker_rows=1),
    "grey": saved("JPEG", GREY),
    "cmyk": saved("JPEG", mode="CMYK"),
}
JPEG_FLAWS = {
    "none": lambda jpeg: jpeg,
    "junk": lambda jpeg: jpeg.replace(b"\xff\xdb", b"some junk here\xff\xdb", 1),
    "jfif revision": lambda jpeg: jpeg.replace(b"JFIF\0\1", b"JFIF\0\7", 1),
    "icc number": lambda jpeg: with_segment(jpeg, 0xE2, b"ICC_PROFILE\0\5\1abcd"),
    "short icc": lambda jpeg: with_segment(with_segment(jpeg, 0xE2, b"ICC_PROFILE\0"), 0xE1, b""),
    "short adobe": lambda jpeg: with_segment(with_segment(jpeg, 0xEE, b"Adobe"), 0xE1, b""),
    "photoshop": lambda jpeg: with_segment(jpeg, 0xED, b"Photoshop 3.0\08BIM\4\4"),
    "mpf": lambda jpeg: with_segment(with_segment(jpeg, 0xE2, b"MPF\0junk"), 0xE1, b"Exif\0\0?"),
    "scan header": lambda jpeg: jpeg.replace(b"\x03\x11\0\x3f\0", b"\x03\x11\0\0\0", 1),
}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def png_with(*chunks, last=False):
    at = len(PNG) - 12 if last else 33
    return PNG[:at] + b"".join(chunks) + PNG[at:]


@pytest.mark.parametrize("last", [False, True], ids=["before", "after"])
@pytest.mark.parametrize(
    "flawed",
    [
        chunk(b"tEXt", b"Title\0x", checksum=0),
        chunk(b"iCCP", b"name\0\0" + LARGE),
        chunk(b"iCCP", b"name\0\7"),
        chunk(b"zTXt", b"Comment\0\0" + LARGE),
        chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + LARGE),
        chunk(b"zTXt", b"Raw profile type exif\0\0" + LARGE),
        chunk(b"pHYs", b"\0"),
        chunk(b"tRNS", b""),
        chunk(b"acTL", b"\0"),
    ],
    ids=lambda flawed: flawed[4:8].decode(),
)
def test_a_png_with_a_flawed_or_large_chunk(flawed, last):
    decoded = decode_any(png_with(flawed, last=last), DecodeOptions())
    assert np.array_equal(decoded.pixels, RGB)
    assert not decoded.portable or np.array_equal(by_pillow(decoded.portable), RGB)


@pytest.mark.parametrize("end", [b"", PNG[-12:-6], bytes(99), chunk(b"tEXt", b"a\0bcd")[:-6]])
def test_a_png_with_no_proper_end(end):
    assert np.array_equal(decode_image(PNG[:-12] + end), RGB)


@pytest.mark.parametrize(
    "block",
    [
        chunk(b"eXIf", turned(6)["exif"][6:]),
        chunk(
            b"iTXt",
            b"XML:com.adobe.xmp\0\1\0\0\0"
            + zlib.compress(bytes(5 << 20) + b'tiff:Orientation="6"'),
        ),
    ],
    ids=["exif", "large xmp"],
)
def test_a_flawed_png_keeps_its_orientation(block):
    data = png_with(block)[:-12]
    assert np.array_equal(decode_image(data), np.rot90(RGB, -1))
    assert np.array_equal(decode_image(data, exif=False), RGB)


def test_metadata_is_unpacked_only_up_to_the_limit():
    comments = png_with(*[chunk(b"zTXt", b"Comment\0\0" + LARGE)] * 100)
    tracemalloc.start()
    try:
        assert np.array_equal(decode_image(comments), RGB)
        assert tracemalloc.get_traced_memory()[1] < 5 << 20
    finally:
        tracemalloc.stop()
    with pytest.raises(SampleError, match="limit of 64 MiB"):
        decode_image(png_with(*[chunk(b"zTXt", b"XML:com.adobe.xmp\0\0" + LARGE)] * 13))


@given(st.data())
def test_a_png_with_any_byte_changed_gives_its_pixels_or_an_error(data):
    stream = PNG[41:-16]
    parts = [chunk(b"IDAT", stream[at : at + 2500]) for at in range(0, len(stream), 2500)]
    png = bytearray(PNG[:33] + chunk(b"tEXt", b"a\0b", 0) + b"".join(parts))
    starts = [png.index(part) + n for part in parts for n in range(8)]
    at = data.draw(st.sampled_from(starts) | st.integers(0, len(png) - 1))
    png[at] ^= data.draw(st.sampled_from([1, 0x20, 0x80]))
    try:
        assert np.array_equal(decode_image(bytes(png)), RGB)
    except SampleError:
        assert not 37 <= at < 48 or at < 41  # the text's content and checksum do not matter


def test_a_webp_with_cut_or_miscounted_metadata():
    webp = saved("WEBP", lossless=True, xmp=b"x" * 99, **turned(6))
    for data in (webp[:-50], webp[:4] + struct.pack("<I", len(webp) + 99) + webp[8:]):
        assert np.array_equal(decode_image(data), np.rot90(RGB, -1))


@pytest.mark.parametrize("flaw", JPEG_FLAWS.values(), ids=JPEG_FLAWS)
@pytest.mark.parametrize("jpeg", JPEGS.values(), ids=JPEGS)
def test_a_flaw_in_a_jpegs_header_neither_counts_nor_hides_damage(jpeg, flaw):
    flawed, right = flaw(jpeg), by_pillow(jpeg)
    padded = with_stray_bytes(flawed, bytes(99))
    for data in (flawed, flawed[:-2], flawed[:-1], flawed[:-2] + bytes(99), padded + jpeg):
        assert np.array_equal(decode_image(data), right)
        assert np.array_equal(by_pillow(decode_any(data, DecodeOptions()).portable), right)
    cut = flawed[:-150]
    for data in (cut, cut + flawed[-12:], cut + bytes(9999), cut + bytes(9999) + flawed[-2:]):
        with pytest.raises(SampleError, match="truncated or corrupt"):
            decode_any(data, LENIENT)


def test_a_progressive_jpeg_cut_between_scans_is_refused():
    jpeg = JPEGS["progressive"]
    with pytest.raises(SampleError, match="truncated"):
        decode_image(jpeg[: jpeg.rindex(b"\xff\xc4")])


def test_a_repaired_jpeg_keeps_its_orientation():
    decoded = decode_any(saved("JPEG", **turned(6))[:-2], DecodeOptions())
    assert np.array_equal(decoded.pixels, np.rot90(by_pillow(JPEGS["baseline"]), -1))
    assert np.array_equal(decode_image(decoded.portable), decoded.pixels)


@pytest.mark.parametrize("jpeg", JPEGS.values(), ids=JPEGS)
def test_stray_bytes_are_refused_with_the_parameters_name(jpeg):
    with pytest.raises(SampleError, match=r"1\d\d stray bytes.*accept_stray_bytes"):
        decode_image(with_stray_bytes(jpeg))


@given(st.sampled_from(list(JPEGS)), st.binary(min_size=20, max_size=300))
def test_accepted_stray_bytes_are_cut_so_that_any_reader_takes_the_file(name, stray):
    data, right = with_stray_bytes(JPEGS[name], stray), by_pillow(JPEGS[name])
    assert np.array_equal(EncodedImage(data, options=LENIENT).decode(), right)
    assert np.array_equal(decode_image(decode_any(data, LENIENT).portable), right)


@pytest.mark.parametrize("pixels", [RGB, GREY], ids=["rgb", "grey"])
def test_a_lossless_jpeg_is_never_reduced(pixels):
    data = bytes(imagecodecs.jpeg8_encode(pixels, lossless=True))
    for each in (data, data[:-2]):
        assert np.array_equal(EncodedImage(each).decode(at_least=(1, 1)), as_rgb(pixels))


def test_nor_is_one_that_claims_to_be_ycbcr():
    data = bytes(imagecodecs.jpeg8_encode(RGB, lossless=True))
    image = EncodedImage(with_segment(data, 0xE0, b"JFIF\0\1\1\0\0\1\0\1\0\0"))
    assert image.decode_ordinary(at_least=(1, 1)) is None
