"""Comparing one image with what Shardyard 0.1.0 made of it, for `Recipe.correction`.

Each function returns the reason that a plan shows, or ''.
"""

import io
from collections.abc import Callable
from contextlib import suppress

import numpy as np
from PIL import Image

from shardyard_store.errors import SampleError
from shardyard_store.formats.images.any_format import DEFAULT_OPTIONS, Pixels, decode_any
from shardyard_store.formats.images.signatures import is_tiff
from shardyard_store.formats.images.stored_values import Tiff

_DAMAGED = "the image is truncated or corrupt"


def changed_verdict(name: str, reason: str, check: Callable[[], object]) -> str:
    """Run `check` on an image that was rejected for `reason`."""
    try:
        check()
    except SampleError as error:
        is_same = str(error) == reason or str(error).startswith(_DAMAGED)
        return "" if is_same else f"the reason for rejecting {name} is corrected"
    return f"{name} was rejected, and can be read"


def changed_pixels(name: str, data: bytes) -> str:
    """Decode an image that was accepted, and may be deep."""
    with suppress(Exception):  # `decode_any` deals with it
        if is_tiff(data) and not Tiff.of(data).is_deep:
            return ""
    try:
        decoded = decode_any(data, DEFAULT_OPTIONS, exif=False)
    except SampleError:
        return f"{name} was misread, and is rejected"
    is_rescaled = decoded.assumed_max not in (None, 0xFFFF)
    if is_rescaled or not np.array_equal(decoded.pixels, _top_byte(data)):
        return f"the pixels of {name} are corrected"
    return ""


def _top_byte(data: bytes) -> Pixels:
    """The pixels that version 0.1.0 gave: it took every integer for one of 16 bits."""
    image: Image.Image = Image.open(io.BytesIO(data))
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image).clip(0, 0xFFFF) >> 8).astype(np.uint8))
    image.info.pop("transparency", None)
    return np.asarray(image.convert("RGB"))
