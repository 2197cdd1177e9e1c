"""Text and charts on a page, for inputs that are awkward to draw."""

import os
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from PIL import ImageColor

from shardyard_assets.previews import charts, grid, style
from shardyard_assets.previews.page import Panel, draw_page, panel_width

RED = "#ff0000"


def pixels_of(colour, draw):
    """Draw the first of three panels, and find the rows and columns that have this colour."""
    picture = draw_page("", "", [Panel(None, "", draw)], 3, 200)
    return np.nonzero((np.asarray(picture) == ImageColor.getrgb(colour)).all(axis=-1))


@pytest.mark.parametrize("text", ["W" * 500, "a few words " * 40, "猫" * 90, r"$\nonsense{$ " * 40])
def test_long_text_fills_its_box_and_stays_inside(text):
    rows, columns = pixels_of(RED, lambda box: box.inset(bottom=155).paragraph(text, 11, RED))
    assert 0.9 * panel_width(3) < np.ptp(columns) / style.SCALE <= panel_width(3)
    assert 30 < np.ptp(rows) / style.SCALE <= 45


def test_dollar_signs_are_drawn():
    def width(text):
        return np.ptp(pixels_of(RED, lambda box: box.text(text, 11, RED))[1])

    assert width("$1$") == pytest.approx(width("818"), abs=3)  # as TeX, it would be a lone 1


def write_font(path, character):
    """A font whose one character is a filled square, half as wide as the font's size."""
    pen = TTGlyphPen(None)
    pen.moveTo((0, 0))
    for corner in [(0, 500), (500, 500), (500, 0)]:
        pen.lineTo(corner)
    pen.closePath()
    glyphs = {".notdef": TTGlyphPen(None).glyph(), "square": pen.glyph()}
    font = FontBuilder(1000)
    font.setupGlyphOrder(list(glyphs))
    font.setupCharacterMap({ord(character): "square"})
    font.setupGlyf(glyphs)
    font.setupHorizontalMetrics(dict.fromkeys(glyphs, (600, 0)))
    font.setupHorizontalHeader(ascent=800, descent=-200)
    font.setupNameTable({"familyName": "Squares", "styleName": "Regular"})
    font.setupOS2()
    font.setupPost()
    font.save(path)


DRAW_A_RARE_CHARACTER = r"""
from shardyard_assets.previews.page import Panel, draw_page
from shardyard_assets.previews.text import drawable

panel = Panel(None, "", lambda box: box.text("\U000f1234", 20, "red"))
colours = {colour: n for n, colour in draw_page("", "", [panel], 1, 50).getcolors(10_000)}
print(drawable("я\U000f1234").encode().hex(), colours[255, 0, 0])
"""


def test_a_character_is_escaped_until_a_font_with_it_is_installed(tmp_path):
    def draw():
        names = dict.fromkeys(["XDG_DATA_HOME", "MPLCONFIGDIR"], str(tmp_path))
        command = [sys.executable, "-c", DRAW_A_RARE_CHARACTER]
        text, area = subprocess.check_output(command, env=os.environ | names, text=True).split()
        return bytes.fromhex(text).decode(), int(area)

    assert draw()[0] == r"я\U000f1234"
    (tmp_path / "fonts").mkdir()
    (tmp_path / "fonts/damaged.ttf").write_bytes(b"no font")
    write_font(tmp_path / "fonts/squares.ttf", "\U000f1234")
    assert draw() == ("я\U000f1234", pytest.approx((10 * style.SCALE) ** 2, rel=0.1))


@pytest.mark.parametrize(
    ("low", "high"), [(0, 1), (-3e-9, 1e-9), (299.91, 299.95), (1e12, 1e12 + 50), (-7e30, 7e30)]
)
def test_a_histogram_fills_its_axes_at_any_magnitude(low, high):
    values = [*np.linspace(low, high, 64), np.nan, np.inf, 1e300]
    _, columns = pixels_of(style.BLUE, partial(charts.histogram, values=values, label=""))
    assert np.ptp(columns) / style.SCALE > 0.75 * panel_width(3)


def test_a_value_between_two_gaps_is_visible():
    values = np.where(np.arange(100) == 50, 1, np.nan)
    assert len(pixels_of(style.BLUE, partial(charts.curves, series=[values], label=""))[0])


@pytest.mark.parametrize("shape", [(1, 1), (1, 5000), (5000, 1)])
def test_an_image_of_any_shape_is_visible(shape):
    image = np.full((*shape, 3), (255, 0, 0), np.uint8)
    assert len(pixels_of(RED, lambda box: box.image(image))[0]) >= 400


@pytest.mark.parametrize(
    ("longitudes", "share"), [([5], 1), ([0, 10], 1 / 2), ([40, 0, 10], 30 / 60), ([7, 7], 1 / 2)]
)
def test_a_cell_of_a_map_is_as_wide_as_its_neighbours_allow(longitudes, share):
    field = np.array([[np.nan, 1, 2][: len(longitudes)]])
    draw = partial(grid._draw_map, field, np.array([3.0]), np.array(longitudes, float))
    rows, columns = pixels_of(style.MISSING, draw)
    width = np.ptp(columns[rows == np.median(rows).astype(int)]) / style.SCALE
    assert width == pytest.approx(share * (panel_width(3) - charts.Y_LABEL_WIDTH), abs=2)
