"""The one decoding rule for building and loading.

The format is told by content. Any mode becomes RGB, alpha is dropped, 16 bits are scaled to 8,
an animation gives its first frame, and EXIF orientation is applied.
"""

import io

import numpy as np
import numpy.typing as npt
import simplejpeg
from PIL import Image, ImageOps

from shardyard_store.errors import SampleError

Pixels = npt.NDArray[np.uint8]
"""Height, width and three channels."""


def image_format(data: bytes) -> str | None:
    """`jpg`, `png` or `webp` by the first bytes, or None for anything else."""
    if data[:3] == b"\xff\xd8\xff":
        return "jpg"
    if data[:8] == b"\x89PNG\r\n\x1a\n":
        return "png"
    if data[:4] == b"RIFF" and data[8:12] == b"WEBP":
        return "webp"
    return None


def decode_image(data: bytes, *, exif: bool = True) -> Pixels:
    """Decode every pixel, or raise SampleError with the cause."""
    if image_format(data) == "jpg" and b"Exif" not in data:
        try:
            if simplejpeg.decode_jpeg_header(data)[2] not in ("CMYK", "YCCK"):
                pixels: Pixels = simplejpeg.decode_jpeg(data)
                return pixels
        except ValueError:
            pass
    try:
        image: Image.Image = Image.open(io.BytesIO(data))
        if exif:
            image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I;16"):
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        return np.asarray(image.convert("RGB"))
    except Exception as error:
        raise SampleError(f"the image cannot be decoded: {error}") from error
