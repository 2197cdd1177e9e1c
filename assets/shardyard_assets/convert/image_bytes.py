"""Transforms that turn a dataset's images into encoded bytes."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from shardyard_assets.recipes.images.sources.python.values import as_image
from shardyard_store.errors import UsageError, nearest_hint
from shardyard_store.formats.images.decoding import Pixels, decode_image
from shardyard_store.formats.images.encoding import encode_pixels
from shardyard_store.io.source_files import unreadable_error

Format = Literal["webp", "png", "jpg"]
_FORMATS: dict[str, Format] = {"webp": "webp", "png": "png", "jpg": "jpg", "jpeg": "jpg"}


def checked_format(image_format: str, *other_names: str) -> Format:
    """Validate a format's name. The error also suggests `other_names`, which the caller handles."""
    name = str(image_format).lower().lstrip(".")
    if name not in _FORMATS:
        hint = nearest_hint(name, ["webp", "png", "jpg", *other_names])
        raise UsageError(f"There is no image format '{image_format}'. {hint}")
    return _FORMATS[name]


@dataclass(frozen=True)
class ImageEncoder:
    """Encodes images. It is a class so that a dataset with this transform can be pickled."""

    image_format: Format

    def __call__(self, image: Any) -> bytes:
        return self.encode(as_image(image))

    def encode(self, image: bytes | Path | Pixels) -> bytes:
        if isinstance(image, Path):
            image = path_to_bytes(image)
        pixels = decode_image(image) if isinstance(image, bytes) else image
        return encode_pixels(pixels, self.image_format)[1]


def PIL_to_bytes(image_format: str) -> ImageEncoder:
    """A transform that encodes an image as lossless `webp`, `png` or `jpg`, upright and in RGB."""
    return ImageEncoder(checked_format(image_format))


def path_to_bytes(filepath: str | os.PathLike[str]) -> bytes:
    """A transform that copies an image's file."""
    try:
        with open(filepath, "rb", buffering=0) as file:
            return file.readall()
    except OSError as error:
        raise unreadable_error(os.fspath(filepath), error) from error
