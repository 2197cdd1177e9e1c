import io
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from shardyard_store.errors import SampleError
from shardyard_store.formats.images.decoding import EncodedImage, decode_image, image_format
from shardyard_store.formats.npy import decode_npy

NOISE = np.random.default_rng(0).integers(0, 256, (40, 56, 3), dtype=np.uint8)


def saved(format, mode="RGB", **options):
    file = io.BytesIO()
    Image.fromarray(NOISE).convert(mode).save(file, format, **options)
    return file.getvalue()


def by_pillow(data):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    if image.mode.startswith("I;16"):  # the real ones hold 0..255, or 291..694
        image = Image.fromarray(np.uint8(np.array(image) // (4 if np.max(image) > 255 else 1)))
    return np.array(image.convert("RGB"))


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return {"exif": exif}


@pytest.mark.filterwarnings("ignore:Palette images")
def test_unusual_real_images_match_pillow(real_data):
    files = [p for p in (real_data / "odd-images").iterdir() if p.suffix not in (".md", ".pillow")]
    assert len(files) == 17
    for path in files:
        assert np.array_equal(decode_image(path.read_bytes()), by_pillow(path.read_bytes())), path


@pytest.mark.parametrize(
    "data",
    [
        *(saved("JPEG", subsampling=each) for each in (0, 1, 2)),
        *(saved("JPEG", mode) for mode in ("L", "CMYK")),
        saved("JPEG", progressive=True),
        *(saved("PNG", mode) for mode in ("RGBA", "P", "LA", "1")),
        *(saved(format) for format in ("WEBP", "GIF", "TIFF", "BMP")),
        *(saved(format, **turned(n)) for format in ("JPEG", "PNG", "TIFF") for n in range(1, 9)),
        saved("JPEG", xmp=b'<x tiff:Orientation="6"/>'),
        b"\xff\xd8\xff\xfe\0\4\xff\xda" + saved("JPEG", **turned(6))[2:],  # a false scan first
        saved("JPEG") + b"a trailer",
        saved("JPEG")[:-2] + bytes(100) + b"\xff\xd9",
        saved("JPEG").replace(b"\xff\xdb", b"\0\0\xff\xdb", 1),
    ],
    ids=lambda data: f"{zlib.crc32(data):x}",
)
def test_valid_images_match_pillow(data):
    assert np.array_equal(decode_image(data), by_pillow(data))


def test_orientation_can_be_ignored_and_damaged_exif_is():
    plain = decode_image(saved("JPEG"))
    assert np.array_equal(decode_image(saved("JPEG", **turned(6)), exif=False), plain)
    assert np.array_equal(decode_image(saved("JPEG", exif=b"Exif\0\0nonsense")), plain)


def test_the_format_is_told_by_content():
    found = [image_format(saved(each)) for each in ("JPEG", "PNG", "WEBP", "GIF")]
    assert [*found, image_format(b"")] == ["jpg", "png", "webp", None, None]


def test_only_a_jpeg_of_the_buffers_shape_is_decoded_into_it():
    image = EncodedImage(saved("JPEG"))
    fitting, other = np.zeros((40, 56, 3), np.uint8), np.zeros((56, 40, 3), np.uint8)
    assert image.decode(fitting) is fitting
    assert np.array_equal(image.decode(other), fitting)
    assert not other.any()


@pytest.mark.parametrize(
    ("at_least", "shape"), [((21, 1), (40, 56)), ((11, 11), (20, 28)), ((1, 1), (5, 7))]
)
def test_reduced_decoding_goes_by_powers_of_two(at_least, shape):
    assert EncodedImage(saved("JPEG")).decode(None, at_least).shape[:2] == shape


WHOLE = [
    saved("JPEG"),
    saved("JPEG", "CMYK"),
    saved("JPEG", **turned(6)),
    saved("PNG"),
    saved("WEBP"),
]


@given(st.sampled_from(WHOLE), st.data())
def test_an_image_cut_anywhere_is_refused(whole, data):
    with pytest.raises(SampleError):
        decode_image(whole[: data.draw(st.integers(0, len(whole) - 13))])


@pytest.mark.parametrize("whole", WHOLE[:4], ids=["jpeg", "cmyk", "turned", "png"])
def test_a_hole_that_pillow_would_fill_with_grey_is_refused(whole):
    with pytest.raises(SampleError, match="truncated or corrupt"):
        decode_image(whole[:-600] + whole[-12:])


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(WHOLE), st.integers(0, 700), st.binary(min_size=1, max_size=1))
def test_damage_gives_pixels_or_a_sample_error(whole, at, junk):
    try:
        pixels = decode_image(whole[:at] + junk + whole[at + 1 :])
    except SampleError:
        return
    assert (pixels.dtype, pixels.shape[2]) == (np.uint8, 3)


def test_too_many_pixels_are_refused_without_allocating():
    jpeg, png = saved("JPEG"), saved("PNG")
    at = jpeg.index(b"\xff\xc0") + 5
    header = b"IHDR" + struct.pack(">II", 60_000, 60_000) + png[24:29]
    huge_png = png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]
    decode_image(png)
    tracemalloc.start()
    try:
        for data in (jpeg[:at] + struct.pack(">HH", 60_000, 60_000) + jpeg[at + 4 :], huge_png):
            with pytest.raises(SampleError, match="limit of 178,956,970 pixels"):
                decode_image(data)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_arrays_are_refused_unless_whole_and_plain():
    def npy(array):
        np.save(file := io.BytesIO(), array)
        return file.getvalue()

    assert np.array_equal(decode_npy(npy(NOISE.T)), NOISE.T)
    absurd = npy(NOISE).replace(b"(40, 56, 3), }      ", b"(40000000, 56, 3), }")
    for data in (b"", npy(NOISE)[:-1], npy(np.array([{}])), absurd):
        with pytest.raises(SampleError):
            decode_npy(data)
