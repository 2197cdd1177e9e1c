"""Which part of an image a sample shows: arithmetic on sizes and seeds, with no pixel read."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from shardyard_loaders.sampling.order import draw
from shardyard_store.formats.images.decoding import covering_shape

Shape = tuple[int, int]
"""A height and a width."""

_TOP, _LEFT, _FLIP, _ATTEMPTS = range(4)  # counters in a sample's random sequence
_MAX_ATTEMPTS = 10


class Box(NamedTuple):
    top: int
    left: int
    height: int
    width: int

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.top + self.height), slice(self.left, self.left + self.width)

    def reduced(self, factor: int) -> "Box":
        """Return the nearest box in an image that is `factor` times smaller."""
        edges = (self.top, self.left, self.top + self.height, self.left + self.width)
        top, left, bottom, right = ((edge + factor // 2) // factor for edge in edges)
        return Box(top, left, bottom - top, right - left)


class Window(NamedTuple):
    """Take `source` of an image, resize that to `resized`, and keep `kept` of the result."""

    source: Box
    resized: Shape
    kept: Box


def is_flipped(seed: int) -> bool:
    return bool(draw(seed, _FLIP) & 1)


def covering_window(
    image: Shape, size: Shape, seed: int | None, cover: Shape | None = None
) -> Window:
    """Resize the whole image to just cover `cover`, by default `size`, and crop it to `size`.

    The crop is drawn, or central with no seed.
    """
    rows, columns = covering_shape(image, *(cover or size))
    top, left = _corner(rows - size[0], columns - size[1], seed)
    return Window(Box(0, 0, *image), (rows, columns), Box(top, left, *size))


def _corner(spare_rows: int, spare_columns: int, seed: int | None) -> tuple[int, int]:
    if seed is None:
        return round(spare_rows / 2), round(spare_columns / 2)
    return draw(seed, _TOP) % (spare_rows + 1), draw(seed, _LEFT) % (spare_columns + 1)


@dataclass(frozen=True)
class RandomResized:
    """The distribution of torchvision's `RandomResizedCrop`."""

    scale: tuple[float, float]
    """The bounds of a box's share of the image's area, which is uniform."""
    ratio: tuple[float, float]
    """The bounds of its width over its height, which is log-uniform."""

    def window(self, image: Shape, size: Shape, seed: int) -> Window:
        return Window(self._box(*image, seed), size, Box(0, 0, *size))

    def _box(self, rows: int, columns: int, seed: int) -> Box:
        (least, most), (narrowest, widest) = self.scale, self.ratio
        for attempt in range(_MAX_ATTEMPTS):
            high, low = divmod(draw(seed, _ATTEMPTS + attempt), 1 << 32)
            area = rows * columns * (least + (most - least) * high / (1 << 32))
            ratio = narrowest * (widest / narrowest) ** (low / (1 << 32))
            height, width = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < height <= rows and 0 < width <= columns:
                return Box(*_corner(rows - height, columns - width, seed), height, width)
        # No draw fitted, so take the largest central box of an allowed ratio.
        height = max(1, min(rows, round(columns / narrowest)))
        width = max(1, min(columns, round(rows * widest)))
        return Box((rows - height) // 2, (columns - width) // 2, height, width)
