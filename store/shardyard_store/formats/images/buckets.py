"""Aspect ratio buckets: the rule by which `Images` and the `posteriors` recipe size an image."""

from collections.abc import Sequence
from fractions import Fraction
from numbers import Integral
from typing import Any

import numpy as np
import numpy.typing as npt

from shardyard_store.errors import UsageError

Bucket = tuple[int, int]
"""A height and a width."""


def parse_buckets(given: Any) -> list[Bucket]:
    """Validate a list of (height, width). Raises UsageError, which is a ValueError."""
    pairs = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(pairs, list | tuple) or not pairs or not all(map(_is_bucket, pairs)):
        raise UsageError(
            "buckets must be a list of (height, width) in whole pixels, such as "
            f"[(1024, 1024), (832, 1216)]; not {given!r:.80}."
        )
    by_ratio: dict[Fraction, Bucket] = {}
    for bucket in ((int(height), int(width)) for height, width in pairs):
        if (ratio := Fraction(*bucket)) in by_ratio:
            raise UsageError(
                f"The buckets {by_ratio[ratio]} and {bucket} have the same aspect ratio, so the "
                "second would get no image. Remove one. For two resolutions, make two datasets."
            )
        by_ratio[ratio] = bucket
    return list(by_ratio.values())


def nearest_buckets(
    heights: npt.ArrayLike, widths: npt.ArrayLike, buckets: Sequence[Bucket]
) -> npt.NDArray[np.unsignedinteger[Any]]:
    """For each image, the number of the bucket of nearest log aspect ratio. A tie takes the first.

    An image whose size is unknown, given as 0 or NaN, takes bucket 0.
    """
    rows, columns = np.asarray(heights, np.float64), np.asarray(widths, np.float64)
    nearest = np.zeros(rows.shape, np.min_scalar_type(len(buckets)))
    least = np.full(rows.shape, np.inf)
    for number, (height, width) in enumerate(buckets):
        # This is exp(|log a - log b|). Unlike a logarithm, it is rounded alike on every machine.
        one, other = rows * width, columns * height
        with np.errstate(divide="ignore", invalid="ignore"):
            distance = np.maximum(one, other) / np.minimum(one, other)
        nearest[distance < least] = number
        least = np.fmin(least, distance)
    return nearest


def bucket_name(bucket: Bucket) -> str:
    return f"{bucket[0]}x{bucket[1]}"


def _is_bucket(pair: object) -> bool:
    return (
        isinstance(pair, list | tuple)
        and len(pair) == 2
        and all(isinstance(n, Integral) and not isinstance(n, bool) and int(n) > 0 for n in pair)
    )
