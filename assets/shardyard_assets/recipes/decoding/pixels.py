"""Decoding a source image, and resizing and cropping it to a frame."""

import math
import threading

import numpy as np
from PIL import Image

from shardyard_store.errors import SampleError
from shardyard_store.formats.images.any_format import (
    Decoded,
    DecodeOptions,
    decode_any,
    from_values,
)
from shardyard_store.formats.images.decoding import EncodedImage, Pixels, covering_size
from shardyard_store.formats.npy import decode_npy

_thread_buffer = threading.local()


def decode_source(data: bytes, options: DecodeOptions) -> Decoded:
    """Decode an image's file, or its array in NumPy's format. Valid until this thread's next call.

    An ordinary JPEG goes into a reused buffer. Allocating for each image takes a third longer.
    """
    if data.startswith(b"\x93NUMPY"):
        return _from_array(data, options)
    if shape := (image := EncodedImage(data)).shape:
        size = math.prod(shape)
        if len(getattr(_thread_buffer, "memory", ())) < size:
            _thread_buffer.memory = np.empty(size, np.uint8)
        pixels = image.decode_ordinary(_thread_buffer.memory[:size].reshape(shape))
        if pixels is not None:
            return Decoded(pixels, portable=data)
    return decode_any(data, options)


def _from_array(data: bytes, options: DecodeOptions) -> Decoded:
    values = decode_npy(data)
    if values.ndim < 2 or values.shape[2:] not in ((), (3,)) or not values.size:
        raise SampleError(f"its array is {values.dtype} {values.shape}, not uint8 (H, W, 3)")
    is_pixels = values.dtype == np.uint8 and values.ndim == 3
    return Decoded(values) if is_pixels else from_values(values, options)


def framed(pixels: Pixels, frame: tuple[int, int] | None) -> Pixels:
    """Resize and crop an image to `frame`, (height, width), if there is one."""
    return _cover(pixels, *frame) if frame and pixels.shape[:2] != frame else pixels


def crop_corner(pixels: Pixels, height: int, width: int) -> tuple[int, int]:
    """The top and left of the centre crop, in the image as it is resized to cover the frame."""
    rows, columns = covering_size(pixels, height, width)
    return round((rows - height) / 2), round((columns - width) / 2)


def _cover(pixels: Pixels, height: int, width: int) -> Pixels:
    """Resize to just cover the frame, then crop the centre, rounding as the loader does."""
    rows, columns = covering_size(pixels, height, width)
    top, left = crop_corner(pixels, height, width)
    resized = Image.fromarray(pixels).resize((columns, rows), Image.Resampling.BICUBIC)
    return np.asarray(resized.crop((left, top, left + width, top + height)))
