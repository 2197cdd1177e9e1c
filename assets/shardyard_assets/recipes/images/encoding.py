"""Decoding, resizing and encoding a source image for storage in a tar."""

import math
import threading
from dataclasses import dataclass
from typing import Literal

import numpy as np
from PIL import Image

from shardyard_store.formats.images.decoding import EncodedImage, Pixels, covering_size
from shardyard_store.formats.images.encoding import encode_pixels, suffix_if_kept
from shardyard_store.formats.tar.members import decode_raw_pixels

ImageFormat = Literal["keep", "webp", "png", "jpg", "raw"]
_thread_buffer = threading.local()


@dataclass(frozen=True)
class Encoded:
    suffix: str
    data: bytes
    width: int
    height: int


def encode_image(
    data: bytes, image_format: ImageFormat, frame: tuple[int, int] | None = None
) -> Encoded:
    """Check the image by decoding it, resize and crop it to `frame` (height, width), and encode it.

    With `keep`, the original bytes are kept if WebDataset readers support their format and no pixel
    had to change.
    """
    suffix = suffix_if_kept(data) if image_format == "keep" else None
    if (
        suffix == "jpg"
        and (shape := (image := EncodedImage(data)).shape)
        and frame in (None, shape[:2])
    ):
        # Decoding at 1/8 scale still reads every coefficient, so it finds any corruption.
        image.decode(at_least=(1, 1))
        return Encoded(suffix, data, shape[1], shape[0])
    pixels = framed_pixels(data, None)
    if frame and pixels.shape[:2] != frame:
        pixels, suffix = _cover(pixels, *frame), None
    if suffix is None:
        suffix, data = encode_pixels(pixels, "png" if image_format == "keep" else image_format)
    return Encoded(suffix, data, pixels.shape[1], pixels.shape[0])


def framed_pixels(data: bytes, frame: tuple[int, int] | None) -> Pixels:
    """Decode an image, and resize and crop it to `frame`. Valid until this thread's next call."""
    pixels = decode_raw_pixels(data) if data.startswith(b"\x93NUMPY") else _decoded(data)
    return _cover(pixels, *frame) if frame and pixels.shape[:2] != frame else pixels


def _decoded(data: bytes) -> Pixels:
    """Decode into this thread's reused buffer. Allocating for each image takes a third longer."""
    image = EncodedImage(data)
    if image.shape is None:
        return image.decode()
    size = math.prod(image.shape)
    if len(getattr(_thread_buffer, "memory", ())) < size:
        _thread_buffer.memory = np.empty(size, np.uint8)
    return image.decode(_thread_buffer.memory[:size].reshape(image.shape))


def _cover(pixels: Pixels, height: int, width: int) -> Pixels:
    """Resize to just cover the frame, then crop the centre, rounding as the loader does."""
    rows, columns = covering_size(pixels, height, width)
    top, left = round((rows - height) / 2), round((columns - width) / 2)
    resized = Image.fromarray(pixels).resize((columns, rows), Image.Resampling.BICUBIC)
    return np.asarray(resized.crop((left, top, left + width, top + height)))
