"""Encode a picture as a file, or as a small data URL for Dagster's event log."""

import base64
import io
from collections.abc import Iterator

from PIL import Image, features

from shardyard_assets.previews.style import SCALE

FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}
_MAX_EMBEDDED_BYTES = 60_000
"""The size limit of the image in a data URL, before base64 adds a third."""


def encode(picture: Image.Image, image_format: str, **options: object) -> bytes:
    file = io.BytesIO()
    picture.save(file, image_format, **{"quality": 90} | options)
    return file.getvalue()


def data_url(picture: Image.Image) -> str:
    fitting = (each for each in _encodings(picture) if len(each[1]) <= _MAX_EMBEDDED_BYTES)
    image_format, data = next(fitting)
    return f"data:image/{image_format.lower()};base64,{base64.b64encode(data).decode()}"


def _encodings(picture: Image.Image) -> Iterator[tuple[str, bytes]]:
    """Yield (format, bytes) without end, from the best quality down to ever smaller files."""
    picture = picture.reduce(SCALE)
    image_format = "WEBP" if features.check("webp") else "JPEG"
    if image_format == "WEBP":
        yield image_format, encode(picture, image_format, lossless=True, quality=30, method=2)
    for quality in (85, 65, 35, 10):
        yield image_format, encode(picture, image_format, quality=quality)
    while True:
        picture = picture.resize((picture.width * 3 // 4, picture.height * 3 // 4))
        yield image_format, encode(picture, image_format, quality=50)
