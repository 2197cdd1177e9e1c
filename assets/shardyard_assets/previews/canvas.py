"""A page to draw on. Lengths are in a screen's points, and each is two pixels."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from PIL import Image, ImageDraw

from shardyard_assets.previews.colours import FAINT, INK, PAPER
from shardyard_assets.previews.fonts import Font, set_in_font
from shardyard_assets.printable import printable_line

SCALE = 2
WIDTH, MARGIN, GAP = 840, 16, 14
TOP = 48
"""Where the page's heading ends."""
_MOST_LETTERS = 200
Point = tuple[float, float]


class Box(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    @property
    def width(self) -> float:
        return self.right - self.left

    @property
    def height(self) -> float:
        return self.bottom - self.top

    @property
    def middle(self) -> Point:
        return (self.left + self.right) / 2, (self.top + self.bottom) / 2

    def inset(self, left: float = 0, top: float = 0, right: float = 0, bottom: float = 0) -> "Box":
        return Box(self.left + left, self.top + top, self.right - right, self.bottom - bottom)


def cell_width(columns: int) -> float:
    return (WIDTH - 2 * MARGIN + GAP) / columns - GAP


def grid_of(count: int, columns: int, height: float, top: float = TOP) -> list[Box]:
    width = cell_width(columns)
    corners = (
        (MARGIN + at % columns * (width + GAP), top + at // columns * (height + GAP))
        for at in range(count)
    )
    return [Box(x, y, x + width, y + height) for x, y in corners]


class Canvas:
    def __init__(self, title: str, subtitle: str, bottom: float) -> None:
        self.image = Image.new("RGB", (WIDTH * SCALE, round((bottom + MARGIN) * SCALE)), PAPER)
        self._draw = ImageDraw.Draw(self.image, "RGBA")
        end = MARGIN + 14 + self.text((MARGIN, 22), title, size=16, most=WIDTH / 2)
        self.text((WIDTH - MARGIN, 23), subtitle, FAINT, 12, "rm", WIDTH - MARGIN - end)

    def text(
        self,
        at: Point,
        text: str,
        colour: str = INK,
        size: int = 12,
        anchor: str = "lm",
        most: float = WIDTH,
        *,
        keep_end: bool = False,
    ) -> float:
        """One line, shortened to the width `most`. Returns its width."""
        shown, font = _set(text[-_MOST_LETTERS:] if keep_end else text, size)
        if (count := _fitting(shown[::-1] if keep_end else shown, font, most)) < len(shown):
            count = max(0, count - 2)
            shown = "…" + shown[len(shown) - count :] if keep_end else shown[:count] + "…"
        self._draw.text(_scaled([at])[0], shown, colour, font, anchor)
        return font.getlength(shown) / SCALE

    def paragraph(self, box: Box, text: str, colour: str = INK, size: int = 12) -> None:
        """As many lines as fit the box."""
        rest, font = _set(text, size)
        pitch = size + 3
        for line in range(lines := int(box.height // pitch)):
            count = len(rest) if line == lines - 1 else _fitting(rest, font, box.width)
            if count < len(rest) and (space := rest.rfind(" ", 0, count + 1)) > count // 3:
                count = space
            at = box.left, box.top + pitch * (line + 0.5)
            self.text(at, rest[:count], colour, size, most=box.width)
            rest = rest[count:].lstrip()

    def legend(self, box: Box, entries: Iterable[tuple[str, str]], size: int = 11) -> None:
        """Names after their colours, on one line, as far as they fit."""
        x, y = box.left, box.middle[1]
        for name, colour in entries:
            if box.right - x < 13 + min(60, text_width(name, size)):
                break
            self.fill(Box(x, y - 4.5, x + 9, y + 4.5), colour)
            x += 24 + self.text((x + 13, y), name, FAINT, size, most=min(160, box.right - x - 13))

    def fill(self, box: Box, colour: str) -> None:
        (left, top), (right, bottom) = _scaled([box[:2], box[2:]])
        self._draw.rectangle((left, top, max(left, right - 1), max(top, bottom - 1)), colour)

    def line(self, points: Iterable[Sequence[float]], colour: str, width: float = 1) -> None:
        self._draw.line(_scaled(points), colour, max(1, round(width * SCALE)), "curve")

    def dot(self, at: Sequence[float], colour: str, radius: float = 2) -> None:
        x, y = at
        self._draw.ellipse(_scaled([(x - radius, y - radius), (x + radius, y + radius)]), colour)

    def paste(self, image: Image.Image, box: Box, *, stretch: bool = False) -> None:
        """Centred. A small image keeps its pixels sharp, as they are what a model gets."""
        (left, top), (right, bottom) = _scaled([box[:2], box[2:]])
        width, height = right - left, bottom - top
        if not stretch:
            factor = min(width / image.width, height / image.height)
            width, height = (max(1, round(side * factor)) for side in image.size)
        for size in ((width, image.height), (width, height)):
            sharp = size[0] >= 2 * image.width or size[1] >= 2 * image.height
            image = image.resize(size, Image.Resampling["NEAREST" if sharp else "HAMMING"])
        self.image.paste(image, ((left + right - width) // 2, (top + bottom - height) // 2))


def text_width(text: str, size: int) -> float:
    shown, font = _set(text, size)
    return font.getlength(shown) / SCALE


def _set(text: str, size: int) -> tuple[str, Font]:
    return set_in_font(printable_line(text, _MOST_LETTERS), size * SCALE)


def _fitting(text: str, font: Font, width: float) -> int:
    """How many of the first letters fit."""
    if font.getlength(text) <= width * SCALE:
        return len(text)
    low, high = 0, len(text)
    while high - low > 1:
        middle = (low + high) // 2
        fits = font.getlength(text[:middle]) <= width * SCALE
        low, high = (middle, high) if fits else (low, middle)
    return low


def _scaled(points: Iterable[Sequence[float]]) -> list[tuple[int, int]]:
    return [(round(float(x) * SCALE), round(float(y) * SCALE)) for x, y in points]
