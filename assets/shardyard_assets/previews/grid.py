"""Maps of some channels at one time, in their own units, with land masked."""

import re
from collections.abc import Sequence

import numpy as np
from PIL import Image

from shardyard_assets.previews.canvas import MARGIN, WIDTH, Box, Canvas, cell_width, grid_of
from shardyard_assets.previews.charts import Array, colour_bar, figure, marks_below, ticks, titled
from shardyard_assets.previews.colours import FAINT, NO_VALUE, coloured, scale_for
from shardyard_assets.previews.content import Drawn, Section
from shardyard_assets.previews.ranges import ArrowRanges, read_exactly
from shardyard_assets.previews.sampler import BUDGET, Sampler, spread
from shardyard_store.formats.grids.packed import chunk_name
from shardyard_store.releases.arrays import ArrayFiles
from shardyard_store.releases.shards import SAMPLE_TABLE

_MOST_MAPS = 6
_MOST_ROWS = 180
"""Of a field that is too large to read whole. Each is a request."""
_USUAL_WINDOW = 10  # times, with the loader's default `hist` and `steps`


def draw(sampler: Sampler) -> Drawn:
    tables, stored = sampler.tables, sampler.release.dataset
    arrays = ArrayFiles.of_releases(stored)
    axes = arrays.load({name: tables[name] for name in ("latitudes", "longitudes")})
    latitudes, longitudes = axes["latitudes"], np.unwrap(axes["longitudes"], period=360)
    names = [*tables["prognostic"], *tables["boundary"]]
    units = tables.get("units") or [""] * len(names)
    means, stds = tables["statistics"]["mean"], tables["statistics"]["std"]
    [(shard, time)] = sampler.places(1)
    [key] = sampler.open(shard, SAMPLE_TABLE).column("key", time, time + 1)

    height, width = len(latitudes), len(longitudes)
    channels, rows = _choose(names), list(range(height))
    if 5 * height * width * len(channels) > BUDGET:
        channels = channels[:2]
    if 5 * height * width * len(channels) > BUDGET:
        rows = spread(max(1, min(_MOST_ROWS, BUDGET // (5 * width * len(channels)))), height)
    mask_file = arrays.files(tables)["mask"]
    mask_table = ArrowRanges(sampler.folder, mask_file, sampler.folder.size(mask_file), 1 << 20)

    def read(file: str, offset: int, dtype: str, channel: int) -> Array:
        size = np.dtype(dtype).itemsize * width
        spans = [(0, height)] if len(rows) == height else [(row, 1) for row in rows]
        start = offset + channel * height * size
        pieces = sampler.folder.map(
            lambda span: read_exactly(sampler.folder, file, start + span[0] * size, span[1] * size),
            spans,
        )
        return np.frombuffer(b"".join(pieces), dtype).reshape(len(rows), width)

    columns = 1 if len(channels) == 1 else 2
    shape = np.ptp(_edges(latitudes)) / np.ptp(_edges(longitudes))
    tall = float(np.clip((cell_width(columns) - 38) * shape, 80, 380))
    cells = grid_of(len(channels), columns, tall + 74)
    bottom = cells[-1].bottom
    subtitle = f"{len(channels)} of {len(names):,} channels at {key}, in {sampler.split}"
    canvas = Canvas(sampler.release.ref, subtitle, bottom + 16)
    table = []
    for cell, at in zip(cells, channels, strict=True):
        water = read(mask_file, mask_table.offset_of("values"), "?", at)
        state = read(stored.shard_file(shard, chunk_name(time)), 0, "<f4", at)
        field = np.where(water, state * np.float64(stds[at]) + means[at], np.nan)
        _draw_map(
            canvas, titled(canvas, cell, names[at], units[at]), field, latitudes[rows], longitudes
        )
        ends = (f(field[water]) if water.any() else np.nan for f in (np.min, np.max))
        figures = map(figure, (*ends, means[at], stds[at]))
        table.append([names[at], units[at], *figures, f"{water.mean():.0%}"])
    canvas.legend(Box(MARGIN, bottom + 4, WIDTH, bottom + 16), [("land, or masked", NO_VALUE)])

    header = ["channel", "units", "min", "max", "mean", "std", "water"]
    note = f"{height:,} x {width:,} cells. Min and max are those at {key}."
    clipped = "Mean and std are the release's. Colours span the 1st to the 99th percentile."
    section = Section("channels", header, table, 2, [note, clipped])
    arguments = {} if sampler.samples >= _USUAL_WINDOW else {"hist": 0, "steps": 1}
    return Drawn(canvas.image, section, "Windows" if sampler.samples > 1 else None, arguments)


def _choose(names: Sequence[str]) -> list[int]:
    """The first level of each variable comes before any second level."""
    variables = [re.sub(r"_\d+$", "", name) for name in names]
    ranked = sorted(range(len(names)), key=lambda at: variables.index(variables[at]) != at)
    return sorted(ranked[:_MOST_MAPS])


def _edges(centres: Array) -> Array:
    """The lowest and the highest edge of the cells."""
    rising = np.sort(centres)
    first, last = np.diff(rising)[[0, -1]] if len(rising) > 1 else (1, 1)
    return np.array([rising[0] - (first or 1) / 2, rising[-1] + (last or 1) / 2])


def _nearest(centres: Array, count: int) -> Array:
    """The cell under each of `count` pixels. Cells may be uneven, and in any order."""
    order, (low, high) = np.argsort(centres, kind="stable"), _edges(centres)
    borders = (centres[order][1:] + centres[order][:-1]) / 2
    pixels = low + (np.arange(count) + 0.5) / count * (high - low)
    return np.asarray(order[np.searchsorted(borders, pixels)])


def _draw_map(canvas: Canvas, box: Box, field: Array, latitudes: Array, longitudes: Array) -> None:
    area = box.inset(left=38, bottom=52)
    rows = _nearest(latitudes, round(2 * area.height))[::-1]
    columns = _nearest(longitudes, round(2 * area.width))
    low, high, stops = scale_for(seen := field[np.ix_(rows, columns)])
    canvas.paste(Image.fromarray(coloured(seen, low, high, stops)), area, stretch=True)
    colour_bar(canvas, Box(area.left, area.bottom + 24, area.right, box.bottom), low, high, stops)

    (south, north), (west, east) = _edges(latitudes), _edges(longitudes)
    # Some grids number their cells, or measure them in metres.
    in_degrees = np.abs(latitudes).max() <= 90 and east - west <= 400
    for value, text in _marks(south, north, area.height / 26, "SN" if in_degrees else ""):
        y = area.bottom - (value - south) / (north - south) * area.height
        canvas.line([(area.left - 3, y), (area.left, y)], FAINT, 0.5)
        canvas.text((area.left - 5, y), text, FAINT, 10, "rm", 46)
    marks = _marks(west, east, area.width / 48, "WE" if in_degrees else "")
    marks_below(canvas, area, marks, lambda x: area.left + (x - west) / (east - west) * area.width)


def _marks(low: float, high: float, most: float, sides: str) -> list[tuple[float, str]]:
    """`sides` has the letters for below and above zero, if the values are degrees."""
    marks = ticks(low, high, most)
    if not sides:
        return marks
    values = [value for value, _ in marks]
    if (rough := (high - low) / max(2, most)) > 10:
        step = next(each for each in (15, 30, 60, 90, 180, 360) if each >= rough)
        values = [value for value in range(-720, 721, step) if low <= value <= high]
    signed = [(value, (value + 180) % 360 - 180) for value in values]
    return [
        (v, f"{round(abs(s), 6):g}°{sides[int(s > 0)] if round(s, 6) % 180 else ''}")
        for v, s in signed
    ]
