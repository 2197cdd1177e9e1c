"""The charts that several previews share. They accept any numbers, even NaN and infinity."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import PolyCollection
from matplotlib.colors import Normalize
from matplotlib.ticker import MaxNLocator

from shardyard_assets.previews.page import Box
from shardyard_assets.previews.style import BLUE, MISSING, SERIES

Array = npt.NDArray[Any]
ROUND_STEPS = (1, 2, 5, 10)
Y_LABEL_WIDTH, COLOUR_BAR_HEIGHT = 34, 26
_MAX_POINTS = 600
_MAX_MAGNITUDE = 1e150  # squares and differences of smaller values are still finite


def format_number(value: float) -> str:
    """Write at least three significant digits, with no exponent for ordinary magnitudes."""
    return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value + 0.0:.3g}"


def plottable(values: Any) -> Array:
    """The values as float64, with NaN for each that is infinite or too large to plot."""
    floats = np.asarray(values, np.float64)
    return np.where(np.abs(floats) < _MAX_MAGNITUDE, floats, np.nan)


def chart_axes(box: Box, x_label: str = "", *, integer_x: bool = False) -> Axes:
    """Add axes to the box, leaving space for their labels."""
    area = box.inset(left=Y_LABEL_WIDTH, right=4, bottom=28)
    axes = area.axes()
    axes.set_xlabel(x_label)
    axes.grid(axis="y")
    axes.locator_params("y", nbins=max(4, int(area.height / 24)), steps=ROUND_STEPS)
    axes.locator_params("x", nbins=int(area.width / 36), steps=ROUND_STEPS)
    if integer_x:
        axes.locator_params("x", integer=True, min_n_ticks=1)
    return axes


def bars(axes: Axes, x: Array, width: float, low: Any, high: Any, colour: str = BLUE) -> None:
    """Like `Axes.bar`, but as one artist, which stays quick for thousands of bars."""
    low, high = np.broadcast_arrays(plottable(low), plottable(high))
    left, right = x - 0.42 * width, x + 0.42 * width
    corners = np.array([(left, low), (left, high), (right, high), (right, low)]).transpose(2, 0, 1)
    outline = 0.5 if len(x) > 100 else 0  # bars thinner than a pixel would fade
    collection = PolyCollection(list(corners), color=colour, linewidth=outline, snap=False)
    collection.sticky_edges.y.append(0)
    axes.add_collection(collection)
    axes.margins(0.02, 0.08)


def histogram(box: Box, values: Any, label: str, *, integer: bool = False) -> tuple[Axes, float]:
    """Draw the percentage of values in each bin. Return the axes and the width of a bin."""
    known = _known(values)
    low, high = _range(known)
    edges = np.linspace(low, high, int(np.clip(2 * math.sqrt(known.size), 8, 40)) + 1)
    if integer and known.size and max(-low, high) < 2**40:
        step = math.ceil((known.max() - known.min() + 1) / max(20, len(edges)))
        edges = np.arange(known.min() - 0.5, known.max() + step, step)
    percentages = 100 * np.histogram(known, edges)[0] / max(1, known.size)
    axes, width = chart_axes(box, label, integer_x=integer), float(edges[1] - edges[0])
    bars(axes, edges[:-1] + width / 2, width, 0, percentages)
    axes.set_ylim(0, 1.12 * percentages.max() or 1)
    return axes, width


def curves(box: Box, series: Sequence[Array], label: str) -> None:
    """Plot each series against its indices. A value that is not finite leaves a gap."""
    longest = max(map(len, series))
    axes, step = chart_axes(box, label, integer_x=True), math.ceil(longest / _MAX_POINTS)
    for values, colour in zip(series, SERIES, strict=False):
        x, y = range(0, len(values), step), plottable(values[::step])
        gaps = np.isnan(np.pad(y, 1, constant_values=np.nan))
        dots = gaps[:-2] & gaps[2:] | (longest <= 16)  # a value between two gaps has no line
        axes.plot(x, y, ".-", color=colour, markevery=dots.tolist(), markersize=5)
    axes.set_xlim(np.array([-0.02, 1.02]) * max(1, longest - 1))


def heat_maps(box: Box, maps: Array) -> None:
    """Draw up to six 2-D arrays on one colour scale, each with its first row at the top."""
    _, height, width = maps.shape
    maps = plottable(maps[:6, :: math.ceil(height / 400), :: math.ceil(width / 800)])
    colours = colour_bar(box.inset(left=10, right=10), maps)
    columns = 2 if len(maps) == 4 else min(3, len(maps))
    cells = box.inset(bottom=COLOUR_BAR_HEIGHT + 6).split(columns, math.ceil(len(maps) / columns))
    for cell, values in zip(cells, maps, strict=False):
        cell.image(values, stretch=len(maps) == 1, **colours)


def colour_bar(box: Box, values: Array) -> dict[str, Any]:
    """Choose a colour scale for the values, and draw it along the bottom of the box.

    The scale spans the 1st to the 99th percentile. It is centred on zero if both signs are common.
    Return it as the arguments `cmap` and `norm`.
    """
    known = _known(values)
    low, high = np.percentile(known, [1, 99]) if known.size else (0, 1)
    if low == high:
        low, high = _range(known)
    name, reach = "viridis", max(-low, high)
    if min(-low, high) > reach / 4:
        name, low, high = "RdBu_r", -reach, reach
    # matplotlib made its colour maps on import, with as many levels as the user's settings said.
    cmap = colormaps[name].resampled(256).with_extremes(bad=MISSING)
    scale = ScalarMappable(Normalize(low, high), cmap)
    area = box.inset(top=box.height - COLOUR_BAR_HEIGHT, bottom=COLOUR_BAR_HEIGHT - 8)
    ticks = MaxNLocator(int(area.width / 40), steps=ROUND_STEPS)
    box.figure.colorbar(scale, area.axes(), orientation="horizontal", ticks=ticks)
    return {"cmap": cmap, "norm": scale.norm}


def _known(values: Any) -> Array:
    floats = plottable(values)
    return np.asarray(floats[~np.isnan(floats)])


def _range(values: Array) -> tuple[float, float]:
    """The least and the greatest value, moved apart if they are nearly equal."""
    low, high = (float(values.min()), float(values.max())) if values.size else (0.0, 1.0)
    if high - low > 1e-12 * abs(high):
        return low, high
    margin = abs(low) / 10 or 1
    return low - margin, high + margin
