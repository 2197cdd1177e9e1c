"""Prepare users' text for drawing: find fonts that have its characters, and fit it to a width."""

from bisect import bisect_right
from contextlib import suppress
from functools import cache, lru_cache

import numpy as np
import numpy.typing as npt
from matplotlib import get_data_path
from matplotlib.font_manager import (
    FontEntry,
    FontProperties,
    findfont,
    findSystemFonts,
    fontManager,
    get_font,
)
from matplotlib.textpath import text_to_path

from shardyard_store.errors.messages import one_line

_MAX_CHARACTERS = 200
_FAMILY = "DejaVu Sans"


def drawable(text: str) -> str:
    """Write control codes, and characters that no installed font has, as Python's escapes."""
    line = one_line(text, _MAX_CHARACTERS)
    return "".join(each if _family_with(each) else ascii(each)[1:-1] for each in line)


def font_for(text: str, size: float) -> FontProperties:
    """The default font, with fallbacks for the characters of `text` that it lacks."""
    families = dict.fromkeys([_FAMILY, *map(_family_with, text)])
    return FontProperties([family for family in families if family], size=size)


def text_width(text: str, size: float) -> float:
    return text_to_path.get_text_width_height_descent(text, font_for(text, size), False)[0]


def shorten(text: str, size: float, width: float, *, keep_end: bool = False) -> str:
    """Make the text drawable, and cut it with an ellipsis if it is wider than `width`."""
    text = drawable(text[-_MAX_CHARACTERS:] if keep_end else text)
    if text_width(text, size) <= width:
        return text
    count = _fitting_length(text[::-1] if keep_end else text, size, width - text_width("…", size))
    return "…" + text[len(text) - count :] if keep_end else text[:count] + "…"


def wrap(text: str, size: float, width: float, max_lines: int) -> list[str]:
    """Break the text into lines, at spaces where it has them. The last line may be too wide."""
    lines: list[str] = []
    rest = drawable(text)
    while len(lines) < max_lines - 1 and text_width(rest, size) > width:
        count = _fitting_length(rest, size, width)
        if (space := rest.rfind(" ", 0, count + 1)) > count // 3:
            count = space
        lines.append(rest[:count])
        rest = rest[count:].lstrip()
    return [*lines, rest]


def _fitting_length(text: str, size: float, width: float) -> int:
    return bisect_right(range(len(text)), width, key=lambda n: text_width(text[: n + 1], size))


@lru_cache(4096)
def _family_with(character: str) -> str | None:
    code = ord(character)
    if character.isascii() or code in _code_points(findfont(FontProperties([_FAMILY]))):
        return _FAMILY
    return next((font.name for font in _system_fonts() if code in _code_points(font.fname)), None)


@cache
def _system_fonts() -> list[FontEntry]:
    """The system's regular fonts, sans-serif first."""
    # matplotlib caches its list on disk, and never looks for fonts that were installed later.
    for path in sorted(set(findSystemFonts()) - {font.fname for font in fontManager.ttflist}):
        with suppress(Exception):  # a damaged file, or a bitmap font such as colour emoji
            fontManager.addfont(path)
    regular = (
        font
        for font in fontManager.ttflist
        if font.style == "normal" and font.weight in range(300, 501)
        # matplotlib's own extra fonts hold mathematics, and a placeholder for every character.
        if not font.fname.startswith(get_data_path())
    )
    return sorted(regular, key=lambda font: ("Sans" not in font.name, font.fname))


@cache
def _code_points(path: str) -> npt.NDArray[np.uint32]:
    with suppress(OSError, RuntimeError):  # the font was removed after matplotlib listed it
        return np.fromiter(get_font(path).get_charmap(), np.uint32)
    return np.empty(0, np.uint32)
