"""The colours of the pictures. Those for data stay apart for colour-blind eyes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
from PIL import ImageColor

PAPER, PANEL, RULE, INK, FAINT = "#ffffff", "#f5f6f8", "#dde1e6", "#1c2330", "#5f6b7a"
BLUE, ORANGE, PALE_BLUE, NO_VALUE = "#2f6fb5", "#e0641b", "#b9d2ec", "#a9adb3"
SERIES = (
    *(BLUE, ORANGE, "#009e73", "#cc79a7", "#e6b400"),
    *("#56b4e9", "#7b4fb0", "#8c5a3c", "#444b55", "#9bbb3a"),
)

RISING = (  # nine stops of viridis
    *("#440154", "#472d7b", "#3b528b", "#2c728e", "#21918c"),
    *("#28ae80", "#5ec962", "#addc30", "#fde725"),
)
AROUND_ZERO = ("#1d4f91", "#4a90c4", "#b3d3e6", "#fbfaf7", "#f6bfa2", "#d8654d", "#96152b")


def coloured(
    values: npt.NDArray[Any], low: float, high: float, stops: Sequence[str]
) -> npt.NDArray[np.uint8]:
    """RGB, with `NO_VALUE` for what is not finite."""
    known = np.isfinite(values)
    shares = (np.where(known, values, low).astype(np.float64) - low) / (high - low)
    at, table = np.linspace(0, 1, len(stops)), np.array([ImageColor.getrgb(s) for s in stops])
    pixels = np.stack([np.interp(shares, at, channel) for channel in table.T], axis=-1)
    pixels[~known] = ImageColor.getrgb(NO_VALUE)
    return np.asarray(pixels.round(), np.uint8)


def scale_for(values: npt.NDArray[Any]) -> tuple[float, float, Sequence[str]]:
    """The ends and the colours that suit these values. The outer hundredths are clipped."""
    known = values[np.isfinite(values)].astype(np.float64)
    if not known.size:
        return 0, 1, RISING
    low, high = map(float, np.percentile(known, [1, 99]))
    if low == high:
        low, high = widened(float(known.min()), float(known.max()))
    if min(-low, high) > 0.25 * max(-low, high):
        return -max(-low, high), max(-low, high), AROUND_ZERO
    return low, high, RISING


def widened(low: float, high: float) -> tuple[float, float]:
    """A range that has some width."""
    if high - low > 1e-9 * abs(high):
        return low, high
    half = abs(low) / 10 or 1
    return low - half, high + half
