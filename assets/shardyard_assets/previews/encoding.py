"""A picture as a file, and as the small one that Dagster's event log keeps."""

import base64
import io
from collections.abc import Iterator

from PIL import Image, features

from shardyard_assets.previews.canvas import SCALE

FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}
MOST_EMBEDDED = 60_000
"""Bytes, before base64 adds a third."""


def encoded(picture: Image.Image, kind: str, **options: object) -> bytes:
    file = io.BytesIO()
    picture.save(file, kind, **{"quality": 90} | options)
    return file.getvalue()


def data_url(picture: Image.Image) -> str:
    kind, data = next(each for each in _ever_smaller(picture) if len(each[1]) <= MOST_EMBEDDED)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(data).decode()}"


def _ever_smaller(picture: Image.Image) -> Iterator[tuple[str, bytes]]:
    picture = picture.reduce(SCALE)
    kind = "WEBP" if features.check("webp") else "JPEG"
    if kind == "WEBP":
        yield kind, encoded(picture, kind, lossless=True, quality=30, method=2)
    for quality in (85, 65, 35, 10):
        yield kind, encoded(picture, kind, quality=quality)
    while True:
        picture = picture.resize((picture.width * 3 // 4, picture.height * 3 // 4))
        yield kind, encoded(picture, kind, quality=50)
