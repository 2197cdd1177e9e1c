"""Decoding a view's PNGs: depth in millimetres, and segmentations with a colour per class."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

import numpy as np
import numpy.typing as npt

from shardyard_store.errors import SampleError

Ids = npt.NDArray[np.int16]
PixelIndices = npt.NDArray[np.intp]
"""Flat indices of pixels, in row-major order."""

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_MAX_PIXELS = 1 << 27


class ClassImage(Protocol):
    """A segmentation, read as class ids."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def take(self, pixels: PixelIndices, /) -> Ids:
        """The class id of each of these pixels, or -1 for an unknown colour."""


@dataclass(frozen=True)
class _Segmentation:
    """Maps colours to classes only for the pixels that are read, which are a few percent."""

    shape: tuple[int, int]
    colours: npt.NDArray[np.uint8]
    table: npt.NDArray[np.uint8]

    def take(self, pixels: PixelIndices, /) -> Ids:
        flat, first = self.colours.reshape(-1), pixels * self.colours.shape[1]
        red, green, blue = (flat[channel:].take(first).astype(np.int32) for channel in range(3))
        ids: Ids = self.table.take(red << 16 | green << 8 | blue).astype(np.int16) - 1
        return ids


def read_classes(data: bytes, name: str, palette: Sequence[int]) -> ClassImage:
    image = _decode(data, name)
    if image.dtype != np.uint8:
        raise SampleError(f"{name} has 16 bits a channel, and class colours have 8")
    if image.shape[2] < 3:
        image = image[..., [0, 0, 0]]
    height, width, channels = image.shape
    return _Segmentation(
        (height, width), image.reshape(-1, channels), _colour_table(tuple(palette))
    )


def read_depth(data: bytes, name: str) -> npt.NDArray[np.uint16]:
    image = _decode(data, name)
    if image.dtype != np.uint16 or image.shape[2] > 2:
        raise SampleError(f"{name} is not 16-bit grey, as depth must be")
    return np.ascontiguousarray(image[..., 0])


def _decode(data: bytes, name: str) -> npt.NDArray[Any]:
    from imagecodecs import png_decode  # nearly twice as fast as Pillow into an array

    try:
        if not data.startswith(_SIGNATURE):
            raise ValueError("it is no PNG")
        width, height = struct.unpack_from(">II", data, 16)
        if width * height > _MAX_PIXELS:
            raise ValueError(f"it claims {width} by {height} pixels")
        return np.atleast_3d(png_decode(data))
    except (ValueError, RuntimeError, struct.error) as error:
        raise SampleError(f"{name} cannot be decoded: {error}") from error


@cache
def _colour_table(palette: tuple[int, ...]) -> npt.NDArray[np.uint8]:
    """A lookup table from 0xRRGGBB to the class id plus one. Its unused pages take no memory."""
    table = np.zeros(1 << 24, np.uint8)
    for number, colour in reversed([*enumerate(palette, 1)]):  # the first class with a colour wins
        table[colour] = number
    return table
