import io

import imagecodecs
import numpy as np
import pytest
from PIL import Image

from shardyard_store.errors import SampleError
from shardyard_store.formats.images.decoding import decode_image
from tests.odd_images import GREY, HEIC, RGB, as_rgb, by_pillow, saved, tiff


def jxl(values, **options):
    return bytes(imagecodecs.jpegxl_encode(values, lossless=True, effort=1, **options))


@pytest.mark.parametrize("format", ["AVIF", "JPEG2000", "QOI", "TGA", "PCX", "DDS", "DIB", "ICO"])
def test_rarer_formats_match_pillow(format):
    assert np.array_equal(decode_image(saved(format)), by_pillow(saved(format)))


def test_avif_is_read_where_pillow_lacks_it(monkeypatch):
    monkeypatch.setattr("shardyard_store.formats.images.any_format._installed_formats", list)
    assert np.array_equal(decode_image(bytes(imagecodecs.avif_encode(RGB, 100))), RGB)


def test_jpeg_xl_and_jpeg_ls():
    files = [jxl(RGB), jxl(RGB, usecontainer=True), jxl(np.dstack([RGB, GREY]))]
    files += [jxl(np.stack([RGB, *[RGB[::-1]] * 4])), bytes(imagecodecs.jpegls_encode(RGB))]
    for data in files:
        assert np.array_equal(decode_image(data), RGB)
        with pytest.raises(SampleError, match=r"truncated or corrupt \(JPEG.(XL|LS)"):
            decode_image(data[:1000])
    assert np.array_equal(decode_image(jxl(GREY)), as_rgb(GREY))


@pytest.mark.parametrize("limit", [100, 1000])
@pytest.mark.parametrize("data", [jxl(GREY), tiff(GREY / 255)], ids=["jxl", "tiff"])
def test_the_limit_on_pixels_holds_for_every_decoder(monkeypatch, data, limit):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", limit)
    with pytest.raises(SampleError, match="more than the limit"):
        decode_image(data)


def pdf():
    Image.init()
    Image.fromarray(RGB).save(file := io.BytesIO(), "PDF")
    return file.getvalue()


def five_bands():
    one_band = saved("TIFF", np.zeros((40, 8), "u2"), tiffinfo={277: 1})
    samples_per_pixel = b"\x15\1\3\0\1\0\0\0%c"
    return one_band.replace(samples_per_pixel % 1, samples_per_pixel % 5)


NAMED = {
    "HEIC": HEIC,
    "HEIF": b"\0\0\0\x18ftypmif1\0\0\0\0mif1heic",
    "a video": b"\0\0\0\x18ftypisom\0\0\0\0isomavc1",
    "JPEG XR": bytes(imagecodecs.jpegxr_encode(RGB)),
    "Radiance": bytes(imagecodecs.rgbe_encode(np.float32(RGB))),
    "OpenEXR": b"v/1\x01\2\0\0\0",
    "DICOM": bytes(128) + b"DICM",
    "camera raw, such as DNG": saved("TIFF", tiffinfo={50706: b"\1\4\0\0"}),
    "PDF": pdf(),
    "PostScript": saved("EPS"),
    "SVG": b'<?xml version="1.0"?>\n<!-- a -->\n<svg xmlns="http://www.w3.org/2000/svg"/>',
    "HTML": b"\n<!DOCTYPE html>\n<html><svg /></html>",
    "Git LFS": b"version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize 9\n" % (b"a" * 64),
    "5 bands": five_bands(),
}


@pytest.mark.parametrize("name", NAMED)
def test_what_cannot_be_read_is_named(name):
    with pytest.raises(SampleError, match=name):
        decode_image(NAMED[name])


@pytest.mark.parametrize("data", [tiff(RGB / 255), saved("TIFF", np.float32(GREY)), saved("AVIF")])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_cut_file_is_refused(data):
    with pytest.raises(SampleError):
        decode_image(data[: len(data) // 2])
