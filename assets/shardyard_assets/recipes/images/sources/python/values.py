"""Iterating over Python datasets, and converting the images that they yield."""

import io
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from shardyard_assets.recipes.images.sources.labels import to_python
from shardyard_store.errors import SampleError, UsageError
from shardyard_store.formats.images.any_format import (
    DEFAULT_OPTIONS,
    Pixels,
    from_values,
    values_of,
)
from shardyard_store.formats.images.decoding import warn_of_guessed_range
from shardyard_store.formats.images.depth import Values
from shardyard_store.formats.images.stable_png import stable_png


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
    image = _file_or_values(value)
    if not isinstance(image, np.ndarray):
        return image
    decoded = from_values(image, DEFAULT_OPTIONS)
    if decoded.assumed_max not in (None, 1):  # an array in 0..1 follows a convention
        warn_of_guessed_range(decoded.assumed_max)
    return decoded.pixels


def as_source_image(value: Any, *, has_pixel_range: bool) -> bytes | Path:
    """Convert a value to a file path, or to bytes that the `images` recipe decodes.

    Deep values are passed on in NumPy's format, so that the recipe scales them and reports any
    guess. Those that follow a convention, as floats in 0..1 do, are scaled here to save space.
    """
    image = _file_or_values(value)
    if not isinstance(image, np.ndarray):
        return image
    if not has_pixel_range or image.dtype in (np.uint8, np.bool_):
        with suppress(SampleError):
            if (decoded := from_values(image, DEFAULT_OPTIONS)).assumed_max in (None, 1):
                return stable_png(decoded.pixels)
    np.save(file := io.BytesIO(), np.ascontiguousarray(image))
    return file.getvalue()


def _file_or_values(value: Any) -> bytes | Path | Values:
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if isinstance(value, str | os.PathLike):
        return Path(value)
    if isinstance(value, Mapping) and (value.get("bytes") or value.get("path")):
        return _file_or_values(value.get("bytes") or value["path"])
    if not isinstance(value, Image.Image):
        return _array_values(value)
    try:
        values = values_of(value)
    except Exception as error:  # Pillow decodes lazily, and its plugins raise nearly any type
        raise SampleError(f"the image is truncated or corrupt ({error})") from error
    if not values.size:
        raise SampleError("the image has no pixels")
    return values


def _array_values(value: Any) -> Values:
    """The grey or RGB values of a NumPy array (channels last) or a tensor (channels first)."""
    is_tensor = hasattr(value, "detach")
    if not is_tensor and not isinstance(value, np.ndarray):
        raise SampleError(f"its image is a {type(value).__name__}, not a picture, bytes or a path")
    if is_tensor and str(value.dtype) == "torch.bfloat16":  # NumPy has no such type
        value = value.float()
    array: Values = value.detach().cpu().numpy() if is_tensor else np.asarray(value)
    if array.ndim == 3:
        first, last = (array.shape[axis] in (1, 3, 4) for axis in (0, 2))
        array = np.moveaxis(array, 0, 2) if first and (is_tensor or not last) else array
        array = array[..., 0] if array.shape[2] == 1 else array
    if array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)) or not array.size:
        raise SampleError(f"its array has the shape {tuple(value.shape)}, which is no image's")
    if array.dtype.kind not in "biuf":
        raise SampleError(f"its array is {array.dtype}; give integers or floats")
    return array[..., :3] if array.ndim == 3 else array
