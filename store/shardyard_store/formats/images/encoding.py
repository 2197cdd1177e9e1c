"""Pixels, as the member that a tar holds."""

import io
from typing import Any, Literal

from PIL import Image

from shardyard_store.errors import SampleError
from shardyard_store.formats.images.decoding import Pixels, image_format
from shardyard_store.formats.images.png_writer import photograph_as_png
from shardyard_store.formats.npy import pixels_header

Encoding = Literal["webp", "png", "jpg", "raw"]
RAW_SUFFIX = "image.npy"

# Pillow's default effort takes several times as long, to save less than 5% of a photograph.
_OPTIONS: dict[str, dict[str, Any]] = {
    "webp": {"format": "WEBP", "lossless": True, "method": 2, "quality": 0, "exact": True},
    "png": {"format": "PNG", "compress_level": 1},
    "jpg": {"format": "JPEG"},
}
_LONGEST_SIDE = {"webp": 16_383, "jpg": 65_500}


def encode_pixels(pixels: Pixels, encoding: Encoding) -> tuple[str, bytes]:
    """The member's suffix and content. Only `jpg` loses anything."""
    if encoding == "raw":
        return RAW_SUFFIX, pixels_header(pixels.shape) + pixels.tobytes()
    height, width = pixels.shape[:2]
    if max(height, width) > (longest := _LONGEST_SIDE.get(encoding, 1 << 31)):
        raise SampleError(
            f"the image is {width}x{height}, and {encoding} holds at most {longest:,} pixels a "
            "side; choose png"
        )
    if encoding == "png" and (pixels[::8, ::8, 0] != pixels[::8, ::8, 1]).mean() > 0.5:
        # A colour photograph has no repeats worth a search. Grey ones and drawings have.
        data = photograph_as_png(pixels)
        if len(data) > pixels.size // 6:
            return encoding, data
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, **_OPTIONS[encoding])
    return encoding, buffer.getvalue()


def suffix_if_kept(data: bytes) -> str | None:
    """The suffix under which other readers take these bytes rightly, if there is one."""
    suffix = image_format(data)
    is_16_bit_grey = suffix == "png" and data[24:26] == b"\x10\x00"  # they whiten it above 255
    return None if is_16_bit_grey else suffix
