"""Iterating over Python datasets, and converting the images that they yield."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from shardyard_assets.recipes.images.sources.labels import to_python
from shardyard_store.errors import SampleError, UsageError
from shardyard_store.formats.images.decoding import Pixels, pixels_of


def iterate(dataset: Any) -> Iterator[Any]:
    """Iterate once over a dataset, in this process. It need not raise IndexError at its end."""
    if hasattr(dataset, "__iter__") and not isinstance(dataset, str | bytes | Mapping):
        items: Iterator[Any] = iter(dataset)
        return items
    if (
        hasattr(dataset, "__getitem__")
        and hasattr(dataset, "__len__")
        and not isinstance(dataset, str | bytes)
    ):
        return (dataset[index] for index in range(len(dataset)))
    raise UsageError(
        f"A dataset must be iterable, or have a length and items: got {dataset!r:.60}."
    )


def names_of(dataset: Any, attribute: str) -> list[str]:
    """A dataset's `classes` or `templates`. ImageNet gives each class as a tuple of synonyms."""
    values: Iterable[Any] = to_python(getattr(dataset, attribute, None)) or ()
    if isinstance(values, str):
        values = [values]
    return [str(each[0] if isinstance(each, list) else each) for each in values]


def as_image(value: Any) -> bytes | Path | Pixels:
    """Convert a value to encoded bytes, a file path, or a copy of its pixels."""
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if isinstance(value, str | os.PathLike):
        return Path(value)
    if isinstance(value, Mapping) and (value.get("bytes") or value.get("path")):
        return as_image(value.get("bytes") or value["path"])
    if not isinstance(value, Image.Image):
        value = _from_array(value)
    try:
        pixels = pixels_of(value)
    except Exception as error:  # Pillow decodes lazily, and its plugins raise nearly any type
        raise SampleError(f"the image is truncated or corrupt ({error})") from error
    if not pixels.size:
        raise SampleError("the image has no pixels")
    return pixels


def _from_array(value: Any) -> Image.Image:
    """Convert a NumPy array (channels last) or a torch tensor (channels first) to an image."""
    is_tensor = hasattr(value, "detach")
    if not is_tensor and not isinstance(value, np.ndarray):
        raise SampleError(f"its image is a {type(value).__name__}, not a picture, bytes or a path")
    array = value.detach().cpu().numpy() if is_tensor else value
    if array.ndim == 3:
        first, last = (array.shape[axis] in (1, 3, 4) for axis in (0, 2))
        array = np.moveaxis(array, 0, 2) if first and (is_tensor or not last) else array
        array = array[..., 0] if array.shape[2] == 1 else array
    if array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)) or not array.size:
        raise SampleError(f"its array has the shape {tuple(value.shape)}, which is no image's")
    if array.dtype.kind == "f":
        if not (array.min() >= 0 and array.max() <= 1):
            raise SampleError("its values are not within 0..1; leave out any normalisation")
        array = (array * 255).round().astype(np.uint8)
    elif array.dtype == np.uint16:
        array = (array >> 8).astype(np.uint8)
    elif array.dtype not in (np.uint8, np.bool_):
        raise SampleError(f"its array is {array.dtype}; give uint8, uint16, or floats in 0..1")
    return Image.fromarray(np.ascontiguousarray(array))
