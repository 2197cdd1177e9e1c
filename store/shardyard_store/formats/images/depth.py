"""Bringing values of any depth to 8 bits.

A file says how many bits it stores, but not how many its values use: a 12-bit camera writes 16, and
`datasets` stores an array of 0..255 in 32. So unless the range is given, it is taken to be the
smallest usual one that holds the image's values.
"""

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from shardyard_store.errors import SampleError

Values = npt.NDArray[Any]
"""An image's values as its file holds them: (height, width), or (height, width, channels)."""
PixelRange = tuple[float, float]
"""The values that stand for black and for white."""

_INTEGER_MAXIMA = (255, 1023, 4095, 65535)
_OVERSHOOT = 0.1
"""How far floats may leave their range, as they do after resampling."""
DARK = 16
"""An 8-bit image with no value above this looks black."""


class Scaled(NamedTuple):
    values: npt.NDArray[np.uint8]
    assumed_max: int | None = None
    """The value that was taken for white, if that was a guess."""


def to_8_bits(values: Values, pixel_range: PixelRange | None = None) -> Scaled:
    """Scale `values`, which have no alpha. Raises SampleError if their range cannot be told."""
    if values.dtype == np.uint8:
        return Scaled(values)
    if values.dtype.kind not in "iuf":
        raise SampleError(f"the image's values are {values.dtype}, not integers or floats")
    if pixel_range:
        return Scaled(_scale(values, *pixel_range))
    low, high = values.min().item(), values.max().item()
    if low == high == 0:
        return Scaled(values.astype(np.uint8))
    is_float = values.dtype.kind == "f"
    if not (white := _float_max(values, low, high) if is_float else _integer_max(low, high)):
        found = f"range from {low:g} to {high:g}" if np.isfinite(high - low) else "hold NaN or inf"
        raise SampleError(
            f"the image's {values.dtype.name} values {found}, which fits neither 0..1 nor 8 to 16 "
            "bits; leave out any normalisation, or set `pixel_range: [black, white]` in `params`"
        )
    if white == 1:
        return Scaled((values.clip(0, 1) * 255).round().astype(np.uint8), white)
    whole = values.astype(np.float32).clip(0, white) if is_float else values
    scaled = (whole.astype(np.uint16) >> (white.bit_length() - 8)).astype(np.uint8)
    # Integers of 16 bits, and floats of 0..255, are read that way by convention.
    is_usual = white == 255 if is_float else white == 65535 and not _is_dim(scaled)
    return Scaled(scaled, None if is_usual else white)


def _is_dim(scaled: Values) -> bool:
    """Whether nearly all values fit 14 of their 16 bits, as with such a camera or a hot pixel."""
    return bool(100 * np.count_nonzero(scaled >= 64) <= scaled.size)


def _integer_max(low: float, high: float) -> int | None:
    return next((white for white in _INTEGER_MAXIMA if low >= 0 and high <= white), None)


def _float_max(values: Values, low: float, high: float) -> int | None:
    if not low >= -_OVERSHOOT * high:
        return None
    if high <= 1 + _OVERSHOOT:
        return 1 if high * 255 > 0.5 else None
    if high <= DARK and (values != values.round()).any():  # whole numbers may be a mask's classes
        return None
    return _integer_max(0, high / (1 + _OVERSHOOT))


def _scale(values: Values, black: float, white: float) -> npt.NDArray[np.uint8]:
    above_black = np.nan_to_num(values.astype(np.float64).clip(black, white) - black)
    if values.dtype.kind == "f" or white - black < 255:
        scaled: Values = (above_black * 255 / (white - black)).round()
    else:  # 256 equal steps, so that 0..4095 gives what dropping four bits gives
        scaled = above_black * 256 // (white - black + 1)
    return scaled.astype(np.uint8)
