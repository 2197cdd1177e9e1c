"""Axes, and the few kinds of chart that previews are made of."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import numpy.typing as npt
from PIL import Image

from shardyard_assets.previews.canvas import Box, Canvas, Point, text_width
from shardyard_assets.previews.colours import (
    BLUE,
    FAINT,
    PANEL,
    RULE,
    SERIES,
    coloured,
    scale_for,
    widened,
)

Array = npt.NDArray[Any]
Range = tuple[float, float]
_TICK_SIZE = 10
_MOST_POINTS = 600
_LARGEST = 1e150  # squares and differences of such values are still finite


def figure(value: float) -> str:
    """Three significant digits or more, with no exponent for the usual sizes."""
    return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value + 0.0:.3g}"


def finite(values: Any) -> Array:
    flat = np.asarray(values, np.float64).reshape(-1)
    return np.asarray(flat[np.abs(flat) < _LARGEST])


def range_of(values: Any, margin: float = 0.05) -> Range:
    known = finite(values)
    low, high = widened(float(known.min()), float(known.max())) if known.size else (0.0, 1.0)
    return low - margin * (high - low), high + margin * (high - low)


def ticks(low: float, high: float, most: float, *, whole: bool = False) -> list[tuple[float, str]]:
    """Round values in the range, with just enough digits to tell them apart."""
    rough = (high - low) / max(4, most)
    power = 10.0 ** math.floor(math.log10(rough))
    step = max(next(k * power for k in (1, 2, 5, 10, 20) if k * power >= rough), whole)
    values = [n * step for n in range(math.ceil(low / step), math.floor(high / step + 1e-9) + 1)]
    unit, largest = math.floor(math.log10(step) + 1e-9), max(abs(low), abs(high))
    if 1e-3 <= largest < 1e6:
        return [(value, f"{value:,.{max(0, -unit)}f}") for value in values]
    digits = max(1, math.floor(math.log10(largest)) - unit + 1)
    return [(value, f"{value:.{digits}g}") for value in values]


def titled(canvas: Canvas, box: Box, title: str, detail: str = "") -> Box:
    """Write a panel's title, and return the room under it."""
    used = canvas.text((box.left, box.top + 7), title, size=13, most=box.width) + 8
    if detail and box.width - used > 30:
        canvas.text((box.left + used, box.top + 8), detail, FAINT, 11, most=box.width - used)
    return box.inset(top=22)


class Axes:
    """A plot inside `box`, with its ticks and the name of its x axis."""

    def __init__(
        self,
        canvas: Canvas,
        box: Box,
        x: Range,
        y: Range,
        label: str = "",
        *,
        whole: str = "",
        equal: bool = False,
    ) -> None:
        """`whole` names the axes that count things. With `equal`, both have one scale."""
        box = box.inset(top=3, right=4, bottom=30 if label else 16)
        rows = ticks(*y, box.height / 24, whole="y" in whole)
        room = max([30, *(text_width(text, _TICK_SIZE) + 6 for _, text in rows)])
        self.box = box = box.inset(left=room)
        if equal:
            per_point = max((x[1] - x[0]) / box.width, (y[1] - y[0]) / box.height)
            x, y = _around(x, per_point * box.width), _around(y, per_point * box.height)
            rows = ticks(*y, box.height / 24)
        self._x, self._y = x, y
        canvas.fill(box, PANEL)
        for value, text in rows:
            _, height = self.at(x[0], value)
            canvas.line([(box.left, height), (box.right, height)], RULE, 0.5)
            canvas.text((box.left - 4, height), text, FAINT, _TICK_SIZE, "rm")
        _x_ticks(canvas, box, x, ticks(*x, box.width / 42, whole="x" in whole))
        if label:
            canvas.text((box.middle[0], box.bottom + 24), label, FAINT, 11, "mm", box.width)

    def at(self, x: float, y: float) -> Point:
        """Values out of range stick to the edge."""
        across, up = (
            min(1, max(0, (float(value) - low) / (high - low)))
            for value, (low, high) in ((x, self._x), (y, self._y))
        )
        return self.box.left + across * self.box.width, self.box.bottom - up * self.box.height

    def bar(self, left: float, right: float, low: float, high: float) -> Box:
        box = Box(*self.at(left, high), *self.at(right, low))
        return box.inset(right=min(1, box.width / 6))


def histogram(
    canvas: Canvas, box: Box, values: Any, label: str = "", *, whole: bool = False
) -> tuple[Axes, float]:
    """In percent of the values. Also returns the width of a bin."""
    known = finite(values)
    low, high = range_of(known, 0)
    edges = np.linspace(low, high, int(np.clip(2 * math.sqrt(known.size), 8, 40)) + 1)
    if whole and known.size and max(-low, high) < 2**40:
        step = math.ceil((known.max() - known.min() + 1) / max(20, len(edges)))
        edges = np.arange(known.min() - 0.5, known.max() + step, step)
    shares = 100 * np.histogram(known, edges)[0] / max(1, known.size)
    top = 1.12 * shares.max() or 1
    axes = Axes(canvas, box, range_of(edges, 0.02), (0, top), label, whole="x" * whole)
    for (left, right), share in zip(pairwise(edges), shares, strict=True):
        if share:
            canvas.fill(axes.bar(left, right, 0, share), BLUE)
    return axes, float(edges[1] - edges[0])


def curves(canvas: Canvas, box: Box, series: Sequence[Array], label: str) -> None:
    """Each against its positions. A value that is not finite leaves a gap."""
    longest = max(map(len, series))
    span = range_of(np.concatenate(series))
    axes = Axes(canvas, box, (0, max(1, longest - 1)), span, label, whole="x")
    for values, colour in zip(series, SERIES, strict=False):
        at = np.arange(0, len(values), -(-longest // _MOST_POINTS) or 1)
        for run in np.split(at, np.flatnonzero(~np.isfinite(values[at]))):
            points = [axes.at(x, values[x]) for x in run if np.isfinite(values[x])]
            if len(points) > 1:
                canvas.line(points, colour, 1)
            for point in points if longest <= 16 or len(points) == 1 else ():
                canvas.dot(point, colour, 1.8)


def heat_maps(canvas: Canvas, box: Box, maps: Array) -> None:
    """Up to six, on one scale. Each one's first row is at its top."""
    maps = maps[:6, :: -(-maps.shape[1] // 400), :: -(-maps.shape[2] // 800)].astype(np.float64)
    maps[np.abs(maps) >= _LARGEST] = np.nan
    low, high, stops = scale_for(maps)
    columns = 2 if len(maps) == 4 else min(3, len(maps))
    width, height = (box.width + 4) / columns, (box.height - 28) / -(-len(maps) // columns)
    for at, values in enumerate(maps):
        x, y = box.left + at % columns * width, box.top + at // columns * height
        pixels = Image.fromarray(coloured(values, low, high, stops))
        canvas.paste(pixels, Box(x, y, x + width - 4, y + height - 4), stretch=len(maps) == 1)
    colour_bar(canvas, box.inset(top=box.height - 25), low, high, stops)


def colour_bar(canvas: Canvas, box: Box, low: float, high: float, stops: Sequence[str]) -> None:
    bar = Box(box.left, box.top, box.right, box.top + 8)
    ramp = coloured(np.linspace(low, high, 256)[None], low, high, stops)
    canvas.paste(Image.fromarray(ramp), bar, stretch=True)
    _x_ticks(canvas, bar, (low, high), ticks(low, high, bar.width / 42))


def marks_below(
    canvas: Canvas, box: Box, marks: Sequence[tuple[float, str]], place: Callable[[float], float]
) -> None:
    """Ticks under a box. A label that would touch its neighbour is left out."""
    free = -math.inf
    for value, text in marks:
        x, half = place(value), text_width(text, _TICK_SIZE) / 2
        canvas.line([(x, box.bottom), (x, box.bottom + 3)], FAINT, 0.5)
        x = min(max(x, box.left + half - 6), box.right - half + 6)
        if x - half >= free:
            canvas.text((x, box.bottom + 10), text, FAINT, _TICK_SIZE, "mm")
            free = x + half + 6


def _x_ticks(canvas: Canvas, box: Box, span: Range, marks: Sequence[tuple[float, str]]) -> None:
    low, high = span
    marks_below(canvas, box, marks, lambda x: box.left + (x - low) / (high - low) * box.width)


def _around(span: Range, width: float) -> Range:
    return (sum(span) - width) / 2, (sum(span) + width) / 2
