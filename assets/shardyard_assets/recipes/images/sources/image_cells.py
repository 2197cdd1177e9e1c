"""The image in a table's cell: its bytes, base64 or a file name, perhaps in a struct or a list."""

import io
import re
from base64 import b64decode
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from PIL import Image

from shardyard_assets.inputs.walking import is_image
from shardyard_store.errors import SampleError
from shardyard_store.formats.images.decoding import image_format

_URL = re.compile(r"\s*[a-z][a-z0-9+]+://", re.IGNORECASE)
_DATA_URL = re.compile(r"\s*data:[^,]*;base64,", re.IGNORECASE)
_BASE64 = re.compile(r"[\w+/\s-]{32,}+[=\s]*", re.ASCII)
_MAX_PATH = 1024


class NotAnImageError(SampleError):
    """A cell holds something else than one image. The message can follow the column's name."""


def image_in(cell: Any) -> tuple[bytes | None, str]:
    """Return a cell's encoded image, if it holds one, and its file name, if it gives one."""
    if isinstance(cell, list):
        if cell and not isinstance(cell[0], dict | bytes | str):
            raise NotAnImageError("holds a list of numbers or of lists, not an encoded image")
        if len(cell) != 1:
            raise NotAnImageError(f"holds a list of {len(cell):,} images, and a sample has one")
        return image_in(cell[0])
    if isinstance(cell, dict):
        name = cell.get("path") or cell.get("url") or cell.get("src") or ""
        if cell.get("bytes") is None:
            return image_in(name)
        return image_in(cell["bytes"])[0], name
    if isinstance(cell, bytes):
        is_text = not image_format(cell) and cell.isascii()
        return (is_text and _from_base64(cell.decode())) or cell, ""
    if not isinstance(cell, str) or not cell.strip():
        raise NotAnImageError("holds no encoded image")
    if data := _from_base64(cell):
        return data, ""
    if _URL.match(cell):
        raise NotAnImageError("holds a URL, not an image")
    if len(cell) > _MAX_PATH:
        raise NotAnImageError("holds text that is neither an image in base64 nor a file name")
    return None, cell.strip()


def hold_images(cells: Sequence[Any]) -> bool:
    """Whether most of these cells of text are images in base64, or names or URLs of images."""
    texts = [
        text
        for cell in cells
        for text in (cell if isinstance(cell, list) else [cell])
        if isinstance(text, str)
    ]
    images = [text for text in texts if is_image(text.strip()) or _from_base64(text)]
    return 2 * len(images) > len(texts)


def _from_base64(text: str) -> bytes | None:
    """Decode an image in base64. A path can look like base64, so the result must be an image."""
    prefix = _DATA_URL.match(text)
    text = text[prefix.end() :] if prefix else text
    if _BASE64.fullmatch(text):
        with suppress(Exception):  # Pillow's plugins raise nearly any type
            data = b64decode(text.rstrip("= \r\n") + "==", altchars=b"-_")
            if prefix or image_format(data) or Image.open(io.BytesIO(data)):
                return data
    return None
