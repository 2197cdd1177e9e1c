"""Synthetic pictures, of one coloured shape each: as class folders, or as tars."""

import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from shardyard_store.formats.tar.writer import TarWriter

_SHAPES = ("circle", "square", "triangle")
_COLOURS = ("red", "green", "blue", "orange", "purple")
_SIDE = 64


def write_shapes(folder: Path) -> None:
    """Write class folders, with 120 images in `train` and 30 in `test`."""
    for number in range(150):
        image, _, shape = _draw(number)
        path = folder / ("train" if number < 120 else "test") / shape / f"{number:04d}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(image)


def write_tars(folder: Path) -> None:
    """Write two pools of captioned images, in tars of uneven sizes."""
    first = 0
    for pool, counts in {"web": (100, 60, 32), "curated": (40, 24)}.items():
        (folder / pool).mkdir(parents=True, exist_ok=True)
        for index, count in enumerate(counts):
            with open(folder / pool / f"{index:05d}.tar", "wb") as file:
                tar = TarWriter(file)
                for number in range(first, first := first + count):
                    image, colour, shape = _draw(number)
                    tar.add(f"{number:06d}", {"jpg": image, "txt": f"{shape} in {colour}".encode()})
                tar.finish()


def _draw(number: int) -> tuple[bytes, str, str]:
    rng = np.random.default_rng(number)
    shape, colour = _SHAPES[number % len(_SHAPES)], _COLOURS[rng.integers(len(_COLOURS))]
    image = Image.fromarray(rng.integers(225, 256, (_SIDE, _SIDE, 3), dtype=np.uint8))
    x, y, radius = rng.integers([22, 22, 10], [42, 42, 20]).tolist()
    pen = ImageDraw.Draw(image)
    if shape == "circle":
        pen.ellipse((x - radius, y - radius, x + radius, y + radius), colour)
    else:
        pen.regular_polygon((x, y, radius), 4 if shape == "square" else 3, fill=colour)
    image.save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue(), colour, shape
