"""What a sample's members mean: which is its image, label or text, and how they are decoded."""

from collections.abc import Container
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardyard_store.errors import SampleError
from shardyard_store.formats.images.decoding import Pixels
from shardyard_store.formats.npy import decode_npy
from shardyard_store.formats.tar.index import IMAGE_SUFFIXES


def find_image(suffixes: Container[str]) -> str | None:
    """Return the suffix of the image among a sample's members, or None if it has no image."""
    for suffix in IMAGE_SUFFIXES:
        if suffix in suffixes:
            return suffix
    return None


def default_roles(suffixes: Container[str], *, multilabel: bool = False) -> dict[str, str]:
    """Map `label` and `text` to the suffixes that hold them, leaving out any that is absent.

    In most tars `npy` is an embedding, so it is the label only in a multilabel dataset.
    """
    roles = {"label": "npy" if multilabel else "cls", "text": "txt"}
    return {role: suffix for role, suffix in roles.items() if suffix in suffixes}


def decode_label(member: bytes) -> int | NDArray[Any]:
    """Decode a class number, or a multilabel vector in NumPy's format.

    Raises ValueError for a malformed number, and SampleError for a malformed vector.
    """
    if member.startswith(b"\x93NUMPY"):
        return decode_npy(member)
    if not -(1 << 63) <= (number := int(member)) < 1 << 63:
        raise ValueError("it does not fit 64 bits")
    return number


def decode_raw_pixels(member: bytes, what: str = "array") -> Pixels:
    """Return a read-only view of an image that is stored decoded. `what` names it in an error."""
    pixels = decode_npy(member)
    if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,) or not pixels.size:
        raise SampleError(f"its {what} is {pixels.dtype} {pixels.shape}, not uint8 (H, W, 3)")
    return pixels
