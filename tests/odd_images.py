"""Synthetic images in unusual formats and depths, and with flaws."""

import io
import struct
import zlib

import imagecodecs
import numpy as np
from PIL import Image

RGB = np.random.default_rng(0).integers(0, 256, (40, 56, 3), dtype=np.uint8)
GREY = RGB[..., 0].copy()
HEIC = b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(200)


def saved(format, values=RGB, mode=None, **options):
    image = Image.fromarray(values)
    (image.convert(mode) if mode else image).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def tiff(values, **options):
    photometric = "rgb" if values.ndim == 3 else "minisblack"
    return bytes(imagecodecs.tiff_encode(values, **{"photometric": photometric} | options))


def png(values):
    return bytes(imagecodecs.png_encode(values))


def by_pillow(data):
    return np.array(Image.open(io.BytesIO(data)).convert("RGB"))


def as_rgb(values):
    return values if values.ndim == 3 else np.stack([values] * 3, 2)


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return {"exif": exif.tobytes()}


def chunk(name, body, checksum=None):
    checksum = zlib.crc32(name + body) if checksum is None else checksum
    return struct.pack(">I4s", len(body), name) + body + struct.pack(">I", checksum)


def with_segment(jpeg, marker, body):
    return jpeg[:2] + struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body + jpeg[2:]


def with_stray_bytes(jpeg, stray=b"stray bytes " * 9):
    return jpeg[:-2] + stray + jpeg[-2:]
