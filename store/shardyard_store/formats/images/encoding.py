"""Encoding pixels as a tar member."""

import io
from typing import Any, Literal

import numpy as np
from PIL import Image

from shardyard_store.errors import SampleError
from shardyard_store.formats.images.any_format import DEFAULT_OPTIONS, Pixels, decode_any
from shardyard_store.formats.images.signatures import image_format, is_16_bit_png
from shardyard_store.formats.npy import pixels_header

Encoding = Literal["webp", "png", "jpg", "raw"]
RAW_SUFFIX = "image.npy"

# Pillow's default effort takes several times as long, to save less than 5% of a photograph.
_PILLOW_OPTIONS: dict[str, dict[str, Any]] = {
    "webp": {"format": "WEBP", "lossless": True, "method": 2, "quality": 0, "exact": True},
    "jpg": {"format": "JPEG"},
}
_MAX_SIDE = {"webp": 16_383, "jpg": 65_500, "png": 1_000_000}


def encode_pixels(pixels: Pixels, encoding: Encoding) -> tuple[str, bytes]:
    """Return the member's suffix and content. Only `jpg` is lossy."""
    if encoding == "raw":
        return RAW_SUFFIX, pixels_header(pixels.shape) + pixels.tobytes()
    height, width = pixels.shape[:2]
    if max(height, width) > (longest := _MAX_SIDE[encoding]):
        raise SampleError(
            f"the image is {width}x{height}, and {encoding} holds at most {longest:,} pixels a "
            f"side; choose {'raw' if encoding == 'png' else 'png'}"
        )
    if encoding == "png":
        return encoding, _encode_png(pixels)
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, **_PILLOW_OPTIONS[encoding])
    return encoding, buffer.getvalue()


def _encode_png(pixels: Pixels) -> bytes:
    from imagecodecs import PNG, png_encode

    pixels = np.ascontiguousarray(pixels)
    if (pixels[::8, ::8, 0] != pixels[::8, ::8, 1]).mean() > 0.5:
        # A colour photograph gains nothing from a search for filters or for repeats.
        data = png_encode(pixels, 1, filter=PNG.FILTER.PAETH, strategy=PNG.STRATEGY.RLE)
        if len(data) > pixels.size // 6:
            return bytes(data)
    # Grey images and drawings, which compress well, would be 40 to 50% larger that way.
    return bytes(png_encode(pixels, 1, filter=PNG.FILTER.ALL, strategy=PNG.STRATEGY.DEFAULT))


def suffix_if_kept(data: bytes) -> str | None:
    """The suffix to store these bytes under unchanged; None if other readers would misread them."""
    if is_16_bit_png(data) and not decode_any(data, DEFAULT_OPTIONS).portable:
        return None
    return image_format(data)
