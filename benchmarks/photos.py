"""Synthetic image datasets: random crops of photographs from scikit-learn and scikit-image."""

import io
from collections.abc import Iterable, Iterator, Mapping
from importlib import metadata
from itertools import cycle, islice, repeat
from pathlib import Path

import numpy as np
from PIL import Image

from shardyard_store.formats.tar.writer import TarWriter

_PHOTOS = {
    "scikit-learn": ("sklearn/datasets/images", "china.jpg flower.jpg"),
    "scikit-image": (
        "skimage/data",
        "astronaut.png chelsea.png coffee.png hubble_deep_field.jpg ihc.png motorcycle_left.png "
        "rocket.jpg",
    ),
}
_IMAGENET_SIZES = [
    *[(500, 375)] * 4,
    *[(375, 500), (500, 333), (333, 500), (500, 500), (640, 480), (400, 300)],
]


def crops(count: int, width: int, height: int) -> Iterator[Image.Image]:
    return _crops(repeat((width, height), count))


def like_imagenet(count: int) -> list[bytes]:
    """JPEGs of quality 95, in several sizes near 500x375."""
    return [as_jpeg(each, 95) for each in _crops(islice(cycle(_IMAGENET_SIZES), count))]


def _crops(sizes: Iterable[tuple[int, int]]) -> Iterator[Image.Image]:
    """Each has at least 0.7 of the side of the largest crop that its photograph allows."""
    photos = [
        Image.open(str(metadata.distribution(package).locate_file(f"{folder}/{name}")))
        for package, (folder, names) in _PHOTOS.items()
        for name in names.split()
    ]
    random = np.random.default_rng(0)
    for (width, height), photo in zip(sizes, cycle(photos), strict=False):
        zoom = random.uniform(0.7, 1) * min(photo.height / height, photo.width / width)
        rows, columns = zoom * height, zoom * width
        left, top = random.uniform(0, photo.width - columns), random.uniform(0, photo.height - rows)
        box = (left, top, left + columns, top + rows)
        yield photo.resize((width, height), Image.Resampling.BICUBIC, box).convert("RGB")


def as_jpeg(image: Image.Image, quality: int = 90) -> bytes:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=quality)
    return file.getvalue()


def numbered(jpeg: bytes, number: int) -> bytes:
    """With a comment, so that copies of one picture are no duplicates."""
    return jpeg[:2] + b"\xff\xfe\x00\x0a" + b"%08d" % number + jpeg[2:]


def write_tars(folder: Path, samples: Iterable[Mapping[str, bytes]], per_tar: int) -> Path:
    folder.mkdir(parents=True)
    numbered = enumerate(samples)
    while run := list(islice(numbered, per_tar)):
        with open(folder / f"{run[0][0] // per_tar:05d}.tar", "wb") as file:
            tar = TarWriter(file)
            for number, members in run:
                tar.add(f"{number:09d}", members)
            tar.finish()
    return folder
