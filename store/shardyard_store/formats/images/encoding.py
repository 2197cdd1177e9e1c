"""Encoding pixels as a tar member."""

import io
from typing import Any, Literal

from PIL import Image

from shardyard_store.errors import SampleError
from shardyard_store.formats.images.decoding import Pixels, image_format
from shardyard_store.formats.images.stable_png import stable_png
from shardyard_store.formats.npy import pixels_header

Encoding = Literal["webp", "png", "jpg", "raw"]
RAW_SUFFIX = "image.npy"

# Pillow's default effort takes several times as long, to save less than 5% of a photograph.
_PILLOW_OPTIONS: dict[str, dict[str, Any]] = {
    "webp": {"format": "WEBP", "lossless": True, "method": 2, "quality": 0, "exact": True},
    "jpg": {"format": "JPEG"},
}
_MAX_SIDE = {"webp": 16_383, "jpg": 65_500}


def encode_pixels(pixels: Pixels, encoding: Encoding) -> tuple[str, bytes]:
    """Return the member's suffix and content. Only `jpg` is lossy."""
    if encoding == "raw":
        return RAW_SUFFIX, pixels_header(pixels.shape) + pixels.tobytes()
    height, width = pixels.shape[:2]
    if max(height, width) > (longest := _MAX_SIDE.get(encoding, 1 << 31)):
        raise SampleError(
            f"the image is {width}x{height}, and {encoding} holds at most {longest:,} pixels a "
            "side; choose png"
        )
    if encoding == "png":
        return encoding, stable_png(pixels)
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, **_PILLOW_OPTIONS[encoding])
    return encoding, buffer.getvalue()


def suffix_if_kept(data: bytes) -> str | None:
    """The suffix to store these bytes under unchanged; None if other readers would misread them."""
    suffix = image_format(data)
    is_16_bit_grey = suffix == "png" and data[24:26] == b"\x10\x00"  # they clip values above 255
    return None if is_16_bit_grey else suffix
