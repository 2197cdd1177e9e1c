"""Synthetic image datasets: random crops of the two photographs that scikit-learn ships."""

import io
from collections.abc import Iterable, Iterator, Mapping
from importlib import resources
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image

from shardyard_store.formats.tar.writer import TarWriter


def crops(count: int, width: int, height: int) -> Iterator[Image.Image]:
    """Each covers half to all of its photograph's height."""
    folder = resources.files("sklearn.datasets.images")
    photos = [
        Image.open(io.BytesIO(folder.joinpath(name).read_bytes())).convert("RGB")
        for name in ("china.jpg", "flower.jpg")
    ]
    random = np.random.default_rng(0)
    for number in range(count):
        photo = photos[number % 2]
        rows = random.uniform(0.5, 1) * photo.height
        columns = rows * width / height
        left, top = random.uniform(0, photo.width - columns), random.uniform(0, photo.height - rows)
        box = (left, top, left + columns, top + rows)
        yield photo.resize((width, height), Image.Resampling.BICUBIC, box)


def as_jpeg(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=90)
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
