"""The layout of a picture: a heading, a grid of panels and a legend, on a matplotlib figure.

Positions are fixed, because matplotlib's layout engines would draw everything twice.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.image import BboxImage
from matplotlib.patches import Patch, Rectangle
from matplotlib.transforms import Bbox
from PIL import Image

from shardyard_assets.previews.style import BACKGROUND, MUTED, SCALE, TEXT, preview_style
from shardyard_assets.previews.text import font_for, shorten, text_width, wrap

_WIDTH, _MARGIN, _GAP, _HEADING_HEIGHT, _LEGEND_HEIGHT = 840, 16, 14, 48, 22
TITLE_HEIGHT, LINE_HEIGHT = 26, 15
Legend = Sequence[tuple[str, str]]
"""Pairs of a name and its colour."""


@dataclass(frozen=True)
class Box:
    """A rectangle of a figure to draw in, measured in points from the figure's top left."""

    figure: Figure
    left: float
    top: float
    width: float
    height: float

    def inset(self, left: float = 0, top: float = 0, right: float = 0, bottom: float = 0) -> "Box":
        width, height = self.width - left - right, self.height - top - bottom
        return Box(self.figure, self.left + left, self.top + top, width, height)

    def split(self, columns: int, rows: int = 1, gap: float = 4) -> list["Box"]:
        """Divide the box into equal cells, row by row."""
        dx, dy = (self.width + gap) / columns, (self.height + gap) / rows
        return [
            Box(self.figure, self.left + column * dx, self.top + row * dy, dx - gap, dy - gap)
            for row, column in np.ndindex(rows, columns)
        ]

    def axes(self) -> Axes:
        return self.figure.add_axes(self._fractions.bounds)

    def fill(self, colour: str = BACKGROUND) -> None:
        x, y, width, height = self._pixels.bounds
        self.figure.add_artist(
            Rectangle((x, y), width, height, facecolor=colour, transform=None, zorder=-1)
        )

    def image(self, pixels: Any, *, stretch: bool = False, **options: Any) -> None:
        """Centre an image in the box. A small one is not smoothed, as a model gets its pixels."""
        pixels, area = np.asarray(pixels), self._pixels
        height, width = pixels.shape[:2]
        if not stretch:
            aspect = min(max(height / width, 0.01), 100)  # a thinner image would vanish
            area = area.shrunk_to_aspect(aspect).anchored("C", area)
        sharp = area.width >= 2 * width or area.height >= 2 * height
        image = BboxImage(area, interpolation="nearest" if sharp else "hanning", **options)
        image.set_data(pixels)
        self.figure.add_artist(image)

    def text(
        self,
        text: str,
        size: float = 10,
        colour: str = MUTED,
        *,
        align: str = "left",
        keep_end: bool = False,
    ) -> float:
        """Write one line at the top of the box, shortened to fit. Return the line's width."""
        line, area = shorten(text, size, self.width, keep_end=keep_end), self._pixels
        x = area.x0 + area.width * {"left": 0, "center": 0.5, "right": 1}[align]
        font, baseline = font_for(line, size), area.y1 - 11 * SCALE
        self.figure.text(x, baseline, line, font=font, color=colour, ha=align, transform=None)
        return text_width(line, size)

    def paragraph(self, text: str, size: float = 10, colour: str = TEXT) -> None:
        """Write as many lines of the text as fit the box."""
        for number, line in enumerate(wrap(text, size, self.width, int(self.height / LINE_HEIGHT))):
            self.inset(top=number * LINE_HEIGHT).text(line, size, colour)

    def legend(self, entries: Legend, columns: int = 1, size: float = 10) -> None:
        """Name each colour, starting at the top left. A name may be as wide as the box."""
        names = [shorten(name, size, self.width - 1.4 * size) for name, _ in entries]
        self.figure.legend(
            [Patch(facecolor=colour) for _, colour in entries],
            names,
            prop=font_for("".join(names), size),
            ncols=columns,
            columnspacing=1.2,
            loc="upper left",
            bbox_to_anchor=self._fractions,
        )

    @property
    def _fractions(self) -> Bbox:
        return self._pixels.transformed(self.figure.transFigure.inverted())

    @property
    def _pixels(self) -> Bbox:
        """The box in matplotlib's display coordinates, which start at the bottom left."""
        bottom = self.figure.bbox.height / SCALE - self.top - self.height
        bounds = (round(SCALE * each) for each in (self.left, bottom, self.width, self.height))
        return Bbox.from_bounds(*bounds)


class Panel(NamedTuple):
    """One cell of a page. `draw` gets the space below the title, or all of it if there is none."""

    title: str | None
    subtitle: str
    draw: Callable[[Box], object]


def panel_width(columns: int) -> float:
    return (_WIDTH - 2 * _MARGIN + _GAP) / columns - _GAP


def draw_page(
    title: str,
    subtitle: str,
    panels: Sequence[Panel],
    columns: int,
    panel_height: float,
    legend: Legend = (),
) -> Image.Image:
    """Draw the panels in a grid."""
    rows = -(-len(panels) // columns)
    grid_height = rows * (panel_height + _GAP) - _GAP
    height = round(_HEADING_HEIGHT + grid_height + _LEGEND_HEIGHT * bool(legend) + _MARGIN)
    with preview_style():
        # The extra half pixel keeps a rounding error from cutting off the last row.
        figure = Figure((_WIDTH / 72, (height + 0.5 / SCALE) / 72), dpi=72 * SCALE)
        canvas = FigureCanvasAgg(figure)
        heading = Box(figure, _MARGIN, 17, _WIDTH - 2 * _MARGIN, LINE_HEIGHT)
        used = replace(heading, width=_WIDTH / 2).text(title, 15, TEXT)
        heading.inset(left=used + _GAP).text(subtitle, 11, align="right")
        grid = replace(heading, top=_HEADING_HEIGHT, height=grid_height)
        for box, panel in zip(grid.split(columns, rows, _GAP), panels, strict=False):
            panel.draw(_draw_title(box, panel))
        if legend:
            replace(heading, top=grid.top + grid_height + 10).legend(legend, len(legend))
        canvas.draw()  # type: ignore[no-untyped-call]
        return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")  # type: ignore[no-untyped-call]


def _draw_title(box: Box, panel: Panel) -> Box:
    if panel.title is None:
        return box
    rest = box.inset(left=box.text(panel.title, 12, TEXT) + 8)
    if rest.width > 30:
        rest.text(panel.subtitle)
    return box.inset(top=TITLE_HEIGHT)
